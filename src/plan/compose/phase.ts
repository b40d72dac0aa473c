// Builds one phase, step by step. What a step waits for follows from the ranges that it reads and writes.
import type { OpName } from "../../core/operator";
import { isSlot, type Phase, type Place, type Slot, type Step } from "../schedule/format";
import { PerBuffer } from "../schedule/symbolic";
import { memoryOf } from "./overlaps";

/** A range on one rank, and the steps that have touched it since it was last written. */
interface Cell {
  writer: number;
  readers: number[];
}

type Growing = { -readonly [Key in keyof Slot]: Slot[Key] };

/** Any two ranges that it is given, if one is written, must be the same or apart. */
export class PhaseBuilder {
  readonly #steps: Step[] = [];
  readonly #slots: Growing[] = [];
  readonly #slotCells: Cell[] = [];
  /** The stage in which each slot is first written. */
  readonly #firstStages: number[] = [];
  readonly #cells = new PerBuffer(() => new Map<number, Cell>());
  readonly #inPlace: boolean;

  constructor(inPlace: boolean) {
    this.#inPlace = inPlace;
  }

  get phase(): Phase {
    return { slots: this.#slots, steps: this.#steps };
  }

  slot(rank: number, length: number): Place {
    this.#slotCells.push({ writer: -1, readers: [] });
    this.#firstStages.push(-1);
    return { slot: this.#slots.push({ rank, offset: 0, length, depth: 1 }) - 1 };
  }

  /** `transport` is for a message, and may be "auto". */
  copy(from: Place, to: Place, length: number, transport?: string): void {
    const { stage, after } = this.#order([from], to, transport !== undefined);
    const isNamed = transport !== undefined && transport !== "auto";
    this.#steps.push(
      isNamed
        ? { kind: "copy", from, to, length, stage, after, transport }
        : { kind: "copy", from, to, length, stage, after },
    );
  }

  reduce(from: readonly Place[], to: Place, length: number, op: OpName, completes: number | undefined): void {
    const { stage, after } = this.#order(from, to, false);
    const step = { kind: "reduce", from, to, length, stage, after, op } as const;
    this.#steps.push(completes === undefined ? step : { ...step, completes });
  }

  /** The next step goes in the earliest round that its waits allow. */
  #order(from: readonly Place[], to: Place, isMessage: boolean): { stage: number; after: number[] } {
    const next = this.#steps.length;
    const after: number[] = [];
    let stage = 0;
    const waitFor = (step: number): void => {
      if (step < 0 || step === next || after.includes(step)) return;
      after.push(step);
      stage = Math.max(stage, this.#steps[step]!.stage + Number(isMessage));
    };
    for (const place of from) {
      const cell = this.#cellOf(place);
      waitFor(cell.writer);
      cell.readers.push(next);
    }
    const target = this.#cellOf(to);
    waitFor(target.writer);
    for (const reader of target.readers) waitFor(reader);
    target.writer = next;
    target.readers = [];
    this.#keepUntil(to, stage);
    for (const place of from) this.#keepUntil(place, stage);
    return { stage, after };
  }

  /** A ring holds a chunk from its arrival to its last use, while the next one arrives. */
  #keepUntil(place: Place, stage: number): void {
    if (!isSlot(place)) return;
    if (this.#firstStages[place.slot]! < 0) this.#firstStages[place.slot] = stage;
    const slot = this.#slots[place.slot]!;
    slot.depth = Math.max(slot.depth, stage - this.#firstStages[place.slot]! + 2);
  }

  #cellOf(place: Place): Cell {
    if (isSlot(place)) return this.#slotCells[place.slot]!;
    const buffer = memoryOf(place.buffer, this.#inPlace);
    const cells = this.#cells.at(buffer === place.buffer ? place : { rank: place.rank, buffer, offset: 0 });
    return cells.get(place.offset) ?? cells.getOrInsert(place.offset, { writer: -1, readers: [] });
  }
}
