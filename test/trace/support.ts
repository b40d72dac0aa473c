import { expect } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { CLI, newFolder, run, scriptOf } from "../support/processes";

export const newFile = () => join(newFolder(), "trace.json");

/** Runs a function that gets a `file` to save to: alone, or as a job of `ranks`. */
export async function runTracing(body, { ranks, data, env } = {}) {
  const file = newFile();
  const launcher = ranks ? [...CLI, "run", "-n", String(ranks)] : [process.execPath];
  return { file, ...(await run([...launcher, scriptOf(body, { ...data, file })], { env })) };
}

/** Runs a function under `bunccl run --trace`. */
export async function runTraced(ranks, body, { flags = [], data, env, file = newFile() } = {}) {
  const command = [...CLI, "run", "-n", String(ranks), "--trace", file, ...flags, scriptOf(body, data)];
  return { file, ...(await run(command, { env })) };
}

/** Reads a trace, and holds it to what Perfetto needs. Each event gets its `rank`, its `track` and its `end`. */
export function readTrace(file) {
  const { traceEvents, otherData } = JSON.parse(readFileSync(file, "utf8"));
  const named = traceEvents.filter(({ name, ph }) => ph === "M" && name.endsWith("_name"));
  const names = new Map(named.map(({ pid, tid, args }) => [tid ?? pid, args.name]));
  expect(names.size).toBe(named.length);
  const nanoseconds = (microseconds) => Math.round(microseconds * 1e3);
  const events = traceEvents
    .filter(({ ph }) => ph === "X")
    .map((event) => ({
      ...event,
      rank: Number(/^rank (\d+)/.exec(names.get(event.pid))[1]),
      track: names.get(event.tid).replace(/ \(\d+\)$/, ""),
      end: (nanoseconds(event.ts) + nanoseconds(event.dur)) / 1e3,
    }));
  expect(events.filter(({ ts, dur }) => !(ts >= 0 && dur >= 0))).toEqual([]);
  for (const row of Map.groupBy(events, ({ tid }) => tid).values()) {
    const open = [];
    for (const event of row) {
      while (open.length > 0 && open.at(-1).end <= event.ts) open.pop();
      if (open.length > 0) expect(event).toSatisfy((inner) => isInside(inner, open.at(-1)));
      open.push(event);
    }
  }
  expect(otherData.events).toBe(events.length);
  events.sort((a, b) => a.ts - b.ts);
  const where = (wanted) => events.filter((event) => Bun.deepMatch(wanted, event));
  return { ...otherData, events, where };
}

export const isInside = (inner, outer, slack = 0) => inner.ts >= outer.ts - slack && inner.end <= outer.end + slack;

export const bytesOf = (events) => events.reduce((sum, { args }) => sum + args.bytes, 0);

/** No rank can leave a barrier before the last has come, on clocks that are right to within `slack` microseconds. */
export function expectBarriersToMeet(trace, ranks, count, slack = 0) {
  const barriers = [...Map.groupBy(trace.where({ name: "barrier" }), ({ args }) => args.call).values()];
  expect(barriers.map(({ length }) => length)).toEqual(Array(count).fill(ranks));
  for (const all of barriers)
    expect(Math.max(...all.map(({ ts }) => ts))).toBeLessThanOrEqual(Math.min(...all.map(({ end }) => end)) + slack);
}
