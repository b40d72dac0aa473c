import { expect, test } from "bun:test";
import { startThread } from "../../src/host/thread";

test("a thread has finished starting by the time that its owner goes on", () => {
  const word = new Int32Array(new SharedArrayBuffer(4));
  startThread("Bun.sleepSync(50); shared.word[0] = 7; ready();", { word });
  expect(word[0]).toBe(7);
});
