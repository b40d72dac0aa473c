import { CAPTURED, type Call, UNEVEN } from "../../core/call";
import { hasCode } from "../../core/error";
import { FINISHED, type Operation, type Steps } from "../../core/operation";
import { isDestroyEnding, isDestroying } from "../../nccl/destroy";
import { NcclHandle } from "../../nccl/handle";
import { blocksFor } from "../../nccl/limits";
import { roomFor } from "../gpu-facts";
import type { GpuRoute } from "../select-gpu";
import type { RankBuffers, RankContext, Transport } from "../transport";
import { NcclTransport, oneCallFor } from "./collectives";

/** How many lengths of each kind of call are remembered. */
const MOST_COUNTS = 4096;
/** Among more ranks, the sends and receives that a stream may hold could fill NCCL's queue of work. */
const MOST_PEERS = 16;

/**
 * NCCL for one rank of a communicator. NCCL connects the peers that a call needs when it first sees one like it, and waits
 * for them there. So a new kind of call goes to the thread that can be left behind, and only a repeat is made directly.
 */
export class NcclRankTransport implements Transport {
  readonly name = "nccl";
  readonly #handle: NcclHandle;
  readonly #inner: NcclTransport;
  readonly #all: RankBuffers[] = [];
  /** By a call's code, the counts that it has been made with. */
  readonly #known = new Map<number, Set<number>>();
  /** Within one process, or on its windows, NCCL may write straight to a peer's buffer, as far as its own count goes. */
  readonly #areApart: boolean;

  /** Takes over the handle. */
  constructor({ accumulate, control }: RankContext, { facts }: GpuRoute, handle: NcclHandle, hasWindows = false) {
    this.#handle = handle;
    this.#inner = new NcclTransport([handle], accumulate, control.members.spansMachines);
    this.#areApart = !hasWindows && new Set(facts.map(({ process }) => process)).size === facts.length;
  }

  load(call: Call): void {
    this.#inner.load(call);
  }

  /** NCCL can crash if it is aborted while it connects for a call that the peers did not make. */
  runsAhead(call: Call): boolean {
    return this.#areApart && this.#isKnown(call);
  }

  start(call: Call, buffers: RankBuffers): Operation {
    const isKnown = this.#isKnown(call);
    this.#all[0] = buffers;
    this.#handle.isConnected = isKnown;
    try {
      this.#inner.start(call, this.#all);
    } catch (error) {
      throw isKnown && hasCode(error, "native") ? this.#handle.fail(error) : error;
    }
    if (!isKnown) this.#remember(call);
    return FINISHED;
  }

  close(): void {
    this.#inner.close();
  }

  /** Whether NCCL is sure to take it without waiting. */
  #isKnown({ code, count }: Call): boolean {
    return this.#known.get(code)?.has(count) === true && !isDestroying();
  }

  #remember(call: Call): void {
    const isPlain = oneCallFor(call) && !this.#inner.exchanges(call);
    if (call.flags & (CAPTURED | UNEVEN) || !(isPlain || call.size <= MOST_PEERS)) return;
    const counts = this.#known.getOrInsert(call.code, new Set());
    if (counts.size === MOST_COUNTS) counts.clear();
    counts.add(call.count);
  }
}

/** A communicator of all the members, each of which runs this. */
export function* openHandle(context: RankContext, route?: GpuRoute): Steps<NcclHandle> {
  const { control, gpu } = context;
  const { rank, size } = control.members;
  const [id] = yield* control.allGatherResults(() => (rank === 0 ? NcclHandle.uniqueId() : undefined));
  const blocks = route?.sharesGpus && route.areThreads ? blocksFor(roomFor(context, route)) : undefined;
  const handle = gpu.openNccl({ id: id!, rank, size, blocks });
  if (size > 1) yield* handle.delegate();
  // It is soon over while the GPU is idle, and could drag on between the kernels of a loop.
  while (isDestroyEnding(control.watchdog.timeout)) yield;
  return handle;
}
