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
  const use = (place: Place, s: number): void => {
    if (isSlot(place) && users[place.slot]!.at(-1) !== s) users[place.slot]!.push(s);
  };
  for (const s of order) {
    const step = steps[s]!;
    if (step.kind === "copy") use(step.from, s);
    else for (const place of step.from) use(place, s);
    use(step.to, s);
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
  writer: number | undefined;
  readers: number[];
  /** Another range that starts at the same place. */
  readonly next: Cell | undefined;
}

const newCell = (place: Place, length: number, next: Cell | undefined): Cell => ({
  place,
  length,
  writer: undefined,
  readers: [],
  next,
});

/**
 * Ranges of a phase are the same or apart, so different chunks never meet, except in a slot's ring, which waits.
 * That leaves one chunk to check: two steps that touch a range, one of them writing, must be ordered on its rank.
 */
export function checkRaces(phase: Phase, p: number, order: readonly number[], resolve: Resolve): void {
  const { steps } = phase;
  const slots = phase.slots.map(({ length }, slot): Cell => newCell({ slot }, length, undefined));
  const buffers = new PerBuffer(() => new Map<number, Cell>());
  const cellOf = (named: Place, length: number): Cell => {
    if (isSlot(named)) return slots[named.slot]!;
    const place = resolve(named);
    const cells = buffers.at(place);
    const first = cells.get(place.offset);
    for (let cell = first; cell; cell = cell.next) if (cell.length === length) return cell;
    const cell = newCell(place, length, first);
    cells.set(place.offset, cell);
    return cell;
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
    let isOntoItself = step.kind === "copy";
    for (const place of sourcesOf(step)) {
      const cell = cellOf(place, step.length);
      if (isSlot(place) && cell.writer === undefined) {
        throw fault("race", `${showStep(p, s)} reads slot ${place.slot} before anything has written it`);
      }
      require(cell.writer, s, cell);
      cell.readers.push(s);
      isOntoItself &&= cell === target;
    }
    if (isOntoItself) continue;
    require(target.writer, s, target);
    for (const reader of target.readers) require(reader, s, target);
    target.writer = s;
    target.readers.length = 0;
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
function checkApart(p: number, byOffset: ReadonlyMap<number, Cell>): void {
  let [usedTo, writtenTo] = [0, 0];
  for (const offset of new Float64Array([...byOffset.keys()]).sort()) {
    for (let cell = byOffset.get(offset); cell; cell = cell.next) {
      const { place, length, writer } = cell;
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
