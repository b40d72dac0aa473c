// Scans, and the operators and types that NCCL lacks, on GPU buffers.
import { expect, setDefaultTimeout } from "bun:test";
import { apart, eachSharing, full, has, onGpus } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

/** The double compiles a kernel for each type and operator, so there are few. */
const SWEEPS = [
  { names: ["scan"], dtypes: ["int16"], ops: ["min"], lengths: [0, 1, 9, 4099], long: [200_003] },
  { names: ["allReduce", "reduceScatter"], dtypes: ["int16"], ops: ["xor"], lengths: [5], long: [600_001] },
  {
    names: ["allReduce", "reduce", "reduceScatter", "scan"],
    dtypes: ["uint8"],
    ops: ["defined"],
    lengths: [0, 77],
    long: [1_100_003],
  },
  { names: ["reduce", "scan"], dtypes: ["float8e4m3"], ops: ["prod"], lengths: [1003] },
  { names: ["allReduce"], dtypes: ["float8e5m2"], ops: ["avg"], lengths: [1003] },
];

onGpus("scans and operators", (gpus, isReal) => {
  eachSharing(
    isReal,
    ["ipc", "nccl", "staged"],
    full.test,
  )("run on a Communicator over %s", async (transport) => {
    const script = transport === "nccl" && isReal && !has("two-gpus") ? apart(sweepScript) : sweepScript;
    for (const settings of SWEEPS) {
      const data = { transport, memories: ["gpu"], settings };
      expect(await passJob(3, script, { data, env: gpus(3) })).toContain(`GPU ${transport}`);
    }
  });

  eachSharing(
    isReal,
    ["ipc", "nccl"],
    full.test,
  )("run on a DeviceGroup over %s", async (transport) => {
    const script = async ({ members, transport, sweeps }) => {
      using group = await DeviceGroup.open(members, { transport, timeout: 60_000 });
      for (const settings of sweeps) assert((await sweepGroup(group, { ...settings, exact: false })) > 0);
    };
    const data = { members: isReal ? [0, 0, 0] : [0, 1, 2], transport, sweeps: SWEEPS };
    await passAlone(script, { data, env: gpus(3) });
  });

  const script = async ({ rank, transport }) => {
    using comm = await init({ transport, timeout: 60_000 });
    const x = upload(comm.gpu, new Float32Array(9).fill(rank + 1));
    const lacking = defineOperator({ name: "half", host: (a, b) => a + b });
    assertFails(() => comm.allReduce(x, { op: lacking }), "usage", /"half" has no gpu expression/);
    const op = defineOperator({ name: "broken", gpu: rank === 1 ? "a + oops" : "a + b" });
    const cause =
      transport === "staged"
        ? /"broken" has no host function.*staged/
        : /Rank 1.*"broken" does not compile for float32.*oops/s;
    assertFails(() => comm.allReduce(x, { op }), "usage", cause);
    comm.allReduce(x, { op: defineOperator({ name: "digits", host: (a, b) => 10 * a + b, gpu: "10 * a + b" }) });
    assert.deepEqual(x.read(), new Float32Array(9).fill(12));
    const named = defineOperator({ name: `add ${rank}`, host: (a, b) => a + b, gpu: "a + b" });
    assertFails(() => comm.allReduce(x, { op: named }), "mismatch", /9 × float32 on the GPU, op "add \d"/);
  };
  full.test.each(["ipc", "staged"])("a faulty operator is an error on all ranks over %s", async (transport) => {
    await passJob(2, script, { data: { transport }, env: gpus(1) });
  });

  full.test("a DeviceGroup outlives a faulty operator, and keeps a defined one off its plans", async () => {
    const script = async () => {
      using group = await DeviceGroup.open([0, 0, 0], { algorithm: "planned", timeout: 60_000 });
      const inputs = inputsOf("float32", 70_001, 3);
      const xs = uploadEach(group, inputs);
      for (const [halves, cause] of [
        [{ gpu: "a +" }, /"bad" does not compile for float32/],
        [{ host: Math.max }, /"bad" has no gpu expression/],
      ])
        assertFails(() => group.allReduce(xs, { op: defineOperator({ name: "bad", ...halves }) }), "usage", cause);
      assertFails(() => group.allReduce(xs, { op: "or" }), "usage", /bitwise.*float32/);
      group.allReduce(xs, { op: defineOperator(DEFINITIONS.float) });
      for (const x of xs) assertSameBits(x.read(), reduced("float32", "defined", inputs));
    };
    await passAlone(script, { env: gpus(1) });
  });

  full.test("a scan is replayed from a graph, and takes more than its scratch holds", async () => {
    const script = async () => {
      using group = await DeviceGroup.open([0, 0, 0], { transport: "ipc", timeout: 60_000 });
      for (const length of [7, 4_500_001]) {
        const xs = group.devices.map((device) => device.alloc("int16", length));
        using graph = group.capture(() => group.scan(xs, { op: "min" }));
        for (const seed of [1, 2]) {
          const inputs = inputsOf("int16", length, 3, { seed });
          for (const [rank, x] of xs.entries()) x.write(inputs[rank]);
          graph.launch();
          for (const [rank, x] of xs.entries())
            assertSameBits(x.read(), reduced("int16", "min", inputs.slice(0, rank + 1)));
        }
      }
    };
    await passAlone(script, { env: gpus(1) });
  });
});
