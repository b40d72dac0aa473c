// What the tests of planned collectives share.
import assert from "node:assert/strict";
import { fromBfloat16, init, toBfloat16 } from "../../src/index";
import { Pieces } from "../../src/plan/schedule/pieces";
import { sweepCommunicator } from "./sweep";

export const PLANNED = ["allReduce", "reduce", "broadcast", "allGather", "reduceScatter"];

/** A script for `runJob` and its kin: the sweep on a subset, with a check that every helper relayed something. */
export async function sweepSubset({ options, members, subset, memory, settings }) {
  using comm = await init({ timeout: 60_000, ...options });
  let sent: unknown[];
  {
    using part = comm.subset(members, subset);
    if (part.isMember)
      assert((await sweepCommunicator(part, memory, { names: PLANNED, exact: true, ...settings })) > 0);
    else part.serve();
    sent = part.traffic();
  }
  const senders = comm.allGatherValues(sent.length > 0);
  if (comm.rank === 0) console.log(`senders ${[...senders.keys()].filter((rank) => senders[rank])}`);
}

/** The bytes that a schedule puts on each link, for blocks of `count` elements, as "from>to". */
export function plannedTraffic(schedule, count, elementBytes) {
  const pieces = new Pieces(schedule, { count, elementBytes, chunks: 1 });
  const [{ slots, steps }] = schedule.phases;
  const loads = {};
  for (const { from, to, length } of steps.filter(({ kind }) => kind === "copy")) {
    const [source, target] = [from, to].map((place) => slots[place.slot] ?? place);
    const [link, bytes] = [
      `${schedule.gpus[source.rank]}>${schedule.gpus[target.rank]}`,
      pieces.bytes(target.offset, length, 0),
    ];
    if (source.rank !== target.rank && bytes > 0) loads[link] = (loads[link] ?? 0) + bytes;
  }
  return loads;
}

/** What two results of `traffic()` differ by, in the same form. */
export function trafficSince(before, after) {
  const earlier = (link) => before.find(({ from, to }) => from === link.from && to === link.to)?.bytes ?? 0;
  return Object.fromEntries(
    after.map((link) => [`${link.from}>${link.to}`, link.bytes - earlier(link)]).filter(([, bytes]) => bytes > 0),
  );
}

/**
 * Among five ranks or more, each element is 256 on one rank and 1 on four others. bfloat16 has no 257, so only a sum
 * that is rounded once gives 260. `reduce` takes a function from a rank to its input, and returns a result.
 */
export function assertAccumulatesWide(size, length, reduce) {
  const inputOf = (rank) =>
    Uint16Array.from({ length }, (_, i) => toBfloat16([256, 1, 1, 1, 1][(i + rank) % size] ?? 0));
  assert.deepEqual(new Set(Array.from(reduce(inputOf), fromBfloat16)), new Set([260]));
}
