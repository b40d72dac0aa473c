import { setDefaultTimeout } from "bun:test";
import { full, onGpus, onNvidia } from "../support/needs";
import { passAlone } from "../support/processes";

setDefaultTimeout(240_000);

async function calling({ size }) {
  const { KernelGraph } = await import("../../src/cuda/kernel-graph");
  let asGraphs = 0;
  beforeCalls(KernelGraph, "launch", () => asGraphs++);
  using group = await DeviceGroup.open(Array(size).fill(0), { timeout: 20_000 });
  const adders = group.devices.map(adder);
  const late = slowFill(group.devices[0]);
  const pad = group.devices[0].alloc("int32", 1);
  for (const most of [300, 150_000]) {
    const expected = inputsOf("int32", most, size);
    const xs = uploadEach(group, expected);
    // Each call has other views, of another length, and changes what the next one gets.
    const call = (i) => {
      const op = i % 2 ? "max" : "sum";
      for (const [rank, add] of adders.entries()) add(xs[rank].subarray(0, 200), rank * i);
      for (const [rank, x] of expected.entries()) x.set(x.subarray(0, 200).map((value) => value + rank * i));
      group.allReduce(
        xs.map((x) => x.subarray(i, most - 2 * i)),
        { op },
      );
      const parts = expected.map((x) => x.subarray(i, most - 2 * i));
      const result = parts.reduce((a, b) =>
        a.map((value, at) => (op === "sum" ? value + b[at] : Math.max(value, b[at]))),
      );
      for (const part of parts) part.set(result);
    };
    for (let i = 0; i < 40; i++) {
      call(i);
      if (i % 3 === 0) group.synchronize();
    }
    group.synchronize();
    assert(asGraphs >= 10 * size, `${asGraphs} launches were graphs`);
    asGraphs = 0;
    late(pad, 1, 1500);
    const hold = pad.device.createEvent().record();
    for (let i = 40; i < 52; i++) call(i);
    if (!hold.done) assert(asGraphs > 0 && asGraphs <= 4 * size, `${asGraphs} launches were graphs`);
    for (const [rank, x] of xs.entries()) assertSameBits(x.read(), expected[rank]);
    asGraphs = 0;
  }
}

/** Making a graph can wait for the whole GPU. */
async function behindWork() {
  const { Module } = await import("../../src/cuda/module");
  using group = await DeviceGroup.open([0, 0], { timeout: 20_000 });
  const xs = group.devices.map((device) => device.alloc("int32", 100));
  const streams = group.devices.map((device) => device.createStream());
  const late = slowFill(group.devices[0]);
  group.allReduce(xs);
  group.synchronize();
  const pad = group.devices[0].alloc("int32", 1);
  late(pad, 1, 2000);
  const hold = pad.device.createEvent().record();
  beforeCalls(Module, "prepareGraph", () => assert(hold.done, "A graph was made while the GPU was busy."));
  for (let i = 0; i < 40; i++) {
    group.allReduce(xs, { stream: streams });
    for (const stream of streams) stream.synchronize();
  }
}

onGpus("a DeviceGroup's calls", (gpus, isReal) => {
  full.test("do not stop to make a graph while other work runs", () => passAlone(behindWork, { env: gpus(1) }));

  onNvidia(full.test).each(isReal ? [2, 8] : [2])(
    "are launched as graphs only while the GPU keeps up, with %d members",
    (size) => passAlone(calling, { data: { size }, env: gpus(1) }),
  );
});
