import type { Sized } from "../../core/bind";
import type { Call } from "../../core/call";
import { BuncclError } from "../../core/error";
import type { Operation, Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/array";
import { launchLocal, loadBuiltin } from "../../cuda/builtin";
import { MemoryOps } from "../../cuda/memory-ops";
import type { Module } from "../../cuda/module";
import type { Board } from "../../job/board";
import type { GpuRank } from "../gpu-rank";
import { StagedTransport } from "../staged";
import type { RankBuffers, Transport } from "../transport";
import { FLAG } from "./flag-layout";
import { ABORTED_OFFSET, newSignals, PeerKernels } from "./kernels";

// A call's header has three notes for the input, and three for the output.
const [SLOT, GENERATION, OFFSET] = [0, 1, 2];
const [INPUT, OUTPUT] = [0, 3];
/** In place of a slot. */
const [EMPTY, UNEXPORTABLE] = [0, -1];

const [POST, LAUNCH, STAGED] = [0, 1, 2];

/**
 * Our own kernels, between the processes of one machine. Each call is one step on the board, in which every rank says
 * where its buffers are. If any cannot be exported, all go through scratch memory that can.
 */
export class IpcJobTransport implements Transport {
  readonly name = "ipc";
  readonly #gpu: GpuRank;
  readonly #board: Board;
  readonly #signals: DeviceArray;
  readonly #kernels: PeerKernels;
  readonly #status: number;
  /** Where processes share a GPU, a kernel that spun would hold it for a whole time slice. Their streams wait instead. */
  readonly #meetings:
    | { readonly before: MemoryOps; readonly after: MemoryOps; readonly fetchAbort: Module }
    | undefined;
  readonly #outer: HeaderStep = new HeaderStep(this);
  #staged: StagedTransport | undefined;

  static *open(gpu: GpuRank, sharesGpus: boolean): Steps<IpcJobTransport> {
    const { control, device } = gpu;
    using unlessOpened = new DisposableStack();
    let signals!: DeviceArray;
    const ranks = yield* control.together(() => {
      signals = unlessOpened.use(newSignals(device));
      return { ...signals.allocation.export().reference, multiprocessors: device.multiprocessors };
    });
    let transport!: IpcJobTransport;
    yield* control.together(() => {
      const addresses = ranks.map((rank, r) =>
        r === control.members.rank ? signals.address : gpu.memoryOf(r, rank).addressOf(rank.slot, rank.generation),
      );
      // A block for each multiprocessor leaves half of it free.
      const maxBlocks = Math.min(...ranks.map(({ multiprocessors }) => multiprocessors));
      transport = new IpcJobTransport(
        gpu,
        signals,
        new PeerKernels([device], addresses, maxBlocks, control.watch.timeout),
        sharesGpus,
      );
    });
    unlessOpened.move();
    return transport;
  }

  private constructor(gpu: GpuRank, signals: DeviceArray, kernels: PeerKernels, sharesGpus: boolean) {
    const { flags, control } = gpu;
    const { rank, size } = control.board;
    const peers = [...Array(size).keys()].filter((peer) => peer !== rank);
    // A rank raises a flag again only after a meeting of the other kind, and by then its peer has lowered it.
    const meeting = (kind: number): MemoryOps =>
      new MemoryOps(
        peers.map((peer) => flags.addressOf(kind, peer, rank)),
        peers.map((peer) => flags.addressOf(kind, rank, peer)),
      );
    this.#gpu = gpu;
    this.#board = control.board;
    this.#signals = signals;
    this.#kernels = kernels;
    this.#status = flags.statusAddress;
    if (!sharesGpus) return;
    const [fetchAbort] = loadBuiltin([gpu.device], "local.cu", "fetch_flag", ["uint32"]);
    this.#meetings = { before: meeting(FLAG.entered), after: meeting(FLAG.finished), fetchAbort: fetchAbort! };
  }

  start(call: Call, buffers: RankBuffers): Operation {
    // A piece of a staged call starts while the whole is still under way.
    return (this.#outer.isStaged ? new HeaderStep(this) : this.#outer).start(call, buffers);
  }

  close(): void {
    this.#staged?.close();
    this.#signals.close();
  }

  /** Posts this rank's header, if there is room. */
  post(call: Call, { input, output, inputAddress, outputAddress }: RankBuffers): boolean {
    if (!this.#board.hasRoom()) return false;
    // Compiling takes a while, which the peers had better spend waiting on the host.
    if (call.count > 0) this.#kernels.modulesFor(call);
    this.#describe(INPUT, input, inputAddress);
    this.#describe(OUTPUT, output, outputAddress);
    this.#board.post();
    return true;
  }

  get hasArrived(): boolean {
    return this.#board.arrived();
  }

  /** Enqueues the call, or returns the operation that will. */
  launch(call: Call, buffers: RankBuffers): Operation | undefined {
    const board = this.#board;
    const kernels = this.#kernels;
    if (call.count === 0) return undefined;
    for (let rank = 0; rank < board.size; rank++) {
      if (board.note(rank, INPUT + SLOT) !== UNEXPORTABLE && board.note(rank, OUTPUT + SLOT) !== UNEXPORTABLE) continue;
      if (this.#outer.isStaged)
        throw new BuncclError("unavailable", "CUDA refuses to export this process's memory. Use another transport.");
      this.#staged ??= new StagedTransport(this.#gpu.device, board.rank, "gpu", this);
      return this.#staged.start(call, buffers);
    }
    for (let rank = 0; rank < board.size; rank++) {
      kernels.inputs[rank] = rank === board.rank ? buffers.inputAddress : this.#addressOf(rank, INPUT);
      kernels.outputs[rank] = rank === board.rank ? buffers.outputAddress : this.#addressOf(rank, OUTPUT);
    }
    if (this.#meetings) {
      this.#meetings.before.enqueue(buffers.stream);
      launchLocal(
        this.#meetings.fetchAbort,
        buffers.stream,
        this.#signals.address + ABORTED_OFFSET,
        this.#status,
        1,
        1,
      );
    }
    kernels.launch(call, kernels.modulesFor(call)[0]!, board.rank, buffers.stream, this.#status, !this.#meetings);
    this.#meetings?.after.enqueue(buffers.stream);
    return undefined;
  }

  #describe(at: number, array: Sized | undefined, address: number): void {
    const board = this.#board;
    const isNeeded = array !== undefined && array.length > 0 && board.size > 1;
    const exported = isNeeded ? (array as DeviceArray).allocation.exportForPeers() : undefined;
    board.setNote(at + SLOT, exported ? exported.reference.slot : isNeeded ? UNEXPORTABLE : EMPTY);
    if (!exported) return;
    board.setNote(at + GENERATION, exported.reference.generation);
    board.setNote(at + OFFSET, address - exported.value);
  }

  #addressOf(rank: number, at: number): number {
    const board = this.#board;
    const slot = board.note(rank, at + SLOT);
    if (slot === EMPTY) return 0;
    return this.#gpu.memoryOf(rank).addressOf(slot, board.note(rank, at + GENERATION)) + board.note(rank, at + OFFSET);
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
