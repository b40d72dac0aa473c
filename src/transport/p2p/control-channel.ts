import type { Link } from "../../job/control/links";

/** A short message about a transfer. */
export interface ControlMessage {
  readonly code: number;
  readonly count: number;
  /** Under 1 KiB as JSON. */
  readonly body?: unknown;
}

/** One end of an ordered stream of control messages from one rank to another. Nothing here waits. */
export interface ControlChannel {
  hasRoom(spins?: number): boolean;
  put(message: ControlMessage): void;
  /** Whether what was put will arrive without more help from this process. */
  isFlushed(): boolean;
  arrived(spins?: number): boolean;
  /** These two describe the message that has arrived. */
  readonly code: number;
  readonly count: number;
  /** Returns its body. */
  take(): unknown;
}

/** A control channel to or from another machine. */
export class LinkControlChannel implements ControlChannel {
  readonly #link: Link;

  constructor(link: Link) {
    this.#link = link;
  }

  hasRoom(): boolean {
    return true;
  }

  put({ code, count, body }: ControlMessage): void {
    this.#link.put(code, count, Buffer.from(JSON.stringify(body ?? null)));
  }

  isFlushed(): boolean {
    return this.#link.isFlushed();
  }

  arrived(): boolean {
    return this.#link.arrived();
  }

  get code(): number {
    return this.#link.code;
  }

  get count(): number {
    return this.#link.count;
  }

  take(): unknown {
    return JSON.parse(new TextDecoder().decode(this.#link.take()));
  }
}
