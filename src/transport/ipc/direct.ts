import type { Sized } from "../../core/bind";
import { type BlockCollective, type Call, REDUCES, SCATTERS } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation } from "../../core/operation";
import { clip, KiB, MiB, roundUp } from "../../core/size";
import { DeviceArray, type MemoryOps, type Module, type Stream, vendor } from "../../cuda/internal";
import { ABORTED_OFFSET, type PeerKernels } from "../../cuda/kernels/direct";
import { launchLocal, loadFetchFlag } from "../../cuda/kernels/local";
import type { Deadline } from "../../cuda/kernels/peers";
import type { StepRing } from "../../job/control/step-ring";
import type { GpuRank } from "../gpu-rank";
import { MatchedTransport } from "../matched";
import { StagedTransport } from "../staged/collectives";
import type { RankBuffers, Transport } from "../transport";
import { FLAG } from "./flag-layout";

// A call's header has three inline numbers for the input, and three for the output.
const [SLOT, GENERATION, OFFSET] = [0, 1, 2];
const [INPUT, OUTPUT] = [0, 3];
/** In place of a slot. */
const [EMPTY, UNEXPORTABLE] = [0, -1];

/** Where a meeting costs a turn on the GPU, an all-reduce up to this size goes through the inbox, which saves one. */
const INBOX_BYTES = 16 * MiB;
/** With the inboxes, or with NCCL's scratch, four such slots stay under 64 MiB. */
const STAGED_BYTES = 5 * MiB;
/** Above this, a root that sent its message to every GPU by itself would take longer than a second meeting. */
const RELAYED_BYTES = 256 * KiB;
/** Slices are multiples of this, so each is as aligned as the first. */
const SLICE_BYTES = 512;

/**
 * Long calls, whose kernels work straight on the peers' buffers. Each call is one step on the ring, in which every rank
 * says where its buffers are. If any cannot be exported, all go through scratch memory that can.
 *
 * Between processes, a kernel writes only to its own rank's output and to the peers' inboxes. A rank whose call has
 * failed cannot stop its peers' kernels, and they must not change a buffer that it has taken back. A thread's kernel
 * can wait for them to end, since they cannot be killed or suspended alone.
 */
export class DirectTransport implements Transport {
  readonly name = "ipc";
  readonly #gpu: GpuRank;
  readonly #ring: StepRing;
  readonly #signals: number;
  readonly #kernels: PeerKernels;
  readonly #deadline: Deadline | undefined;
  readonly #areThreads: boolean;
  readonly #barriers:
    | (Readonly<Record<"before" | "halfway" | "after", MemoryOps>> & { readonly fetchAbort: Module })
    | undefined;
  #inbox: DeviceArray | undefined;
  #staged: StagedTransport | undefined;

