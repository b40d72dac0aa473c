// Proofs about time, for every number of chunks at once.
import {
  type BufferPlace,
  isMessage,
  isSlot,
  type Phase,
  type Place,
  receiverOf,
  senderOf,
  siteOf,
  sourcesOf,
} from "./format";
import { fault, showPlace, showStep } from "./shape";
import { PerBuffer } from "./symbolic";

/** Where a buffer's range really is, when buffers share memory. */
export type Resolve = (place: BufferPlace) => BufferPlace;

/** The steps that touch each slot, in order. */
export function slotUsers({ slots, steps }: Phase, order: readonly number[]): number[][] {
  const users = slots.map((): number[] => []);
  for (const s of order) {
    for (const place of [...sourcesOf(steps[s]!), steps[s]!.to]) {
      if (isSlot(place) && users[place.slot]!.at(-1) !== s) users[place.slot]!.push(s);
    }
  }
  return users;
}

/**
 * Rounds put all chunks of all steps in one order, and channels carry their messages in that order. If every wait
 * is for something earlier, the earliest unfinished step can always run, even when a send blocks until its receive.
 */
export function checkProgress(phase: Phase, p: number, order: readonly number[]): void {
  const { steps, slots } = phase;
  // The messages of a round may be issued as one group, so none of them comes before another.
  const precedes = (a: number, b: number, chunksLater: number): boolean => {
    const rounds = steps[b]!.stage + chunksLater - steps[a]!.stage;
    return rounds > 0 || (rounds === 0 && !isMessage(phase, steps[b]!) && (isMessage(phase, steps[a]!) || a < b));
  };
  for (const [s, { after }] of steps.entries()) {
    const late = after.find((other) => !precedes(other, s, 0));
    if (late !== undefined)
      throw fault("deadlock", `${showStep(p, s)} waits for step ${late}, which does not come before it`);
  }
  for (const [slot, users] of slotUsers(phase, order).entries()) {
    const { depth } = slots[slot]!;
    const late = users.find((user) => !precedes(user, users[0]!, depth));
    if (late === undefined) continue;
    throw fault(
      "deadlock",
      `slot ${slot} has room for ${depth} chunks, so ${showStep(p, users[0]!)} would wait for step ${late}, which does not come before it`,
    );
  }
}

/** One range of one rank, and the steps that touched it last. */
interface Cell {
  readonly place: Place;
  readonly length: number;
  writer?: number;
  readers: number[];
}

/**
 * Ranges of a phase are the same or apart, so different chunks never meet, except in a slot's ring, which waits.
 * That leaves one chunk to check: two steps that touch a range, one of them writing, must be ordered on its rank.
 */
export function checkRaces(phase: Phase, p: number, order: readonly number[], resolve: Resolve): void {
  const { steps } = phase;
  const slots = phase.slots.map(({ length }, slot): Cell => ({ place: { slot }, length, readers: [] }));
  const buffers = new PerBuffer(() => new Map<number, Cell[]>());
  const cellOf = (named: Place, length: number): Cell => {
    if (isSlot(named)) return slots[named.slot]!;
    const place = resolve(named);
    const cells = buffers.at(place).getOrInsert(place.offset, []);
    return cells.find((cell) => cell.length === length) ?? cells[cells.push({ place, length, readers: [] }) - 1]!;
  };
  const require = (earlier: number | undefined, later: number, { place }: Cell): void => {
    if (earlier === undefined || earlier === later || waitsFor(phase, later, earlier, siteOf(phase, place).rank))
      return;
    throw fault(
      "race",
      `${showStep(p, later)} does not wait for step ${earlier}, and one writes ${showPlace(place)} while the other uses it`,
    );
  };
  for (const s of order) {
    const step = steps[s]!;
    const target = cellOf(step.to, step.length);
    for (const place of sourcesOf(step)) {
      const cell = cellOf(place, step.length);
      if (isSlot(place) && cell.writer === undefined) {
        throw fault("race", `${showStep(p, s)} reads slot ${place.slot} before anything has written it`);
      }
      require(cell.writer, s, cell);
      cell.readers.push(s);
    }
    if (step.kind === "copy" && cellOf(step.from, step.length) === target) continue;
    for (const earlier of [target.writer, ...target.readers]) require(earlier, s, target);
    [target.writer, target.readers] = [s, []];
  }
  for (const byOffset of buffers.all) checkApart(p, byOffset);
}

/** Only steps that `rank` takes part in count: that a message arrived does not show that its sender has let go. */
function waitsFor(phase: Phase, later: number, earlier: number, rank: number): boolean {
  if (phase.steps[later]!.after.includes(earlier)) return true;
  const reached = new Set([later]);
  for (const s of reached) {
    for (const other of phase.steps[s]!.after) {
      const step = phase.steps[other]!;
      if (other === earlier) return true;
      if (senderOf(phase, step) === rank || receiverOf(phase, step) === rank) reached.add(other);
    }
  }
  return false;
}

/** Ranges that are only read may overlap as they like. */
function checkApart(p: number, byOffset: ReadonlyMap<number, readonly Cell[]>): void {
  let [usedTo, writtenTo] = [0, 0];
  for (const offset of Float64Array.from(byOffset.keys()).sort()) {
    for (const { place, length, writer } of byOffset.get(offset)!) {
      if (offset < (writer === undefined ? writtenTo : usedTo)) {
        throw fault(
          "race",
          `two ranges of phase ${p} overlap in part at ${showPlace(place)}, so their chunks differ; cut them alike, or start a new phase`,
        );
      }
      usedTo = Math.max(usedTo, offset + length);
      if (writer !== undefined) writtenTo = offset + length;
    }
  }
}
