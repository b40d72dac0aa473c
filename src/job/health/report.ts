// What a machine's ranks were doing when their job failed.

import { readdirSync, rmSync } from "node:fs";
import { dirname, join } from "node:path";
import { showRanks } from "../../core/error";
import { saveWhole, storePath } from "../../core/store";
import { machineName } from "../../host/machine";
import type { RankTable } from "./rank-table";

/** Older files are deleted, so that a job that fails again and again fills no disk. */
const KEPT_FILES = 50;
const SHOWN_GROUPS = 12;

/** Writes every rank's last calls to a private file, and returns a summary. `ranks` has the job's number for each. */
export function reportLastCalls(rankTable: RankTable, ranks: readonly number[], cause: string): string {
  const records = ranks.map((rank, local) => {
    const [calls, exitReason] = [rankTable.recorderOf(local).read(), rankTable.exitReasonOf(local)];
    return { rank, calls, place: `${calls.at(-1) ?? "no call yet"}${exitReason ? `; it ${exitReason}` : ""}` };
  });
  const groups = [...Map.groupBy(records, ({ place }) => place)].sort(([, a], [, b]) => a.length - b.length);
  const lines = groups.map(([place, some]) => `  ${showRanks(some.map(({ rank }) => rank))}: ${place}`);
  const title = `The last call that each of the job's ranks on ${machineName()} had started:`;
  const histories = records.map(
    ({ rank, calls }) => `\nRank ${rank}, oldest first:\n${calls.map((call) => `  ${call}\n`).join("")}`,
  );

  // Machines that share a home fail in the same millisecond, and containers have the same PIDs.
  const path = storePath(
    "reports",
    `${new Date().toISOString().replace(/[-:]/g, "")}-${Math.floor(Math.random() * 1e9)}.txt`,
  );
  const isSaved = saveWhole(path, `${cause}\n\n${title}\n${lines.join("\n")}\n${histories.join("")}`, true);
  const names = isSaved ? readdirSync(dirname(path)).filter((name) => /^\d{8}T[\d.]+Z-\d+\.txt$/.test(name)) : [];
  for (const name of names.sort().slice(0, -KEPT_FILES)) rmSync(join(dirname(path), name), { force: true });
  return [
    title,
    ...lines.slice(0, SHOWN_GROUPS),
    ...(isSaved ? [`  The calls before those are in ${path}.`] : []),
  ].join("\n");
}
