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
    return { view, check: () => assertSameBits(collect(), reduced(dtype, op, inputs), `array ${seed} of ${dtype}`) };
  });
  return { arrays: parts.map(({ view }) => view), check: () => parts.forEach(({ check }) => void check()) };
}

function onHost(dtype, length, skew) {
  const whole = new ARRAYS[dtype](length + 2 * GUARD + skew);
  const view = guardedView(whole, length, skew);
  return { view, collect: () => assertGuardsIntact(whole, length, skew) ?? view };
}
