// Reductions of 16-bit floats over NCCL: in float32 by default, and in NCCL's own way with `accumulate: "native"`.
import { expect, setDefaultTimeout, test } from "bun:test";
import { DeviceGroup, init } from "bunccl";
import { doubleEnvironment } from "../support/double";
import { upload, uploadEach } from "../support/gpu";
import { apart, full, needs, onGpus } from "../support/needs";
import { runApart } from "../support/network";
import { expectSuccess, keepGoing, moduleOf, passAlone, passJob } from "../support/processes";
import { assertRejects } from "../support/reference";

setDefaultTimeout(120_000);

const NAMES = ["allReduce", "reduceScatter", "reduce"];
/** Any bits, special values among them, which come out right only in rank order and with one rounding. */
const INEXACT = { names: NAMES, dtypes: ["bfloat16"], ops: ["sum", "avg"], lengths: [1, 9, 48, 4099], exact: false };

const sweepJob = async ({ settings }) => {
  using comm = await init({ transport: "nccl", timeout: 60_000 });
  await sweepCommunicator(comm, "gpu", settings);
};

const inGraph = async () => {
  using comm = await init({ transport: "nccl", timeout: 60_000 });
  const { gpu, rank, size } = comm;
  const [x, part] = [gpu.alloc("bfloat16", 1001 * size), gpu.alloc("bfloat16", 1001)];
  // The first reduction, which connects the ranks, is in the graph.
  using graph = gpu.capture(() => {
    comm.reduceScatter(x, part, { op: "avg" });
    comm.allReduce(x, { op: "avg" });
  });
  for (let seed = 0; seed < 3; seed++) {
    const inputs = inputsOf("bfloat16", x.length, size, { seed });
    x.write(inputs[rank]);
    part.fillBytes(POISON);
    graph.launch();
    const expected = reduced("bfloat16", "avg", inputs);
    assertSameBits(x.read(), expected);
    assertSameBits(part.read(), expected.subarray(1001 * rank, 1001 * (rank + 1)));
  }
};

onGpus("16-bit floats over nccl", (gpus, isReal) => {
  needs(isReal ? "nccl-ranks" : "double", "in a DeviceGroup", () => {
    const pass = (size, body, data) => passAlone(body, { data: { size, ...data }, env: gpus(size) });

    full.test.each([3, 4])("of %i are combined in rank order, at any length and place", (size) =>
      pass(
        size,
        async ({ size, settings }) => {
          const members = Array.from({ length: size }, (_, rank) => rank % Device.count());
          using group = await DeviceGroup.open(members, { transport: "nccl", timeout: 60_000 });
          await sweepGroup(group, settings);
          assertAverages(size, ["bfloat16"], (dtype, inputs) => {
            const xs = uploadEach(group, inputs, dtype);
            group.allReduce(xs, { op: "avg" });
            return xs[1].read();
          });
        },
        { settings: { ...INEXACT, dtypes: [size === 3 ? "bfloat16" : "float16"], long: [200_003, 786_432] } },
      ),
    );

    full.test("take several rounds where they outgrow the scratch", () =>
      pass(
        3,
        async ({ names, isReal }) => {
          const members = [0, 1, 2].map((rank) => rank % Device.count());
          using group = await DeviceGroup.open(members, { transport: "nccl", timeout: 60_000 });
          for (const name of names) {
            const length = name === "reduceScatter" ? 5_700_001 : 17_000_003;
            const lengths = Array(isReal ? 4 : 1).fill(length);
            await sweepGroup(group, { names: [name], dtypes: ["bfloat16"], ops: ["sum"], lengths, exact: false });
          }
        },
        { names: NAMES, isReal },
      ),
    );

    full.test("are rounded at every hop only if asked, in its parts too", () =>
      pass(4, async () => {
        // Whichever rank NCCL starts from, some element has its 2048 there, and loses each 1 that is added to that.
        const sums = (group) => {
          const xs = group.devices.map((gpu, rank) => {
            const input = Float16Array.from({ length: 4096 }, (_, i) => (i % group.size === rank ? 2048 : 1));
            return upload(gpu, input);
          });
          const out = group.devices.map((gpu) => gpu.alloc("float16", 4096).fillBytes(POISON));
          group.allReduce(xs, { out });
          return [...new Set(out[1].read())].sort();
        };
        const members = [0, 1, 2, 3].map((rank) => rank % Device.count());
        for (const accumulate of [undefined, "native"]) {
          using group = await DeviceGroup.open(members, { transport: "nccl", accumulate });
          const [whole, part] = [sums(group), sums(group.split([0, 0, 0, null])[0])];
          if (accumulate) assert.deepEqual([whole[0], part], [2048, [2048, 2050]]);
          else assert.deepEqual([whole, part], [[2052], [2050]]);
        }
      }),
    );
  });

  full.test("in a Communicator are combined in rank order", () =>
    passJob(3, apart(sweepJob), { data: { settings: INEXACT }, env: gpus(3) }),
  );
  full.test("in a Communicator's graph take each launch's data", () => passJob(3, apart(inGraph), { env: gpus(3) }));
});

