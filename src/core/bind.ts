// Turns a caller's arguments into a `Call` and addresses, for any kind of memory. It throws before anything is sent.
import { checkAliasing, checkOptionNames, checkRank, checkShape, overlaps } from "./arguments";
import { type Call, type CallName, COLLECTIVE, type DataCollective } from "./call";
import type { DType, ElementType } from "./element";
import { show, usageError } from "./error";
import { checkHalf, type Op, operatorId } from "./operator";
import type { MemorySpace } from "./transports";

export interface Sized {
  readonly length: number;
  readonly byteLength: number;
}

/** One rank's side of a call. The arrays keep the addresses alive; scratch memory has none. */
export class Buffers {
  input: Sized | undefined;
  output: Sized | undefined;
  /** 0 where the rank has no such buffer, or an empty one. */
  inputAddress = 0;
  outputAddress = 0;
}

/** Where buffers live. */
export interface Memory<B extends Sized> {
  readonly space: MemorySpace;
  /** What messages call the two buffers. */
  readonly inputRole: string;
  readonly outputRole: string;
  /** Throws unless the buffer is of this memory's kind, and agrees with `dtype`. */
  typeOf(buffer: B, role: string, dtype: DType | undefined): ElementType;
  addressOf(buffer: B): number;
}

/** Elements for each rank, in rank order. */
export type Counts = ArrayLike<number>;

/** The options of every collective together. */
export interface AnyOptions {
  readonly op?: Op;
  readonly root?: number;
  readonly dtype?: DType;
  readonly counts?: Counts;
  readonly sendCounts?: Counts;
  readonly recvCounts?: Counts;
}

const OPTION_NAMES: Partial<Record<CallName, string[]>> & Record<DataCollective, string[]> = {
  allReduce: ["op", "out"],
  reduce: ["root", "op", "out"],
  broadcast: ["root", "out"],
  allGather: ["counts"],
  gather: ["root", "counts"],
  reduceScatter: ["op", "counts"],
  scatter: ["root", "counts"],
  allToAll: ["sendCounts", "recvCounts"],
  scan: ["op", "out", "exclusive"],
  exclusiveScan: ["op", "out", "exclusive"],
  fused: ["op"],
  fusedBroadcast: ["root"],
  sparse: ["op"],
};

/** Returns a check of option names by collective. `common` are those that this API takes for all of them. */
export function optionChecker(...common: string[]): (collective: number, options: object | undefined) => void {
  const names = Object.keys(COLLECTIVE).map((name) => [...(OPTION_NAMES[name as CallName] ?? []), ...common]);
  return (collective, options) => checkOptionNames(options, names[collective]!);
}

export function rootOf(options: AnyOptions | undefined, size: number): number {
  return options?.root === undefined ? 0 : checkRank("root", options.root, size);
}

/** The operator's number, if it works in this memory. */
export function operatorOf(
  { space }: { readonly space: MemorySpace },
  options: Pick<AnyOptions, "op"> | undefined,
): number {
  const op = operatorId(options?.op);
  checkHalf(op, space);
  return op;
}

/** The number of the scan that the options ask for. The two forms are different calls, which ranks then compare. */
export function scanOf(options: { readonly exclusive?: boolean } | undefined): number {
  const exclusive = options?.exclusive;
  if (exclusive === true) return COLLECTIVE.exclusiveScan;
  if (exclusive === undefined || exclusive === false) return COLLECTIVE.scan;
  throw usageError(`exclusive must be true or false, but got ${show(exclusive)}.`);
}

/** For allReduce, reduce, scan, broadcast and transfers, whose output is the input itself or has its shape. */
export function bindWhole<B extends Sized>(
  memory: Memory<B>,
  call: Call,
  buffers: Buffers,
  collective: number,
  x: B,
  out: B,
  options: AnyOptions | undefined,
): void {
  const type = memory.typeOf(x, memory.inputRole, options?.dtype);
  call.set(collective, type, x.length, operatorOf(memory, options), rootOf(options, call.size));
  buffers.inputAddress = buffers.outputAddress = memory.addressOf(x);
  buffers.input = buffers.output = x;
  if (out !== x) bindOutput(memory, call, buffers, out, options?.dtype);
}

