// A Communicator whose ranks are threads of one process, so that their kernels run at once even on one GPU.
import { expect, setDefaultTimeout, test } from "bun:test";
import { full, has, onGpus } from "../support/needs";
import { moduleOf, passAlone, ROOT } from "../support/processes";
import { BRIEF, FULL } from "../support/sweep";

setDefaultTimeout(240_000);

/** Runs a function on each thread, and gives what they returned. */
async function onThreads(ranks, body, { env, data, ...options }) {
  const parent = async ({ module, options }) => console.log(JSON.stringify(await spawn(module, options)));
  const settings = { ranks, threads: true, timeout: 60_000, data, ...options };
  return JSON.parse(await passAlone(parent, { data: { module: moduleOf(body), options: settings }, env }));
}

onGpus("threads", (gpus, isReal) => {
  const sweeps = async (comm, { variant, memory = "gpu", settings }) => {
    if (variant) useOnly(variant);
    assert((await sweepCommunicator(comm, memory, settings)) > 0);
    return comm.transports.gpu;
  };
  const brief = { ...BRIEF, ops: ["avg"], dtypes: ["bfloat16"] };

  full.test.each([
    ["auto", 1, { settings: isReal ? FULL : BRIEF }],
    ["auto", 1, { variant: "direct", settings: isReal ? BRIEF : brief }],
    [
      "auto",
      1,
      { memory: "wrapped", settings: { ...brief, long: [3_000_001], names: ["allReduce", "allToAll", "sendRecv"] } },
    ],
    ...(isReal ? [] : [["ipc", 3, { variant: "direct", settings: brief }]]),
    ...(isReal && !has("nccl-ranks") ? [] : [["nccl", 3, { settings: { ...brief, ops: ["sum"], exact: true } }]]),
  ])("run every collective over %s on %d GPUs, %j", async (transport, count, data) => {
    const env = { ...gpus(count), ...(transport === "nccl" && { CUDA_DEVICE_MAX_CONNECTIONS: "32" }) };
    expect(await onThreads(3, sweeps, { transport, data, env })).toEqual(
      Array(3).fill(transport === "auto" ? "ipc" : transport),
    );
  });

  full.test("free memory, load kernels and enqueue work while others are in the middle of a call", async () => {
    const meddles = async (comm, { rounds }) => {
      using row = comm.split(comm.rank % 2);
      const { from } = arraysOf(comm, "gpu");
      const [add, other] = [adder(comm.gpu), from(0, 10)];
      for (let seed = 0; seed < rounds; seed++) {
        const [on, length] = [seed % 3 ? row : comm, seed % 4 ? 1000 : 200_000];
        using x = from(on.rank, length, seed);
        const pending = on.async.allReduce(x);
        if ((seed + comm.rank) % 3 === 0) comm.gpu.alloc("uint8", 33 * 2 ** 20).close();
        if ((seed + comm.rank) % 7 === 0) adder(comm.gpu);
        add(other, 1);
        await pending;
        on.allReduce(x, { op: "max" });
        add(x, 0);
        assertSameBits(x.read(), int32Sum(length, on.size, seed));
      }
      return other.read()[0] - inputOf("int32", 10, 0)[0];
    };
    const rounds = isReal ? 200 : 24;
    // One hardware queue is the worst case.
    const env = { ...gpus(1), CUDA_DEVICE_MAX_CONNECTIONS: "1" };
    expect(await onThreads(4, meddles, { data: { rounds }, timeout: 20_000, env })).toEqual(Array(4).fill(rounds));
  });

  full.test.each(["1", "32"])("pass arrays round rings in every way, with %s hardware queues", async (queues) => {
    const passes = async (comm, { rounds }) => {
      const [{ rank, size, gpu }, pick] = [comm, randomPicker(2)];
      const [stream, all] = [gpu.createStream(), inputOf("uint8", 6_000_000, 0)];
      const [source, sum] = [upload(gpu, all, "uint8"), gpu.alloc("int32", 1000)];
      const checks = [];
      for (let round = 0; round < rounds; round++) {
        const by = pick([1, 2, size - 1]);
        const [to, from] = [(rank + by) % size, (rank + size - by) % size];
        const ranges = [0, 1, 2, 3].map((r) => [
          pick([16, 16, 1]) * (4 * round + r),
          pick([1, 4099, 70_007, 600_005, 5e6]),
        ]);
        const way = ranges.map(() => pick(["plain", "plain", "plain", "awaited", "stream", "late"]))[rank];
        const [sent, [start, length]] = [ranges[rank], ranges[from]];
        const out = gpu.alloc("uint8", length + 1).fillBytes(POISON);
        const args = [source.subarray(sent[0], sent[0] + sent[1]), to, out.subarray(0, length), from];
        const pending = round % 8 === 0 && comm.async.allReduce(sum);
        if (way === "late") Bun.sleepSync(2);
        await (way === "awaited" ? comm.async : comm).sendRecv(...args, way === "stream" ? { stream } : undefined);
        await pending;
        checks.push([out, all.slice(start, start + length + 1).fill(POISON, length)]);
      }
      for (const [out, expected] of checks) assert.equal(Buffer.compare(out.read(), expected), 0);
      return checks.length;
    };
    const [rounds, env] = [isReal ? 120 : 30, { ...gpus(1), CUDA_DEVICE_MAX_CONNECTIONS: queues }];
    expect(await onThreads(4, passes, { data: { rounds }, timeout: 20_000, env })).toEqual(Array(4).fill(rounds));
  });

  (isReal && !has("nccl-ranks") ? test.skip : full.test)(
    "launch nothing while NCCL frees a communicator's memory, alone on the GPU",
    async () => {
      const churns = async (comm) => {
        const { isDestroying } = await import("../../src/nccl/destroy");
        const sum = (on, seed) => {
          const x = arraysOf(comm, "gpu").from(comm.rank, 1000, seed);
          on.allReduce(x);
          assert(!isDestroying());
          for (let i = 0; i < 20; i++) on.allReduce(x, { op: "max" });
          assertSameBits(x.read(), int32Sum(1000, 2, seed));
        };
        for (const seed of [0, 1]) {
          sum(comm, seed);
          using other = comm.split(0);
          sum(other, seed + 2);
        }
        return comm.rank;
      };
      const env = { ...gpus(2), DOUBLE_DESTROY_MS: "200", CUDA_DEVICE_MAX_CONNECTIONS: "32" };
      expect(await onThreads(2, churns, { transport: "nccl", env })).toEqual([0, 1]);
    },
  );

  full.test.each([1000, 1_000_000])("let go of %d elements when one is held up past the deadline", async (length) => {
    const isLate = async (comm, { length }) => {
      using host = comm.split(0);
      const [x, fill] = [arraysOf(comm, "gpu").from(comm.rank, length), slowFill(comm.gpu)];
      comm.allReduce(x);
      x.read();
      host.barrier();
      comm.context.control.watchdog.timeout = 200;
      if (comm.rank === 1) fill(x, 1, 1300);
      const { ranks } = assertFails(() => comm.allReduce(x) ?? x.read(), "timeout", /rank/);
      if (comm.rank === 0) x.write(new Int32Array(length).fill(7));
      if (comm.rank === 1) comm.gpu.synchronize();
      host.barrier();
      return comm.rank === 0 ? [...new Set(x.read())] : ranks.length;
    };
    expect((await onThreads(2, isLate, { data: { length }, env: gpus(1) }))[0]).toEqual([7]);
  });

  test("can free and load after one was terminated in the middle of a launch", async () => {
    const script = async ({ lock }) => {
      const { holdLaunches } = await import(lock);
      const { Worker } = await import("node:worker_threads");
      const launches = `require("node:worker_threads").parentPort.postMessage(require("${lock}").beginLaunch()); for (;;);`;
      const worker = new Worker(launches, { eval: true });
      assert(await new Promise((resolve) => worker.on("message", resolve)));
      assert.equal(holdLaunches(10), undefined);
      await worker.terminate();
      assert(holdLaunches(20_000));
    };
    await passAlone(script, { data: { lock: `${ROOT}/src/cuda/launch-lock.ts` } });
  });

  test("that share a GPU are told that a graph cannot hold their collectives, and go on", async () => {
    const captures = (comm) => {
      const x = upload(comm.gpu, Int32Array.of(comm.rank + 1));
      comm.allReduce(x);
      comm.gpu.synchronize();
      comm.barrier();
      assertFails(() => comm.gpu.capture(() => comm.allReduce(x)), "usage", /Threads that share a GPU.*DeviceGroup/);
      comm.allReduce(x);
      return x.read()[0];
    };
    expect(await onThreads(2, captures, { env: gpus(1) })).toEqual([6, 6]);
  });

  full.test("give back their memory when they have ended, in any order, alone on the GPU", async () => {
    const sums = async (comm) => {
      const x = comm.gpu.alloc("int32", 2 ** 22);
      comm.allReduce(x);
      comm.sendRecv(x.subarray(0, 9), 1 - comm.rank, x.subarray(9, 18), 1 - comm.rank);
      x.read();
      await Bun.sleep(100 * comm.rank);
    };
    const parent = async ({ module }) => {
      using observer = new Device(0);
      const frees = [];
      for (let i = 0; i < 5; i++) {
        await spawn(module, { ranks: 2, threads: true });
        frees.push(observer.memory().free);
      }
      assert(frees[0] - frees[4] < 8 * 2 ** 20, `${frees}`);
    };
    await passAlone(parent, { data: { module: moduleOf(sums) }, env: gpus(1) });
  });
});
