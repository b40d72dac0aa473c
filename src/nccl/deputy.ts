// A blocking communicator's calls can wait without end for a dead peer, while they connect or when a queue is full.
// A non-blocking one starts a thread for each call, which costs several times the call. So one thread of ours makes them.
import type { Worker } from "node:worker_threads";
import { libcudart } from "../../ffi/cudart";
import { libc } from "../../ffi/libc";
import { libnccl } from "../../ffi/nccl";
import { stableAddressOf } from "../../ffi/struct";
import type { BuncclError } from "../core/error";
import { ncclError } from "./status";

/** The calls that move data. None has more than eight arguments, and all are integers or addresses. */
export type DataCall = `nccl${"AllReduce" | "Reduce" | "Broadcast" | "AllGather" | "ReduceScatter" | "Send" | "Recv"}`;

/** What the two threads share. */
export interface Desk {
  /** The number of calls to make, which the deputy sets to 0 when it has. */
  readonly pending: Int32Array;
  /** The address of the calls. Each is a function's address and eight arguments, and its status replaces the first. */
  readonly calls: Float64Array;
  readonly schedYield: number;
}

const WORDS = 9;
const idle: Deputy[] = [];
const stuck: Deputy[] = [];

/** A thread that makes a group of NCCL calls, while its owner watches the peers. */
export class Deputy {
  readonly #desk: Desk = {
    pending: new Int32Array(new SharedArrayBuffer(4)),
    calls: new Float64Array(new SharedArrayBuffer(8)),
    schedYield: libc.addressOf("sched_yield"),
  };
  readonly #addresses: Record<string, number> = { cudaSetDevice: libcudart.addressOf("cudaSetDevice") };
  readonly #names: string[] = [];
  #calls = new Float64Array(0);
  #count = 0;

  /** One that has no calls, with a group open on this GPU. */
  static hire(ordinal: number): Deputy {
    const deputy = idle.pop() ?? new Deputy();
    deputy.#count = 0;
    deputy.add("cudaSetDevice", ordinal);
    deputy.add("ncclGroupStart");
    return deputy;
  }

  private constructor() {
    const threads = require("node:worker_threads") as { Worker: typeof Worker };
    new threads.Worker(new URL("deputy-thread.ts", import.meta.url), { workerData: this.#desk }).unref();
  }

  get isBusy(): boolean {
    return Atomics.load(this.#desk.pending, 0) !== 0;
  }

  add(
    name: DataCall | "cudaSetDevice" | `ncclGroup${"Start" | "End"}`,
    a = 0,
    b = 0,
    c = 0,
    d = 0,
    e = 0,
    f = 0,
    g = 0,
    h = 0,
  ): void {
    const at = WORDS * this.#count;
    if (at === this.#calls.length) this.#grow();
    const calls = this.#calls;
    this.#names[this.#count++] = name;
    this.#addresses[name] ??= libnccl.addressOf(name);
    calls[at] = this.#addresses[name];
    calls[at + 1] = a;
    calls[at + 2] = b;
    calls[at + 3] = c;
    calls[at + 4] = d;
    calls[at + 5] = e;
    calls[at + 6] = f;
    calls[at + 7] = g;
    calls[at + 8] = h;
  }

  /** Ends the group, and has the thread make its calls. */
  start(): void {
    this.add("ncclGroupEnd");
    Atomics.store(this.#desk.pending, 0, this.#count);
    Atomics.notify(this.#desk.pending, 0);
  }

  /** The first call that failed, once all have returned. */
  get error(): BuncclError | undefined {
    for (let i = 0; i < this.#count; i++)
      if (this.#calls[WORDS * i] !== 0) return ncclError(this.#names[i]!, this.#calls[WORDS * i]!);
    return undefined;
  }

  /** One that NCCL still holds may yet write to its calls, so it is kept, but never hired again. */
  dismiss(): void {
    (this.isBusy ? stuck : idle).push(this);
  }

  #grow(): void {
    const calls = new Float64Array(2 * this.#calls.length + 16 * WORDS);
    calls.set(this.#calls);
    this.#calls = calls;
    this.#desk.calls[0] = stableAddressOf(calls);
  }
}
