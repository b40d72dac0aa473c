// How many ranks ran. Published logs often keep only some of the list, so the figures have a say.

import { firstGroupSize, type LoadedRank, type LoadedRow, timingsOf } from "./loaded";
import { bytesOfType } from "./log-pattern";

/** Bandwidths are printed with two decimals, or with fewer where those do not fit. */
const roundingOf = (value: number): number =>
  Number.isInteger(value) ? 0.501 : Number(value.toFixed(1)) === value ? 0.0501 : 0.00501;
const GPUS_PER_MACHINE = 8;

interface Evidence {
  readonly devices: readonly LoadedRank[];
  readonly rows: readonly LoadedRow[];
  /** The threads of one process times the GPUs of each. */
  readonly perProcess: number;
  /** A mark such as "..." ends the list. */
  readonly trailsOff: boolean;
}

export function countRanks({ devices, rows, perProcess, trailsOff }: Evidence): {
  ranks: number | undefined;
  notes: string[];
} {
  const isSplit = devices.some(({ group }) => group !== devices[0]!.group);
  const listed = firstGroupSize(devices);
  const highest = devices.reduce((most, { rank }) => Math.max(most, rank + 1), 0);
  const least = isSplit ? listed : Math.ceil(highest / perProcess) * perProcess;
  const [low, high] = impliedBy(rows);
  // Two decimals cannot tell 256 ranks from 255, but so many come in whole machines.
  const whole = Math.ceil(low / GPUS_PER_MACHINE) * GPUS_PER_MACHINE;
  const implied = low === high ? low : whole <= high && high - low < GPUS_PER_MACHINE ? whole : undefined;
  // The list of a split job is believed unless it has gaps.
  const isShort =
    (low > Math.max(1, least) && !(isSplit && devices.length === highest)) ||
    (trailsOff && listed > 0 && devices.length === highest);
  const ranks = isShort ? implied : least || undefined;
  if (ranks === listed || (listed === 0 && !ranks)) return { ranks, notes: [] };
  const source = isShort ? "figures imply" : "highest rank implies";
  const count = ranks ? `Its ${source} ${ranks}.` : `There were ${Math.max(low, least)} or more.`;
  return { ranks, notes: [`It lists ${listed || "none"} of its ranks. ${count}`] };
}

/** The fewest and the most ranks that all the rows allow. */
function impliedBy(rows: readonly LoadedRow[]): [number, number] {
  const open: [number, number] = [0, Number.POSITIVE_INFINITY];
  const filled = rows.filter(({ count }) => count > 0);
  const [parts = 0, other] = new Set(filled.map(({ size, count, type }) => size / (count * bytesOfType(type))));
  if (other === undefined && parts > 1 && Number.isInteger(parts)) return [parts, parts];
  // Only an all-reduce has a busbw above its algbw, by a factor of 2 - 2 / n.
  if (filled.some(({ redop, root }) => redop === "none" || root >= 0)) return open;
  let [low, high] = [0, Number.POSITIVE_INFINITY];
  for (const { algbw, busbw } of filled.flatMap(timingsOf)) {
    if (!algbw || busbw === undefined) continue;
    const [alg, bus] = [roundingOf(algbw), roundingOf(busbw)];
    low = Math.max(low, (busbw - bus) / (algbw + alg));
    high = Math.min(high, (busbw + bus) / (algbw - alg));
  }
  const [fewest, most] = [Math.ceil(2 / (2 - low)), Math.floor(2 / Math.max(0, 2 - high))];
  return low > 1 && low < 2 && fewest <= most ? [fewest, most] : open;
}
