// The sizes of the lanes that messages take, and of their rings in shared memory.
import { KiB, MiB, roundDown, roundUp } from "../../core/size";
import { APART } from "../../job/control/shared-state";

/** What a lane holds for a receiver that does nothing. */
export const LANE_BYTES = 4 * MiB;
/** Every lane takes a frame of this size. */
export const FRAME_BYTES = 32 * KiB;
export const FRAME_HEAD_BYTES = 8;
/** So that a message of a lane's size fits with its heads, a lane has this much more. */
export const HEADROOM_BYTES = 2 * FRAME_BYTES;

/** A machine's rings share about this many addresses. */
const ADDRESS_BYTES = 16 * 1024 * MiB;
const PAGE_BYTES = 64 * KiB;

export const capacityOf = (size: number): number =>
  Math.min(LANE_BYTES, roundDown(ADDRESS_BYTES / size ** 2, PAGE_BYTES)) + HEADROOM_BYTES;
/** A frame is never split, so the last may run past the end. */
export const strideOf = (size: number): number => capacityOf(size) + PAGE_BYTES;
export const lineBytesOf = (size: number): number => roundUp(size * (1 + 2 * size) * APART, PAGE_BYTES);
export const ringBytes = (size: number): number => (size === 0 ? 0 : lineBytesOf(size) + size ** 2 * strideOf(size));