function bindOutput<B extends Sized>(
  memory: Memory<B>,
  call: Call,
  buffers: Buffers,
  out: B,
  dtype: DType | undefined,
): void {
  checkShape(memory.outputRole, memory.typeOf(out, memory.outputRole, dtype), out.length, call.type, call.count);
  buffers.output = out;
  buffers.outputAddress = memory.addressOf(out);
  checkAliasing(buffers.inputAddress, buffers.outputAddress, call.bytes);
}

/**
 * For allGather, gather, reduceScatter and scatter. One buffer is this rank's block. The other holds all ranks'
 * blocks, and is ignored away from a root.
 */
export function bindBlocks<B extends Sized>(
  memory: Memory<B>,
  call: Call,
  buffers: Buffers,
  collective: number,
  rank: number,
  x: B | null | undefined,
  out: B | null | undefined,
  options: AnyOptions | undefined,
): void {
  const joins = collective === COLLECTIVE.allGather || collective === COLLECTIVE.gather;
  const block = (joins ? x : out) as B;
  const blockRole = joins ? memory.inputRole : memory.outputRole;
  const type = memory.typeOf(block, blockRole, options?.dtype);
  call.set(collective, type, block.length, operatorOf(memory, options), rootOf(options, call.size));
  let total = call.size * block.length;
  if (options?.counts !== undefined) {
    const counts = readCounts("counts", options.counts, call.size);
    checkShape(blockRole, type, block.length, type, counts[rank]!);
    if (counts.some((count) => count !== block.length)) call.setCounts(counts);
    total = sumOf(counts);
  }

  const blockAddress = memory.addressOf(block);
  let whole: B | undefined;
  let wholeAddress = 0;
  if (call.sends(rank) && call.receives(rank)) {
    const wholeRole = joins ? memory.outputRole : memory.inputRole;
    whole = (joins ? out : x) as B;
    checkShape(wholeRole, memory.typeOf(whole, wholeRole, options?.dtype), whole.length, type, total);
    wholeAddress = memory.addressOf(whole);
    const ownPlace = wholeAddress + call.inputOffset(rank, rank) + call.outputOffset(rank, rank);
    if (blockAddress !== ownPlace && overlaps(blockAddress, block.byteLength, wholeAddress, whole.byteLength)) {
      throw usageError(`${blockRole} overlaps ${wholeRole}, but is not this rank's block of it.`);
    }
  }
  buffers.input = joins ? block : whole;
  buffers.output = joins ? whole : block;
  buffers.inputAddress = joins ? blockAddress : wholeAddress;
  buffers.outputAddress = joins ? wholeAddress : blockAddress;
}

/** With uneven blocks, the call gets only this rank's row and column of the counts: see `completeCounts`. */
export function bindAllToAll<B extends Sized>(
  memory: Memory<B>,
  call: Call,
  buffers: Buffers,
  rank: number,
  x: B,
  out: B,
  options: AnyOptions | undefined,
): void {
  const { size } = call;
  const { inputRole, outputRole } = memory;
  const type = memory.typeOf(x, inputRole, options?.dtype);
  const outType = memory.typeOf(out, outputRole, options?.dtype);
  if (options?.sendCounts === undefined && options?.recvCounts === undefined) {
    checkShape(outputRole, outType, out.length, type, x.length);
    call.set(COLLECTIVE.allToAll, type, evenShare(inputRole, x, size));
  } else {
    const side = (
      name: "sendCounts" | "recvCounts",
      role: string,
      buffer: B,
      bufferType: ElementType,
    ): Float64Array => {
      const given = options[name];
      const counts =
        given === undefined
          ? new Float64Array(size).fill(evenShare(role, buffer, size))
          : readCounts(name, given, size);
      checkShape(role, bufferType, buffer.length, type, sumOf(counts));
      return counts;
    };
    const [sent, received] = [side("sendCounts", inputRole, x, type), side("recvCounts", outputRole, out, outType)];
    if (sent[rank] !== received[rank]) throw usageError(describeOwnDisagreement(options, rank, sent, received));
    const counts = new Float64Array(size * size);
    counts.set(sent, rank * size);
    for (const [from, count] of received.entries()) counts[from * size + rank] = count;
    call.set(COLLECTIVE.allToAll, type).setCounts(counts);
  }
  buffers.input = x;
  buffers.output = out;
  buffers.inputAddress = memory.addressOf(x);
  buffers.outputAddress = memory.addressOf(out);
  if (overlaps(buffers.inputAddress, x.byteLength, buffers.outputAddress, out.byteLength)) {
    throw usageError(`${outputRole} overlaps ${inputRole}. allToAll needs two separate buffers.`);
  }
}

