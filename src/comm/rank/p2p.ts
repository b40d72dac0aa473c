import { BuncclError, type ErrorCode, usageError } from "../../core/error";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/array";
import { sweep } from "../../cuda/ipc/reclaim";
import type { Stream } from "../../cuda/stream";
import type { Control } from "../../job/control/control-plane";
import { attributed, survivable } from "../../job/health/failure";
import { transferNumber } from "../../job/health/flight-recorder";
import { hasQueuedTasks, Track, waitFor } from "../../job/progress";
import type { MpiHandle } from "../../mpi/handle";
import type { GpuTransfers } from "../../transport/p2p/gpu";
import type { Link } from "../../transport/p2p/peer-connection";
import type { Route } from "../../transport/select";
import { lazy } from "../lazy";
import type { Connection } from "./context";
import type { Request } from "./request";

/** As much of a message as fits a letter, however it is encoded. */
const LETTER_CHARS = 320;

/** The transfers to one peer, or from one, in the order made. */
export class Lane extends Track<Request> {
  readonly link: Link;
  readonly control: Control;
  readonly #connection: Connection;
  readonly #flightNumber: number;
  #route: Route | undefined;
  #mpi: MpiHandle | undefined;
  #gpu: GpuTransfers | undefined;

  constructor(connection: Connection, peer: number, sends: boolean) {
    const { control, shm, layout, mpi } = connection;
    super(control.watch, control.board.commons);
    const overMpi = peer !== control.members.rank && (connection.prefersMpi || control.members.localRankOf(peer) < 0);
    this.link = new lazy.link.Link(control, shm.context, layout, peer, sends, overMpi ? mpi : undefined);
    this.control = control;
    this.#mpi = mpi;
    this.#flightNumber = transferNumber(control.members.jobRanks[peer]!, sends);
    this.#connection = connection;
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
    const { link } = this;
    this.control.flight.record(this.control.label, this.#flightNumber, call.code, call.count);
    link.begin(call);
    if (call.marks === 0 && link.pipe !== undefined)
      return link.pipe.start(call.code, call.count, buffers.inputAddress, call.bytes);
    return new Procedure(this.#transfer(request));
  }

  protected get position(): number {
    return this.link.position;
  }

  protected get stall(): Link {
    return this.link;
  }

  *#transfer({ call, buffers, isOnGpu }: Request): Steps {
    const { link } = this;
    yield* link.announce();
    if (call.count === 0) return;
    if (!this.#route && (isOnGpu || !link.carriesHostBytes)) yield* this.#findWay(!isOnGpu);
    if (!isOnGpu && link.carriesHostBytes) return yield* link.move(buffers.inputAddress, call.bytes);

    this.#gpu ??= new lazy.gpu.GpuTransfers(this.#connection.gpu, link);
    sweep();
    if (isOnGpu) {
      (buffers.input as DeviceArray).order.precede(this.#gpu.stream);
      // Closing a stream has waited for its work.
      if (!buffers.stream.closed) this.#gpu.stream.waitFor(buffers.stream);
    }
    yield* this.#gpu.move(this.#route!, buffers);
  }

  /** Settles the route or, for host arrays that have none, gives the link MPI. */
  *#findWay(forHostArrays: boolean): Steps {
    const { link } = this;
    try {
      this.#route = yield* this.#negotiate(forHostArrays);
    } catch (error) {
      if (link.carriesHostBytes || !this.#connection.needsMpiAfter(error, forHostArrays)) throw error;
      // The other members may be busy, so these two make do with the job's handle, and a tag that the receiver picks.
      const [onDemand, peer] = [this.#connection.job.mpiOnDemand!, this.control.members.jobRanks[link.peer]!];
      const [, tag] = yield* this.#exchange(() => onDemand.start() && onDemand.newTag(peer));
      this.#mpi = onDemand.start();
      link.useMpi(this.#mpi, peer, tag!);
      if (!forHostArrays) this.#route = yield* this.#negotiate(false);
    }
  }

  *#negotiate(forHostArrays: boolean): Steps<Route> {
    const connection = this.#connection;
    const facts = yield* this.#exchange(() => connection.gpuFacts(forHostArrays, undefined, this.#mpi));
    // A rank needs no library to copy within its own GPU.
    if (this.link.peer === this.control.members.rank) return "ipc";
    const tested = yield* lazy.gpu.testPeers(connection.gpu, facts, (action) => this.#exchange(action));
    return connection.routeAmong(tested, undefined, this.#mpi).route;
  }

  /** Both ends try `action`, and get the sender's result and then the receiver's, or the same error. */
  *#exchange<T>(action: () => T): Steps<T[]> {
    const { link } = this;
    const { rank } = this.control.members;
    type Side = { value: T } | { code: ErrorCode; message: string };
    let own: Side;
    try {
      own = { value: action() };
    } catch (error) {
      const { code, message } = attributed(error, this.watch.nameOf(rank));
      own = { code, message: message.slice(0, LETTER_CHARS) };
    }
    yield* link.tell(own);
    const theirs = yield* link.hear<Side>();
    return (link.sends ? [own, theirs] : [theirs, own]).map((side) => {
      if ("value" in side) return side.value;
      throw survivable(new BuncclError(side.code, side.message, { ranks: [side === own ? rank : link.peer] }));
    });
  }
}

/** A communicator's transfers. */
export class Lanes {
  readonly #connection: Connection;
  /** Two for each peer, made on first use. */
  readonly #lanes: (Lane | undefined)[];
  /** How many more transfers this rank has sent to itself than it has received. */
  #sentToSelf = 0;

  constructor(connection: Connection) {
    this.#connection = connection;
    this.#lanes = Array(2 * connection.control.members.size).fill(undefined);
  }

  get all(): Lane[] {
    return this.#lanes.filter((lane) => lane !== undefined);
  }

  of({ peer, sends }: Request): Lane {
    const index = 2 * peer + (sends ? 1 : 0);
    this.#lanes[index] ??= new Lane(this.#connection, peer, sends);
    return this.#lanes[index];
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
    const spins = this.#connection.control.board.commons.spins > 0;
    for (let i = 0; i < requests.length; i++) waitFor(requests[i]!, spins);
    for (let i = 0; i < requests.length; i++) if (requests[i]!.isOnGpu) this.#join(requests[i]!);
    const { watch } = this.#connection.control;
    for (let i = 0; i < requests.length; i++) if (requests[i]!.error) throw watch.tell(requests[i]!.error);
  }

  /** Makes later uses of a GPU array wait for its transfer. One that has failed may still have a copy enqueued. */
  orderAfter(request: Request): void {
    const [{ stream }, { buffers }] = [this.of(request), request];
    if (!request.isOnGpu || !stream || stream.closed || buffers.stream.closed) return;
    (buffers.input as DeviceArray).order.startOn(buffers.stream);
    buffers.stream.waitFor(stream);
  }

  /** A transfer of an array comes after a collective that has yet to start on it. */
  #follow(request: Request): Lane {
    if (request.isOnGpu) request.after = (request.buffers.input as DeviceArray).order.collective as Request | undefined;
    return this.of(request);
  }

  /** A peer's side may come after a collective that is still queued here, and that must not wait for this one. */
  #join(request: Request): void {
    const { stream } = this.of(request);
    if (stream && !request.error && hasQueuedTasks()) stream.synchronize();
    else this.orderAfter(request);
  }

  #toSelf({ peer, sends }: Request): number {
    return peer !== this.#connection.control.members.rank ? 0 : sends ? 1 : -1;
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
