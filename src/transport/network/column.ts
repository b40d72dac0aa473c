// One machine's part in a column of a collective: the same range of bytes in each of its blocks.

/** Stands for all of a machine's ranks, as sources whose inputs are combined or as receivers. */
export const ALL = -1;

/** Where part of a column lies in the work area, and which ranks here fill it and read it. */
export interface Cell {
  readonly at: number;
  /** It is in the work area's elements, which may be wider than the call's. */
  readonly bytes: number;
  /** How far into the column it starts. */
  readonly skip: number;
  readonly from: number;
  readonly to: number;
}

export interface Message {
  readonly machine: number;
  readonly sends: boolean;
  readonly at: number;
  readonly bytes: number;
}

/** Messages that are under way together. Once all have arrived, the `terms` are combined into `at`, in their order. */
export interface Stage {
  readonly messages: readonly Message[];
  readonly fold?: { readonly at: number; readonly terms: readonly number[]; readonly bytes: number } | undefined;
}

/**
 * Columns are pipelined: each is one stage ahead of the next. That cannot deadlock as long as all machines' stages can be
 * numbered so that each message has the same number at both ends.
 */
export interface Column {
  /** Filled from this machine's inputs before the first stage. */
  readonly collected: readonly Cell[];
  readonly stages: readonly Stage[];
  /** Copied to this machine's outputs after the last. */
  readonly delivered: readonly Cell[];
}

/** What a column is made from. */
export interface Cut {
  /** The ranks on each machine. */
  readonly machines: readonly (readonly number[])[];
  readonly machine: number;
  readonly root: number;
  readonly rootMachine: number;
  readonly elementBytes: number;
  /** How much of the block from one rank to another lies in it. */
  bytesBetween(from: number, to: number): number;
}

/** A way to run one collective between machines. Its figures are the most that any machine needs. */
export interface Algorithm {
  column(cut: Cut): Column;
  readonly stages: number;
  /** The work area that a column takes, in widths. */
  readonly room: number;
  /** The width at which its messages are long enough. */
  readonly width: number;
}

export const send = (machine: number, at: number, bytes: number): Message => ({ machine, sends: true, at, bytes });
export const receive = (machine: number, at: number, bytes: number): Message => ({ machine, sends: false, at, bytes });
