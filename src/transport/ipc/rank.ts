import type { Sized } from "../../core/bind";
import { type BlockCollective, type Call, REDUCES, SCATTERS } from "../../core/call";
import { BuncclError } from "../../core/error";
import type { Operation, Steps } from "../../core/operation";
import { clip, KiB, MiB, roundUp } from "../../core/size";
import { DeviceArray, type MemoryOps, type Module, onDemand, type Stream, vendor } from "../../cuda/internal";
import { ABORTED_OFFSET, newSignals, PeerKernels } from "../../cuda/kernels/direct";
import { launchLocal, loadFetchFlag } from "../../cuda/kernels/local";
import { type Deadline, deadlineOn } from "../../cuda/kernels/peers";
import type { StepRing } from "../../job/control/step-ring";
import type { GpuRank } from "../gpu-rank";
import { StagedTransport } from "../staged/collectives";
import type { RankBuffers, Transport } from "../transport";
import { FLAG } from "./flag-layout";

// A call's header has three inline numbers for the input, and three for the output.
const [SLOT, GENERATION, OFFSET] = [0, 1, 2];
const [INPUT, OUTPUT] = [0, 3];
/** In place of a slot. */
const [EMPTY, UNEXPORTABLE] = [0, -1];

const [POST, LAUNCH, STAGED] = [0, 1, 2];

/** An all-reduce up to this size goes through the inbox, which saves a meeting. */
const INBOX_BYTES = 16 * MiB;
/** Above this, a root that sent its message to every GPU by itself would take longer than a second meeting. */
const RELAYED_BYTES = 256 * KiB;
/** Slices are multiples of this, so each is as aligned as the first. */
const SLICE_BYTES = 512;

/**
 * Our own kernels, between the processes of one machine. Each call is one step on the ring, in which every rank says
 * where its buffers are. If any cannot be exported, all go through scratch memory that can.
 *
 * A kernel writes only to its own rank's output and to the peers' inboxes. A rank whose call has failed cannot stop its
 * peers' kernels, and they must not change a buffer that it has taken back.
 */
export class IpcJobTransport implements Transport {
  readonly name = "ipc";
  readonly #gpu: GpuRank;
  readonly #ring: StepRing;
  readonly #signals: DeviceArray;
  readonly #kernels: PeerKernels;
  readonly #status: number;
  /** Where processes share a GPU, a kernel that spun would hold it for a whole time slice. Their streams wait instead. */
  readonly #barriers:
    | (Readonly<Record<"before" | "halfway" | "after", MemoryOps>> & { readonly fetchAbort: Module })
    | undefined;
  readonly #deadline: Deadline | undefined;
  #inbox: DeviceArray | undefined;
  readonly #outer: HeaderStep = new HeaderStep(this);
  #staged: StagedTransport | undefined;

  static *open(gpu: GpuRank, sharesGpus: boolean): Steps<IpcJobTransport> {
    const { control, device } = gpu;
    using unlessOpened = new DisposableStack();
    let signals!: DeviceArray;
    const ranks = yield* control.allGatherResults(() => {
      signals = unlessOpened.use(newSignals(device));
      return { ...signals.allocation.export().reference, multiprocessors: device.multiprocessors };
    });
    let transport!: IpcJobTransport;
    yield* control.allGatherResults(() => {
      const addresses = ranks.map((rank, r) =>
        r === control.members.rank ? signals.address : gpu.memoryOf(r, rank).addressOf(rank.slot, rank.generation),
      );
      // A block for each multiprocessor leaves half of it free.
      const maxBlocks = Math.min(...ranks.map(({ multiprocessors }) => multiprocessors));
      transport = new IpcJobTransport(gpu, signals, new PeerKernels([device], addresses, maxBlocks), sharesGpus);
    });
    unlessOpened.move();
    return transport;
  }

