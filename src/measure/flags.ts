// The checks that `bunccl bench` and `bunccl doctor` both make of their flags.
import { usageError } from "../core/error";

/** Each flag that implies a kind of memory is its name if it was given, and falsy if not. */
type Implying = readonly (string | false | 0 | undefined)[];

export function impliedMemory(gpuFlags: Implying, hostFlags: Implying): "host" | "gpu" | undefined {
  const [forGpu, forHost] = [gpuFlags.find(Boolean), hostFlags.find(Boolean)];
  if (forGpu && forHost) throw usageError(`${forGpu} is for GPUs, and ${forHost} is for host arrays.`);
  return forGpu ? "gpu" : forHost ? "host" : undefined;
}

export function checkRanksFlag(ranks: number | undefined, launched: number): void {
  if (ranks !== undefined && ranks !== launched)
    throw usageError(`--ranks is ${ranks}, but the launcher's job has ${launched}. Leave it out.`);
}

export function checkTopologyForJob(topology: string | undefined): void {
  if (topology === "-") throw usageError("Several processes cannot read one standard input. Give --topology a file.");
}
