// One rank of bunccl in the user's loop. Its arguments and its output are described in compare.ts.
import { init } from "bunccl";

const [file, effort, sizes, patterns, arrays] = process.argv.slice(2) as [string, string, string, string, string?];
using comm = await init();
const { rank, size } = comm;
const [next, previous] = [(rank + 1) % size, (rank + size - 1) % size];
const newArray = (length: number): Float32Array =>
  arrays === "shared" ? comm.alloc("float32", length) : new Float32Array(length);

/** Each pattern has a loop of its own, as it would in a script. The last call's input is the rank's number plus 1. */
type Loop = (x: Float32Array, out: Float32Array, calls: number) => void | Promise<void>;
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
};

function loopOf(name: string, isAwaited: boolean): Loop {
  const call = `${isAwaited ? "await comm.async" : "comm"}.${CALLS[name]}`;
  const body = `for (let left = calls - 1; left >= 0; left--) { x.fill(${rank + 1} + (left & 7)); ${call}; }`;
  return new Function("comm", `return ${isAwaited ? "async" : ""} (x, out, calls) => { ${body} }`)(comm);
}

/** What a block of the result holds, or nothing if this rank gets none. */
function expected(name: string, block: number): number | undefined {
  if (rank > 0 && (name === "reduce" || name === "gather")) return undefined;
  if (name.includes("reduce")) return (size * (size + 1)) / 2;
  return name === "sendrecv" ? previous + 1 : block + 1;
}

let report = "";
for (const pattern of patterns.split(",")) {
  const name = pattern.replace(/^async_/, "");
  const loop = loopOf(name, name !== pattern);
  for (const bytes of sizes.split(",").map(Number)) {
    const count = bytes / 4;
    const x = newArray(/scatter|alltoall/.test(name) ? count * size : count);
    const out = CALLS[name]!.includes("out") ? newArray(/gather|alltoall/.test(name) ? count * size : count) : x;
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
      if (value !== undefined) for (let i = 0; i < count; i++) if (out[block * count + i] !== value) wrong++;
    }
    report += `${wrong} ${times.join(" ")}\n`;
  }
}
await Bun.write(`${file}.${rank}`, report);