test("accumulate takes only its two values", async () => {
  await assertRejects(init({ accumulate: "float64" }), "usage", /accumulate.*float32.*native/);
  await assertRejects(DeviceGroup.open([0], { accumulate: "half" }), "usage", /accumulate.*float32, native/);
});

test("ranks that pass different values of accumulate get a mismatch", () =>
  passJob(2, async ({ rank }) => {
    await assertRejects(init({ accumulate: ["float32", "native"][rank] }), "mismatch", /accumulate: "native"/);
  }));

full.needs("double", "16-bit floats over the double's nccl", () => {
  const env = (more?) => doubleEnvironment({ DOUBLE_GPUS: "4", ...more });

  test("take no more bytes on one machine than NCCL's own call, and go by its collectives between machines", async () => {
    const body = async ({ rank }) => {
      const { NcclHandle } = await import("../../src/nccl/handle");

      const bytesOf = (type) => [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][type];
      // What one of four ranks sends in a ring.
      const costs = {
        ncclSend: (_, count, type) => count * bytesOf(type),
        ncclRecv: () => 0,
        ncclAllGather: (_, __, count, type) => 3 * count * bytesOf(type),
        ncclReduceScatter: (_, __, count, type) => 3 * count * bytesOf(type),
        ncclAllReduce: (_, __, count, type) => 1.5 * count * bytesOf(type),
        ncclReduce: (_, __, count, type, ___, to) => (to === rank ? 0 : count * bytesOf(type)),
      };
      let sent = 0;
      beforeCalls(NcclHandle, "call", (name, ...args) => (sent += costs[name](...args)));
      for (const accumulate of ["float32", "native"]) {
        using comm = await init({ transport: "nccl", accumulate, timeout: 60_000 });
        const inputs = inputsOf("bfloat16", 4096, 4, { exact: true });
        const [x, out] = [upload(comm.gpu, inputs[rank], "bfloat16"), comm.gpu.alloc("bfloat16", 4096)];
        const calls = [
          () => comm.allReduce(x, { out }),
          () => comm.reduceScatter(x, out.subarray(0, 1024)),
          () => comm.reduce(x, { out }),
        ];
        const most = calls.map((each) => {
          sent = 0;
          out.fillBytes(POISON);
          each();
          const expected = reduced("bfloat16", "sum", inputs).subarray(0, 1024);
          if (rank === 0) assertSameBits(out.subarray(0, 1024).read(), expected);
          return Math.max(...comm.allGatherValues(sent));
        });
        if (rank === 0) console.log(accumulate, ...most.map(String));
      }
    };
    const sentOn = async (...machines) => (await runApart(machines, body, { env: env() })).map(expectSuccess).join("");
    expect(await sentOn(0, 0, 0, 0)).toBe("float32 12288 6144 8192\nnative 12288 6144 8192\n");
    expect(await sentOn(0, 1, 0, 1)).toBe("float32 24576 12288 16384\nnative 12288 6144 8192\n");
  });

  test.each(["21801", "22203", "22602"])("are right with version %s", (version) =>
    passJob(3, sweepJob, { data: { settings: { ...INEXACT, lengths: [9, 48] } }, env: env({ DOUBLE_NCCL: version }) }),
  );

  test("take no more bytes in all where a DeviceGroup cuts them into fewer slices", () =>
    passAlone(
      async () => {
        const { NcclHandle } = await import("../../src/nccl/handle");

        let sent = 0;
        beforeCalls(NcclHandle, "call", (name, ...args) => {
          sent += { ncclSend: args[1], ncclRecv: 0, ncclAllGather: 3 * args[2] }[name];
        });
        using group = await DeviceGroup.open([0, 1, 2, 3], { transport: "nccl" });
        for (const length of [1001, 200_003, 2 ** 20]) {
          const inputs = inputsOf("bfloat16", length, 4);
          const xs = uploadEach(group, inputs, "bfloat16");
          sent = 0;
          group.allReduce(xs);
          assertSameBits(xs[3].read(), reduced("bfloat16", "sum", inputs));
          assert.equal(sent, 2 * 3 * xs[0].byteLength);
        }
      },
      { env: env() },
    ));

  test("are right in a DeviceGroup's graph", () =>
    passAlone(
      async () => {
        using group = await DeviceGroup.open([0, 1, 2], { transport: "nccl" });
        const xs = group.devices.map((gpu) => gpu.alloc("bfloat16", 1001));
        using graph = group.capture(() => group.allReduce(xs));
        for (let seed = 0; seed < 3; seed++) {
          const inputs = inputsOf("bfloat16", 1001, 3, { seed });
          for (const [rank, x] of xs.entries()) x.write(inputs[rank]);
          graph.launch();
          for (const x of xs) assertSameBits(x.read(), reduced("bfloat16", "sum", inputs));
        }
      },
      { env: env() },
    ));

  test("follow the option that spawn was given", async () => {
    const module = moduleOf((comm) => {
      const x = upload(comm.gpu, Float16Array.of(comm.rank === 2 ? 2048 : 1));
      comm.allReduce(x);
      return x.read()[0];
    });
    const body = async ({ module }) =>
      console.log(String(await spawn(module, { ranks: 3, transport: "nccl", accumulate: "native" })));
    expect(await passAlone(body, { data: { module }, env: env() })).toBe("2048,2048,2048\n");
  });

  test.each([
    ["float32", 2050],
    ["native", 2048],
  ])("let go of their buffers when a rank dies, and a shrunk communicator keeps %s", async (accumulate, sum) => {
    const body = async ({ rank, accumulate }) => {
      using comm = await init({ transport: "nccl", accumulate, timeout: 60_000 });
      const input = new Float16Array(64).fill(rank === 2 ? 2048 : 1);
      const x = upload(comm.gpu, input);
      const fill = slowFill(comm.gpu);
      comm.allReduce(x);
      x.read();
      if (rank === 3) fill(comm.gpu.alloc("int32", 1), 1, 60_000);
      const fail = () => {
        comm.allReduce(x);
        comm.barrier();
        if (rank === 3) killSelf();
        x.read();
      };
      assertFails(fail, "peer-lost", /rank 3/);
      assert(comm.gpu.stream.idle);
      using rest = comm.shrink();
      using part = rest.split(0, rest.rank);
      for (const each of [rest, part]) {
        each.allReduce(x.write(input));
        console.log(String(x.read()[63]));
      }
    };
    const { stdout, stderr } = await keepGoing(4, body, { data: { accumulate }, env: env() });
    expect(stdout, stderr).toBe(`${sum}\n`.repeat(6));
  });
});
