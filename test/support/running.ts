// A job that keeps running while a test does something beside it.
import { expect } from "bun:test";
import assert from "node:assert/strict";
import { init } from "../../src/index";
import { assertSameBits, inputOf, inputsOf, POISON, reduced } from "./reference";

/** A script. Each rank prints its pid, and they check sums until rank 0's standard input ends. */
export async function sumsUntilStopped() {
  using comm = await init({ timeout: 60_000 });
  const { rank, size } = comm;
  let isOver = false;
  if (rank === 0) Bun.stdin.text().then(() => (isOver = true));
  const [x, out] = [comm.alloc("int32", 5000), new Int32Array(5000)];
  for (let seed = 0, isLast = false; !isLast; seed++) {
    isLast = comm.broadcastValue(isOver);
    x.set(inputOf("int32", x.length, rank, { seed }));
    comm.allReduce(x, { out: out.fill(POISON) });
    assertSameBits(out, reduced("int32", "sum", inputsOf("int32", x.length, size, { seed })));
    if (seed === 0) console.log(process.pid);
    await Bun.sleep(5);
  }
}

/** The first lines that a process prints. */
export async function readLines(child, count) {
  const reader = child.stdout.getReader();
  let text = "";
  while (text.split("\n").length <= count) {
    const { value, done } = await reader.read();
    if (done) assert.fail(`It ended early: ${await child.stderr.text()}`);
    text += Buffer.from(value);
  }
  reader.releaseLock();
  return text.trim().split("\n");
}

/** Ends the launchers of a job that runs `sumsUntilStopped`, whose sums must all have been right. */
export async function stop(...launchers) {
  await launchers[0].stdin.end();
  for (const each of launchers) expect(await each.exited, await each.stderr.text()).toBe(0);
}
