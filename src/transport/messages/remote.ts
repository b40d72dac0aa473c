// Lanes between machines. Frames go out of band, which holds them for a busy receiver, and keeps them in order with the news
// of a rank's end. The receiver gives credit for those that it takes. The data of a message that is too long for a lane goes
// straight through the network, if there is one.
import { libc } from "../../../ffi/libc";
import { type Network, type Pending, TAG } from "../../core/network";
import { KiB } from "../../core/size";
import { returnBlock, takeBlock } from "../../host/blocks";
import { viewOf } from "../../host/memory";
import { KIND, type OobChannel } from "../../job/bootstrap/oob";
import type { Inlet, Outlet } from "./lane";
import { FRAME_HEAD_BYTES, HEADROOM_BYTES, LANE_BYTES } from "./layout";

const PIECE_BYTES = 256 * KiB;
/** A receiver may owe credit for this much. */
const CREDIT_BYTES = LANE_BYTES / 8;
const WINDOW_BYTES = LANE_BYTES + HEADROOM_BYTES + CREDIT_BYTES;
// A frame's head has its kind, whether its data comes through the network, and then its size.
const [FRAME_KIND, IS_DIRECT, SIZE] = [0, 1, 4];

export interface Remote {
  readonly oob: OobChannel;
  readonly jobRank: number;
  readonly rank: number;
  /** Each end gets one of its own, so that the loss of a peer abandons no other's messages. */
  readonly network: Network | undefined;
}

interface Piece {
  readonly block: number;
  readonly bytes: number;
  readonly pending: Pending;
}

export class RemoteOutlet implements Outlet {
  readonly #remote: Remote;
  readonly #pieces: Piece[] = [];
  /** The bytes for which no credit has come. */
  #owed = 0;
  #isDirect = false;

  constructor(remote: Remote) {
    this.#remote = remote;
  }

  begin(bytes: number): number {
    this.#isDirect = bytes > WINDOW_BYTES && this.#remote.network !== undefined;
    return PIECE_BYTES;
  }

  put(kind: number, data: Uint8Array, bytes: number): boolean {
    const { oob, jobRank, rank, network } = this.#remote;
    this.#takeCredit();
    if (this.#owed + FRAME_HEAD_BYTES + bytes > WINDOW_BYTES) return false;
    this.#owed += FRAME_HEAD_BYTES + bytes;
    const head = Buffer.alloc(FRAME_HEAD_BYTES);
    head[FRAME_KIND] = kind;
    head[IS_DIRECT] = Number(this.#isDirect);
    head.writeUInt32LE(bytes, SIZE);
    oob.send(KIND.message, [jobRank], this.#isDirect ? head : Buffer.concat([head, data], FRAME_HEAD_BYTES + bytes));
    if (!this.#isDirect) return true;
    const block = takeBlock(bytes);
    libc.raw.memcpy(block, data, bytes);
    this.#pieces.push({ block, bytes, pending: network!.send(block, bytes, rank, TAG.message) });
    return true;
  }

  /** The news of this rank's end could overtake what goes through the network, so that must have been taken. */
  isSent(): boolean {
    this.#takeCredit();
    return !this.#isDirect || this.#owed === 0;
  }

  isBusy(): boolean {
    const pieces = this.#pieces;
    if (pieces.length > 0) this.#remote.network!.poll();
    while (pieces[0]?.pending.isDone) returnBlock(pieces[0].block, pieces.shift()!.bytes);
    return pieces.length > 0 || !this.#remote.oob.transport.isFlushed();
  }

  close(): void {
    giveUp(this.#remote, this.#pieces.splice(0));
  }

  #takeCredit(): void {
    const { oob, jobRank } = this.#remote;
    while (oob.has(KIND.credit, jobRank)) this.#owed -= Buffer.from(oob.take(KIND.credit, jobRank)!).readUInt32LE();
    this.isBusy();
  }
}

export class RemoteInlet implements Inlet {
  bytes: Buffer = Buffer.alloc(0);
  start = 0;
  end = 0;
  readonly #remote: Remote;
  #kind = 0;
  #piece: Piece | undefined;
  #taken = 0;

  constructor(remote: Remote) {
    this.#remote = remote;
  }

  next(): number {
    if (this.#kind === 0) this.#open();
    return this.isBusy() ? 0 : this.#kind;
  }

  release(): void {
    const { oob, jobRank } = this.#remote;
    this.#taken += FRAME_HEAD_BYTES + this.end - this.start;
    if (this.#piece || this.#taken >= CREDIT_BYTES) {
      const credit = Buffer.alloc(4);
      credit.writeUInt32LE(this.#taken);
      oob.send(KIND.credit, [jobRank], credit);
      this.#taken = 0;
    }
    if (this.#piece) returnBlock(this.#piece.block, this.#piece.bytes);
    this.#piece = undefined;
    this.#kind = 0;
  }

  isBusy(): boolean {
    if (this.#piece?.pending.isDone === false) this.#remote.network!.poll();
    return this.#piece?.pending.isDone === false;
  }

  close(): void {
    giveUp(this.#remote, this.#piece ? [this.#piece] : []);
    this.#piece = undefined;
    this.#kind = 0;
  }

  #open(): void {
    const { oob, jobRank, rank, network } = this.#remote;
    const body = oob.take(KIND.message, jobRank);
    if (!body) return;
    const frame = Buffer.from(body.buffer, body.byteOffset, body.length);
    const bytes = frame.readUInt32LE(SIZE);
    const block = frame[IS_DIRECT] ? takeBlock(bytes) : 0;
    if (block) this.#piece = { block, bytes, pending: network!.receive(block, bytes, rank, TAG.message) };
    this.#kind = frame[FRAME_KIND]!;
    this.bytes = block ? Buffer.from(viewOf(block, bytes)) : frame;
    this.start = block ? 0 : FRAME_HEAD_BYTES;
    this.end = this.start + bytes;
  }
}

function giveUp({ network }: Remote, pieces: readonly Piece[]): void {
  const isInUse = network?.abandon();
  for (const { block, bytes, pending } of pieces) if (pending.isDone || !isInUse) returnBlock(block, bytes);
}
