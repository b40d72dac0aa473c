// The executor's channels: those that transfers use, with several messages under way.
import { Call, COLLECTIVE, ON_GPU } from "../../core/call";
import { elementType } from "../../core/element";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import type { GpuTransfers } from "../p2p/gpu";
import type { PeerConnection } from "../p2p/peer-connection";
import type { HostChannel } from "../transport";
import type { P2pChannel } from "./executor";
import type { Region } from "./rank-schedule";

const BYTES = elementType("uint8");

export class HostP2pChannel implements P2pChannel {
  readonly name: string;
  readonly peer: number;
  readonly window: number;
  readonly #connection: PeerConnection;
  readonly #channel: HostChannel;
  readonly #call = new Call(1);

  constructor(name: string, connection: PeerConnection, channel: HostChannel) {
    this.name = name;
    this.peer = connection.peer;
    this.window = channel.window;
    this.#connection = connection;
    this.#channel = channel;
  }

  get isWaiting(): boolean {
    return !this.#channel.usesRing || this.#connection.awaited().length > 0;
  }

  move(address: number, bytes: number): Operation {
    this.#connection.begin(this.#call.set(COLLECTIVE.transfer, BYTES, bytes));
    return this.#channel.move(address, bytes);
  }
}

/** One message is enqueued while the one before it is copied. */
export class GpuP2pChannel implements P2pChannel {
  readonly name: string;
  readonly peer: number;
  readonly window = 2;
  readonly transfers: GpuTransfers;
  /** Messages take turns on the connection, by their numbers. */
  #started = 0;
  #enqueued = 0;
  #finished = 0;

  constructor(transfers: GpuTransfers) {
    this.name = transfers.name;
    this.peer = transfers.connection.peer;
    this.transfers = transfers;
  }

  get isBusy(): boolean {
    return this.#started > this.#finished;
  }

  get isWaiting(): boolean {
    return this.#started > this.#enqueued && this.transfers.connection.awaited().length > 0;
  }

  move(address: number, bytes: number, { array }: Region): Operation {
    return new Procedure(this.#move(this.#started++, address, bytes, array));
  }

  *#move(turn: number, address: number, bytes: number, array: Region["array"]): Steps {
    while (turn !== this.#enqueued) yield;
    const call = new Call(1).set(COLLECTIVE.transfer, BYTES, bytes);
    call.flags = ON_GPU;
    this.transfers.connection.begin(call);
    yield* this.transfers.move(array, address);
    this.#enqueued++;
    yield* this.transfers.stream.passed();
    this.#finished++;
  }
}
