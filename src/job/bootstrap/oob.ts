// Small out-of-band (OOB) messages between machines. Collective data never comes this way.

/** Carries messages between the ranks of a job, in order from each to each. */
export interface OobTransport {
  send(to: readonly number[], message: Uint8Array): void;
  /** Whether everything sent will arrive without more help from this process. */
  isFlushed(): boolean;
  /** The next message that has come, if any. It never waits. */
  receive(): { readonly from: number; readonly message: Uint8Array } | undefined;
  /** How a rank ended, if `receive` has passed its last message and it is known to be gone. */
  exitReasonOf(rank: number): string | undefined;
  /** Set once no more messages can come from anyone. It says why, as an exit reason. */
  readonly outage?: string;
  /** Until the result is disposed, the loss of any rank ends this process with the message. */
  armKillOnLoss?(message: string): Disposable;
  /** Told that a communicator has failed, after which some rank may never reach its exit. */
  noteFailure?(): void;
}

/** A step of a collective; the two directions of a transfer's handshake; a failure; a close; a vote on shrinking; a rank's calls; a frame of a message, and credit for more. */
export const KIND = {
  step: 0,
  forward: 1,
  back: 2,
  failed: 3,
  closed: 4,
  vote: 5,
  history: 6,
  message: 7,
  credit: 8,
} as const;
const KINDS = Object.keys(KIND).length;

/** A message starts with its kind and its communicator's number. */
const HEADER_BYTES = 9;

/** One communicator's messages. Ranks are the job's. */
export class OobChannel {
  readonly transport: OobTransport;
  /** The first failure that another machine reported. */
  failure: Uint8Array | undefined;
  readonly closedRanks = new Set<number>();
  /** Each rank's votes, a bit for each. */
  readonly votes = new Map<number, number>();
  onHistory: ((from: number, body: Uint8Array) => void) | undefined;
  onClosed: ((from: number, body: Uint8Array) => void) | undefined;
  onMessage: (() => void) | undefined;
  readonly #router: OobRouter;
  readonly #commId: number;
  readonly #queues = new Map<number, Uint8Array[]>();

  constructor(router: OobRouter, commId: number) {
    this.transport = router.transport;
    this.#router = router;
    this.#commId = commId;
  }

  send(kind: number, to: readonly number[], body: Uint8Array = new Uint8Array()): void {
    const header = Buffer.alloc(HEADER_BYTES, kind);
    header.writeDoubleLE(this.#commId, 1);
    this.transport.send(to, Buffer.concat([header, body]));
  }

  /** Delivers whatever has come, for every communicator. */
  collect(): void {
    this.#router.collect();
  }

  has(kind: number, from: number): boolean {
    return (this.#queues.get(from * KINDS + kind)?.length ?? 0) > 0;
  }

  take(kind: number, from: number): Uint8Array | undefined {
    return this.#queues.get(from * KINDS + kind)?.shift();
  }

  deliver(kind: number, from: number, body: Uint8Array): void {
    if (kind === KIND.failed) this.failure ??= body;
    else if (kind === KIND.history) this.onHistory?.(from, body);
    else if (kind === KIND.closed) this.#noteClosed(from, body);
    else if (kind === KIND.vote) this.votes.set(from, (this.votes.get(from) ?? 0) | (1 << body[0]!));
    else this.#queues.getOrInsertComputed(from * KINDS + kind, () => []).push(body);
    if (kind === KIND.message || kind === KIND.credit) this.onMessage?.();
  }

  close(): void {
    this.#router.discard(this.#commId);
  }

  #noteClosed(from: number, body: Uint8Array): void {
    this.closedRanks.add(from);
    this.onClosed?.(from, body);
  }
}

/** Sorts a job's messages by communicator. One may come before this rank has opened its communicator. */
export class OobRouter {
  readonly transport: OobTransport;
  readonly #channels = new Map<number, OobChannel>();
  readonly #discarded = new Set<number>();

  constructor(transport: OobTransport) {
    this.transport = transport;
  }

  channel(commId: number): OobChannel {
    return this.#channels.getOrInsertComputed(commId, () => new OobChannel(this, commId));
  }

  collect(): void {
    for (let next = this.transport.receive(); next; next = this.transport.receive()) {
      const { from, message } = next;
      const commId = new DataView(message.buffer, message.byteOffset).getFloat64(1, true);
      if (!this.#discarded.has(commId)) this.channel(commId).deliver(message[0]!, from, message.subarray(HEADER_BYTES));
    }
  }

  discard(commId: number): void {
    this.#channels.delete(commId);
    this.#discarded.add(commId);
  }
}
