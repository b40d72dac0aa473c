import { BuncclError, usageError } from "../../core/error";
import {
  type NativeOperation,
  type Operation,
  outcomeOf,
  Procedure,
  resultsOf,
  type Steps,
} from "../../core/operation";
import type { TransportName } from "../../core/transports";
import { type DeviceArray, reclaim, type Stream, vendor } from "../../cuda/internal";
import type { ControlPlane } from "../../job/control/control-plane";
import { attributed, survivable } from "../../job/health/failure";
import { transferNumber } from "../../job/health/flight-recorder";
import { hasQueuedOps, OpQueue, waitFor } from "../../job/progress";
import type { GpuTransfers } from "../../transport/p2p/gpu";
import type { PeerConnection } from "../../transport/p2p/peer-connection";
import { moduleOf } from "../../transport/registry";
import { chooseHostRoute, MOST_DIRECT } from "../../transport/select";
import type { RouteRanks } from "../../transport/select-gpu";
import type { FastTransfer, HostChannel } from "../../transport/transport";
import type { CommContext } from "./context";
import type { Request } from "./request";

/** As much of an error's text as fits a control message, however it is encoded. */
const MESSAGE_CHARS = 320;

/** The transfers to one peer, or from one, in the order made. */
export class P2pQueue extends OpQueue<Request> implements RouteRanks {
  readonly connection: PeerConnection;
  readonly control: ControlPlane;
  readonly #context: CommContext;
  readonly #callNumber: number;
  #host: { readonly name: TransportName; readonly channel: HostChannel } | undefined;
  #gpu: GpuTransfers | undefined;
  #fast: FastTransfer | undefined;

  constructor(context: CommContext, peer: number, sends: boolean) {
    const { control } = context;
    super(control.watchdog, control.ring.shared);
    this.connection = context.connect(peer, sends);
    if (context.opensWithMpi) this.connection.mpi = { handle: context.mpi!, rank: peer };
    this.control = control;
    this.#callNumber = transferNumber(control.members.jobRanks[peer]!, sends);
    this.#context = context;
    this.#openHost();
  }

