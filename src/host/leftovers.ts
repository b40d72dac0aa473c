// A Worker that is terminated runs no more JavaScript. So it lists its large mappings, for its parent to empty.
const SLOTS = 4096;

/** Addresses, and then their sizes. A slot is free while its address is 0. */
let own: Float64Array | undefined;

export const newLeftovers = (): Float64Array => new Float64Array(new SharedArrayBuffer(16 * SLOTS));

export function listLeftoversIn(list: Float64Array | undefined): void {
  own = list;
}

export function listMapping(address: number, bytes: number): void {
  const slot = own?.subarray(0, SLOTS).indexOf(0) ?? -1;
  if (slot < 0) return;
  own![SLOTS + slot] = bytes;
  own![slot] = address;
}

/** It must come before the addresses can be given to anyone else. */
export function unlistMapping(address: number): void {
  const slot = own?.indexOf(address) ?? -1;
  if (slot >= 0) own![slot] = 0;
}

export function forEachLeftover(list: Float64Array, action: (address: number, bytes: number) => void): void {
  for (let slot = 0; slot < SLOTS; slot++) if (list[slot]) action(list[slot]!, list[SLOTS + slot]!);
}
