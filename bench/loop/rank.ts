// One rank of bunccl in the user's loop. Its arguments and its output are described in compare.ts.
import { init } from "bunccl";

const [file, effort, sizes, patterns, arrays] = process.argv.slice(2) as [string, string, string, string, string?];
using comm = await init();
const { rank, size } = comm;
const [next, previous] = [(rank + 1) % size, (rank + size - 1) % size];

type Numbers = Float32Array | Int32Array;
const BITWISE: Record<string, (a: number, b: number) => number> = {
  and: (a, b) => a & b,
  or: (a, b) => a | b,
  xor: (a, b) => a ^ b,
};

function newArray(name: string, length: number): Numbers {
  if (arrays === "shared") return comm.alloc(name in BITWISE ? "int32" : "float32", length);
  return name in BITWISE ? new Int32Array(length) : new Float32Array(length);
}

/** Each pattern has a loop of its own, as it would in a script. The last call's input is the rank's number plus 1. */
type Loop = (x: Numbers, out: Numbers, calls: number) => void | Promise<void>;
const CALLS: Record<string, string> = {
  all_reduce: "allReduce(x)",
  broadcast: "broadcast(x)",
  reduce: "reduce(x)",
  all_gather: "allGather(x, out)",
  reduce_scatter: "reduceScatter(x, out)",
  alltoall: "allToAll(x, out)",
  gather: "gather(x, out)",
  scatter: "scatter(x, out)",
  sendrecv: `sendRecv(x, ${next}, out, ${previous})`,
  scan: "scan(x)",
  exclusive_scan: "scan(x, { exclusive: true })",
  and: 'allReduce(x, { op: "and" })',
  or: 'allReduce(x, { op: "or" })',
  xor: 'allReduce(x, { op: "xor" })',
};

function loopOf(name: string, isAwaited: boolean): Loop {
  const call = `${isAwaited ? "await comm.async" : "comm"}.${CALLS[name]}`;
  const body = `for (let left = calls - 1; left >= 0; left--) { x.fill(${rank + 1} + (left & 7)); ${call}; }`;
  return new Function("comm", `return ${isAwaited ? "async" : ""} (x, out, calls) => { ${body} }`)(comm);
}

/** What a block of the result holds, or nothing if this rank gets none. */
function expected(name: string, block: number): number | undefined {
  if (rank > 0 && (name === "reduce" || name === "gather")) return undefined;
  if (name in BITWISE) return Array.from({ length: size }, (_, each) => each + 1).reduce(BITWISE[name]!);
  if (name.includes("scan")) return ((rank + 1) * (name === "scan" ? rank + 2 : rank)) / 2;
  if (name.includes("reduce")) return (size * (size + 1)) / 2;
  return name === "sendrecv" ? previous + 1 : block + 1;
}

/** As part of the script's body, this loop would have the JIT compile all of that, while later passes are timed. */
function countOthers(block: Numbers, value: number): number {
  let others = 0;
  for (let i = 0; i < block.length; i++) if (block[i] !== value) others++;
  return others;
}

let report = "";
for (const pattern of patterns.split(",")) {
  const name = pattern.replace(/^async_/, "");
  const loop = loopOf(name, name !== pattern);
  for (const bytes of sizes.split(",").map(Number)) {
    const count = bytes / 4;
    const x = newArray(name, /scatter|alltoall/.test(name) ? count * size : count);
    const out = CALLS[name]!.includes("out") ? newArray(name, /gather|alltoall/.test(name) ? count * size : count) : x;
    const calls = 2 + Math.floor(Number(effort) / (4096 + (bytes * size) / 2));
    const times: number[] = [];
    for (let pass = 0; pass < 5; pass++) {
      comm.barrier();
      const start = Bun.nanoseconds();
      const pending = loop(x, out, calls);
      if (pending) await pending;
      times.push((Bun.nanoseconds() - start) / 1e3 / calls);
    }
    let wrong = 0;
    for (let block = 0; block * count < out.length; block++) {
      const value = expected(name, block);
      if (value !== undefined) wrong += countOthers(out.subarray(block * count, (block + 1) * count), value);
    }
    report += `${wrong} ${times.join(" ")}\n`;
  }
}
await Bun.write(`${file}.${rank}`, report);