  /** The transport that its transfers of one kind take, once that is known. */
  transportOf(isOnGpu: boolean): string | undefined {
    return ((!isOnGpu && this.#host) || this.#gpu)?.name;
  }

  /** Where its GPU transfers have been enqueued. */
  get stream(): Stream | undefined {
    return this.#gpu?.stream;
  }

  close(): void {
    this.#gpu?.[Symbol.dispose]();
  }

  start(request: Request): Operation {
    const { call, buffers } = request;
    this.connection.begin(call);
    if (request.hasBegun) return request.native ?? request.operation!;
    this.control.recorder.record(this.control.label, this.#callNumber, call.code, call.count);
    const channel = this.#host?.channel;
    if (call.flags === 0 && channel?.usesRing) return channel.move(buffers.inputAddress, call.bytes);
    const carried = call.flags === 0 && channel ? this.connection.carry(buffers.inputAddress) : undefined;
    return carried ?? new Procedure(this.#transfer(request));
  }

  openFastPath(): FastTransfer | undefined {
    this.#fast ??= this.#host?.channel.openFastPath?.(this.control, this.#callNumber);
    return this.#fast;
  }

  protected override toNative({ call, buffers }: Request, started: Operation | undefined): NativeOperation | undefined {
    const channel = this.#host?.channel;
    const fast = channel?.lend && this.openFastPath();
    return fast && channel!.lend!(fast, call, buffers.inputAddress, started !== undefined);
  }

  protected get position(): number {
    return this.connection.ring?.position ?? 0;
  }

  protected get waitInfo(): PeerConnection {
    return this.connection;
  }

  /** A rank needs no library to copy to itself. */
  #openHost(): void {
    const [context, { connection }] = [this.#context, this];
    const wanted = connection.peer === this.control.members.rank ? "auto" : context.wanted;
    const name = chooseHostRoute(wanted, {
      isLocal: connection.ring !== undefined,
      hasMpi: this.hasMpi,
      hasUcx: context.hasUcx,
    })?.name;
    this.#host = name && { name, channel: moduleOf(name).host!.connect(context, connection, false) };
  }

  *#transfer(request: Request): Steps {
    const [{ connection }, { call, buffers, isOnGpu }] = [this, request];
    yield* connection.announce();
    if (call.count === 0) return;
    if (isOnGpu || !this.#host) this.#gpu ??= yield* this.#openGpu(isOnGpu);
    if (!isOnGpu && this.#host) return yield* connection.move(this.#host.channel, buffers.inputAddress, call.bytes);

    const gpu = this.#gpu!;
    gpu.catchUp();
    reclaim();
    request.isInline &&= gpu.takesAnyStream;
    const stream = request.isInline ? buffers.stream : gpu.stream;
    if (request.isInline) {
      (buffers.input as DeviceArray).order.startOn(stream);
    } else if (isOnGpu) {
      (buffers.input as DeviceArray).order.precede(stream);
      // Closing a stream has waited for its work.
      if (!buffers.stream.closed) stream.waitFor(buffers.stream);
    }
    const { follower } = request;
    yield* gpu.move(buffers.input, buffers.inputAddress, stream, follower && (() => !follower.done));
  }

  /** There is nothing to open if host arrays get MPI instead. */
  *#openGpu(isOnGpu: boolean): Steps<GpuTransfers | undefined> {
    const [context, { connection }] = [this.#context, this];
    const { findGpuRoute } = require("../../transport/select-gpu") as typeof import("../../transport/select-gpu");
    const { GpuTransfers } = require("../../transport/p2p/gpu") as typeof import("../../transport/p2p/gpu");
    const { roomFor } = require("../../transport/gpu-facts") as typeof import("../../transport/gpu-facts");
    const open = (name: TransportName, maxBlocks?: number): GpuTransfers =>
      new GpuTransfers(name, context.gpu, connection, () => this.#host!.channel, maxBlocks);
    if (connection.peer === this.control.members.rank) return open(MOST_DIRECT);
    const route = yield* findGpuRoute(context, this, context.wanted, isOnGpu ? undefined : () => context.canUseGpu);
    // The first-use test does not cover the kernel of transfers.
    const takesKernel = route?.areThreads && route.sharesGpus && vendor.isProven;
    return route && open(route.name, takesKernel ? roomFor(context, route) : 0);
  }

  // The rest is how its two ends choose a route.

  get hasMpi(): boolean {
    return this.connection.mpi !== undefined;
  }

  /** The other members may be busy, so these two make do with the job's handle, and a tag that the receiver picks. */
  *openMpi(): Steps {
    const [onDemand, rank] = [this.#context.job.mpiOnDemand!, this.control.members.jobRanks[this.connection.peer]!];
    const [, tag] = yield* this.allGatherResults(() => onDemand.start() && onDemand.newTag(rank));
    this.connection.mpi = { handle: onDemand.start(), rank, tag: tag! };
    this.#openHost();
  }

  /** Both ends try `action`, and get the sender's result and then the receiver's, or the same error. */
  *allGatherResults<T>(action: () => T): Steps<T[]> {
    const { connection } = this;
    const { rank } = this.control.members;
    const own = outcomeOf(action, (error) => {
      const { code, message } = attributed(error, this.watchdog.nameOf(rank));
      return { code, message: message.slice(0, MESSAGE_CHARS), ranks: [rank] };
    });
    yield* connection.sendControl(own);
    const theirs = yield* connection.receiveControl<typeof own>();
    const both = connection.sends ? [own, theirs] : [theirs, own];
    return resultsOf(both, ({ code, message, ranks }) => survivable(new BuncclError(code, message, { ranks })));
  }
}

/** A communicator's transfers. */
export class P2pQueues {
  readonly #context: CommContext;
  /** Two for each peer, made on first use. */
  readonly #queues: (P2pQueue | undefined)[];
  /** How many more transfers this rank has sent to itself than it has received. */
  #sentToSelf = 0;

  constructor(context: CommContext) {
    this.#context = context;
    this.#queues = Array(2 * context.control.members.size).fill(undefined);
  }

  get all(): P2pQueue[] {
    return this.#queues.filter((queue) => queue !== undefined);
  }

  of({ peer, sends }: Pick<Request, "peer" | "sends">): P2pQueue {
    const index = 2 * peer + (sends ? 1 : 0);
    this.#queues[index] ??= new P2pQueue(this.#context, peer, sends);
    return this.#queues[index];
  }

  /** Queues a transfer. It `isAlone` if the caller blocks on it, and on all else that is pending. */
  add(request: Request, isAlone = false): void {
    request.isInline = isAlone && request.isOnGpu;
    request.follower = undefined;
    this.#sentToSelf += this.#toSelf(request);
    this.#follow(request).add(request);
  }

  /** Blocks until the transfer has finished or, on the GPU, is on its stream. */
  run(request: Request): void {
    if (request.isOnGpu || this.#toSelf(request) !== 0) this.runTogether([request]);
    else this.of(request).run(request);
  }

  /** The same for several, which progress together. */
  runTogether(requests: readonly Request[]): void {
    this.#checkSelf(requests);
    const isAlone = !hasQueuedOps();
    for (let i = 0; i < requests.length; i++) this.add(requests[i]!, isAlone);
    if (requests.length === 2 && requests[0]!.isInline) this.#pair(requests[0]!, requests[1]!);
    const spins = this.#context.control.ring.shared.spins > 0;
    for (let i = 0; i < requests.length; i++) waitFor(requests[i]!, spins);
    for (let i = 0; i < requests.length; i++)
      if (requests[i]!.isOnGpu && !requests[i]!.isInline) this.#join(requests[i]!);
    const { watchdog } = this.#context.control;
    for (let i = 0; i < requests.length; i++) if (requests[i]!.error) throw watchdog.surface(requests[i]!.error);
  }

  /** Makes later uses of a GPU array wait for its transfer. One that has failed may still have a copy enqueued. */
  orderAfter(request: Request): void {
    const [{ stream }, { buffers }] = [this.of(request), request];
    if (!request.isOnGpu || !stream || stream.closed || buffers.stream.closed) return;
    (buffers.input as DeviceArray).order.startOn(buffers.stream);
    buffers.stream.waitFor(stream);
  }

  /** A send may share a launch with the receive. In any cycle of such pairs, the lowest rank's goes without waiting. */
  #pair(first: Request, second: Request): void {
    const [send, receive] = first.sends ? [first, second] : [second, first];
    const isLowest = this.#context.control.members.rank <= Math.min(send.peer, receive.peer);
    if (send.sends && !receive.sends && receive.isInline && !isLowest) send.follower = receive;
  }

  /** A transfer of an array comes after a collective that has yet to start on it. */
  #follow(request: Request): P2pQueue {
    if (request.isOnGpu) request.after = (request.buffers.input as DeviceArray).order.collective as Request | undefined;
    return this.of(request);
  }

  /** A peer's side may come after a collective that is still queued here, and that must not wait for this one. */
  #join(request: Request): void {
    const { stream } = this.of(request);
    if (stream && !request.error && hasQueuedOps()) stream.synchronize();
    else this.orderAfter(request);
  }

  #toSelf({ peer, sends }: Request): number {
    return peer !== this.#context.control.members.rank ? 0 : sends ? 1 : -1;
  }

  /** Nobody else can make the other half of a transfer with oneself. */
  #checkSelf(requests: readonly Request[]): void {
    let own = 0;
    for (let i = 0; i < requests.length; i++) own += this.#toSelf(requests[i]!);
    const balance = this.#sentToSelf + own;
    if (own * balance <= 0) return;
    throw usageError(
      `A rank's ${own > 0 ? "send to" : "recv from"} itself would wait for ever. Pair it in sendRecv or group.`,
    );
  }
}
