// A Communicator on GPU buffers, with a process for each rank.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { Device, init } from "bunccl";
import { cudaAwareMpi } from "../support/cuda-aware";
import { killSelf } from "../support/faults";
import { slowFill } from "../support/gpu";
import { MPIS } from "../support/mpi";
import { apart, full, has, needs, onGpus } from "../support/needs";
import { expectSuccess, keepGoing, passJob, passMpi, runJob, scriptOf, torchrun } from "../support/processes";
import { assertFails } from "../support/reference";
import { asynchrony, transfers } from "../support/scenarios";
import { BRIEF, FULL, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

onGpus("a Communicator", (gpus, isReal) => {
  // Processes that share a real GPU take turns on it, so over NCCL each call takes milliseconds.
  const most = isReal ? { ...FULL, lengths: [0, 13, 8193] } : BRIEF;
  const some = { ...BRIEF, lengths: [0, 1001], long: [2_500_001] };
  const routes = [
    ["ipc", "sharing a GPU", 1],
    ...(isReal && !has("two-gpus") ? [] : [["ipc", "on GPUs of their own", 3]]),
    ["nccl", "", 3],
    ["staged", "", 3],
  ];

  describe.each(routes)("over %s %s", (transport, _, count) => {
    const size = isReal && (transport === "nccl" || count > 1) ? 2 : 3;
    const script = (body) => (transport === "nccl" && isReal && !has("two-gpus") ? apart(body) : body);
    const pass = (body, data) => passJob(size, script(body), { data: { transport, ...data }, env: gpus(count) });

    full.test("runs every collective, type, operator and length", async () => {
      const settings = { ...(transport === "nccl" && isReal ? BRIEF : most), exact: transport === "nccl" };
      expect(await pass(sweepScript, { memories: ["gpu"], settings })).toContain(`GPU ${transport}`);
    });

    full.test("takes long messages, and memory that it does not own", async () => {
      const settings = { ...some, dtypes: ["int16", "float32"], exact: transport === "nccl" };
      await pass(sweepScript, {
        memories: ["wrapped"],
        settings: { ...settings, names: ["allReduce", "reduceScatter", "gather", "allToAll", "sendRecv"] },
      });
    });

    test("makes transfers", () => pass(transfers, { memory: "gpu", long: isReal ? 16e6 : 2e6 }));
    full.test("makes asynchronous calls", () => pass(asynchrony, { memory: "gpu" }));

    full.test("orders calls after earlier work, and reads and frees after them, on any stream", async () => {
      await pass(async ({ rank, transport }) => {
        using comm = await init({ transport });
        const { gpu, size } = comm;
        const [fill, side] = [slowFill(gpu), gpu.createStream()];
        const [x, y, got] = [1, 2, 3].map(() => gpu.alloc("int32", 5000));
        comm.allReduce(y);
        fill(x, rank + 1, 30 * rank, side);
        comm.allReduce(x, { out: y });
        x.close();
        comm.allReduce(y, { op: "max", stream: side });
        comm.sendRecv(y, (rank + 1) % size, got, (rank + size - 1) % size);
        const pending = comm.async.allReduce(got);
        assert.equal(got.read()[4999], (size * size * (size + 1)) / 2);
        await pending;
        assertFails(() => comm.allReduce(x), "usage", /closed/);
        assertFails(() => comm.allReduce(y, { out: new Int32Array(5000) }), "usage", /out must be a DeviceArray/);
        assertFails(() => comm.allReduce(y, { dtype: "float32" }), "usage", /x holds int32/);
        const closesEarly = () => {
          using doomed = gpu.alloc("int32", 1);
          comm.recv(doomed, (rank + 1) % size);
        };
        assertFails(() => comm.group(closesEarly), "usage", /DeviceArray was used after it was closed/);
        const call = () => comm.allReduce(rank === 0 ? y : new Int32Array(5000)) ?? y.read();
        assertFails(call, "mismatch", /rank 0 called allReduce\(5000 × int32 on the GPU/);
      });
    });

    test.if(transport !== "staged")("names a rank that dies with work on its stream, and the GPU goes on", async () => {
      const body = async ({ rank, transport }) => {
        const comm = await init({ transport });
        const x = comm.gpu.alloc("int32", 100_000);
        const fill = slowFill(comm.gpu);
        comm.allReduce(x);
        x.read();
        if (rank === 1) fill(x, 1, 1000);
        comm.allReduce(x);
        comm.barrier();
        if (rank === 1) killSelf();
        process.on("SIGTERM", () => {});
        const { ranks } = assertFails(() => x.read(), "peer-lost", /Lost rank 1/);
        comm.close();
        using gpu = new Device(0);
        console.log(JSON.stringify([ranks, gpu.alloc("int8", 1).read()[0]]));
      };
      const { stdout, stderr } = await runJob(2, script(body), { data: { transport }, env: gpus(count) });
      expect([stdout, stderr]).toEqual([
        "[[1],0]\n",
        expect.stringMatching(/^bunccl run: rank 1 was killed by SIGKILL(?!.*Error)/s),
      ]);
    });
  });

  full.test.each(["ipc", "nccl"])(
    "over %s notices a death with more work enqueued than CUDA's queue holds",
    async (transport) => {
      const body = async ({ rank, transport }) => {
        const comm = await init({ transport });
        const [x, fill] = [comm.gpu.alloc("int32", 256), slowFill(comm.gpu)];
        comm.allReduce(x);
        comm.barrier();
        if (rank === 1) {
          fill(x, 1, 5000);
          comm.allReduce(x);
          await Bun.sleep(300).then(killSelf);
        }
        // On a busy GPU, the death can come while NCCL still has the call.
        const flood = () => {
          comm.allReduce(x);
          for (let i = 0; i < 5000; i++) x.fillBytes(0);
        };
        console.log(assertFails(flood, "peer-lost", /Lost rank 1/).code);
      };
      // The launcher would give rank 0 only 3 s, and nothing bounds NCCL's abort on a busy GPU.
      const { stdout, stderr } = await keepGoing(2, apart(body), { data: { transport }, env: gpus(1) });
      expect(stdout, stderr).toBe("peer-lost\n");
    },
  );

  full.test("sets no deadline for a kernel of the caller's own, once its collectives have finished", async () => {
    const script = async () => {
      using group = await DeviceGroup.open([0, 0], { timeout: 300 });
      using comm = await init({ transport: "nccl", timeout: 300 });
      const xs = [...group.devices, comm.gpu].map((device) => device.alloc("int32", 4));
      const fills = xs.map(({ device }) => slowFill(device));
      group.allReduce(xs.slice(0, 2));
      comm.allReduce(xs[2]);
      for (const x of xs) x.read();
      for (const i of [0, 2]) {
        fills[i](xs[i], 5, 1500);
        assert.equal(xs[i].read()[0], 5);
      }
    };
    await passJob(1, script, { env: gpus(1) });
  });

  full.test("never uses a mapping of memory that was freed, and gives that memory back, alone on the GPU", async () => {
    const script = async ({ rank, elements }) => {
      useOnly("direct");
      using comm = await init();
      const free = () => comm.gpu.memory().free;
      const before = free();
      for (let seed = 0; seed < 30; seed++) {
        using x = comm.gpu.alloc("int32", elements);
        const part = x.subarray(seed, seed + 1000).write(inputOf("int32", 1000, rank, { seed }));
        comm.allReduce(part);
        assertSameBits(part.read(), int32Sum(1000, 2, seed));
      }
      assert.equal(comm.transports.gpu, "ipc");
      comm.barrier();
      // With no more calls, an event loop that runs is enough.
      await Bun.sleep(1500);
      comm.barrier();
      assert(before - free() < 4 * elements, `${before - free()} bytes are still in use`);
    };
    // On the double, two such arrays do not fit, so each allocation must wait for the peer to unmap the last.
    await passJob(2, script, {
      data: { elements: isReal ? 2 ** 29 : 2 ** 24 },
      env: { ...gpus(1), DOUBLE_MEMORY_MIB: "100" },
    });
  });

  full.test("of one rank takes every transport", async () => {
    for (const transport of ["nccl", "ipc", "staged"]) {
      const data = { transport, memories: ["gpu"], settings: { ...BRIEF, lengths: [5], exact: true } };
      expect(await passJob(1, sweepScript, { data, env: gpus(1) })).toContain(`GPU ${transport}`);
    }
  });

  full.needs("mpi", "under mpirun", () => {
    const brief = { memories: ["gpu"], settings: { ...BRIEF, exact: true } };

    test.each(MPIS.filter(({ abi }) => !isReal || abi === "openmpi"))(
      "of $name, gives MPI no GPU pointer that it cannot take",
      async (mpi) => {
        const env = { ...gpus(2), OMPI_MCA_opal_cuda_support: "0", OMPI_MCA_accelerator: "null" };
        expect(await passMpi(mpi, 2, sweepScript, { data: { ...brief, transport: "mpi" }, env })).toContain(
          "host mpi, GPU staged",
        );
      },
    );

    test.each(["ipc", "nccl"])("runs over %s", async (transport) => {
      const output = await passMpi(MPIS[0], 2, apart(sweepScript), { data: { ...brief, transport }, env: gpus(2) });
      expect(output).toContain(`GPU ${transport}`);
    });

    test("makes staged transfers", () =>
      passMpi(MPIS[0], 2, transfers, { data: { transport: "staged", memory: "gpu", long: 2e6 }, env: gpus(2) }));

    needs(isReal ? "cuda-mpi" : "double", "that is CUDA-aware", () => {
      test("runs every collective, type, operator and length", async () => {
        const [mpi, env] = await cudaAwareMpi(isReal);
        const data = { transport: "mpi", memories: ["gpu"], settings: { ...most, long: [1_300_007] } };
        expect(await passMpi(mpi, 2, sweepScript, { data, env: { ...gpus(2), ...env } })).toContain("GPU mpi");
      });

      test("makes transfers", async () => {
        const [mpi, env] = await cudaAwareMpi(isReal);
        await passMpi(mpi, 2, transfers, {
          data: { transport: "mpi", memory: "gpu", long: 2e6 },
          env: { ...gpus(2), ...env },
        });
      });
    });
  });

  full.needs("torchrun", "under torchrun", () => {
    test("runs over ipc, nccl and staged", async () => {
      const each = `async (settings) => {
        for (const transport of ["ipc", "nccl", "staged"]) await (${apart(sweepScript)})({ ...settings, transport });
      }`;
      const script = scriptOf(each, { memories: ["gpu"], settings: { ...BRIEF, exact: true } });
      const output = expectSuccess(await torchrun(2, [process.execPath, script], { env: gpus(2) }));
      expect(output.match(/GPU \w+/g)).toEqual(["GPU ipc", "GPU nccl", "GPU staged"]);
    });
  });
});
