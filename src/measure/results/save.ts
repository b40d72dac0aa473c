import { usageError } from "../../core/error";
import type { Row } from "../timing/measure";
import { allGatherResults, type Subject } from "../timing/subjects";
import { headOf, rankRecord, recordOf, timestamp } from "./records";
import { Tally } from "./tally";
import { ResultsWriter } from "./writer";

/**
 * Writes rows of one pattern as `bunccl bench` does: as CSV if the name ends in `.csv`, and otherwise as JSON. Every
 * process of the subject calls it, and gets the path, which has a number added if the file existed.
 */
export function saveResults(path: string, { backend, timingGroup }: Subject, rows: readonly Row[]): string {
  const { ranks, devices, size } = backend;
  const records = timingGroup.allGatherValues(ranks.map((rank, i) => rankRecord(rank, 0, devices[i]))).flat();
  const [written] = allGatherResults(timingGroup, () => {
    if (new Set(rows.map(({ pattern }) => pattern)).size !== 1)
      throw usageError("A results file has the rows of one pattern.");
    if (ranks[0] !== 0) return undefined;
    const memory = devices.length > 0 ? "gpu" : "host";
    const circumstances = { pattern: rows[0]!.pattern, memory, ranks: size } as const;
    const head = headOf({ args: process.argv.slice(1), config: { devices: records }, circumstances });
    const tally = new Tally();
    using writer = new ResultsWriter(path, path.endsWith(".csv") ? "csv" : "json", head, tally.foot());
    for (const row of rows.map((each) => recordOf(each))) {
      tally.add(row);
      writer.add(row, tally.foot());
    }
    writer.finish(tally.foot(timestamp()));
    return writer.path;
  });
  return written!;
}
