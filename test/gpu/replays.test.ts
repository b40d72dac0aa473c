import { setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { DeviceGroup } from "bunccl";
import { adder, slowFill } from "../support/gpu";
import { onGpus } from "../support/needs";
import { passAlone, ROOT } from "../support/processes";
import { assertSameBits, inputsOf, reduced } from "../support/reference";

setDefaultTimeout(240_000);

async function repeating({ root, size }) {
  const { Graph } = await import(`${root}/src/cuda/graph.ts`);
  const { enqueue } = Graph.prototype;
  let replayed = 0;
  Graph.prototype.enqueue = function (stream) {
    replayed++;
    enqueue.call(this, stream);
  };
  using group = await DeviceGroup.open(Array(size).fill(0), { timeout: 20_000 });
  const adders = group.devices.map(adder);
  const late = slowFill(group.devices.at(-1));
  const pad = group.devices.at(-1).alloc("int32", 1);
  // The second round's arrays are likely to have the first's addresses.
  for (const length of [1001, 1001, 1000]) {
    let expected = inputsOf("int32", length, size);
    const xs = group.devices.map((device, rank) => device.alloc("int32", length).write(expected[rank]));
    for (let call = 0; call < 80; call++) {
      const op = call % 2 ? "max" : "sum";
      for (const [rank, add] of adders.entries()) add(xs[rank], rank * call);
      if (call === 75) late(pad, 1, 20);
      group.allReduce(xs, { op });
      const inputs = expected.map((x, rank) => x.map((value) => value + rank * call));
      expected = Array(size).fill(reduced("int32", op, inputs));
    }
    for (const x of xs) assertSameBits(x.read(), expected[0]);
    for (const x of xs) x.close();
  }
  assert(replayed > 0 && replayed % size === 0, `${replayed} launches were replayed`);
}

onGpus("a DeviceGroup's call that keeps coming", (gpus, isReal) => {
  test.each(isReal ? [2, 8, 32] : [3])("is replayed on new data, with %d members", (size) =>
    passAlone(repeating, { data: { root: ROOT, size }, env: gpus(1) }),
  );
});
