import { isBranch } from "../../core/arguments";
import { scanOf } from "../../core/bind";
import { COLLECTIVE } from "../../core/call";
import type { Message } from "../messages/unclaimed";
import type {
  AllGatherOptions,
  AllReduceOptions,
  AllToAllOptions,
  AnyBuffer,
  AsyncRecvValueOptions,
  BroadcastOptions,
  BroadcastValueOptions,
  CallOptions,
  GatherOptions,
  ReduceOptions,
  ReduceScatterOptions,
  ScanOptions,
  SendValueOptions,
  TimeoutOption,
  Tree,
} from "../types";
import type { Engine } from "./engine";
import type { FastPath } from "./fast-path";
import type { Options } from "./request";

// Bun takes about a third of a millisecond to load a module, so whatever a script may never use is loaded where it is.
export const values = (): typeof import("./values") => require("./values");

/**
 * A communicator's calls as promises, which resolve once the work has finished, on the GPU too. Leave the buffers
 * alone until then; the call keeps them alive.
 *
 * Collectives run in the order made, blocking or not. Transfers keep their order only to or from each peer, and all
 * progress together. They move whenever the event loop runs, or this rank is in any blocking call.
 */
export class AsyncCalls {
  readonly #engine: Engine;
  readonly #fast: FastPath;

  /** @internal */
  constructor(engine: Engine) {
    this.#engine = engine;
    this.#fast = engine.asyncFastPath;
  }

  /** Combines `x`, or each leaf of a tree, over all ranks. */
  allReduce<T>(x: AnyBuffer | Tree<T>, options?: AllReduceOptions): Promise<void> {
    if (isBranch(x)) return this.#fused(COLLECTIVE.fused, x, options);
    return (
      this.#fast.whole(COLLECTIVE.allReduce, x, options) ?? this.#whole(COLLECTIVE.allReduce, x as AnyBuffer, options)
    );
  }

  /** Combines `x` over all ranks, for the root alone. */
  reduce(x: AnyBuffer, options?: ReduceOptions): Promise<void> {
    return this.#fast.whole(COLLECTIVE.reduce, x, options) ?? this.#whole(COLLECTIVE.reduce, x, options);
  }

