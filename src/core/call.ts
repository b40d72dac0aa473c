import { ELEMENT_TYPES, type ElementType } from "./element";
import { checkTakesType, DEFINED, definitionOf, describeDefined, identityOf, isDefined, OPERATORS } from "./operator";

// What a call does with its data. Every transport works from these, and few need to know a collective by name.
export const HAS_DATA = 1;
export const REDUCES = 2;
/** The input holds a block for each rank. */
export const SCATTERS = 4;
/** The output holds a block from each rank. */
export const GATHERS = 8;
export const FROM_ROOT = 16;
export const TO_ROOT = 32;
/** A rank's result combines the inputs up to its own. */
export const SCANS = 64;
/** It stops short of its own. */
export const EXCLUSIVE = 128;

/** Everything that ranks must call together. Ranks exchange positions, so a new call goes last. */
const TRAITS = {
  init: 0,
  barrier: 0,
  alloc: HAS_DATA,
  allReduce: HAS_DATA | REDUCES,
  reduce: HAS_DATA | REDUCES | TO_ROOT,
  broadcast: HAS_DATA | FROM_ROOT,
  allGather: HAS_DATA | GATHERS,
  gather: HAS_DATA | GATHERS | TO_ROOT,
  reduceScatter: HAS_DATA | REDUCES | SCATTERS,
  scatter: HAS_DATA | SCATTERS | FROM_ROOT,
  allToAll: HAS_DATA | SCATTERS | GATHERS,
  transfer: HAS_DATA,
  broadcastValue: FROM_ROOT,
  allGatherValues: 0,
  split: 0,
  replay: 0,
  subset: 0,
  compile: 0,
  run: 0,
  trial: 0,
  shrink: 0,
  density: 0,
  fused: HAS_DATA | REDUCES,
  sparse: HAS_DATA | REDUCES,
  grow: 0,
  scan: HAS_DATA | REDUCES | SCANS,
  exclusiveScan: HAS_DATA | REDUCES | SCANS | EXCLUSIVE,
  fusedBroadcast: HAS_DATA | FROM_ROOT,
};

export type CallName = keyof typeof TRAITS;

const NAMES = Object.keys(TRAITS) as CallName[];
const TRAITS_BY_ID = Int32Array.from(Object.values(TRAITS));

/** Each collective's number in a `Call`. */
export const COLLECTIVE = Object.freeze(Object.fromEntries(NAMES.map((name, id) => [name, id]))) as Readonly<
  Record<CallName, number>
>;

/** The calls that move arrays, by nccl-tests' names, which commands and stored files use too. */
export const DATA_CALLS = {
  all_reduce: "allReduce",
  broadcast: "broadcast",
  reduce: "reduce",
  all_gather: "allGather",
  reduce_scatter: "reduceScatter",
  alltoall: "allToAll",
  gather: "gather",
  scatter: "scatter",
} as const;
export type DataCallName = keyof typeof DATA_CALLS;
export type DataCollective = (typeof DATA_CALLS)[DataCallName];
/** Those that `bytesBetween` and the offsets describe in full, so that one piece of code serves them all. */
export type BlockCollective = "allGather" | "gather" | "reduceScatter" | "scatter" | "allToAll";
export const DATA_CALL_NAMES = Object.keys(DATA_CALLS) as readonly DataCallName[];

export const collectiveNamed = (name: DataCallName): number => COLLECTIVE[DATA_CALLS[name]];

/** Ends a choice among collectives. It compiles only if the choice has left none. */
export function unhandled(name: never): never {
  throw new Error(`Nothing here handles ${name}.`);
}

// A call's flags, at their places in its code.
export const ON_GPU = 1 << 13;
export const CAPTURED = 1 << 14;
export const UNEVEN = 1 << 15;
const ROOT_SHIFT = 16;

/** A root must fit the rest of the code. */
export const MAX_JOB_RANKS = 2 ** (32 - ROOT_SHIFT);

/** A replay's count is the number of the first call that was captured times this, plus how many were. */
export const REPLAY_CALLS = 2 ** 20;

/** A list's signature is a hash of its layout times this, plus how many there are. */
const LIST_ARRAYS = 2 ** 16;

const NAMED = 2 ** 32;

/** The sizes of uneven blocks, and where they start, in elements. */
interface Blocks {
  readonly counts: Float64Array;
  readonly inputStarts: Float64Array;
  readonly outputStarts: Float64Array;
}

/**
 * What all ranks must agree on about one call, and from that, which bytes go from each rank to each other. Owners
 * reuse one, so that a call with even blocks allocates nothing.
 */
