// What the contenders that take orders have in common, and those over MPI.
import { join } from "node:path";
import { attempt } from "../support";
import type { Entry } from "./contender";
import type { Mpi } from "./mpis";

export const WORKERS = join(import.meta.dir, "../workers");
export const CLI = join(import.meta.dir, "../../src/cli/main.ts");

export interface Setup {
  /** For sockets and compiled workers. */
  readonly folder: string;
  readonly maxBytes: number;
}

/** One MPI from C, and then through bunccl/mpi. */
export function mpiEntries(mpi: Mpi): Entry[] {
  const program = mpi.build(join(WORKERS, "mpi.c"));
  if (!program) return [];
  const launch = (...program: string[]): Pick<Entry, "workers" | "commands"> => ({
    workers: 2,
    commands: (socket) => [[...mpi.launcher(2), ...program, socket]],
  });
  return [
    { name: mpi.name, role: "peer", ...launch(program) },
    { name: "bunccl/mpi", role: "bunccl", ...launch(process.execPath, join(WORKERS, "thin-mpi.ts")) },
  ];
}

export function torchVersion(): string | undefined {
  return attempt(["python3", "-c", "import importlib.metadata as m; print(m.version('torch'))"])?.trim().split("+")[0];
}
