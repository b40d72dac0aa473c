import { libc } from "../../../ffi/libc";
import type { Network, Pending } from "../../core/network";
import { type Operation, progress } from "../../core/operation";
import { KiB } from "../../core/size";
import { returnBlock, takeBlock } from "../../host/blocks";
import { Backlog } from "./backlog";

/** How a network reaches another rank. */
export interface NetworkPeer {
  readonly network: Network;
  readonly rank: number;
  readonly tag: number;
}

/** Small enough that a piece is still in the cache for its second copy. Both ends cut a message alike. */
const PIECE_BYTES = 512 * KiB;

interface Message {
  address: number;
  /** The bytes that the network has not been given, and those that have not arrived or left. */
  unstarted: number;
  unfinished: number;
  readonly confirms: boolean;
}

interface Piece {
  readonly message: Message;
  readonly address: number;
  readonly bytes: number;
  readonly block: number;
  readonly call: Pending;
}

/** A send that `confirms` finishes only once its receive has started. `bytes` is not 0. */
type Move = (address: number, bytes: number, confirms: boolean) => Operation;

/**
 * One end of the host messages from one rank to another, in order. They pass through blocks in pieces, so the caller's
 * memory is touched only while one of its operations is started or advanced.
 *
 * Up to `window` pieces are under way. Whoever runs it polls the network, which is abandoned with any message.
 */
export function messageStream({ network, rank, tag }: NetworkPeer, sends: boolean, window: number): Move {
  const waiting: Message[] = [];
  const pieces: Piece[] = [];
  const backlog = new Backlog(1);

  function startPieces(): void {
    while (waiting.length > 0 && pieces.length < window) {
      const message = waiting[0]!;
      const { address } = message;
      const bytes = Math.min(PIECE_BYTES, message.unstarted);
      const block = takeBlock(bytes);
      message.address += bytes;
      message.unstarted -= bytes;
      if (message.unstarted === 0) waiting.shift();
      if (sends) libc.raw.memcpy(block, address, bytes);
      const call = sends
        ? network.send(
            block,
            bytes,
            rank,
            tag,
            (message.confirms && message.unstarted === 0) || backlog.isDue(0, bytes),
          )
        : network.receive(block, bytes, rank, tag);
      pieces.push({ message, address, bytes, block, call });
    }
  }

  function finishPieces(): void {
    while (pieces[0]?.call.isDone) {
      const { message, address, bytes, block } = pieces.shift()!;
      if (!sends) libc.raw.memcpy(address, block, bytes);
      returnBlock(block, bytes);
      message.unfinished -= bytes;
      progress.count++;
    }
  }

  function abandon(): void {
    waiting.length = pieces.length = 0;
    network.abandon();
  }

  return (address, bytes, confirms) => {
    const message = { address, unstarted: bytes, unfinished: bytes, confirms };
    waiting.push(message);
    startPieces();
    const advance = (): boolean => {
      finishPieces();
      startPieces();
      return message.unfinished === 0;
    };
    return { advance, abandon };
  };
}
