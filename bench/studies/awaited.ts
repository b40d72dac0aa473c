// What awaiting a short GPU collective costs, beside making it and waiting with the thread blocked.
//
//   bun bench/studies/awaited.ts
import { Device, DeviceGroup } from "bunccl";
import { markdownTable, median } from "../support";

const [CALLS, TURNS] = [500, 9];

const print = markdownTable(["Members", "Blocking, µs", "Awaited, µs"]);
for (const size of [2, 8]) {
  using gpus = await DeviceGroup.open(Array.from({ length: size }, (_, rank) => rank % Device.count()));
  const xs = gpus.devices.map((device) => device.alloc("float32", 1024));
  const blocking = (): void => {
    gpus.allReduce(xs);
    gpus.synchronize();
  };
  const times: number[][] = [[], []];
  for (let turn = 0; turn < 2 * TURNS; turn++) {
    const start = Bun.nanoseconds();
    if (turn % 2 === 0) for (let i = 0; i < CALLS; i++) blocking();
    else for (let i = 0; i < CALLS; i++) await gpus.async.allReduce(xs);
    times[turn % 2]!.push((Bun.nanoseconds() - start) / 1e3 / CALLS);
  }
  print([String(size), ...times.map((each) => median(each).toFixed(1))]);
}