export class Call {
  /** The number of ranks. */
  readonly size: number;
  collective = 0;
  traits = 0;
  type: ElementType = ELEMENT_TYPES[0]!;
  /** The elements in the whole message or, if it is made of blocks, in the longest block. */
  count = 0;
  /** From `operatorId`. */
  op = 0;
  root = 0;
  flags = 0;
  #blocks: Blocks | undefined;
  #signature = 0;

  constructor(size: number) {
    this.size = size;
  }

  /** It throws `usage` if the operator does not suit the rest. */
  set(collective: number, type: ElementType = ELEMENT_TYPES[0]!, count = 0, op = 0, root = 0): this {
    if (op !== 0) checkOperator(collective, type, op);
    this.collective = collective;
    this.traits = TRAITS_BY_ID[collective]!;
    this.type = type;
    this.count = this.#signature = count;
    this.op = op;
    this.root = root;
    this.flags = 0;
    return this;
  }

  /** `counts` has an entry for each rank or, for allToAll, a row for each sender. */
  setCounts(counts: Float64Array): this {
    const [inputStarts, outputStarts] = [new Float64Array(counts.length), new Float64Array(counts.length)];
    const row = this.has(SCATTERS) ? this.size : 1;
    for (let i = 1; i < counts.length; i++) {
      if (i % row > 0) inputStarts[i] = inputStarts[i - 1]! + counts[i - 1]!;
      if (i >= row) outputStarts[i] = outputStarts[i - row]! + counts[i - row]!;
    }
    this.#blocks = { counts, inputStarts, outputStarts };
    this.count = counts.reduce((a, b) => Math.max(a, b));
    // In an allToAll each rank starts with its own part of the counts, and they are compared pair by pair.
    this.signature = this.collective === COLLECTIVE.allToAll ? 0 : Number(Bun.hash(counts) >> 16n);
    this.flags |= UNEVEN;
    return this;
  }

  /** For a list of arrays of these sizes. `rest` is a hash of what else ranks must agree on. */
  setList(bytes: Float64Array, rest: number): this {
    this.count = Math.ceil(bytes.reduce((a, b) => a + b, 0) / this.type.bytes);
    this.signature = Bun.hash.crc32(bytes, rest) * LIST_ARRAYS + Math.min(bytes.length, LIST_ARRAYS - 1);
    return this;
  }

