import { describe, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { apart, full, needs, onGpus } from "../support/needs";
import { passJob, passMpi } from "../support/processes";

setDefaultTimeout(240_000);

async function equalsReference({ transport, memory, isReal }) {
  const { CASES, compressing, gradientOf } = await import("../../test/training/reference");
  using comm = await init({ transport });
  const { rank, size } = comm;
  // Enough for every block of a real GPU to take several turns.
  const large = isReal
    ? [
        { ...CASES[0], length: 700_001 },
        { ...CASES[1], length: 600_000 },
      ]
    : [];
  for (const each of [...CASES, ...large]) {
    const { length, momentum, op } = each;
    using sparse = comm.sparse({ density: each.density, momentum });
    const reference = compressing(each, size);
    const x = memory === "gpu" ? comm.gpu.alloc("float32", length) : new Float32Array(length);
    let entries = 0;
    for (let step = 0; step < (length > 1e5 ? 2 : 5); step++) {
      const gradients = Array.from({ length: size }, (_, r) => gradientOf(each, r, step));
      const density = step === 2 ? Math.min(1, 3 * each.density) : undefined;
      x[memory === "gpu" ? "write" : "set"](gradients[rank]);
      await (step % 2 ? sparse.async : sparse).allReduce(x, { op, density });
      const { result, count } = reference(gradients, density ?? each.density);
      assertSameBits(memory === "gpu" ? x.read() : x, result, `step ${step} of ${JSON.stringify(each)}`);
      entries += count;
    }
    assert.equal(sparse.bytesSent, 8 * entries * (size - 1));
  }
}

describe("on the host", () => {
  const data = { memory: "host" };
  test.each([1, 2, 3])("%d ranks get the reference's bits", (size) => passJob(size, equalsReference, { data }));
  full.needs("mpi", "over mpi", () => {
    test.each(MPIS)("of $name", (mpi) => passMpi(mpi, 2, equalsReference, { data: { ...data, transport: "mpi" } }));
  });

  test("an overflow shows in its own call, and in no later one", () =>
    passJob(2, async ({ rank }) => {
      using comm = await init();
      using sparse = comm.sparse({ momentum: 0.9 });
      const finite = [0, 1, 2].map((step) => {
        const x = new Float32Array(1000).fill(step === 1 && rank === 1 ? 1 / 0 : rank + 1);
        sparse.allReduce(x);
        return x.every(Number.isFinite);
      });
      assert.deepEqual(finite, [true, false, true]);
    }));

  test("at 1%, two ranks hand their transport under 3% of the dense bytes", async () => {
    const script = async ({ rank }) => {
      const { ShmTransport } = await import("../../src/transport/shm/collectives");
      let sent = 0;
      beforeCalls(ShmTransport, "start", (call) => (sent += call.bytesBetween(rank, 1 - rank)));
      using comm = await init();
      const x = Float32Array.from({ length: 100_000 }, (_, i) => Math.sin(i + rank));
      using sparse = comm.sparse({ density: 0.01 });
      sparse.allReduce(x);
      assert.deepEqual([sent, sparse.bytesSent], [0.02 * x.byteLength, 0.02 * x.byteLength]);
    };
    await passJob(2, script, { data });
  });

  test("misuse is refused and changes nothing, and ranks that differ get a mismatch", async () => {
    await passJob(2, async ({ rank }) => {
      using parent = await init();
      for (const density of [0, 1.5, Number.NaN, "1%"])
        assertFails(() => parent.sparse({ density }), "usage", /density must/);
      for (const momentum of [1, -0.1, null]) assertFails(() => parent.sparse({ momentum }), "usage", /momentum must/);
      assertFails(() => parent.sparse({ sparsity: 0.99 }), "usage", /Unknown option "sparsity"/);
      const sparse = parent.sparse({ density: 0.5 });
      assertFails(() => sparse.allReduce(new Float64Array(2)), "usage", /float32, not float64/);
      assertFails(() => sparse.allReduce(new Float32Array(2), { op: "max" }), "usage", /"sum" or "avg"/);
      const x = Float32Array.of(1, 4 + rank);
      sparse.allReduce(x);
      assertFails(() => sparse.allReduce(new Float32Array(3)), "usage", /residual of 2 elements on the host/);
      assert.deepEqual([...x], [0, 9]);
      sparse.allReduce(x.fill(0));
      assert.deepEqual([...x], [2, 0]);
      sparse.close();
      assertFails(() => sparse.allReduce(x), "usage", /after it was closed/);

      for (const [length, density, message] of [
        [100 + rank, 0.001, /sparse allReduce\(100 × float32.*sparse allReduce\(101 × float32/s],
        [100, [0.1, 0.2][rank], /sparse allReduce\(\) at a density that sends 10 elements.*sends 20 elements/s],
      ]) {
        using comm = parent.split(0);
        assertFails(() => comm.sparse({ density }).allReduce(new Float32Array(length)), "mismatch", message);
      }
    });
  });
});

onGpus("a sparse all-reduce", (gpus, isReal) => {
  const data = { memory: "gpu" };
  full.test.each([
    ["ipc", 3],
    ["nccl", 2],
    ["staged", 2],
  ])("gets the reference's bits over %s", (transport, size) =>
    passJob(size, apart(equalsReference), {
      data: { ...data, transport, isReal: isReal && size === 3 },
      env: gpus(size),
    }),
  );

  full.test("keeps its residual from one launch of a graph to the next", async () => {
    const script = async ({ rank }) => {
      const { CASES, compressing, gradientOf } = await import("../../test/training/reference");
      const { length, density, momentum, op } = CASES[0];
      using comm = await init({ transport: "ipc" });
      const [x, sparse] = [comm.gpu.alloc("float32", length), comm.sparse({ density, momentum })];
      const [reference, stream] = [compressing(CASES[0], 2), comm.gpu.createStream()];
      assertFails(() => comm.gpu.capture(() => sparse.allReduce(x)), "usage", /first call of a sparse all-reduce/);
      sparse.allReduce(x);
      using graph = comm.gpu.capture(() => sparse.allReduce(x, { op, stream }));
      for (let step = 0; step < 3; step++) {
        const gradients = [0, 1].map((r) => gradientOf(CASES[0], r, step));
        x.write(gradients[rank]);
        graph.launch();
        assertSameBits(x.read(), reference(gradients, density).result);
      }
      assertFails(() => sparse.allReduce(new Float32Array(length)), "usage", /on the GPU/);
    };
    await passJob(2, script, { data, env: gpus(2) });
  });
});

needs("double", "with no way between the GPUs", () => {
  test("the gradient is left as it was", async () => {
    const script = async () => {
      using comm = await init({ transport: "nccl" });
      const x = upload(comm.gpu, Float32Array.of(1, 2, 3));
      assertFails(() => comm.sparse().allReduce(x), "unavailable", /NCCL/);
      assert.deepEqual([...x.read()], [1, 2, 3]);
    };
    await passJob(2, script, { env: doubleEnvironment({ DOUBLE_GPUS: "2", BUNCCL_LIBNCCL: "/nowhere/libnccl.so" }) });
  });
});
