import { BuncclError } from "../../core/error";
import { KiB } from "../../core/size";
import { type collectedViewOf, mapShared, viewOf, wholePages } from "../../host/memory";
import type { SharedFile } from "../../host/shared-file";
import type { PartedMemory } from "../control/shared-state";
import { SPARE_BYTES, SPARE_RINGS } from "../control/spare-rings";
import { StepRing } from "../control/step-ring";
import { RankTable } from "../health/rank-table";

/** The data that one step can carry on a job's own step ring. */
export const JOB_PAYLOAD_BYTES = 4 * KiB;

/** Where the spare rings start in a rank's part. */
export const JOB_SPARES = StepRing.partBytes(JOB_PAYLOAD_BYTES);
const PART_BYTES = JOB_SPARES + SPARE_RINGS * SPARE_BYTES;

/** What a job's ranks on one machine share: the rank table, and a step ring for opening communicators. */
export interface JobMemory extends PartedMemory {
  readonly rankTable: RankTable;
}

export function jobMemoryBytes(size: number): number {
  return wholePages(RankTable.bytes(size) + size * PART_BYTES);
}

/**
 * The mapping must outlast a thread that has joined its rank table, because the kernel writes to it when that dies. A
 * parent, which does not join, may give a `view` that goes with the table.
 */
export function mapJobMemory(file: SharedFile, size: number, view: typeof collectedViewOf = viewOf): JobMemory {
  const bytes = jobMemoryBytes(size);
  if (file.bytes !== bytes) {
    throw new BuncclError(
      "mismatch",
      `BUNCCL_JOB does not name a job of ${size} ranks. The launcher and the script must use the same version of ` +
        "bunccl: start it with `bunx bunccl run` in the script's project.",
    );
  }
  const address = mapShared(0, bytes, file.fd, 0);
  const parts = Array.from({ length: size }, (_, rank) => address + RankTable.bytes(size) + rank * PART_BYTES);
  return { rankTable: new RankTable(address, size, view(address, bytes, bytes)), address, bytes, parts };
}
