// What the workers written in TypeScript share. The protocol is described in ../contender.ts.
import { connect } from "node:net";
import { createInterface } from "node:readline";

/** Times `iterations` calls on `count` float32 elements. Returns the microseconds per call and the wrong elements. */
type Work = (pattern: string, count: number, iterations: number) => [number, number];

export async function serve(path: string, work: Work): Promise<void> {
  const socket = connect(path);
  socket.write(`${process.pid}\n`);
  for await (const order of createInterface({ input: socket })) {
    const [pattern, bytes, iterations] = order.split(" ");
    socket.write(`${work(pattern!, Number(bytes) / 4, Number(iterations)).join(" ")}\n`);
  }
}

/** Rank r's input ends as r + 1 everywhere, and rank 0 is the root. */
export function countWrong(result: Float32Array, pattern: string, ranks: number): number {
  const expected = pattern === "broadcast" ? 1 : (ranks * (ranks + 1)) / 2;
  let wrong = 0;
  for (let i = 0; i < result.length; i++) if (result[i] !== expected) wrong++;
  return wrong;
}
