import { libc } from "../../ffi/libc";
import { type Operation, progress } from "../core/operation";
import { KiB } from "../core/size";
import { returnBlock, takeBlock } from "./blocks";
import { type MpiHandle, TAG } from "./handle";
import { Pooled, type RequestPool } from "./requests";

/** Small enough that a piece is still in the cache for its second copy. Both ends cut a message alike. */
const PIECE_BYTES = 256 * KiB;

interface Message {
  address: number;
  /** The bytes that MPI has not been given, and those that have not arrived or left. */
  unstarted: number;
  unfinished: number;
  readonly confirms: boolean;
}

interface Piece {
  readonly message: Message;
  readonly address: number;
  readonly bytes: number;
  readonly block: number;
  readonly call: Pooled;
}

/**
 * One end of the host messages from one rank to another, in order. They pass through blocks in pieces, so the caller's
 * memory is touched only while one of its operations is started or advanced.
 */
export class MessageStream {
  readonly #handle: MpiHandle;
  readonly #pool: RequestPool;
  readonly #peer: number;
  readonly #sends: boolean;
  readonly #window: number;
  readonly #tag: number;
  readonly #waiting: Message[] = [];
  readonly #pieces: Piece[] = [];

  /** Up to `window` pieces are under way. Whoever runs it polls the pool, which is abandoned with any message. */
  constructor(
    handle: MpiHandle,
    pool: RequestPool,
    peer: number,
    sends: boolean,
    window: number,
    tag: number = TAG.transfer,
  ) {
    this.#handle = handle;
    this.#pool = pool;
    this.#peer = peer;
    this.#sends = sends;
    this.#window = window;
    this.#tag = tag;
  }

  /** A send that `confirms` finishes only once its receive has started. `bytes` is not 0. */
  move(address: number, bytes: number, confirms = false): Operation {
    const message = { address, unstarted: bytes, unfinished: bytes, confirms };
    this.#waiting.push(message);
    this.#startPieces();
    return {
      advance: (): boolean => {
        this.#finishPieces();
        this.#startPieces();
        return message.unfinished === 0;
      },
      abandon: (): void => {
        this.#waiting.length = this.#pieces.length = 0;
        this.#pool.abandon();
      },
    };
  }

  #startPieces(): void {
    while (this.#waiting.length > 0 && this.#pieces.length < this.#window) {
      const message = this.#waiting[0]!;
      const { address } = message;
      const bytes = Math.min(PIECE_BYTES, message.unstarted);
      const [block, call] = [takeBlock(bytes), new Pooled(this.#pool)];
      message.address += bytes;
      message.unstarted -= bytes;
      if (message.unstarted === 0) this.#waiting.shift();
      if (this.#sends) {
        libc.raw.memcpy(block, address, bytes);
        this.#handle.send(call, block, bytes, this.#peer, this.#tag, message.confirms && message.unstarted === 0);
      } else {
        this.#handle.receive(call, block, bytes, this.#peer, this.#tag);
      }
      this.#pieces.push({ message, address, bytes, block, call });
    }
  }

  #finishPieces(): void {
    while (this.#pieces[0]?.call.isDone) {
      const { message, address, bytes, block } = this.#pieces.shift()!;
      if (!this.#sends) libc.raw.memcpy(address, block, bytes);
      returnBlock(block, bytes);
      message.unfinished -= bytes;
      progress.count++;
    }
  }
}