  /** Gives rank r the inputs of ranks 0 to r, combined. */
  async scan(x: AnyBuffer, options?: ScanOptions): Promise<void> {
    const collective = scanOf(options);
    await (this.#fast.whole(collective, x, options) ?? this.#whole(collective, x, options));
  }

  /** Copies the root's `x` to every rank. */
  broadcast<T>(x: AnyBuffer | Tree<T>, options?: BroadcastOptions): Promise<void> {
    if (isBranch(x)) return this.#fused(COLLECTIVE.fusedBroadcast, x, options);
    return (
      this.#fast.whole(COLLECTIVE.broadcast, x, options) ?? this.#whole(COLLECTIVE.broadcast, x as AnyBuffer, options)
    );
  }

  /** Gives every rank every rank's `x`, in rank order. */
  allGather(x: AnyBuffer, out: AnyBuffer, options?: AllGatherOptions): Promise<void> {
    return (
      this.#fast.collective(COLLECTIVE.allGather, x, out, options) ??
      this.#blocks(COLLECTIVE.allGather, x, out, options)
    );
  }

  /** Gives the root every rank's `x`, in rank order. */
  gather(x: AnyBuffer, out?: AnyBuffer | null, options?: GatherOptions): Promise<void> {
    return (
      this.#fast.collective(COLLECTIVE.gather, x, out ?? x, options) ?? this.#blocks(COLLECTIVE.gather, x, out, options)
    );
  }

  /** Gives rank r block r of the combined `x`. */
  reduceScatter(x: AnyBuffer, out: AnyBuffer, options?: ReduceScatterOptions): Promise<void> {
    return (
      this.#fast.collective(COLLECTIVE.reduceScatter, x, out, options) ??
      this.#blocks(COLLECTIVE.reduceScatter, x, out, options)
    );
  }

  /** Gives rank r block r of the root's `x`. */
  scatter(x: AnyBuffer | null | undefined, out: AnyBuffer, options?: GatherOptions): Promise<void> {
    return (
      this.#fast.collective(COLLECTIVE.scatter, x ?? out, out, options) ??
      this.#blocks(COLLECTIVE.scatter, x, out, options)
    );
  }

  /** Block r of `x` goes to rank r, and block r of `out` comes from it. */
  allToAll(x: AnyBuffer, out: AnyBuffer, options?: AllToAllOptions): Promise<void> {
    return this.#fast.collective(COLLECTIVE.allToAll, x, out, options) ?? this.#allToAll(x, out, options);
  }

  /** Resolves once every rank has called it. */
  async barrier(options?: TimeoutOption): Promise<void> {
    await (this.#fast.barrier(options) ??
      this.#engine.start(this.#engine.newRequest(COLLECTIVE.barrier).within(options)));
  }

  /** Resolves with a copy of the root's value, as it is now. */
  async broadcastValue<T>(value: T | undefined, options?: BroadcastValueOptions): Promise<T> {
    return await this.#engine.meetLater(...values().broadcastValue<T>(this.#engine, value, options));
  }

  /** Resolves with a copy of every rank's value, in rank order. */
  async allGatherValues<T>(value: T, options?: TimeoutOption): Promise<T[]> {
    return await this.#engine.meetLater(...values().allGatherValues(this.#engine, value, options));
  }

  /** Sends the value as it is now. Await it, so that a receiver that falls behind holds this rank back. */
  sendValue(value: unknown, to: number | null, options?: SendValueOptions): Promise<void> {
    return Promise.try(() => this.#engine.messages.sendAsync(value, to, options));
  }

  /** Receives that match the same messages get them in the order made. */
  recvValue<T = unknown>(options?: AsyncRecvValueOptions): Promise<Message<T>> {
    try {
      // Another promise around it would leave a moment in which an abort could lose the message.
      return this.#engine.messages.receiveAsync(options) as Promise<Message<T>>;
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** Resolves once `x` may be reused, which can be only after the peer has received it. */
  send(x: AnyBuffer, to: number | null, options?: CallOptions): Promise<void> {
    if (to === null) return this.#skipped(options);
    return this.#fast.transfer(true, x, to, options) ?? this.#transfers(options, [true, x, to]);
  }

  /** Resolves once `x` holds the next message from that rank. */
  recv(x: AnyBuffer, from: number | null, options?: CallOptions): Promise<void> {
    if (from === null) return this.#skipped(options);
    return this.#fast.transfer(false, x, from, options) ?? this.#transfers(options, [false, x, from]);
  }

  /** A send and a receive that progress together. */
  sendRecv(x: AnyBuffer, to: number | null, out: AnyBuffer, from: number | null, options?: CallOptions): Promise<void> {
    if (to === null) return this.recv(out, from, options);
    if (from === null) return this.send(x, to, options);
    return (
      this.#fast.sendRecv(x, to, out, from, options) ?? this.#transfers(options, [true, x, to], [false, out, from])
    );
  }

  /** `calls` makes the communicator's blocking sends and receives, as for `group`. */
  async group(calls: () => void, options?: TimeoutOption): Promise<void> {
    await this.#engine.startTransfers(this.#engine.collect(calls, options));
  }

  async #skipped(options: CallOptions | undefined): Promise<void> {
    this.#engine.skipTransfer(options);
  }

  async #whole(collective: number, x: AnyBuffer, options: Options | undefined): Promise<void> {
    const engine = this.#engine;
    await engine.start(engine.lastingBinder.whole(engine.newRequest(), collective, x, options));
  }

  async #fused(collective: number, tree: object, options: Options | undefined): Promise<void> {
    await this.#engine.start(this.#engine.fuse(this.#engine.lastingBinder, collective, tree, options));
  }

  async #blocks(
    collective: number,
    x: AnyBuffer | null | undefined,
    out: AnyBuffer | null | undefined,
    options: Options | undefined,
  ): Promise<void> {
    const engine = this.#engine;
    await engine.start(engine.lastingBinder.blocks(engine.newRequest(), collective, x, out, options));
  }

  async #allToAll(x: AnyBuffer, out: AnyBuffer, options: Options | undefined): Promise<void> {
    const engine = this.#engine;
    await engine.start(engine.lastingBinder.allToAll(engine.newRequest(), x, out, options));
  }

  async #transfers(
    options: CallOptions | undefined,
    ...all: [sends: boolean, x: AnyBuffer, peer: number][]
  ): Promise<void> {
    const engine = this.#engine;
    await engine.startTransfers(
      all.map((each) => engine.lastingBinder.transfer(engine.newRequest(), ...each, options)),
    );
  }
}
