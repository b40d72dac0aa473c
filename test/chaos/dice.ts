import { randomSource } from "../support/reference";

export const upTo = (n) => [...Array(n).keys()];

/** The seeded choices that jobs are made of. */
export function diceOf(seed) {
  const random = randomSource(seed);
  const below = (n) => Math.floor(random() * n);
  return {
    below,
    chance: (p) => random() < p,
    pick: (list) => list[below(list.length)],
    /** From 1 up to `most`, with each power of two as likely as any other. */
    spread: (most) => Math.floor(most ** random()),
    shuffled: (list) =>
      list
        .map((item) => [random(), item])
        .sort(([a], [b]) => a - b)
        .map(([, item]) => item),
  };
}
