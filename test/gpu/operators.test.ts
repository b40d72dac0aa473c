// Scans, and the operators and types that NCCL lacks, on GPU buffers.
import { expect, setDefaultTimeout } from "bun:test";
import assert from "node:assert/strict";
import { DeviceGroup } from "bunccl";
import { apart, eachSharing, full, has, onGpus } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { assertSameBits, inputsOf, reduced } from "../support/reference";
import { sweepGroup, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

/** The double compiles a kernel for each type and operator, so there are few. */
const SWEEPS = [
  { names: ["scan"], dtypes: ["int16"], ops: ["min"], lengths: [0, 1, 9, 4099], long: [200_003] },
  { names: ["allReduce", "reduceScatter"], dtypes: ["int16"], ops: ["xor"], lengths: [5], long: [600_001] },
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
