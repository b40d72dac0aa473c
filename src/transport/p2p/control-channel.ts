import type { OobChannel } from "../../job/bootstrap/oob";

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
export class OobControlChannel implements ControlChannel {
  readonly #oob: OobChannel;
  readonly #kind: number;
  readonly #peer: number;
  #message: ControlMessage | undefined;

  /** `peer` is a rank of the job. */
  constructor(oob: OobChannel, kind: number, peer: number) {
    this.#oob = oob;
    this.#kind = kind;
    this.#peer = peer;
  }

  hasRoom(): boolean {
    return true;
  }

  put(message: ControlMessage): void {
    this.#oob.send(this.#kind, [this.#peer], Buffer.from(JSON.stringify(message)));
  }

  isFlushed(): boolean {
    return this.#oob.transport.isFlushed();
  }

  arrived(): boolean {
    if (this.#message) return true;
    this.#oob.collect();
    const bytes = this.#oob.take(this.#kind, this.#peer);
    if (bytes) this.#message = JSON.parse(new TextDecoder().decode(bytes));
    return bytes !== undefined;
  }

  get code(): number {
    return this.#message!.code;
  }

  get count(): number {
    return this.#message!.count;
  }

  take(): unknown {
    const { body } = this.#message!;
    this.#message = undefined;
    return body;
  }
}
