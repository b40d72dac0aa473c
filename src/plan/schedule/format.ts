// The schedule format, which every planner writes and the verifier, simulator and executor read. docs/formats.md
// is its specification. Users store it, so a change of meaning needs a new version.
import type { OpName } from "../../core/operator";

export const SCHEDULE_VERSION = 1;
export const COLLECTIVES = ["broadcast", "reduce", "all_gather", "reduce_scatter", "all_reduce"] as const;

/** Those that trees are planned for, under nccl-tests' names. Others can be composed with a `Draft`. */
export type Collective = (typeof COLLECTIVES)[number];

/** The start of a range in one rank's buffer, in units. */
export interface BufferPlace {
  readonly rank: number;
  readonly buffer: string;
  readonly offset: number;
}

/** A position in the phase's `slots`. */
export interface SlotPlace {
  readonly slot: number;
}

/** Where a step reads or writes: a range of a member's buffer, or a slot of scratch memory. */
export type Place = BufferPlace | SlotPlace;

/** Scratch memory: a ring of `depth` chunks, through which one range passes. Chunk c uses position c mod depth. */
export interface Slot {
  readonly rank: number;
  /** The range that it stands for, which gives its size in elements. */
  readonly offset: number;
  readonly length: number;
  readonly depth: number;
}

interface StepBase {
  readonly to: Place;
  /** In units. */
  readonly length: number;
  /** Chunk c of this step belongs to round `stage + c`. */
  readonly stage: number;
  /** Steps of this phase. A rank that takes part in both finishes its part of that one first, chunk by chunk. */
  readonly after: readonly number[];
}

/** Between two ranks it is a message. A copy onto itself, which running in place gives, is skipped. */
export interface Copy extends StepBase {
  readonly kind: "copy";
  readonly from: Place;
  /** The switches, CPUs and NICs on the way, for the simulator. Left out, it takes a shortest route. */
  readonly via?: readonly string[];
  /** Left out, the communicator's own. */
  readonly transport?: string;
}

/** Combines ranges on one rank, from left to right. `to` may be one of them. */
export interface Reduce extends StepBase {
  readonly kind: "reduce";
  readonly from: readonly Place[];
  /** Left out, the call's own. */
  readonly op?: OpName;
  /** On the step that completes a reduction, how many values went into it. An average divides here, and only here. */
  readonly completes?: number;
}

/** What a schedule is made of. Its range is cut into chunks, and it runs once for each. */
export type Step = Copy | Reduce;

/** Steps that are pipelined together. A rank starts a phase when it has finished its own part of the one before. */
export interface Phase {
  readonly slots: readonly Slot[];
  readonly steps: readonly Step[];
}

/** Every member has each buffer. Helpers have only slots. */
export interface ScheduleBuffer {
  readonly name: string;
  /** In units. */
  readonly length: number;
  /** The executor allocates it, and it may end up holding anything. */
  readonly temporary?: boolean;
}

/** Every range in `to` gets the reduction of the ranges in `from`. With one source, that is a multicast. */
export interface Transfer {
  readonly from: readonly BufferPlace[];
  readonly to: readonly BufferPlace[];
  readonly length: number;
  readonly op?: OpName;
}

/** What a schedule claims to compute. The transfers of an epoch read before any of them writes. */
export type Goal =
  | { readonly collective: Collective; readonly root?: number }
  | { readonly collective: "composed"; readonly epochs: readonly (readonly Transfer[])[] };

/** Plain data that says which ranges are copied or reduced where, and after what. One serves every size of call. */
export interface Schedule {
  readonly version: typeof SCHEDULE_VERSION;
  readonly goal: Goal;
  /** Ranks below this number are members, and the rest are helpers. */
  readonly members: number;
  /** The GPU that each rank stands on, by its number in the topology. */
  readonly gpus: readonly number[];
  /** A block is this many units. A call says how many elements it holds. */
  readonly units: number;
  readonly buffers: readonly ScheduleBuffer[];
  /** It is also right when the buffers "input" and "output" share memory. */
  readonly inPlace: boolean;
  readonly phases: readonly Phase[];
}

export const isSlot = (place: Place): place is SlotPlace => (place as SlotPlace).slot !== undefined;
export const sourcesOf = (step: Step): readonly Place[] => (step.kind === "copy" ? [step.from] : step.from);

/** The rank and offset of either kind of place. */
export const siteOf = ({ slots }: Phase, place: Place): BufferPlace | Slot =>
  isSlot(place) ? slots[place.slot]! : place;

export const senderOf = (phase: Phase, step: Step): number =>
  siteOf(phase, step.kind === "copy" ? step.from : step.from[0]!).rank;
export const receiverOf = (phase: Phase, step: Step): number => siteOf(phase, step.to).rank;
export const isMessage = (phase: Phase, step: Step): boolean => senderOf(phase, step) !== receiverOf(phase, step);

/** The steps of a phase in the order of one chunk: by stage, messages before local steps, and then as listed. */
export function stepOrder(phase: Phase): number[] {
  const bins: number[][] = [];
  for (let s = 0; s < phase.steps.length; s++) {
    const step = phase.steps[s]!;
    const key = 2 * step.stage + (isMessage(phase, step) ? 0 : 1);
    bins[key] ??= [];
    bins[key].push(s);
  }
  return bins.flat();
}

/** How many blocks the input and the output of a collective hold. */
export function blocksOf(collective: Collective, members: number): { input: number; output: number } {
  return { input: collective === "reduce_scatter" ? members : 1, output: collective === "all_gather" ? members : 1 };
}

/** The goal in the one form that the verifier knows. */
export function epochsOf({ goal, members, units }: Schedule): readonly (readonly Transfer[])[] {
  if (goal.collective === "composed") return goal.epochs;
  const { collective, root = 0 } = goal;
  const all = Array.from({ length: members }, (_, rank) => rank);
  const transfer = (from: number[], fromBlock: number, to: number[], toBlock: number): Transfer => ({
    from: from.map((rank) => ({ rank, buffer: "input", offset: fromBlock * units })),
    to: to.map((rank) => ({ rank, buffer: "output", offset: toBlock * units })),
    length: units,
  });
  if (collective === "all_gather") return [all.map((rank) => transfer([rank], 0, all, rank))];
  if (collective === "reduce_scatter") return [all.map((rank) => transfer(all, rank, [rank], 0))];
  return [[transfer(collective === "broadcast" ? [root] : all, 0, collective === "reduce" ? [root] : all, 0)]];
}
