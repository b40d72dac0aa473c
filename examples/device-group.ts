// bun examples/device-group.ts
// Each GPU fills an array with a kernel of our own, and the group averages them. One GPU stands in for two.
import { Device, DeviceGroup } from "bunccl";

const LENGTH = 1 << 20;
const SOURCE = `
  __global__ void fill(float* x, float value, int length) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < length) x[i] = value;
  }`;

using gpus = await DeviceGroup.open([0, Device.count() > 1 ? 1 : 0]);

const xs = gpus.devices.map((device, rank) => {
  const x = device.alloc("float32", LENGTH);
  const fill = device.compile(SOURCE, "fill", ["float32*", "float32", "int32"]);
  fill.launch({ grid: LENGTH / 256, block: 256 }, x, rank + 1, LENGTH);
  return x;
});
gpus.allReduce(xs, { op: "avg" });

console.log(`average ${xs[0]!.read()[0]}`);
