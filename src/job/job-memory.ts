import { BuncclError } from "../core/error";
import { mapShared, wholePages } from "../host/memory";
import type { SharedFile } from "../host/shared-file";
import { Board, type BoardMemory } from "./board";
import { Roster } from "./roster";
import { SHARE_PAYLOAD_BYTES } from "./share";

const PART_BYTES = Board.partBytes(SHARE_PAYLOAD_BYTES);

/** What the launcher and its ranks share: the roster, and a board on which ranks meet to open communicators. */
export interface JobMemory {
  readonly roster: Roster;
  readonly board: BoardMemory;
}

export function jobMemoryBytes(size: number): number {
  return wholePages(Roster.bytes(size) + size * PART_BYTES);
}

/** The mapping lasts as long as the process, because the kernel writes to it when the process dies. */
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
  return { roster: new Roster(address, size), board: { address, bytes, parts } };
}
