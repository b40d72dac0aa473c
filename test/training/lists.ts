import { guardedArray } from "../support/gpu";
import {
  ARRAYS,
  assertGuardsIntact,
  assertSameBits,
  GUARD,
  guardedView,
  inputsOf,
  reduced,
} from "../support/reference";

const small = (count) => Array.from({ length: count }, (_, i) => (i * 37) % 101);
const common = [
  { dtype: "float32", op: "sum", lengths: [] },
  { dtype: "int32", op: "sum", lengths: [0, 0] },
  { dtype: "float32", op: "sum", lengths: [9] },
  // More arrays than one launch takes.
  { dtype: "float32", op: "avg", lengths: small(260) },
  { dtype: "uint8", op: "max", lengths: small(30) },
  { dtype: "bfloat16", op: "sum", lengths: small(30) },
];

/** The last of each has arrays that go alone, and more small ones than a bucket holds. */
export const LISTS = {
  host: [...common, { dtype: "float64", op: "sum", lengths: [70_000, ...Array(300).fill(251), 5, 20_000, 1] }],
  gpu: [...common, { dtype: "int32", op: "sum", lengths: [3, 2 ** 20 + 1, ...Array(5).fill(2 ** 20 - 1), 7] }],
};

/** One rank's arrays, each between guards and at its own skew, on the host or on `device`. */
export function listOf({ dtype, op, lengths }, rank, size, device) {
  const parts = lengths.map((length, seed) => {
    const inputs = inputsOf(dtype, length, size, { seed, exact: true });
    const { view, collect } = device ? guardedArray(device, dtype, length, seed % 3) : onHost(dtype, length, seed % 3);
    if (device) view.write(inputs[rank]);
    else view.set(inputs[rank]);
    const expected = (root) => (root === undefined ? reduced(dtype, op, inputs) : inputs[root]);
    return { view, check: (root) => assertSameBits(collect(), expected(root), `array ${seed} of ${dtype}`) };
  });
  return { arrays: parts.map(({ view }) => view), check: (root) => parts.forEach(({ check }) => void check(root)) };
}

/** A tree of several types, whose keys each rank adds in its own order. `check` takes the root of a broadcast, or else expects `max`. */
export function modelOf(rank, size, device) {
  const lists = ["float32", "bfloat16", "int64", "uint8", "float64"].map((dtype, i) =>
    listOf({ dtype, op: "max", lengths: [...small(6), 3 + i, i === 4 ? 40_000 : 3 + i] }, rank, size, device),
  );
  const shuffled = (entries) => Object.fromEntries([...entries.splice(rank), ...entries]);
  const layers = lists[0].arrays.map((_, layer) =>
    shuffled(lists.map(({ arrays }, i) => [`leaf ${i}`, arrays[layer]])),
  );
  const tree = shuffled([
    ["first", layers[0]],
    ["rest", [layers.slice(1, 3), [], layers.slice(3)]],
    ["none", {}],
  ]);
  return { tree, check: (root) => lists.forEach(({ check }) => void check(root)) };
}

function onHost(dtype, length, skew) {
  const whole = new ARRAYS[dtype](length + 2 * GUARD + skew);
  const view = guardedView(whole, length, skew);
  return { view, collect: () => assertGuardsIntact(whole, length, skew) ?? view };
}
