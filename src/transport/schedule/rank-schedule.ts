import type { Sized } from "../../core/bind";
import { ELEMENT_TYPES, type ElementType } from "../../core/element";
import { operatorId } from "../../core/operator";
import { type Device, DeviceArray, type Stream } from "../../cuda/internal";
import type { GpuLocalOps } from "../../cuda/kernels/schedule";
import { collectedViewOf, mapPrivate } from "../../host/memory";
import { LocalOp } from "../../plan/schedule/local-op";
import { Pieces } from "../../plan/schedule/pieces";
import type { Operand, RingLayout, Task, TaskGraph, TaskPhase } from "../../plan/schedule/tasks";

/** Memory that a schedule names, or that holds its rings. */
export interface Region {
  readonly address: number;
  /** It keeps the address alive, and is a `DeviceArray` on the GPU. */
  readonly array: Sized | undefined;
}

export const NOWHERE: Region = { address: 0, array: undefined };

/** Without a device it is host memory, which the collector unmaps, and whose pages cost nothing until touched. */
export function allocateRegion(device: Device | undefined, bytes: number): Region {
  const array = device && DeviceArray.scratch(device, bytes);
  const address = array?.address ?? mapPrivate(bytes);
  return { address, array: array ?? new Uint8Array(collectedViewOf(address, 1, bytes)) };
}

/** One rank's part in a schedule, cut for one call. It says where each chunk of each task is. */
export class RankSchedule {
  readonly graph: TaskGraph;
  readonly rank: number;
  /** The graph's own, or some of their tasks. */
  readonly phases: readonly TaskPhase[];
  type: ElementType = ELEMENT_TYPES[0]!;
  chunks = 0;
  /** The caller fills these in after `cut`. */
  buffers: readonly Region[] = [];
  scratch = NOWHERE;
  readonly #localOp = new LocalOp();
  #count = -1;
  #op = 0;
  #pieces!: Pieces;
  #layouts: readonly RingLayout[] = [];

  constructor(graph: TaskGraph, rank: number, phases = graph.phases) {
    this.phases = phases;
    this.graph = graph;
    this.rank = rank;
  }

  /** `count` is the elements in a block. */
  cut(type: ElementType, op: number, count: number, chunks: number): this {
    this.#op = op;
    if (type === this.type && count === this.#count && chunks === this.chunks) return this;
    const { graph } = this;
    [this.type, this.#count, this.chunks] = [type, count, chunks];
    this.#pieces = new Pieces(graph.schedule, { count, elementBytes: type.bytes, chunks });
    this.#layouts = graph.phases.map((phase) => graph.layOut(phase, (count * type.bytes) / chunks, chunks));
    return this;
  }

  get scratchBytes(): number {
    return this.scratchBytesOf(this.rank);
  }

  /** Phases take turns in the same scratch. */
  scratchBytesOf(rank: number): number {
    return this.#layouts.reduce((most, { bytes }) => Math.max(most, bytes[rank]!), 0);
  }

  /** The operators of its reduces, whose kernels must be loaded before any rank starts to wait. */
  get operators(): number[] {
    const reduces = this.phases.flatMap(({ tasks }) => tasks.filter(({ from }) => from.length > 1));
    return [...new Set(reduces.map((task) => this.#operatorOf(task)))];
  }

  /** The size of one chunk of a message or copy. */
  bytesOf({ offset, length, to }: Task, chunk: number): number {
    return this.#pieces.bytes(offset, length, chunk) * (to.isWide ? this.type.accumulator.bytes / this.type.bytes : 1);
  }

  regionOf({ buffer }: Operand): Region {
    return buffer < 0 ? this.scratch : this.buffers[buffer]!;
  }

  addressOf(phase: number, task: Task, operand: Operand, chunk: number): number {
    const { address } = this.regionOf(operand);
    const { buffer, at } = operand;
    if (buffer >= 0) return address + this.#pieces.start(at, task.length, chunk) * this.type.bytes;
    const { starts, strides } = this.#layouts[phase]!;
    return address + starts[at]! + (chunk % this.phases[phase]!.rings[at]!.depth) * strides[at]!;
  }

  /** One chunk of a local task. It holds until the next call. */
  localOpOf(phase: number, task: Task, chunk: number): LocalOp {
    const localOp = this.#localOp;
    localOp.type = this.type;
    localOp.op = this.#operatorOf(task);
    localOp.count = this.#pieces.bytes(task.offset, task.length, chunk) / this.type.bytes;
    localOp.inputs = task.from.length;
    localOp.divisor = task.divisor;
    localOp.headroom = task.headroom;
    for (let place = 0; place <= localOp.inputs; place++) {
      const operand = place === 0 ? task.to : task.from[place - 1]!;
      localOp.places[place] = this.addressOf(phase, task, operand, chunk);
      localOp.isWide[place] = Number(operand.isWide);
      localOp.isPartial[place] = Number(operand.isPartial);
    }
    return localOp;
  }

  #operatorOf({ op }: Task): number {
    return op === undefined ? this.#op : operatorId(op);
  }
}

/** A rank of this process whose whole schedule goes on a stream. */
export interface EnqueuedRank {
  readonly rankSchedule: RankSchedule;
  readonly localOps: GpuLocalOps;
  readonly stream: Stream;
  /** By peer, the bytes sent so far. */
  readonly sent: Float64Array;
}
