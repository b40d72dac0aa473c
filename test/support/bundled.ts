// A user's program, which bundle.test.ts builds. Its argument says which part of bunccl it uses.
import assert from "node:assert/strict";
import { Device, DeviceGroup, init } from "bunccl";
import { measureGpuMatrix, startTrace } from "bunccl/measure";
import { drawPlan, Planner } from "bunccl/plan";

const part = process.argv[2];
const LENGTH = 100_000;
const filled = (rank) => new Float32Array(LENGTH).fill(rank + 1);

console.log("started");

if (part === "host" || part === "gpu") {
  const sums = [];
  let rank = 0;
  for (const algorithm of ["auto", "planned"] as const) {
    using comm = await init({ algorithm, ...(part === "gpu" && { transport: "ipc" }) });
    rank = comm.rank;
    const x = filled(rank);
    if (part === "host") {
      comm.allReduce(x);
    } else {
      using onGpu = comm.gpu.alloc("float32", LENGTH).write(x);
      comm.allReduce(onGpu);
      onGpu.read(x);
    }
    sums.push(...new Set(x));
  }
  console.log(`${rank}: ${sums.join(" ")}`);
}

if (part === "plan") {
  const planner = await Planner.open("dgx1-v100");
  const plan = planner.plan("all_reduce", { members: [0, 1, 2, 4, 5] });
  console.log(
    `${Math.round(plan.rate)} GB/s, ${(await drawPlan(plan, planner.topology)).includes("<svg") ? "drawn" : "not drawn"}`,
  );
}

if (part === "group") {
  const devices = [0, Device.count() - 1];
  for (const algorithm of ["auto", "planned"] as const) {
    using _trace = startTrace();
    using gpus = await DeviceGroup.open(devices, { algorithm, transport: "ipc" });
    const arrays = gpus.devices.map((device, rank) => device.alloc("float32", LENGTH).write(filled(rank)));
    gpus.allReduce(arrays);
    for (const array of arrays) assert.deepEqual(array.read(), filled(2));
  }
  console.log("sums agree");
  const { pairs } = await measureGpuMatrix();
  assert(pairs.length > 0 && pairs.every(({ bandwidth }) => bandwidth > 0));
  console.log("measured");
}
