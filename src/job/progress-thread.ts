// The thread that moves long asynchronous calls while the script computes. It runs only machine code, and only while the
// script's own thread is outside bunccl, so no operation ever has two threads.
import { LIBC_ROOM, libc } from "../../ffi/libc";
import type { TypedArray } from "../core/element";
import { type NativeOperation, STEP_DONE, STEP_MOVED } from "../core/operation";
import { compileC } from "../host/compile-c";
import { canHold, HeldBuffers } from "../host/held-buffers";
// biome-ignore lint/suspicious/noTsIgnore: a user's project may declare such files, and then there is no error
// @ts-ignore
import source from "./progress-thread.c" with { type: "text" };

/** Every change to them pins all their buffers anew. */
const MOST_LOANS = 32;
const ENTRY_NUMBERS = 3;

const SYMBOLS = {
  start: { args: ["ptr"], returns: "i32" },
  lend: { args: ["i32"], returns: "void" },
  recall: { args: [], returns: "void" },
} as const;

const MACROS = {
  DONE: STEP_DONE,
  MOVED: STEP_MOVED,
  MUTEX_BYTES: LIBC_ROOM.pthread_mutex_t,
  CONDITION_BYTES: LIBC_ROOM.pthread_cond_t,
  PR_SET_NAME: 15,
  SHORTEST_GRACE_US: 200,
  POLLS: 30,
  SHORT_NAPS: 500,
  SHORT_NAP_US: 50,
  LONG_NAP_US: 1000,
};
const FUNCTIONS =
  "prctl usleep pthread_create pthread_mutex_lock pthread_mutex_unlock pthread_cond_wait pthread_cond_signal";

/** A call that the thread may be given. */
export interface Lendable {
  /** Its arrays, if nothing else stands in the way. */
  readonly hostArrays: readonly TypedArray[] | undefined;
  /** Its size, or 0 unless it is an asynchronous call on the host. */
  readonly lendableBytes: number;
  /** It is set once the script has tried to detach one of them. */
  isDetached: boolean;
}

export interface LendingQueue<T extends Lendable = Lendable> {
  readonly ops: readonly T[];
  /** The form in which the call runs from now on, on either thread. */
  nativeOf(op: T): NativeOperation | undefined;
}

export class ProgressThread {
  /** Resolves once the buffers of the calls that have ended are the script's to transfer again. */
  released: Promise<unknown> | undefined;
  readonly #entries = new Float64Array(new ArrayBuffer(8 * ENTRY_NUMBERS * MOST_LOANS));
  readonly #buffers = new HeldBuffers((buffer) => this.#noteTransfer(buffer));
  readonly #native = compileC(source, SYMBOLS, macros()).symbols;
  /** Without a thread, calls still move whenever the event loop runs. */
  readonly #hasStarted = this.#native.start(this.#entries) === 0;
  /** The calls whose buffers are held. */
  #loans = new Map<Lendable, ArrayBufferLike[]>();
  readonly #longBytes: number;
  #isLent = false;

  constructor(longBytes: number) {
    this.#longBytes = longBytes;
  }

  /** Gives the thread each queue's calls, up to the last long one, or the first that it cannot run. */
  lend(queues: readonly LendingQueue[], haveChanged: boolean): void {
    this.recall();
    if (haveChanged) this.#choose(queues);
    this.#isLent = this.#loans.size > 0 && !this.#loans.keys().some((op) => op.isDetached);
    if (this.#isLent) this.#native.lend(this.#loans.size);
  }

  #choose(queues: readonly LendingQueue[]): void {
    const loans = new Map<Lendable, ArrayBufferLike[]>();
    for (const queue of this.#hasStarted ? queues : []) {
      const ops = queue.ops.slice(0, MOST_LOANS);
      for (const [i, op] of ops
        .slice(0, ops.findLastIndex((op) => op.lendableBytes >= this.#longBytes) + 1)
        .entries()) {
        const buffers = this.#loans.get(op) ?? buffersOf(op);
        const native = buffers && !op.isDetached && loans.size < MOST_LOANS && queue.nativeOf(op);
        if (!native) break;
        this.#entries.set([native.code, native.link(), i], ENTRY_NUMBERS * loans.size);
        loans.set(op, buffers);
      }
    }
    this.#loans = loans;
    this.#hold();
  }

  /** Returns once the thread has stopped, which takes it a few steps. */
  recall(): void {
    if (this.#isLent) this.#native.recall();
    this.#isLent = false;
  }

  /** Lets go of a call that has ended, together with others that end before the script awaits. */
  forget(op: Lendable): void {
    if (!this.#loans.delete(op)) return;
    const released = Promise.resolve(this.released).then(async () => {
      if (!this.#hold()) this.recall();
      await this.#buffers.released();
      if (this.released === released) this.released = undefined;
    });
    this.released = released;
  }

  #hold(): boolean {
    const isHeld = this.#buffers.hold([...this.#loans.values()].flat());
    if (!isHeld) this.#loans.clear();
    return isHeld;
  }

  #noteTransfer(buffer: ArrayBuffer): void {
    this.recall();
    for (const [op, buffers] of this.#loans) op.isDetached ||= buffers.includes(buffer);
  }
}

function buffersOf({ hostArrays }: Lendable): ArrayBufferLike[] | undefined {
  const buffers = hostArrays?.map(({ buffer }) => buffer).filter(({ byteLength }) => byteLength > 0);
  return buffers?.every(canHold) ? buffers : undefined;
}

function macros(): (readonly [string, number])[] {
  const addresses = FUNCTIONS.split(" ").map((name) => [name, libc.addressOf(name)] as const);
  return [...Object.entries(MACROS), ...addresses];
}
