import { type Call, GATHERS, REDUCES, SCATTERS, UNEVEN } from "../../core/call";
import { OPERATORS, operatorId } from "../../core/operator";
import { clip, KiB, roundDown, roundUp } from "../../core/size";
import { type Converter, hostKernels, type Reducer } from "../../host/kernels";
import { algorithmFor } from "./algorithms";
import type { Algorithm, Column, Cut } from "./column";

const LINE = 64;
/** A call takes the first of these that its work area has room for. */
const PACES = [3, 2];
/** A message is shared among a machine's ranks only in parts of this size or more. */
const LANE_BYTES = 32 * KiB;

/** The ranks that share memory, and what each of those here has of it. */
export interface Machines {
  readonly ranks: readonly (readonly number[])[];
  readonly own: number;
  /** By rank on this machine: where it puts its input for the others, and where it works on its columns. */
  readonly inboxes: readonly number[];
  readonly workAreas: readonly number[];
  readonly inboxBytes: number;
  readonly workBytes: number;
}

/**
 * How a call is cut into columns. In each round, each of a machine's first ranks takes one column, and exchanges it with the
 * ranks in the same place on the other machines. Those are a lane.
 */
export class Plan {
  readonly call: Call;
  readonly machines: Machines;
  readonly lanes: number;
  /** In the call's bytes. It is 0 if the machines' memory is too small. */
  readonly width: number;
  readonly rounds: number;
  /** The ticks that a stage has. With more than one, a link has its next message before the last has arrived. */
  readonly pace: number;
  /** How many columns a work area holds at once, and the size of each. */
  readonly banks: number;
  readonly bankBytes: number;
  /** Narrow floats travel as float32 while they are combined, so that they are rounded once. */
  readonly widening: number;
  readonly reduce: Reducer | undefined;
  /** For that, and for an average, whose terms are scaled and whose sum is divided. */
  readonly converter: Converter | undefined;
  /** How much of an output a call writes without having read it, which tells whether that should pass the caches by. */
  readonly storedBytes: number;
  readonly #algorithm: Algorithm;
  readonly #rootMachine: number;
  /** By length, if the blocks are even, and else those of the rounds under way, by offset. */
  readonly #columns = new Map<number, Column>();

  /** It keeps the call. */
  constructor(call: Call, machines: Machines) {
    const { type, op, bytes, size } = call;
    const counts = machines.ranks.map(({ length }) => length);
    const most = counts.reduce((a, b) => Math.max(a, b));
    const algorithm = algorithmFor(call, counts.length, most);
    const [reduces, averages] = [call.has(REDUCES), OPERATORS[op] === "avg"];
    this.machines = machines;
    this.widening = reduces ? type.accumulator.bytes / type.bytes : 1;
    this.reduce = reduces ? hostKernels().reducer(type.accumulator, averages ? operatorId("sum") : op) : undefined;
    this.converter =
      reduces && (averages || this.widening > 1) ? hostKernels().converter(type, averages ? size : 1) : undefined;
    this.lanes = counts.reduce((a, b) => Math.min(a, b), Math.max(1, Math.floor(call.wholeBytes / LANE_BYTES)));

    const share = roundUp(Math.ceil(bytes / this.lanes), LINE);
    const inboxWidth =
      most === 1 ? Number.POSITIVE_INFINITY : machines.inboxBytes / (2 * this.lanes * (call.has(SCATTERS) ? size : 1));
    const widest = (banks: number): number =>
      roundDown(
        Math.min(Math.max(algorithm.width, 4 * KiB), inboxWidth, machines.workBytes / (banks * algorithm.room)) /
          this.widening,
        LINE,
      );
    const banksAt = (pace: number): number => algorithm.stages * pace + 1;
    const isWhole = share <= widest(1);
    this.pace = isWhole ? 1 : (PACES.find((pace) => widest(banksAt(pace)) === widest(banksAt(1))) ?? 1);
    this.banks = isWhole ? 1 : banksAt(this.pace);
    this.width = Math.min(share, widest(this.banks));
    this.bankBytes = algorithm.room * this.width * this.widening;
    this.rounds = Math.ceil(bytes / (this.lanes * this.width));
    this.storedBytes = call.has(GATHERS) ? call.wholeBytes : call.has(SCATTERS) ? bytes : 0;
    this.call = call;
    this.#algorithm = algorithm;
    this.#rootMachine = machines.ranks.findIndex((ranks) => ranks.includes(call.root));
  }

  /** The least work area with which every call of so many ranks has a width. */
  static leastWorkBytes(size: number): number {
    return 4 * LINE * 2 * size * (2 + Math.ceil(Math.log2(size)));
  }

  offsetOf(round: number, lane: number): number {
    return (round * this.lanes + lane) * this.width;
  }

  columnAt(offset: number): Column {
    const key = this.call.flags & UNEVEN ? offset : clip(offset, this.width, this.call.bytes);
    return this.#columns.get(key) ?? this.#make(key, offset);
  }

  #make(key: number, offset: number): Column {
    const [call, { ranks, own }] = [this.call, this.machines];
    const cut: Cut = {
      machines: ranks,
      machine: own,
      root: call.root,
      rootMachine: this.#rootMachine,
      elementBytes: call.type.bytes * this.widening,
      bytesBetween: (from, to) => this.widening * clip(offset, this.width, call.bytesBetween(from, to)),
    };
    const column = this.#algorithm.column(cut);
    if (this.#columns.size > (this.banks + 2) * this.lanes) this.#columns.delete(this.#columns.keys().next().value!);
    this.#columns.set(key, column);
    return column;
  }
}
