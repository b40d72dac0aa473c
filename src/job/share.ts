// Procedures that all ranks run together on a board.
import { BuncclError } from "../core/error";
import { checkMemoryIsFree, viewOf } from "../host/memory";
import { Segment } from "../host/segment";
import { SharedFile } from "../host/shared-file";
import type { Board } from "./board";
import { FAILURE_BYTES, readFailure, writeFailure } from "./failure";

/** A board that runs these needs this much payload. */
export const SHARE_PAYLOAD_BYTES = FAILURE_BYTES;

const [FAILED, PID, FD] = [0, 1, 2];

/**
 * One step, in which each rank first tries `action`. If any rank's throws, all throw the lowest such rank's error
 * and the board stays usable. The action may set notes from 1 up.
 */
export function* together(board: Board, action: () => void): Generator<void, void> {
  while (!board.hasRoom()) yield;
  const boxes = Array.from({ length: board.size }, (_, rank) => board.box(rank, FAILURE_BYTES));
  board.setNote(FAILED, 0);
  try {
    action();
  } catch (error) {
    const { code = "native", native } = error instanceof BuncclError ? error : {};
    const message = `Rank ${board.rank}: ${(error as Error).message}`;
    writeFailure(record(boxes[board.rank]!), new BuncclError(code, message, { ranks: [board.rank], native }));
    board.setNote(FAILED, 1);
  }
  board.post(FAILURE_BYTES);
  while (!board.arrived()) yield;
  for (let rank = 0; rank < board.size; rank++) {
    if (board.note(rank, FAILED)) throw readFailure(record(boxes[rank]!));
  }
}

function record(address: number): Uint8Array {
  return new Uint8Array(viewOf(address, FAILURE_BYTES));
}

/** Gives every rank a part of at least `bytes`, full of zeros, in new memory that all of them map. */
export function* shareSegment(board: Board, bytes: number, purpose: string): Generator<void, Segment> {
  const { rank, size } = board;
  const partBytes = Segment.partBytes(bytes);
  using files = new DisposableStack();
  using unlessShared = new DisposableStack();

  yield* together(board, () => {
    if (rank !== 0) return;
    checkMemoryIsFree(size * partBytes, `${purpose} for all ${size} ranks`);
    board.setNote(PID, process.pid);
    board.setNote(FD, files.use(SharedFile.create(size * partBytes)).fd);
  });

  const [pid, fd] = [board.note(0, PID), board.note(0, FD)];
  let segment!: Segment;
  yield* together(board, () => {
    segment = new Segment(files.use(SharedFile.open(pid, fd)), rank, size, partBytes);
    unlessShared.defer(() => segment.unmap());
  });
  unlessShared.move();
  return segment;
}
