import type { Mailbox } from "../../job/bootstrap/oob";

/** A short message about a transfer. */
export interface Letter {
  readonly code: number;
  readonly count: number;
  /** Under 1 KiB as JSON. */
  readonly note?: unknown;
}

/** One end of an ordered stream of letters from one rank to another. Nothing here waits. */
export interface Line {
  hasRoom(spins?: number): boolean;
  put(letter: Letter): void;
  /** Whether what was put will arrive without more help from this process. */
  isFlushed(): boolean;
  arrived(spins?: number): boolean;
  /** These two describe the letter that has arrived. */
  readonly code: number;
  readonly count: number;
  /** Returns its note. */
  take(): unknown;
}

/** A line to or from another machine. */
export class MailLine implements Line {
  readonly #mailbox: Mailbox;
  readonly #kind: number;
  readonly #peer: number;
  #letter: Letter | undefined;

  /** `peer` is a rank of the job. */
  constructor(mailbox: Mailbox, kind: number, peer: number) {
    this.#mailbox = mailbox;
    this.#kind = kind;
    this.#peer = peer;
  }

  hasRoom(): boolean {
    return true;
  }

  put(letter: Letter): void {
    this.#mailbox.send(this.#kind, [this.#peer], Buffer.from(JSON.stringify(letter)));
  }

  isFlushed(): boolean {
    return this.#mailbox.courier.isFlushed();
  }

  arrived(): boolean {
    if (this.#letter) return true;
    this.#mailbox.collect();
    const bytes = this.#mailbox.take(this.#kind, this.#peer);
    if (bytes) this.#letter = JSON.parse(new TextDecoder().decode(bytes));
    return bytes !== undefined;
  }

  get code(): number {
    return this.#letter!.code;
  }

  get count(): number {
    return this.#letter!.count;
  }

  take(): unknown {
    const { note } = this.#letter!;
    this.#letter = undefined;
    return note;
  }
}
