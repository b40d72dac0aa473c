import type { Tag } from "./codec";

/** About what a message takes in memory besides its bytes. */
const OVERHEAD_BYTES = 128;

/** What `recvValue` gives. */
export interface Message<T = unknown> {
  readonly value: T;
  /** The rank that sent it. */
  readonly from: number;
  /** It is 0 if the sender gave none. */
  readonly tag: Tag;
}

export interface Held {
  readonly message: Message;
  readonly bytes: number;
  /** Its place among the messages from all ranks. */
  readonly order: number;
  previous: Held | undefined;
  next: Held | undefined;
  nextOfTag: Held | undefined;
}

let added = 0;

/** One sender's messages that nobody has asked for yet, in order, and by tag. */
export class Unclaimed {
  bytes = 0;
  readonly #byTag = new Map<Tag, { first: Held; last: Held }>();
  #first: Held | undefined;
  #last: Held | undefined;

  add(message: Message, size: number): void {
    const bytes = size + OVERHEAD_BYTES;
    const held = { message, bytes, order: added++, previous: this.#last, next: undefined, nextOfTag: undefined };
    if (this.#last) this.#last.next = held;
    else this.#first = held;
    this.#last = held;
    this.bytes += bytes;
    const same = this.#byTag.get(message.tag);
    if (same) same.last.nextOfTag = held;
    if (same) same.last = held;
    else this.#byTag.set(message.tag, { first: held, last: held });
  }

  /** The oldest with that tag, or with any. */
  find(tag: Tag | undefined): Held | undefined {
    return tag === undefined ? this.#first : this.#first && this.#byTag.get(tag)?.first;
  }

  /** It takes what `find` gave. */
  remove({ message, bytes, previous, next, nextOfTag }: Held): Message {
    if (previous) previous.next = next;
    else this.#first = next;
    if (next) next.previous = previous;
    else this.#last = previous;
    if (nextOfTag) this.#byTag.get(message.tag)!.first = nextOfTag;
    else this.#byTag.delete(message.tag);
    this.bytes -= bytes;
    return message;
  }
}
