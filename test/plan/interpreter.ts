// Runs a schedule on numbers, by the letter of docs/formats.md and in a random order. It shares nothing with the
// verifier. Sends block until their receive, channels have no tags, and slots are real rings.
import { Pieces } from "bunccl/plan";

export function randomFrom(seed) {
  let state = (Math.abs(seed) % 2147483646) + 1;
  return (below) => {
    state = (state * 48271) % 2147483647;
    return state % below;
  };
}

const ELEMENT_BYTES = 64;
const valueAt = (rank, index) => (rank + 1) ** 3 * 1000 + index;

/** Returns each member's buffers. Reductions are averages, which also shows where the division happens. */
export function interpret(schedule, { count, chunks, seed, inPlace = false }) {
  const { members, goal } = schedule;
  const pieces = new Pieces(schedule, { count, elementBytes: ELEMENT_BYTES, chunks });
  const memory = Array.from({ length: members }, (_, rank) => {
    const buffers = Object.fromEntries(
      schedule.buffers.map(({ name, length }) => [name, new Float64Array(pieces.elementAt(length)).fill(-1)]),
    );
    const [inner, outer] = goal.collective === "reduce_scatter" ? ["output", "input"] : ["input", "output"];
    const start = buffers[inner].length < buffers[outer].length ? rank * count : 0;
    if (inPlace) buffers[inner] = buffers[outer].subarray(start, start + buffers[inner].length);
    for (const i of buffers.input.keys()) buffers.input[i] = valueAt(rank, i);
    return buffers;
  });
  const random = randomFrom(seed);
  for (const phase of schedule.phases) runPhase(phase, memory, pieces, chunks, random);
  return memory;
}

function runPhase({ slots, steps }, memory, pieces, chunks, random) {
  const rings = slots.map(({ offset, length, depth }) =>
    Array.from({ length: depth }, () =>
      new Float64Array(pieces.bytes(offset, length, 0) / ELEMENT_BYTES).fill(Number.NaN),
    ),
  );
  const rankOf = (place) => place.rank ?? slots[place.slot].rank;
  const view = (place, length, chunk) => {
    const offset = place.offset ?? slots[place.slot].offset;
    const [start, end] = [pieces.start(offset, length, chunk), pieces.start(offset, length, chunk + 1)];
    if ("slot" in place) return rings[place.slot][chunk % slots[place.slot].depth].subarray(0, end - start);
    return memory[place.rank][place.buffer].subarray(start, end);
  };
  const usesSlot = (step, slot) => [step.to, step.from].flat().some((place) => place.slot === slot);
  const tasks = steps.map((step, index) =>
    Array.from({ length: chunks }, (_, chunk) => ({ step, index, chunk, waits: [], done: false })),
  );
  const lastOnChannel = new Map();
  for (const task of tasks
    .flat()
    .sort((a, b) => a.step.stage + a.chunk - b.step.stage - b.chunk || a.index - b.index)) {
    const { step, chunk, waits } = task;
    waits.push(...step.after.map((other) => tasks[other][chunk]));
    const earlier = "slot" in step.to ? chunk - slots[step.to.slot].depth : -1;
    if (earlier >= 0)
      waits.push(...tasks.filter(([{ step: other }]) => usesSlot(other, step.to.slot)).map((all) => all[earlier]));
    if (step.kind === "reduce" || rankOf(step.from) === rankOf(step.to)) continue;
    const channel = `${rankOf(step.from)} ${rankOf(step.to)}`;
    if (lastOnChannel.has(channel)) waits.push(lastOnChannel.get(channel));
    lastOnChannel.set(channel, task);
  }
  for (let left = tasks.flat(); left.length > 0; left = left.filter(({ done }) => !done)) {
    const ready = left.filter(({ waits }) => waits.every(({ done }) => done));
    if (ready.length === 0) throw new Error("deadlock");
    const task = ready[random(ready.length)];
    const { from, to, length, completes = 1 } = task.step;
    const sources = [from].flat().map((place) => view(place, length, task.chunk));
    view(to, length, task.chunk).set(
      sources[0].map((_, i) => sources.reduce((sum, source) => sum + source[i], 0) / completes),
    );
    task.done = true;
  }
}

/** Whether a standard collective gave what its definition says, and left the rest alone. */
export function runsRight(schedule, options) {
  const { members, goal } = schedule;
  const { count, inPlace } = options;
  const mean = (index) =>
    Array.from({ length: members }, (_, rank) => valueAt(rank, index)).reduce((a, b) => a + b) / members;
  const wanted = {
    broadcast: (_, i) => valueAt(goal.root, i),
    reduce: (rank, i) => (rank === goal.root ? mean(i) : inPlace ? valueAt(rank, i) : -1),
    all_gather: (_, i) => valueAt(Math.floor(i / count), i % count),
    reduce_scatter: (rank, i) => mean(rank * count + i),
    all_reduce: (_, i) => mean(i),
  }[goal.collective];
  return interpret(schedule, options).every(
    ({ input, output }, rank) =>
      output.every((value, i) => value === wanted(rank, i)) &&
      (inPlace || input.every((value, i) => value === valueAt(rank, i))),
  );
}