/** What a rank knows of an uneven allToAll: the elements that it sends to each rank, then those that it expects. */
export function ownCounts(call: Call, rank: number): Float64Array {
  const { size, type } = call;
  const bytesAt = (i: number): number => (i < size ? call.bytesBetween(rank, i) : call.bytesBetween(i - size, rank));
  return Float64Array.from({ length: 2 * size }, (_, i) => bytesAt(i) / type.bytes);
}

/** Gives the call all its counts, from every rank's `ownCounts`. Returns the first pair that disagrees, if any does. */
export function completeCounts(
  call: Call,
  all: readonly Float64Array[],
): { ranks: number[]; text: string } | undefined {
  const { size } = call;
  const counts = new Float64Array(size * size);
  for (let from = 0; from < size; from++) {
    for (let to = 0; to < size; to++) {
      const [sent, expected] = [all[from]![to]!, all[to]![size + from]!];
      if (sent !== expected) {
        return {
          ranks: [Math.min(from, to), Math.max(from, to)],
          text: describeDisagreement(from, to, sent, expected),
        };
      }
      counts[from * size + to] = sent;
    }
  }
  call.setCounts(counts);
  return undefined;
}

function describeOwnDisagreement(
  options: AnyOptions,
  rank: number,
  sent: Float64Array,
  received: Float64Array,
): string {
  const missing = options.sendCounts === undefined ? "sendCounts" : options.recvCounts === undefined && "recvCounts";
  const [given, counts, even] =
    missing === "sendCounts" ? ["recvCounts", received, sent] : ["sendCounts", sent, received];
  const other = missing ? `without ${missing} every block is taken to have` : `recvCounts[${rank}] is`;
  const advice = missing ? `Pass ${missing} too.` : "A rank's block for itself is the same on both sides.";
  return `In allToAll, ${given}[${rank}] is ${counts[rank]}, but ${other} ${even[rank]}. ${advice}`;
}

function describeDisagreement(from: number, to: number, sent: number, expected: number): string {
  return (
    `In allToAll, rank ${from} sends ${sent} elements to rank ${to}, which expects ${expected}. Check rank ${from}'s ` +
    `sendCounts and rank ${to}'s recvCounts. A rank that leaves one out has even blocks on that side.`
  );
}

function evenShare(role: string, buffer: Sized, size: number): number {
  if (buffer.length % size === 0) return buffer.length / size;
  throw usageError(
    `${role} has length ${buffer.length}, which does not divide among ${size} ranks. Pass sendCounts and recvCounts.`,
  );
}

function readCounts(name: string, counts: Counts, size: number): Float64Array {
  const isList = Array.isArray(counts) || ArrayBuffer.isView(counts);
  if (!isList || counts.length !== size) {
    throw usageError(
      `${name} must have one entry for each of the ${size} ranks, but got ${isList ? counts.length : show(counts)}.`,
    );
  }
  return Float64Array.from({ length: size }, (_, i) => {
    // Adding zero turns -0 into 0, which hashes differently.
    if (Number.isSafeInteger(counts[i]) && counts[i]! >= 0) return counts[i]! + 0;
    throw usageError(`${name}[${i}] must be a whole number, 0 or more, but got ${show(counts[i])}.`);
  });
}

function sumOf(counts: Float64Array): number {
  return counts.reduce((sum, count) => sum + count, 0);
}
