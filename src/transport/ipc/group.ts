import { type BlockCollective, type Call, UNEVEN } from "../../core/call";
import { BuncclError } from "../../core/error";
import { FINISHED, type Operation } from "../../core/operation";
import {
  type Device,
  type DeviceArray,
  type Graph,
  type Module,
  meet,
  onDemand,
  type Replays,
  type Stream,
} from "../../cuda/internal";
import { newSignals, PeerKernels } from "../../cuda/kernels/direct";
import { type Deadline, MAX_RANKS } from "../../cuda/kernels/peers";
import type { RankBuffers, Transport } from "../transport";
import { KernelStatus } from "./status";

/** Whether each rank copies what the others have for it, and does not do a share of the work for all. */
function pulls({ name }: Call): boolean {
  return (name satisfies "allReduce" | "reduce" | "broadcast" | BlockCollective) === "allToAll";
}

/** Our own kernels, with every rank in this process. */
export class IpcGroupTransport implements Transport<readonly RankBuffers[]> {
  readonly name = "ipc";
  readonly #kernels: PeerKernels;
  readonly #signals: readonly DeviceArray[];
  readonly #status: KernelStatus;
  readonly #deadlines: readonly Deadline[];
  readonly #devices: readonly Device[];
  readonly #replays: Replays;
  #call!: Call;
  #modules!: readonly Module[];

  constructor(devices: readonly Device[], timeout: number) {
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

    this.#status = new KernelStatus(devices, timeout);
    this.#deadlines = devices.map((device) => this.#status.deadlineOn(device));
    this.#signals = devices.map(newSignals);
    const addresses = this.#signals.map(({ address }) => address);
    this.#kernels = new PeerKernels(devices, addresses, maxBlocks);
    this.#devices = devices;
    this.#replays = new (onDemand.replays().Replays)(devices, 2 + 2 * devices.length, () => {
      for (const [rank, { stream }] of devices.entries()) this.#launch(rank, stream, true);
    });
  }

  start(call: Call, all: readonly RankBuffers[]): Operation {
    this.#status.check(0);
    if (call.count === 0) return FINISHED;
    const kernels = this.#kernels;
    this.#call = call;
    this.#modules = pulls(call) ? kernels.pullersFor(call) : kernels.modulesFor(call);
    for (let rank = 0; rank < all.length; rank++) {
      kernels.inputs[rank] = all[rank]!.inputAddress;
      kernels.outputs[rank] = all[rank]!.outputAddress;
    }
    // A GPU may run a graph's branches one after another, so within one graph the ranks meet through its edges.
    const graph = all[0]!.stream.capture;
    const isOneGraph = graph !== undefined && graph === all.at(-1)!.stream.capture;
    const replay = graph || call.flags & UNEVEN ? undefined : this.#findReplay(call, all);
    if (graph) this.#prepareCapture(all);
    if (isOneGraph) meet(all.map(({ stream }) => stream));
    try {
      for (let rank = 0; rank < all.length; rank++) {
        const { stream } = all[rank]!;
        if (!graph) this.#status.watch(rank, stream);
        if (replay) replay[rank]!.enqueue(stream);
        else this.#launch(rank, stream, !isOneGraph);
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
    using stack = new DisposableStack();
    for (const signals of this.#signals) stack.use(signals);
    stack.use(this.#replays);
    this.#status.close();
  }

  #launch(rank: number, stream: Stream, waits: boolean): void {
    const call = this.#call;
    const kernels = this.#kernels;
    const bytes = pulls(call) ? kernels.setPulls(call, rank) : kernels.setShare(call, rank);
    kernels.launch(this.#modules[rank]!, bytes, rank, stream, waits ? this.#deadlines[rank] : undefined);
  }

  #findReplay(call: Call, all: readonly RankBuffers[]): readonly Graph[] | undefined {
    const { key } = this.#replays;
    key[0] = call.code;
    key[1] = call.count;
    for (let rank = 0; rank < all.length; rank++) {
      // A graph is uploaded on its device's own stream, which a call on another must not wait for.
      if (all[rank]!.stream !== this.#devices[rank]!.stream) return undefined;
      key[2 + 2 * rank] = all[rank]!.inputAddress;
      key[3 + 2 * rank] = all[rank]!.outputAddress;
    }
    return this.#replays.find();
  }

  #prepareCapture(all: readonly RankBuffers[]): void {
    for (const [rank, { stream }] of all.entries()) {
      stream.capture!.dependOn(this.#status, (launchStream) => this.#status.watch(rank, launchStream));
    }
  }
}
