// Deep gradient compression, written plainly.
import { randomSource } from "../support/reference";

const KINDS = {
  spread: (random) => (random() - 0.5) * 2 ** Math.floor(40 * random() - 20),
  ties: (random) => Math.floor(5 * random()) - 2,
  zeros: (random) => (random() < 0.002 ? 1 : -0),
  close: (random) => 1 + Math.floor(64 * random()) * 2 ** -23,
  strange: (random) => [Number.NaN, 1 / 0, -1 / 0, 1e-42][Math.floor(400 * random())] ?? random(),
};

export const CASES = [
  { kind: "spread", length: 20_001, density: 0.01, momentum: 0.9, op: "avg" },
  { kind: "ties", length: 5000, density: 0.07, momentum: 0, op: "sum" },
  { kind: "zeros", length: 4097, density: 0.1, momentum: 0.5, op: "sum" },
  { kind: "close", length: 3000, density: 0.3, momentum: 0, op: "avg" },
  { kind: "strange", length: 2000, density: 0.004, momentum: 0.9, op: "avg" },
  { kind: "spread", length: 100, density: 1, momentum: 0.9, op: "sum" },
  { kind: "spread", length: 1, density: 0.001, momentum: 0.9, op: "sum" },
  { kind: "spread", length: 0, density: 0.5, momentum: 0.9, op: "sum" },
];

export function gradientOf({ kind, length }, rank, step) {
  const random = randomSource(1 + 100 * step + rank);
  return Float32Array.from({ length }, () => KINDS[kind](random));
}

/** Returns a function that takes every rank's gradient, and gives the result and the elements that each sent. */
export function compressing({ length, momentum, op }, size) {
  const ranks = Array.from({ length: size }, () => ({ u: new Float32Array(length), v: new Float32Array(length) }));
  const weight = (value) => (Number.isNaN(value) ? 2e300 : Math.min(1e300, Math.abs(value)));
  return (gradients, density) => {
    const count = Math.ceil(Number((density * length).toFixed(9)));
    const sum = new Float32Array(length);
    for (const [rank, { u, v }] of ranks.entries()) {
      for (let i = 0; i < length; i++) {
        u[i] *= Math.fround(momentum);
        u[i] += gradients[rank][i];
        v[i] += u[i];
      }
      for (const i of [...v.keys()].sort((a, b) => weight(v[b]) - weight(v[a]) || a - b).slice(0, count)) {
        sum[i] += v[i];
        u[i] = v[i] = 0;
      }
      for (const i of v.keys()) if (!Number.isFinite(v[i])) u[i] = v[i] = 0;
    }
    return { count, result: sum.map((x) => (Number.isNaN(x) ? Number.NaN : op === "avg" ? x / size : x)) };
  };
}
