// A blocking communicator's calls can wait without end for a dead peer, while they connect or when a queue is full.
// A non-blocking one starts a thread for each call, which costs several times the call. So one thread of ours makes them.
import { lowerByValue } from "../../ffi/bind";
import { libc } from "../../ffi/libc";
import { libnccl, NCCL } from "../../ffi/nccl";
import { stableAddressOf } from "../../ffi/struct";
import type { BuncclError } from "../core/error";
import { SET_DEVICE, setDeviceAddress } from "../cuda/internal";
import { startThread } from "../host/thread";
import { yieldCpu } from "../host/wait";
import { ncclError } from "./status";

/** The calls that move data, or ready memory for that. None has more than eight arguments, and all are integers or addresses. */
export type DataCall =
  `nccl${"AllReduce" | "Reduce" | "Broadcast" | "AllGather" | "ReduceScatter" | "Send" | "Recv" | "CommWindowRegister"}`;

/** A call is a function's address and its arguments. Its status replaces the address. */
const WORDS = 9;
/** In place of an address, it stands for the one call that has a struct among its arguments, and so more words. */
const LONG_CALL = -1;
const LONG_WORDS = 23;

/**
 * The thread. `pending` is the number of calls on offer, -1 once
 * it has taken them, and 0 when it has made them. Calls come in runs, so it stays awake for a while after one.
 */
const SERVE = `
  const { CFunction, toArrayBuffer } = require("bun:ffi");
  const { pending, calls, long, schedYield } = shared;
  const callLong = (ptr, ...words) => CFunction({ ptr: Number(ptr), args: words.map(() => "u64"), returns: "i32" })(...words);
  const functions = new Map([[${LONG_CALL}, () => callLong(...long)]]);
  const bind = (ptr) => CFunction({ ptr, args: Array(${WORDS - 1}).fill("ptr"), returns: "i32" });
  const yieldCpu = CFunction({ ptr: schedYield, args: [], returns: "i32" });
  ready();
  for (let address = 0, w = [], end = 0; ; ) {
    const count = Atomics.load(pending, 0);
    if (count === 0 || Atomics.compareExchange(pending, 0, count, -1) !== count) {
      if (performance.now() < end) yieldCpu();
      else Atomics.wait(pending, 0, 0);
      continue;
    }
    if (address !== calls[0] || w.length < ${WORDS} * count)
      w = new Float64Array(toArrayBuffer((address = calls[0]), 0, 8 * ${WORDS} * count));
    for (let i = 0; i < ${WORDS} * count; i += ${WORDS}) {
      const call = functions.getOrInsertComputed(w[i], bind);
      w[i] = call(w[i + 1], w[i + 2], w[i + 3], w[i + 4], w[i + 5], w[i + 6], w[i + 7], w[i + 8]);
    }
    Atomics.store(pending, 0, 0);
    end = performance.now() + 0.5;
  }`;

const idle: NcclCallThread[] = [];
const stuck: NcclCallThread[] = [];

/** A thread that makes a group of NCCL calls, while its owner watches the peers. */
export class NcclCallThread {
  readonly #shared = {
    pending: new Int32Array(new SharedArrayBuffer(4)),
    calls: new Float64Array(new SharedArrayBuffer(8)),
    long: new BigUint64Array(new SharedArrayBuffer(8 * LONG_WORDS)),
    schedYield: libc.addressOf("sched_yield"),
  };
  readonly #addresses: Record<string, number> = {
    [SET_DEVICE]: setDeviceAddress(),
    ncclCommInitRankConfig: LONG_CALL,
  };
  readonly #names: string[] = [];
  #calls = new Float64Array(0);
  /** Keeps alive what the long call points to. */
  #longArguments: unknown[] = [];
  #count = 0;

  /** Starts a thread ahead of its first calls. */
  static prepare(): void {
    if (idle.length === 0) idle.push(new NcclCallThread());
  }

  /** One that has no calls, with a group open on this GPU. */
  static acquire(ordinal: number): NcclCallThread {
    const thread = idle.pop() ?? new NcclCallThread();
    thread.#count = 0;
    thread.add(SET_DEVICE, ordinal);
    thread.add("ncclGroupStart");
    return thread;
  }

  private constructor() {
    startThread(SERVE, this.#shared);
  }

  get isBusy(): boolean {
    return Atomics.load(this.#shared.pending, 0) !== 0;
  }

  add(
    name:
      | DataCall
      | typeof SET_DEVICE
      | `ncclGroup${"Start" | "End"}`
      | `ncclComm${"InitRankConfig" | "Split" | "Abort"}`,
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

  addInit(...values: Parameters<typeof libnccl.raw.ncclCommInitRankConfig>): void {
    this.#longArguments = lowerByValue(libnccl.definition.functions.ncclCommInitRankConfig).lower(values);
    const words = [libnccl.addressOf("ncclCommInitRankConfig"), ...this.#longArguments].map((value) =>
      BigInt(ArrayBuffer.isView(value) ? stableAddressOf(value as NodeJS.TypedArray) : (value as number | bigint)),
    );
    this.#shared.long.set(words);
    this.add("ncclCommInitRankConfig");
  }

  /** Ends the group, and has the thread make its calls. */
  start(): void {
    this.add("ncclGroupEnd");
    this.#offer();
  }

  /** The same, for calls that wait for no peer. It returns once they have, and throws if one failed. */
  run(): void {
    this.start();
    while (this.isBusy) yieldCpu();
    const { error } = this;
    if (error) throw error;
  }

  /** Aborts a non-blocking communicator. It opens no group, which NCCL 2.18 refuses while the thread's job runs. */
  abort(comm: number): void {
    this.#count = 0;
    this.add("ncclCommAbort", comm);
    this.#offer();
    while (this.isBusy) yieldCpu();
  }

  /** Takes back calls that the thread has not begun, and waits up to this long for any that it has. */
  recall(milliseconds: number): boolean {
    Atomics.compareExchange(this.#shared.pending, 0, this.#count, 0);
    for (const end = performance.now() + milliseconds; this.isBusy && performance.now() < end; ) yieldCpu();
    return !this.isBusy;
  }

  /** The first call that failed, once all have returned. */
  get error(): BuncclError | undefined {
    for (let i = 0; i < this.#count; i++) {
      const status = this.#calls[WORDS * i]!;
      // NCCL_COMM_BLOCKING=0 overrules a communicator's own setting.
      if (status !== 0 && status !== NCCL.ncclInProgress) return ncclError(this.#names[i]!, status);
    }
    return undefined;
  }

  /** One that NCCL still holds may yet write to its calls, so it is kept, but never used again. */
  release(): void {
    (this.isBusy ? stuck : idle).push(this);
  }

  #offer(): void {
    Atomics.store(this.#shared.pending, 0, this.#count);
    Atomics.notify(this.#shared.pending, 0);
  }

  #grow(): void {
    const calls = new Float64Array(2 * this.#calls.length + 16 * WORDS);
    calls.set(this.#calls);
    this.#calls = calls;
    this.#shared.calls[0] = stableAddressOf(calls);
  }
}
