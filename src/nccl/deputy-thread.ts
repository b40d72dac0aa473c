// The thread of a `Deputy`. It loads no library: it is given the addresses of what to call.
import { CFunction, type Pointer, toArrayBuffer } from "bun:ffi";
import { workerData } from "node:worker_threads";
import type { Desk } from "./deputy";

/** Calls come in runs, and waking from a sleep takes longer than one. */
const AWAKE_MS = 0.5;
const WORDS = 9;

type Native = (...words: (number | undefined)[]) => number;

const { pending, calls, schedYield } = workerData as Desk;
const functions = new Map<number, Native>();
// A function ignores the arguments that it does not have.
const bind = (address: number): Native =>
  CFunction({ ptr: address as Pointer, args: Array(WORDS - 1).fill("ptr"), returns: "i32" }) as unknown as Native;
const yieldCpu = CFunction({ ptr: schedYield as Pointer, args: [], returns: "i32" });

for (let [address, words] = [0, new Float64Array(0)]; ; ) {
  for (const end = performance.now() + AWAKE_MS; Atomics.load(pending, 0) === 0; ) {
    if (performance.now() < end) yieldCpu();
    else Atomics.wait(pending, 0, 0);
  }
  const length = WORDS * pending[0]!;
  if (address !== calls[0] || words.length < length) {
    address = calls[0]!;
    words = new Float64Array(toArrayBuffer(address as Pointer, 0, 8 * length));
  }
  for (let at = 0; at < length; at += WORDS) {
    const call = functions.getOrInsertComputed(words[at]!, bind);
    words[at] = call(
      words[at + 1],
      words[at + 2],
      words[at + 3],
      words[at + 4],
      words[at + 5],
      words[at + 6],
      words[at + 7],
      words[at + 8],
    );
  }
  Atomics.store(pending, 0, 0);
}
