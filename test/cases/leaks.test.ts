// A server may start any number of Workers that use bunccl.
import { expect, setDefaultTimeout, test } from "bun:test";
import { needs } from "../support/needs";
import { freePort, passAlone, scriptOf } from "../support/processes";

setDefaultTimeout(120_000);

async function sums({ lingers }) {
  const comm = await init();
  const x = new Float32Array(10_000).fill(comm.rank + 1);
  comm.allReduce(x);
  comm.close();
  postMessage(x[9999]);
  if (lingers) setInterval(() => {}, 1000);
}

/** Runs a job of Workers for each port, and prints their sums and what more the process holds than after the first. */
async function runWorkers({ script, size, ports, lingers }) {
  const { Worker } = await import("node:worker_threads");
  const held = () => [
    readdirSync("/proc/self/fd").length,
    readFileSync("/proc/self/maps", "utf8").match(/memfd:bunccl|r-xp 0+ 00:00 0 *$/gm)?.length ?? 0,
  ];
  const results = new Set();
  const runRank = async (rank, port) => {
    const job = size > 1 && { RANK: `${rank}`, WORLD_SIZE: `${size}`, BUNCCL_RENDEZVOUS: `127.0.0.1:${port}` };
    const worker = new Worker(script, { env: { ...process.env, ...job } });
    const ended = once(worker, "exit");
    results.add((await once(worker, "message"))[0]);
    await (lingers ? worker.terminate() : ended);
  };
  const counts = [];
  for (const port of ports) {
    await Promise.all(Array.from({ length: size }, (_, rank) => runRank(rank, port)));
    counts.push(held());
  }
  console.log(JSON.stringify({ sums: [...results], growth: counts.at(-1).map((count, i) => count - counts[0][i]) }));
}

needs("full", "Workers that call init() leave no descriptor or mapping", () => {
  test.each([
    ["alone", 1, false, 1],
    ["alone, and are terminated", 1, true, 1],
    ["as the ranks of a job", 2, false, 3],
  ])("when they run %s", async (_, size, lingers, sum) => {
    const data = { script: scriptOf(sums, { lingers }), size, lingers, ports: Array.from({ length: 12 }, freePort) };
    const { sums: results, growth } = JSON.parse(await passAlone(runWorkers, { data }));
    expect(results).toEqual([sum]);
    // The last Workers' threads may still be on their way out.
    expect(Math.max(...growth)).toBeLessThan(6);
  });
});
