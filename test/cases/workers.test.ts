// Ranks on threads other than the main one.
import { expect, setDefaultTimeout, test } from "bun:test";
import { readFileSync } from "node:fs";
import { onGpus } from "../support/needs";
import { freePort, passAlone, ROOT, scriptOf } from "../support/processes";

setDefaultTimeout(120_000);

/** A Worker's script: it checks sums until a peer is lost. */
async function sumsInWorker({ rank, transport, memory }) {
  using comm = await init({ transport, timeout: 30_000 });
  const { from, poisoned, read } = arraysOf(comm, memory);
  const [x, out] = [from(rank, 100_000), poisoned(100_000)];
  const sum = () => {
    comm.allReduce(x, { out });
    return read(out);
  };
  assertSameBits(sum(), int32Sum(x.length, comm.size));
  comm.barrier();
  postMessage("ready");
  const forEver = () => {
    for (;;) sum();
  };
  postMessage(assertFails(forEver, "peer-lost", /Lost rank 1/).ranks);
}

/** One process with a Worker for each rank. Rank 1's is ended in the middle of its calls. */
async function endOneWorker({ script, size, port }) {
  const { Worker } = await import("node:worker_threads");
  const job = { WORLD_SIZE: `${size}`, MASTER_PORT: `${port}`, BUNCCL_RENDEZVOUS: `127.0.0.1:${port}` };
  const workers = Array.from(
    { length: size },
    (_, rank) => new Worker(script, { env: { ...process.env, ...job, RANK: `${rank}` } }),
  );
  await Promise.all(workers.map((worker) => once(worker, "message")));
  const reports = workers.toSpliced(1, 1).map((worker) => once(worker, "message"));
  await workers[1].terminate();
  console.log(JSON.stringify((await Promise.all(reports)).flat()));
}

const lossesAmong = (size, data, env) =>
  passAlone(endOneWorker, { data: { script: scriptOf(sumsInWorker, data), size, port: freePort() }, env });

test("a Worker can be a rank, and one that is ended in a call is named", async () => {
  expect(await lossesAmong(3, { memory: "host" })).toBe("[[1],[1]]\n");
});

onGpus("ranks in Workers", (gpus) => {
  test("each use their own GPU, and one that is ended in a call is named", async () => {
    expect(await lossesAmong(2, { transport: "staged", memory: "gpu" }, gpus(2))).toBe("[[1]]\n");
  });
});

test("no native thread is ever given a JavaScript callback", () => {
  const sources = [...new Bun.Glob("{src,ffi}/**/*.ts").scanSync({ cwd: ROOT, absolute: true })];
  expect(sources.length).toBeGreaterThan(100);
  expect(sources.filter((path) => readFileSync(path, "utf8").includes("JSCallback"))).toEqual([]);
});
