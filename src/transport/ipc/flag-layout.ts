// Where the flags are in a rank's shared memory, which has room for them whether or not it has a GPU.
import { KiB } from "../../core/size";

/** Each rank's area starts with room for a `Status`, of which rank 0's serves all. */
export const FIRST_FLAG = KiB;
export const FLAG_BYTES = 8;

/** Every rank has a flag of each kind for every peer to raise. The last two have one for each slot of an inbox. */
export const FLAG = {
  entered: 0,
  halfway: 1,
  finished: 2,
  pushed: [3, 4],
  offered: 5,
  fetched: 6,
  taken: 7,
  filled: [8, 9, 10, 11],
  emptied: [12, 13, 14, 15],
} as const;
export const FLAG_KINDS = Object.values(FLAG).flat().length;

export function flagBytes(size: number): number {
  return FIRST_FLAG + size * FLAG_KINDS * FLAG_BYTES;
}
