import { BuncclError, type ErrorCode, usageError } from "../../core/error";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/array";
import { reclaim } from "../../cuda/ipc/reclaim";
import type { Stream } from "../../cuda/stream";
import type { ControlPlane } from "../../job/control/control-plane";
import { attributed, survivable } from "../../job/health/failure";
import { transferNumber } from "../../job/health/flight-recorder";
import { hasQueuedOps, OpQueue, waitFor } from "../../job/progress";
import type { MpiHandle } from "../../mpi/handle";
import type { GpuTransfers } from "../../transport/p2p/gpu";
import type { PeerConnection } from "../../transport/p2p/peer-connection";
import type { Route } from "../../transport/select";
import { lazy } from "../lazy";
import type { CommContext } from "./context";
import type { Request } from "./request";

/** As much of an error's text as fits a control message, however it is encoded. */
const MESSAGE_CHARS = 320;

/** The transfers to one peer, or from one, in the order made. */
export class P2pQueue extends OpQueue<Request> {
  readonly connection: PeerConnection;
  readonly control: ControlPlane;
  readonly #context: CommContext;
  readonly #callNumber: number;
  #route: Route | undefined;
  #mpi: MpiHandle | undefined;
  #gpu: GpuTransfers | undefined;

  constructor(context: CommContext, peer: number, sends: boolean) {
    const { control, shm, layout, mpi } = context;
    super(control.watchdog, control.ring.shared);
    const overMpi = peer !== control.members.rank && (context.prefersMpi || control.members.localRankOf(peer) < 0);
    this.connection = new lazy.peerConnection.PeerConnection(
      control,
      shm.context,
      layout,
      peer,
      sends,
      overMpi ? mpi : undefined,
    );
    this.control = control;
    this.#mpi = mpi;
    this.#callNumber = transferNumber(control.members.jobRanks[peer]!, sends);
    this.#context = context;
  }

  /** The way that its GPU transfers go, once one has. */
  get route(): Route | undefined {
    return this.#route;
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
    const { connection } = this;
    this.control.recorder.record(this.control.label, this.#callNumber, call.code, call.count);
    connection.begin(call);
    if (call.flags === 0 && connection.pipe !== undefined)
      return connection.pipe.start(call.code, call.count, buffers.inputAddress, call.bytes);
    return new Procedure(this.#transfer(request));
  }

  protected get position(): number {
    return this.connection.position;
  }

  protected get waitInfo(): PeerConnection {
    return this.connection;
  }

  *#transfer({ call, buffers, isOnGpu }: Request): Steps {
    const { connection } = this;
    yield* connection.announce();
    if (call.count === 0) return;
    if (!this.#route && (isOnGpu || !connection.carriesHostBytes)) yield* this.#findWay(!isOnGpu);
    if (!isOnGpu && connection.carriesHostBytes) return yield* connection.move(buffers.inputAddress, call.bytes);

    this.#gpu ??= new lazy.gpu.GpuTransfers(this.#context.gpu, connection);
    reclaim();
    if (isOnGpu) {
      (buffers.input as DeviceArray).order.precede(this.#gpu.stream);
      // Closing a stream has waited for its work.
      if (!buffers.stream.closed) this.#gpu.stream.waitFor(buffers.stream);
    }
    yield* this.#gpu.move(this.#route!, buffers);
  }

  /** Settles the route or, for host arrays that have none, gives the connection MPI. */
  *#findWay(forHostArrays: boolean): Steps {
    const { connection } = this;
    try {
      this.#route = yield* this.#negotiate(forHostArrays);
    } catch (error) {
      if (connection.carriesHostBytes || !this.#context.needsMpiAfter(error, forHostArrays)) throw error;
      // The other members may be busy, so these two make do with the job's handle, and a tag that the receiver picks.
      const [onDemand, peer] = [this.#context.job.mpiOnDemand!, this.control.members.jobRanks[connection.peer]!];
      const [, tag] = yield* this.#exchange(() => onDemand.start() && onDemand.newTag(peer));
      this.#mpi = onDemand.start();
      connection.useMpi(this.#mpi, peer, tag!);
      if (!forHostArrays) this.#route = yield* this.#negotiate(false);
    }
  }

  *#negotiate(forHostArrays: boolean): Steps<Route> {
    const context = this.#context;
    const facts = yield* this.#exchange(() => context.gpuFacts(forHostArrays, undefined, this.#mpi));
    // A rank needs no library to copy within its own GPU.
    if (this.connection.peer === this.control.members.rank) return "ipc";
    const tested = yield* lazy.gpu.testRankPeers(context.gpu, facts, (action) => this.#exchange(action));
    return context.routeAmong(tested, undefined, this.#mpi).route;
  }

  /** Both ends try `action`, and get the sender's result and then the receiver's, or the same error. */
  *#exchange<T>(action: () => T): Steps<T[]> {
    const { connection } = this;
    const { rank } = this.control.members;
    type Side = { value: T } | { code: ErrorCode; message: string };
    let own: Side;
    try {
      own = { value: action() };
    } catch (error) {
      const { code, message } = attributed(error, this.watchdog.nameOf(rank));
      own = { code, message: message.slice(0, MESSAGE_CHARS) };
    }
    yield* connection.sendControl(own);
    const theirs = yield* connection.receiveControl<Side>();
    return (connection.sends ? [own, theirs] : [theirs, own]).map((side) => {
      if ("value" in side) return side.value;
      throw survivable(new BuncclError(side.code, side.message, { ranks: [side === own ? rank : connection.peer] }));
    });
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

  of({ peer, sends }: Request): P2pQueue {
    const index = 2 * peer + (sends ? 1 : 0);
    this.#queues[index] ??= new P2pQueue(this.#context, peer, sends);
    return this.#queues[index];
  }

  /** Queues a transfer that nobody blocks on. */
  add(request: Request): void {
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
    for (let i = 0; i < requests.length; i++) this.add(requests[i]!);
    const spins = this.#context.control.ring.shared.spins > 0;
    for (let i = 0; i < requests.length; i++) waitFor(requests[i]!, spins);
    for (let i = 0; i < requests.length; i++) if (requests[i]!.isOnGpu) this.#join(requests[i]!);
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
