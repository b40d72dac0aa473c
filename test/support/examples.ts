import { expect } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "./processes";

/** The text of each TypeScript block in the README. */
export const README_SNIPPETS = Array.from(
  readFileSync(join(ROOT, "README.md"), "utf8").matchAll(/```ts\n(.*?)```/gs),
  ([, code]) => code,
);

export const lastJson = (output) => JSON.parse(output.trimEnd().split("\n").at(-1));

/** Takes what examples/data-parallel.ts reports. */
export function expectTrained({ initialLoss, loss }) {
  expect(loss).toBeGreaterThan(0);
  expect(loss).toBeLessThan(initialLoss / 5);
}
