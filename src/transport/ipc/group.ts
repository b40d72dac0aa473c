import type { Call } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation } from "../../core/operation";
import { type Device, holdLaunches, isAllWorkDone, type Module, meet } from "../../cuda/internal";
import { newSignals, PeerKernels } from "../../cuda/kernels/direct";
import { type Deadline, MAX_RANKS } from "../../cuda/kernels/peers";
import { newInbox, PushKernels } from "../../cuda/kernels/push";
import { areDistinct } from "../group-links";
import type { RankBuffers, Transport } from "../transport";
import { KernelStatus } from "./status";

/** With more calls than this yet to start, the GPU is what the host would wait for. */
const BACKLOG = 4;
const MOST_TICKETS = 2 ** 30;

/** Our own kernels, with every rank in this process. */
export class IpcGroupTransport implements Transport<readonly RankBuffers[]> {
  readonly name = "ipc";
  readonly #kernels: PeerKernels;
  readonly #push: PushKernels;
  readonly #owned: DisposableStack;
  readonly #status: KernelStatus;
  readonly #deadlines: readonly Deadline[];
  #ticket = 0;

  /** It takes over the status, which it makes itself if given a timeout. */
  constructor(devices: readonly Device[], status: KernelStatus | number) {
    if (devices.length > MAX_RANKS)
      throw new BuncclError("unavailable", `The ipc transport takes up to ${MAX_RANKS} ranks, not ${devices.length}.`);
    for (const device of devices) {
      device.checkCanCompile();
      for (const peer of devices) device.enablePeerAccess(peer);
    }
    // Kernels that wait for each other must all be resident. A block for each multiprocessor leaves half of it free.
    const room = ({ ordinal, multiprocessors }: Device): number =>
      Math.floor(multiprocessors / devices.filter((device) => device.ordinal === ordinal).length);
    const maxBlocks = Math.min(...devices.map(room));
    if (maxBlocks === 0)
      throw new BuncclError("unavailable", "More ranks share a GPU than it has multiprocessors. Use fewer.");

    using owned = new DisposableStack();
    const signals = devices.map((device) => owned.use(newSignals(device)).address);
    const inboxes = devices.map((device) => owned.use(newInbox(device, devices.length, maxBlocks)).address);
    this.#status = typeof status === "number" ? new KernelStatus(devices, status) : status;
    this.#deadlines = devices.map((device) => this.#status.deadlineOn(device));
    this.#kernels = new PeerKernels(devices, signals, maxBlocks, {
      isOneGpu: devices.every(({ ordinal }) => ordinal === devices[0]!.ordinal),
    });
    this.#push = new PushKernels(devices, inboxes, maxBlocks, areDistinct(devices) ? "linked" : "shared");
    this.#owned = owned.move();
  }

  load(call: Call): void {
    this.#modulesFor(call, this.#push.takes(call));
  }

  start(call: Call, all: readonly RankBuffers[]): Operation {
    this.#status.check(0);
    if (call.count === 0) return FINISHED;
    const kernels = this.#kernels;
    const push = this.#push;
    // A GPU may run a graph's branches one after another, so within one graph the ranks meet through its edges.
    const graph = all[0]!.stream.capture;
    const isOneGraph = graph !== undefined && graph === all.at(-1)!.stream.capture;
    const isPushed = !isOneGraph && push.takes(call);
    const modules = this.#modulesFor(call, isPushed);
    const keepsUp = this.#nextTicket(graph !== undefined);
    if (keepsUp && modules[0]!.isGraphDue(all[0]!.stream)) this.#prepareGraphs(modules, all, isPushed);
    for (let rank = 0; rank < all.length; rank++) {
      const { inputAddress, outputAddress } = all[rank]!;
      this.#deadlines[rank]!.isGraph = keepsUp;
      kernels.inputs[rank] = inputAddress;
      kernels.outputs[rank] = outputAddress;
    }
    if (graph) this.#prepareCapture(all);
    if (isOneGraph) meet(all.map(({ stream }) => stream));
    try {
      for (let rank = 0; rank < all.length; rank++) {
        const buffers = all[rank]!;
        const deadline = this.#deadlines[rank]!;
        if (!graph) this.#status.watch(rank, buffers.stream);
        if (isPushed) push.launch(modules[rank]!, call, rank, buffers, deadline);
        else kernels.launchShare(modules[rank]!, call, rank, buffers.stream, isOneGraph ? undefined : deadline);
      }
    } catch (error) {
      // The ranks that did launch would wait for the rest.
      this.#status.abort(error as BuncclError);
      throw error;
    }
    if (isOneGraph) meet(all.map(({ stream }) => stream));
    return FINISHED;
  }

  close(): void {
    using _owned = this.#owned;
    this.#status.close();
  }

  #modulesFor(call: Call, isPushed: boolean): readonly Module[] {
    return isPushed ? this.#push.modulesFor(call) : this.#kernels.sharersFor(call);
  }

  /**
   * Numbers the first member's next kernel, and says whether its GPU keeps up. One thread launches for all, so short calls
   * then take as long as the launches, and graphs are quickest. Otherwise kernels that start early are.
   */
  #nextTicket(isCaptured: boolean): boolean {
    if (!isCaptured) this.#ticket = (this.#ticket % MOST_TICKETS) + 1;
    this.#deadlines[0]!.ticket = isCaptured ? 0 : this.#ticket;
    return !isCaptured && (this.#ticket - this.#status.started + MOST_TICKETS) % MOST_TICKETS <= BACKLOG;
  }

  /** It does nothing unless the GPUs are idle, since it might have to wait for them. */
  #prepareGraphs(modules: readonly Module[], all: readonly RankBuffers[], isPushed: boolean): void {
    using lock = holdLaunches(0);
    if (!lock || !isAllWorkDone()) return;
    for (const [rank, { stream }] of all.entries()) {
      if (isPushed) this.#push.prepareGraph(modules[rank]!, stream, rank, this.#deadlines[rank]!);
      else this.#kernels.prepareGraph(modules[rank]!, stream);
    }
  }

  #prepareCapture(all: readonly RankBuffers[]): void {
    for (const [rank, { stream }] of all.entries()) {
      stream.capture!.dependOn(this.#status, (launchStream) => this.#status.watch(rank, launchStream));
    }
  }
}
