// The executor's channels, over the connections that transfers use, with several messages under way.
import { Call, COLLECTIVE, ON_GPU } from "../../core/call";
import { elementType } from "../../core/element";
import { type Operation, Procedure, progress, type Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import type { Stream } from "../../cuda/stream";
import type { MpiHandle } from "../../mpi/handle";
import type { RequestPool } from "../../mpi/requests";
import { MessageStream } from "../../mpi/stream";
import type { GpuRank } from "../gpu-rank";
import type { P2pChannel } from "../schedule/executor";
import type { Region } from "../schedule/rank-schedule";
import type { Route } from "../select";
import { RankBuffers } from "../transport";
import { GpuTransfers } from "./gpu";
import type { PeerConnection } from "./peer-connection";

const BYTES = elementType("uint8");

/** Host memory through a ring in shared memory. */
export class ShmP2pChannel implements P2pChannel, Operation {
  readonly peer: number;
  readonly window = 1;
  readonly #connection: PeerConnection;
  readonly #call = new Call(1);

  constructor(connection: PeerConnection) {
    this.peer = connection.peer;
    this.#connection = connection;
  }

  get isWaiting(): boolean {
    return this.#connection.awaited().length > 0;
  }

  move(address: number, bytes: number): this {
    this.#connection.begin(this.#call.set(COLLECTIVE.transfer, BYTES, bytes));
    this.#connection.pipe!.start(this.#call.code, bytes, address, bytes);
    return this;
  }

  advance(): boolean {
    const { position } = this.#connection;
    const isDone = this.#connection.pipe!.advance();
    if (this.#connection.position !== position) progress.count++;
    return isDone;
  }
}

/** MPI keeps short messages that nobody expects yet, without limit. After this much, a send waits for its receive. */
const UNCONFIRMED_BYTES = 256 * KiB;

/** Host memory through MPI's non-blocking messages. */
export class MpiP2pChannel implements P2pChannel {
  readonly peer: number;
  readonly window = 16;
  readonly isWaiting = true;
  readonly #stream: MessageStream;
  #unconfirmed = 0;

  /** Whoever runs it polls the pool. */
  constructor(handle: MpiHandle, pool: RequestPool, peer: number, sends: boolean) {
    this.peer = peer;
    this.#stream = new MessageStream(handle, pool, peer, sends, this.window);
  }

  move(address: number, bytes: number): Operation {
    const confirms = this.#unconfirmed + bytes >= UNCONFIRMED_BYTES;
    this.#unconfirmed = confirms ? 0 : this.#unconfirmed + bytes;
    return this.#stream.move(address, bytes, confirms);
  }
}

/** GPU memory by any route, on a stream of its own. One message is enqueued while the one before it is copied. */
export class GpuP2pChannel implements P2pChannel, Disposable {
  readonly peer: number;
  readonly window = 2;
  readonly #connection: PeerConnection;
  readonly #route: Route;
  readonly #transfers: GpuTransfers;
  /** Messages take turns on the connection, by their numbers. */
  #started = 0;
  #enqueued = 0;
  #finished = 0;

  constructor(gpu: GpuRank, connection: PeerConnection, route: Route) {
    this.peer = connection.peer;
    this.#connection = connection;
    this.#route = route;
    this.#transfers = new GpuTransfers(gpu, connection);
  }

  get stream(): Stream {
    return this.#transfers.stream;
  }

  get isBusy(): boolean {
    return this.#started > this.#finished;
  }

  get isWaiting(): boolean {
    return this.#started > this.#enqueued && this.#connection.awaited().length > 0;
  }

  move(address: number, bytes: number, { array }: Region): Operation {
    return new Procedure(this.#move(this.#started++, address, bytes, array));
  }

  *#move(turn: number, address: number, bytes: number, array: Region["array"]): Steps {
    while (turn !== this.#enqueued) yield;
    const call = new Call(1).set(COLLECTIVE.transfer, BYTES, bytes);
    call.flags = ON_GPU;
    this.#connection.begin(call);
    yield* this.#transfers.move(this.#route, Object.assign(new RankBuffers(), { input: array, inputAddress: address }));
    this.#enqueued++;
    yield* this.stream.passed();
    this.#finished++;
  }

  [Symbol.dispose](): void {
    this.#transfers[Symbol.dispose]();
  }
}
