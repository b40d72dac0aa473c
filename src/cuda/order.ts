import type { Resource } from "./resource";
import type { Stream } from "./stream";

/** An asynchronous call that is not on a stream yet, because it waits for its peers. */
export interface Unstarted {
  /** Blocks until it is on its stream, or has failed. */
  wait(): void;
}

/** Remembers which stream last used some memory, so that a use on another stream comes after it. */
export class UseOrder {
  /** The last collective that will use the memory. Every other use waits for it. */
  collective: Unstarted | undefined;
  /** Transfers that will. Only freeing waits for them, because a peer's side may depend on this rank's next work. */
  readonly transfers = new Set<Unstarted>();
  readonly #owner: Resource;
  #last: Stream | undefined;

  constructor(owner: Resource) {
    this.#owner = owner;
  }

  /** The stream of the last use that has been asked for. */
  lastStream(): Stream | undefined {
    this.collective?.wait();
    return this.#last?.closed ? undefined : this.#last;
  }

  /** Call before enqueuing work that uses the memory. */
  useOn(stream: Stream): void {
    this.collective?.wait();
    this.startOn(stream);
  }

  /** The same, for a communicator's call, which has waited its turn. */
  startOn(stream: Stream): void {
    if (stream.capture) {
      stream.capture.use(this.#owner, stream, this.useOn.bind(this));
    } else if (stream !== this.#last) {
      if (this.#last?.closed === false) stream.waitFor(this.#last);
      this.#last = stream;
    }
  }

  /**
   * Puts `stream` after the last use, without taking its place. A transfer starts whenever its peer comes, which may be
   * while a collective on another part of the memory is between its ordering and its launch.
   */
  precede(stream: Stream): void {
    if (this.#last?.closed === false) stream.waitFor(this.#last);
  }

  /** Waits for every use, before the memory is freed. */
  drain(): void {
    for (const transfer of this.transfers) transfer.wait();
    this.lastStream()?.drain();
  }
}
