// What each rank writes down for the judge. An entry is on disk at once, so a rank that is killed loses none.
import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";

/** The status of a rank that caught a BuncclError, which no other end gives. */
export const REPORTED = 3;

const pathOf = (folder, rank) => join(folder, `rank-${rank}.jsonl`);

export const diaryWriter = (folder, rank) => (event, details) =>
  appendFileSync(pathOf(folder, rank), `${JSON.stringify({ event, at: Date.now(), ...details })}\n`);

/** The last entry of each kind, by its event. */
export function readDiary(folder, rank) {
  const path = pathOf(folder, rank);
  const lines = existsSync(path) ? readFileSync(path, "utf8").split("\n").slice(0, -1) : [];
  return Object.fromEntries(lines.map((line) => JSON.parse(line)).map((entry) => [entry.event, entry]));
}