  /** `signals` are this rank's. With no deadline the streams wait for each other, and not the kernels. */
  constructor(
    gpu: GpuRank,
    kernels: PeerKernels,
    signals: number,
    deadline: Deadline | undefined,
    areThreads: boolean,
  ) {
    const { flags, control } = gpu;
    this.#gpu = gpu;
    this.#ring = control.ring;
    this.#signals = signals;
    this.#kernels = kernels;
    this.#deadline = deadline;
    this.#areThreads = areThreads;
    if (deadline) return;
    this.#barriers = {
      before: flags.barrier(FLAG.entered),
      halfway: flags.barrier(FLAG.halfway),
      after: flags.barrier(FLAG.finished),
      fetchAbort: loadFetchFlag(gpu.device),
    };
  }

  close(): void {
    this.#staged?.close();
    this.#inbox?.close();
  }

  load(call: Call): void {
    if (call.count > 0 && (this.#reduces(call) || this.#areThreads)) this.#kernels.sharersFor(call);
    if (call.count > 0 && !this.#areThreads) this.#kernels.pullersFor(call);
  }

  announce(call: Call, { input, output, inputAddress, outputAddress }: RankBuffers): boolean {
    if (!this.#ring.hasRoom()) return false;
    this.#describe(INPUT, input, inputAddress);
    if (this.#usesInbox(call)) {
      this.#inbox ??= DeviceArray.scratch(this.#gpu.device, INBOX_BYTES + SLICE_BYTES);
      this.#describe(OUTPUT, this.#inbox, this.#inboxFor(outputAddress));
    } else {
      this.#describe(OUTPUT, this.#areThreads || this.#goesInSlices(call) ? output : undefined, outputAddress);
    }
    return true;
  }

  start(call: Call, buffers: RankBuffers): Operation {
    const ring = this.#ring;
    const kernels = this.#kernels;
    if (call.count === 0) return FINISHED;
    for (let rank = 0; rank < ring.size; rank++) {
      if (ring.inline(rank, INPUT + SLOT) === UNEXPORTABLE || ring.inline(rank, OUTPUT + SLOT) === UNEXPORTABLE)
        return this.#stage(call, buffers);
    }
    for (let rank = 0; rank < ring.size; rank++) {
      kernels.inputs[rank] = rank === ring.rank ? buffers.inputAddress : this.#addressOf(rank, INPUT);
      kernels.outputs[rank] = rank === ring.rank ? buffers.outputAddress : this.#addressOf(rank, OUTPUT);
    }
    const { stream } = buffers;
    if (this.#barriers) {
      this.#barriers.before.enqueue(stream);
      launchLocal(
        this.#barriers.fetchAbort,
        stream,
        this.#signals + ABORTED_OFFSET,
        this.#gpu.flags.statusAddress,
        1,
        1,
      );
    }
    if (this.#areThreads) kernels.launchShare(kernels.sharersFor(call)[0]!, call, ring.rank, stream, this.#deadline);
    else if (this.#usesInbox(call)) this.#throughInbox(call, buffers);
    else if (this.#goesInSlices(call)) this.#inSlices(call, stream);
    else this.#pull(call, stream);
    return FINISHED;
  }

  #stage(call: Call, buffers: RankBuffers): Operation {
    const gpu = this.#gpu;
    if (this.#staged?.holds(buffers))
      throw new BuncclError(
        "unavailable",
        `${vendor.name} refuses to export this process's memory. Use another transport.`,
      );
    // A piece starts while the whole is still under way, so it has a step of its own.
    this.#staged ??= new StagedTransport(
      gpu.device,
      this.#ring.rank,
      "gpu",
      new MatchedTransport(gpu.control, this, this.#areThreads ? gpu : undefined),
      "ipc",
      STAGED_BYTES,
    );
    return this.#staged.start(call, buffers);
  }

  #reduces(call: Call): boolean {
    return call.has(REDUCES) && this.#ring.size > 1;
  }

  #usesInbox(call: Call): boolean {
    const isShort = call.count > 0 && call.bytes <= INBOX_BYTES;
    return call.name === "allReduce" && this.#reduces(call) && isShort && this.#barriers !== undefined;
  }

  #goesInSlices({ name, bytes, size }: Call): boolean {
    if (name === "allReduce") return size > 1 && (bytes > INBOX_BYTES || !this.#barriers);
    if (name === "broadcast") return size > 2 && bytes > RELAYED_BYTES && !this.#barriers;
    name satisfies "reduce" | BlockCollective;
    return false;
  }

  /** A result lies in the inbox as the output does within its vectors, so that it is copied a vector at a time. */
  #inboxFor(outputAddress: number): number {
    return this.#inbox!.address + (outputAddress % SLICE_BYTES);
  }

  /** Each rank fetches all that it is to get. */
  #pull(call: Call, stream: Stream): void {
    const kernels = this.#kernels;
    const { rank } = this.#ring;
    if (!this.#reduces(call)) kernels.setPulls(call, rank);
    else if (call.has(SCATTERS)) kernels.setShare(call, rank);
    else kernels.setReduction(call, rank, 0, call.bytesBetween(rank, rank));
    const [module] = this.#reduces(call) ? kernels.sharersFor(call) : kernels.pullersFor(call);
    kernels.launch(module!, call.bytes, rank, stream, this.#deadline);
    this.#barriers?.after.enqueue(stream);
  }

  /** Each rank puts its share of the result in every inbox. The next call's first meeting frees them again. */
  #throughInbox(call: Call, { outputAddress, stream }: RankBuffers): void {
    const kernels = this.#kernels;
    const { rank, size } = this.#ring;
    const inbox = this.#inboxFor(outputAddress);
    kernels.outputs[rank] = inbox;
    kernels.launchShare(kernels.sharersFor(call)[0]!, call, rank, stream, this.#deadline);
    this.#barriers?.after.enqueue(stream);
    for (let r = 0; r < size; r++) kernels.setCopy(call, rank, r, outputAddress, inbox, r === rank ? call.bytes : 0);
    kernels.launch(kernels.pullersFor(call)[0]!, call.bytes, rank, stream, undefined);
  }

  /** Each rank makes one slice of the result in its own output, and then fetches the other slices from the peers'. */
  #inSlices(call: Call, stream: Stream): void {
    const kernels = this.#kernels;
    const { inputs, outputs } = kernels;
    const { rank, size } = this.#ring;
    const { bytes, root } = call;
    const slice = roundUp(bytes / size, SLICE_BYTES);
    const [own, ownBytes] = [rank * slice, clip(rank * slice, slice, bytes)];
    const reduces = this.#reduces(call);
    const puller = kernels.pullersFor(call)[0]!;
    if (reduces) kernels.setReduction(call, rank, own, ownBytes);
    for (let r = 0; r < size && !reduces; r++)
      kernels.setCopy(call, rank, r, outputs[rank]! + own, inputs[root]! + own, r === root ? ownBytes : 0);
    kernels.launch(reduces ? kernels.sharersFor(call)[0]! : puller, slice, rank, stream, this.#deadline);
    this.#barriers?.halfway.enqueue(stream);
    for (let r = 0; r < size; r++) {
      const from = !reduces && rank === root ? inputs[root]! : outputs[r]!;
      const missing = r === rank ? 0 : clip(r * slice, slice, bytes);
      kernels.setCopy(call, rank, r, outputs[rank]! + r * slice, from + r * slice, missing);
    }
    kernels.launch(puller, slice, rank, stream, this.#deadline);
    this.#barriers?.after.enqueue(stream);
  }

  #describe(at: number, array: Sized | undefined, address: number): void {
    const ring = this.#ring;
    const isNeeded = array !== undefined && array.length > 0 && ring.size > 1;
    const exported = isNeeded ? (array as DeviceArray).allocation.exportForPeers() : undefined;
    ring.setInline(at + SLOT, exported ? exported.reference.slot : isNeeded ? UNEXPORTABLE : EMPTY);
    if (!exported) return;
    ring.setInline(at + GENERATION, exported.reference.generation);
    ring.setInline(at + OFFSET, address - exported.value);
  }

  #addressOf(rank: number, at: number): number {
    const ring = this.#ring;
    const slot = ring.inline(rank, at + SLOT);
    if (slot === EMPTY) return 0;
    return (
      this.#gpu.memoryOf(rank).addressOf(slot, ring.inline(rank, at + GENERATION)) + ring.inline(rank, at + OFFSET)
    );
  }
}
