// The two ways to enqueue a leg of a transfer, which waits for a flag, copies, and raises a flag.
import { ready, type Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import { holdLaunches, type MemoryOps, onDemand, type Stream } from "../../cuda/internal";
import { type Leg, TransferKernel } from "../../cuda/kernels/transfer";
import type { GpuRank } from "../gpu-rank";
import { FLAG_KINDS } from "./flag-layout";

/** The flags are kinds of `FLAG`. */
export interface LegPlan {
  readonly awaits?: number | undefined;
  readonly copies?: readonly [to: number, from: number, bytes: number];
  readonly raises?: number;
}

export interface Legs {
  enqueue(stream: Stream, plan: LegPlan): void;
  /** The same for a send, which may wait a moment for a receive that `isFollowed` says is still to come. */
  enqueueSend(stream: Stream, plan: LegPlan, isFollowed?: () => boolean): Steps;
}

/** The stream waits and raises by itself, so a process gives up its turn on a shared GPU meanwhile. */
export class StreamLegs implements Legs {
  readonly #gpu: GpuRank;
  readonly #peer: number;
  /** By the kind of flag, what raises the peer's or waits for this rank's. */
  readonly #operations: MemoryOps[] = [];

  constructor(gpu: GpuRank, peer: number) {
    this.#gpu = gpu;
    this.#peer = peer;
  }

  enqueue(stream: Stream, { awaits, copies, raises }: LegPlan): void {
    if (awaits !== undefined) this.#operationFor(awaits, false).enqueue(stream);
    if (copies) stream.copy(...copies);
    if (raises !== undefined) this.#operationFor(raises, true).enqueue(stream);
  }

  enqueueSend(stream: Stream, plan: LegPlan): Steps {
    return ready(this.enqueue(stream, plan));
  }

  #operationFor(kind: number, raises: boolean): MemoryOps {
    if (this.#operations[kind]) return this.#operations[kind];
    const [{ flags, control }, { MemoryOps }] = [this.#gpu, onDemand.memoryOps()];
    this.#operations[kind] = raises
      ? new MemoryOps([flags.addressOf(kind, this.#peer, control.ring.rank)], [])
      : new MemoryOps([], [flags.addressOf(kind, control.ring.rank, this.#peer)]);
    return this.#operations[kind];
  }
}

const COUNT_BYTES = 64;
/** Each kind of flag has a count of its raisings, and then one of blocks. They start as zeros. */
export const COUNTS_BYTES = FLAG_KINDS * COUNT_BYTES;
/** The stream's own copy is quicker for more. */
const COPIED_BYTES = 4 * MiB;
const HELD_MS = 0.2;

const kernels = new WeakMap<GpuRank, TransferKernel>();

/** For threads that share a GPU. Its streams take their waits and copies in turns, but run kernels at once. */
export class KernelLegs implements Legs {
  readonly #kernel: TransferKernel;
  readonly #address: number;
  /** By the kind of flag, how often this end has awaited or raised it. */
  readonly #counts = new Uint32Array(FLAG_KINDS);

  /** Loading waits until no thread is in a launch, and this one's other calls must move meanwhile. */
  static *open(gpu: GpuRank, address: number, maxBlocks: number): Steps<KernelLegs> {
    while (!kernels.has(gpu)) {
      using lock = holdLaunches(0);
      if (lock) kernels.set(gpu, new TransferKernel(gpu.device, gpu.flags.statusAddress, maxBlocks));
      else yield;
    }
    return new KernelLegs(kernels.get(gpu)!, address);
  }

  private constructor(kernel: TransferKernel, address: number) {
    this.#kernel = kernel;
    this.#address = address;
  }

  enqueue(stream: Stream, plan: LegPlan): void {
    if (fits(stream, plan)) {
      this.#kernel.launch(stream, this.#legOf(plan));
      return;
    }
    const { awaits, copies, raises } = plan;
    if (awaits !== undefined) this.enqueue(stream, { awaits });
    stream.copy(...copies!);
    this.enqueue(stream, { raises: raises! });
  }

  *enqueueSend(stream: Stream, plan: LegPlan, isFollowed?: () => boolean): Steps {
    const kernel = this.#kernel;
    // Sharing a launch spares the GPU, but makes the hosts take turns, so it is for a GPU that is behind.
    if (!isFollowed?.() || !fits(stream, plan) || stream.hasRunDry) return this.enqueue(stream, plan);
    const held = { leg: this.#legOf(plan), stream };
    kernel.held = held;
    try {
      for (const end = performance.now() + HELD_MS; isFollowed() && performance.now() < end; ) {
        yield;
        if (kernel.held !== held) return;
      }
    } finally {
      kernel.held = undefined;
    }
    kernel.launch(stream, held.leg);
  }

  #legOf({ awaits, copies: [to, from, bytes] = [0, 0, 0], raises }: LegPlan): Leg {
    const addressOf = (kind: number | undefined): number =>
      kind === undefined ? 0 : this.#address + kind * COUNT_BYTES;
    const next = (kind: number | undefined): number => (kind === undefined ? 0 : ++this.#counts[kind]!);
    const [awaited, raised] = [addressOf(awaits), addressOf(raises)];
    return { awaited, raised, finished: raised + 4, least: next(awaits), value: next(raises), to, from, bytes };
  }
}

/** A grid that waits must leave room for what it waits for, so a rank has one of several blocks on its main stream alone. */
function fits(stream: Stream, { copies }: LegPlan): boolean {
  return (
    !copies || (stream === stream.device.stream && copies[2] <= COPIED_BYTES && ((copies[0] | copies[1]) & 15) === 0)
  );
}