  private constructor(gpu: GpuRank, signals: DeviceArray, kernels: PeerKernels, sharesGpus: boolean) {
    const { flags, control } = gpu;
    const { rank, size } = control.ring;
    const peers = [...Array(size).keys()].filter((peer) => peer !== rank);
    const { MemoryOps } = onDemand.memoryOps();
    // A rank raises a flag again only after a meeting of another kind, and by then its peer has lowered it.
    const barrier = (kind: number): MemoryOps =>
      new MemoryOps(
        peers.map((peer) => flags.addressOf(kind, peer, rank)),
        peers.map((peer) => flags.addressOf(kind, rank, peer)),
      );
    this.#gpu = gpu;
    this.#ring = control.ring;
    this.#signals = signals;
    this.#kernels = kernels;
    this.#status = flags.statusAddress;
    this.#deadline = sharesGpus ? undefined : deadlineOn(gpu.device, this.#status, control.watchdog.timeout);
    if (!sharesGpus) return;
    this.#barriers = {
      before: barrier(FLAG.entered),
      halfway: barrier(FLAG.halfway),
      after: barrier(FLAG.finished),
      fetchAbort: loadFetchFlag(gpu.device),
    };
  }

  start(call: Call, buffers: RankBuffers): Operation {
    // A piece of a staged call starts while the whole is still under way.
    return (this.#outer.isStaged ? new HeaderStep(this) : this.#outer).start(call, buffers);
  }

  close(): void {
    this.#staged?.close();
    this.#inbox?.close();
    this.#signals.close();
  }

  /** Posts this rank's header, if there is room. */
  post(call: Call, { input, output, inputAddress, outputAddress }: RankBuffers): boolean {
    if (!this.#ring.hasRoom()) return false;
    // Compiling takes a while, which the peers had better spend waiting on the host.
    if (call.count > 0 && this.#reduces(call)) this.#kernels.modulesFor(call);
    if (call.count > 0) this.#kernels.pullersFor(call);
    this.#describe(INPUT, input, inputAddress);
    if (this.#usesInbox(call)) {
      this.#inbox ??= DeviceArray.scratch(this.#gpu.device, INBOX_BYTES + SLICE_BYTES);
      this.#describe(OUTPUT, this.#inbox, this.#inboxFor(outputAddress));
    } else {
      this.#describe(OUTPUT, this.#goesInSlices(call) ? output : undefined, outputAddress);
    }
    this.#ring.post();
    return true;
  }

  get hasArrived(): boolean {
    return this.#ring.arrived();
  }

  /** Enqueues the call, or returns the operation that will. */
  launch(call: Call, buffers: RankBuffers): Operation | undefined {
    const ring = this.#ring;
    const kernels = this.#kernels;
    if (call.count === 0) return undefined;
    for (let rank = 0; rank < ring.size; rank++) {
      if (ring.inline(rank, INPUT + SLOT) !== UNEXPORTABLE && ring.inline(rank, OUTPUT + SLOT) !== UNEXPORTABLE)
        continue;
      if (this.#outer.isStaged)
        throw new BuncclError(
          "unavailable",
          `${vendor.name} refuses to export this process's memory. Use another transport.`,
        );
      this.#staged ??= new StagedTransport(this.#gpu.device, ring.rank, "gpu", this);
      return this.#staged.start(call, buffers);
    }
    for (let rank = 0; rank < ring.size; rank++) {
      kernels.inputs[rank] = rank === ring.rank ? buffers.inputAddress : this.#addressOf(rank, INPUT);
      kernels.outputs[rank] = rank === ring.rank ? buffers.outputAddress : this.#addressOf(rank, OUTPUT);
    }
    const { stream } = buffers;
    if (this.#barriers) {
      this.#barriers.before.enqueue(stream);
      launchLocal(this.#barriers.fetchAbort, stream, this.#signals.address + ABORTED_OFFSET, this.#status, 1, 1);
    }
    if (this.#usesInbox(call)) this.#throughInbox(call, buffers);
    else if (this.#goesInSlices(call)) this.#inSlices(call, stream);
    else this.#pull(call, stream);
    return undefined;
  }

  #reduces(call: Call): boolean {
    return call.has(REDUCES) && this.#ring.size > 1;
  }

  #usesInbox(call: Call): boolean {
    return call.name === "allReduce" && this.#reduces(call) && call.count > 0 && call.bytes <= INBOX_BYTES;
  }

  #goesInSlices({ name, bytes, size }: Call): boolean {
    if (name === "allReduce") return size > 1 && bytes > INBOX_BYTES;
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
    const [module] = this.#reduces(call) ? kernels.modulesFor(call) : kernels.pullersFor(call);
    kernels.launch(module!, call.bytes, rank, stream, this.#deadline);
    this.#barriers?.after.enqueue(stream);
  }

  /** Each rank puts its share of the result in every inbox. The next call's first meeting frees them again. */
  #throughInbox(call: Call, { outputAddress, stream }: RankBuffers): void {
    const kernels = this.#kernels;
    const { rank, size } = this.#ring;
    const inbox = this.#inboxFor(outputAddress);
    kernels.outputs[rank] = inbox;
    kernels.launch(kernels.modulesFor(call)[0]!, kernels.setShare(call, rank), rank, stream, this.#deadline);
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
    kernels.launch(reduces ? kernels.modulesFor(call)[0]! : puller, slice, rank, stream, this.#deadline);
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

class HeaderStep implements Operation {
  readonly #transport: IpcJobTransport;
  #call!: Call;
  #buffers!: RankBuffers;
  #phase = POST;
  #staging: Operation | undefined;

  constructor(transport: IpcJobTransport) {
    this.#transport = transport;
  }

  get isStaged(): boolean {
    return this.#staging !== undefined;
  }

  start(call: Call, buffers: RankBuffers): this {
    this.#call = call;
    this.#buffers = buffers;
    this.#phase = POST;
    return this;
  }

  advance(): boolean {
    if (this.#phase === POST) {
      if (!this.#transport.post(this.#call, this.#buffers)) return false;
      this.#phase = LAUNCH;
    }
    if (this.#phase === LAUNCH) {
      if (!this.#transport.hasArrived) return false;
      this.#staging = this.#transport.launch(this.#call, this.#buffers);
      this.#phase = STAGED;
    }
    if (this.#staging?.advance() === false) return false;
    this.#staging = undefined;
    return true;
  }

  abandon(): void {
    this.#staging?.abandon?.();
  }
}
