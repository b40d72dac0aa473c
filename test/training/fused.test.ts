// All-reduce of a list of arrays.
import { describe, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { apart, full, needs, onGpus } from "../support/needs";
import { passAlone, passJob, passMpi } from "../support/processes";

setDefaultTimeout(240_000);

async function sums({ transport, memory, algorithm }) {
  const { listOf, LISTS } = await import("../../test/training/lists");
  using comm = await init({ transport, algorithm });
  for (const [seed, spec] of LISTS[memory].entries()) {
    const list = listOf(spec, comm.rank, comm.size, memory === "gpu" && comm.gpu);
    const options = { op: spec.op, dtype: spec.dtype };
    if (seed % 2) await comm.async.allReduce(list.arrays, options);
    else comm.allReduce(list.arrays, options);
    list.check();
  }
}

async function misuse({ rank, memory }) {
  using parent = await init();
  const { from, read } = arraysOf(parent, memory);
  const [a, b] = [from(rank, 100), from(rank, 7)];
  const floats = memory === "gpu" ? parent.gpu.alloc("float32", 3) : new Float32Array(3);
  assertFails(() => parent.allReduce([a, floats], { op: "xor" }), "usage", /x\[1\]: .* bitwise.*not float32/);
  assertFails(() => parent.allReduce([b, a, a]), "usage", /x\[1\] and x\[2\] overlap/);
  assertFails(() => parent.allReduce([a.subarray(50), b, a.subarray(0, 51)]), "usage", /x\[0\] and x\[2\]/);
  assertFails(() => parent.allReduce([a, b], { out: a }), "usage", /Unknown option "out"/);
  assertFails(() => parent.allReduce([1, 2]), "usage", /typed array/);
  if (memory === "gpu") assertFails(() => parent.allReduce([a, new Int32Array(1)]), "usage", /DeviceArray/);
  assertFails(() => parent.group(() => parent.allReduce([a])), "usage", /Only send, recv/);
  await assertRejects(parent.async.allReduce([a, a]), "usage", /overlap/);
  assertSameBits(read(a), inputOf("int32", 100, rank));

  for (const [lists, message] of [
    [
      [
        [a, b],
        [b, a],
      ],
      /fused allReduce\(2 arrays whose .* hash to.*fused allReduce\(2 arrays/s,
    ],
    [[[a], a], /1 arrays whose.*allReduce\(100 × int32/s],
    [[[], [b]], /0 arrays.*1 arrays/s],
  ]) {
    using comm = parent.split(0);
    comm.allReduce(from(rank, 1));
    assertFails(() => [comm.allReduce(lists[rank]), read(a)], "mismatch", message);
  }
}

describe("on the host", () => {
  const data = { memory: "host" };
  test.each([1, 2, 3])("%d ranks get each array's own result", (size) => passJob(size, sums, { data }));
  full.test("so they do over plans", () => passJob(3, sums, { data: { ...data, algorithm: "planned" } }));
  test("a wrong list is refused, and lists that differ are a mismatch", () => passJob(2, misuse, { data }));
  full.needs("mpi", "over mpi", () => {
    test.each(MPIS)("of $name", (mpi) => passMpi(mpi, 2, sums, { data: { ...data, transport: "mpi" } }));
  });
});

onGpus("a list", (gpus) => {
  const data = { memory: "gpu" };
  full.test.each(["ipc", "nccl", "staged"])("gets each array's own result over %s", (transport) =>
    passJob(2, apart(sums), { data: { ...data, transport }, env: gpus(2) }),
  );
  test("is refused if wrong, and lists that differ are a mismatch", () => passJob(2, misuse, { data, env: gpus(2) }));

  full.test("is refused inside NCCL's own group, which would put off its sum", async () => {
    const script = async () => {
      using comm = await init();
      using gpus = await DeviceGroup.open([0]);
      const [x, y] = [comm.gpu, gpus.devices[0]].map((device) => device.alloc("float32", 4));
      const out = comm.gpu.alloc("float32", 4);
      using program = await comm.compose().reduce(x, out, { from: "all", to: 0 }).compile();
      for (const call of [
        () => comm.allReduce([x]),
        () => comm.sparse().allReduce(x),
        () => gpus.allReduce([[y]]),
        () => program.run(),
        // Between machines, host arrays may go through NCCL.
        () => comm.allReduce(new Float32Array(4)),
        () => comm.sendRecv(x, 1 - comm.rank, out, 1 - comm.rank),
      ]) {
        assertFails(() => group(call), "usage", /for the calls of an NcclCommunicator/);
        call();
      }

      // A wait inside the group would start these there.
      for (const start of [
        () => comm.async.allReduce([x]),
        () => comm.async.sendRecv(x, 1 - comm.rank, out, 1 - comm.rank),
      ]) {
        const pending = start();
        assertFails(() => group(() => {}), "usage", /Await them before group/);
        await pending;
        group(() => {});
      }
    };
    await passJob(2, script, { env: gpus(2) });
  });

  test("comes after earlier work on other streams, and can be replayed in a graph", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "ipc" });
      const [side, fill, add] = [comm.gpu.createStream(), slowFill(comm.gpu), adder(comm.gpu)];
      const arrays = [5, 300, 1].map((length) => comm.gpu.alloc("int32", length));
      const expectAll = (values) =>
        assert.deepEqual(
          arrays.map((x) => [...new Set(x.read())]),
          values.map((v) => [v]),
        );
      for (const [i, x] of arrays.entries()) fill(x, rank + i, 20, side);
      comm.allReduce(arrays);
      expectAll([1, 3, 5]);
      using graph = comm.gpu.capture(() => {
        add(arrays[1], rank);
        comm.allReduce(arrays);
      });
      graph.launch();
      graph.launch();
      expectAll([4, 15, 20]);
    };
    await passJob(2, script, { env: gpus(2) });
  });

  full.test.each(["ipc", "nccl"])("is read in order over %s, though a transfer began beside it", async (transport) => {
    const script = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [side, fill, arena] = [comm.gpu.createStream(), slowFill(comm.gpu), comm.gpu.alloc("int32", 48)];
      const [a, b, c] = [0, 16, 32].map((start) => arena.subarray(start, start + 16));
      // The first round opens the ways, and loads the kernels.
      for (const x of [[a, b], [a, b], a]) {
        fill(arena, rank + 1, 0, side);
        arena.read();
        comm.barrier();
        const arrival = rank === 0 && comm.async.recv(c, 1);
        if (rank === 1) {
          // Rank 0 starts its transfer while it waits in the all-reduce, whose work this rank then holds up.
          Bun.sleepSync(100);
          comm.send(c, 0);
          c.read();
          Bun.sleepSync(50);
          fill(a, 2, 200, side);
        }
        comm.allReduce(x, { stream: side });
        assertAll(a.read(), 3);
        await arrival;
        assertAll(c.read(), 2);
      }
    };
    await passJob(2, apart(script), { data: { transport }, env: gpus(2) });
  });

  full.test("in a DeviceGroup gets each array's own result", async () => {
    const script = async () => {
      const { listOf, LISTS } = await import("../../test/training/lists");
      using members = await DeviceGroup.open([0, 0, 0]);
      for (const spec of LISTS.gpu) {
        const lists = members.devices.map((device, rank) => listOf(spec, rank, 3, device));
        await members.async.allReduce(
          lists.map(({ arrays }) => arrays),
          { op: spec.op },
        );
        for (const list of lists) list.check();
      }
      const [a, b, c] = members.devices.map((device) => device.alloc("int32", 8));
      assertFails(
        () => members.allReduce([[a], [b], [c.subarray(1)]]),
        "usage",
        /x\[0\], which is 8 × int32 on member 0, and 7 × int32 on member 2/,
      );
      assertFails(() => members.allReduce([[a], b, [c]]), "usage", /member 1 needs one too/);
      assertFails(() => members.allReduce([[a], [c], [b]]), "usage", /xs\[1\]\[0\] is on member 2's device/);
      assertFails(
        () =>
          members.allReduce([
            [a, a],
            [b, b],
            [c, c],
          ]),
        "usage",
        /overlap/,
      );
    };
    await passAlone(script, { data, env: gpus(1) });
  });
});

needs("double", "without NVRTC", () => {
  test("a list still goes over NCCL", async () => {
    const script = async ({ rank }) => {
      using comm = await init();
      const { from } = arraysOf(comm, "gpu");
      const arrays = [3, 1000, 17].map((length) => from(rank, length));
      comm.allReduce(arrays);
      for (const x of arrays) assertSameBits(x.read(), int32Sum(x.length, 2));
    };
    await passJob(2, script, { env: doubleEnvironment({ DOUBLE_GPUS: "2", BUNCCL_LIBNVRTC: "/nowhere/libnvrtc.so" }) });
  });
});