  /** Becomes the same call as `whole`, on up to `count` elements of each block from `first` on. */
  setToPiece(whole: Call, first: number, count: number): this {
    const clipped = (length: number): number => Math.max(0, Math.min(count, length - first));
    this.set(whole.collective, whole.type, clipped(whole.count), whole.op, whole.root);
    return whole.flags & UNEVEN ? this.setCounts(whole.#blocks!.counts.map(clipped)) : this;
  }

  /** Stands for the counts when ranks compare calls. A defined operator's name is in it too, above 32 bits for the counts. */
  get signature(): number {
    const counts = this.#signature;
    if (!isDefined(this.op)) return counts;
    return definitionOf(this.op).nameHash * NAMED + ((counts ^ ((counts / NAMED) << 16)) >>> 0);
  }

  set signature(counts: number) {
    this.#signature = counts;
  }

  /** An object that is the same for as long as its uneven blocks are. */
  get layout(): object | undefined {
    return this.flags & UNEVEN ? this.#blocks : undefined;
  }

  /** For transports, which are given no other calls but scans. */
  get name(): DataCollective {
    return NAMES[this.collective] as DataCollective;
  }

  /** Whether it has any of these traits. */
  has(traits: number): boolean {
    return (this.traits & traits) !== 0;
  }

  get bytes(): number {
    return this.count * this.type.bytes;
  }

  /** The size of the longer of a rank's two buffers, if the blocks are even. */
  get wholeBytes(): number {
    return this.has(SCATTERS | GATHERS) ? this.bytes * this.size : this.bytes;
  }

  /** Everything but the counts, in one word that ranks can compare. */
  get code(): number {
    return (
      this.collective | (this.type.id << 5) | (Math.min(this.op, DEFINED) << 9) | this.flags | (this.root << ROOT_SHIFT)
    );
  }

  /** For this thread's caches: the code, made to differ among defined operators. */
  get key(): number {
    return isDefined(this.op) ? this.code + this.op * NAMED : this.code;
  }

  sends(rank: number): boolean {
    return (this.traits & FROM_ROOT) === 0 || rank === this.root;
  }

  receives(rank: number): boolean {
    return (this.traits & TO_ROOT) === 0 || rank === this.root;
  }

  /** How many inputs, from rank 0's on, are combined for a rank. */
  termsFor(rank: number): number {
    return this.traits & SCANS ? rank + (this.traits & EXCLUSIVE ? 0 : 1) : this.size;
  }

  /** How much of one rank's input goes to another's output, where it is copied or combined. */
  bytesBetween(from: number, to: number): number {
    if (!this.sends(from) || !this.receives(to)) return 0;
    return (this.flags & UNEVEN ? this.#blocks!.counts[this.#index(from, to)]! : this.count) * this.type.bytes;
  }

  /** Where those bytes start in the sender's input. */
  inputOffset(from: number, to: number): number {
    if ((this.traits & SCATTERS) === 0) return 0;
    return (
      (this.flags & UNEVEN ? this.#blocks!.inputStarts[this.#index(from, to)]! : to * this.count) * this.type.bytes
    );
  }

  /** Where they start in the receiver's output. */
  outputOffset(from: number, to: number): number {
    if ((this.traits & GATHERS) === 0) return 0;
    const start = this.flags & UNEVEN ? this.#blocks!.outputStarts[this.#index(from, to)]! : from * this.count;
    return start * this.type.bytes;
  }

  #index(from: number, to: number): number {
    return this.traits & SCATTERS ? (this.traits & GATHERS ? from * this.size + to : to) : from;
  }
}

function checkOperator(collective: number, type: ElementType, op: number): void {
  checkTakesType(op, type);
  if (collective === COLLECTIVE.exclusiveScan) identityOf(type, op);
}

/** Spells out the data of a call from its `code` and `signature`, such as `100 × float32 on the GPU`. */
export function describeData(code: number, signature: number): string {
  const type = ELEMENT_TYPES[(code >>> 5) & 15]!.name;
  const blocks = TRAITS_BY_ID[code & 31]! & (SCATTERS | GATHERS) ? "blocks of " : "";
  const digest = signature === 0 ? "" : ` whose counts hash to ${signature.toString(16)}`;
  let data = code & UNEVEN ? `uneven blocks of ${type}${digest}` : `${blocks}${signature} × ${type}`;
  if ((code & 31) === COLLECTIVE.fused || (code & 31) === COLLECTIVE.fusedBroadcast)
    data = `${signature % LIST_ARRAYS} arrays whose paths, types and lengths hash to ${Math.floor(signature / LIST_ARRAYS).toString(16)}`;
  return `${data}${code & ON_GPU ? " on the GPU" : ""}${code & CAPTURED ? ", captured in a graph" : ""}`;
}

/** Those that move no arrays by themselves, and are spelt like those that do. A new call is here or in `DATA_CALLS`. */
type PlainCall = "init" | "barrier" | "alloc" | "transfer" | "split" | "subset" | "compile" | "shrink" | ValueCall;
type ValueCall = "broadcastValue" | "allGatherValues";

/** Spells out a call, such as `allReduce(100 × float32, op sum)`. */
export function describeCall(code: number, signature: number): string {
  const [name, traits] = [NAMES[code & 31]!, TRAITS_BY_ID[code & 31]!];
  if (name === "replay") {
    return `launch() of the graph that captured ${signature % REPLAY_CALLS} calls from call ${Math.floor(signature / REPLAY_CALLS)} on`;
  }
  if (name === "run") return `run() of the program that call ${signature} compiled`;
  if (name === "grow") return signature > 0 ? `grow({ ranks: ${signature} })` : "grow()";
  if (name === "trial") return "a program's validate() or measure()";
  if (name === "density") return `sparse allReduce() at a density that sends ${signature} elements`;
  const op = (code >>> 9) & 15;
  const parts = [
    traits & HAS_DATA && describeData(code, isDefined(op) ? signature % NAMED : signature),
    traits & REDUCES && `op ${isDefined(op) ? describeDefined(Math.floor(signature / NAMED)) : OPERATORS[op]}`,
    traits & (FROM_ROOT | TO_ROOT) && `root ${code >>> ROOT_SHIFT}`,
  ];
  return `${titleOf(name)}(${parts.filter(Boolean).join(", ")})`;
}

function titleOf(
  name: DataCollective | PlainCall | "fused" | "fusedBroadcast" | "sparse" | "scan" | "exclusiveScan",
): string {
  if (name === "exclusiveScan") return "exclusive scan";
  if (name === "fusedBroadcast") return "fused broadcast";
  return name === "fused" || name === "sparse" ? `${name} allReduce` : name;
}
