import { BuncclError } from "../../core/error";
import { KiB } from "../../core/size";
import { mapShared, wholePages } from "../../host/memory";
import type { SharedFile } from "../../host/shared-file";
import type { PartedMemory } from "../control/shared-state";
import { Board } from "../control/step-ring";
import { Roster } from "../health/rank-table";

/** The data that one step can carry on a job's own board. */
export const JOB_PAYLOAD_BYTES = 4 * KiB;

const PART_BYTES = Board.partBytes(JOB_PAYLOAD_BYTES);

/** What a job's ranks on one machine share: the roster, and a board on which they meet to open communicators. */
export interface JobMemory extends PartedMemory {
  readonly roster: Roster;
}

export function jobMemoryBytes(size: number): number {
  return wholePages(Roster.bytes(size) + size * PART_BYTES);
}

/** The mapping must outlast a thread that has joined its roster, because the kernel writes to it when that dies. */
export function mapJobMemory(file: SharedFile, size: number): JobMemory {
  const bytes = jobMemoryBytes(size);
  if (file.bytes !== bytes) {
    throw new BuncclError(
      "mismatch",
      `BUNCCL_JOB does not name a job of ${size} ranks. The launcher and the script must use the same version of ` +
        "bunccl: start it with `bunx bunccl run` in the script's project.",
    );
  }
  const address = mapShared(0, bytes, file.fd, 0);
  const parts = Array.from({ length: size }, (_, rank) => address + Roster.bytes(size) + rank * PART_BYTES);
  return { roster: new Roster(address, size), address, bytes, parts };
}
