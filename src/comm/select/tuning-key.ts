// What the times of each kind of run depend on. They are stored under these, and `auto` looks there.
import { cpus } from "node:os";
import { fromEnvironment } from "../../core/environment";
import { note } from "../../core/error";
import type { Accumulation, TransportName } from "../../core/transports";
import { type Device, vendor } from "../../cuda/internal";
import type { Members } from "../../job/control/members";
import { mpiLibrary } from "../../mpi/runtime";
import { installedNccl } from "../../nccl/status";
import type { GpuFacts } from "../../transport/gpu-facts";
import type { NcclFacts } from "../../transport/nccl";
import { MOST_DIRECT } from "../../transport/select";
import type { TuningKey } from "./cache";
import type { Timings } from "./timings";

const ranksByMachine = ({ machines }: Members): number[] => machines.map(({ length }) => length);

/** The default has no entry in a key. */
const unlessDefault = (accumulate: Accumulation): object => (accumulate === "float32" ? {} : { accumulate });

/** Host arrays. */
export function onHost(members: Members, hasMpi: boolean): TuningKey {
  const all = cpus();
  const hardware = { memory: "host", cpu: all[0]?.model ?? "", cpus: all.length, ranks: ranksByMachine(members) };
  return {
    hardware: hasMpi ? hardware : { ...hardware, hasMpi },
    versions: () => ({ mpi: hasMpi ? mpiLibrary().version : null }),
  };
}

/** GPU buffers, with a process for each rank. */
export function onRanksGpus(
  members: Members,
  facts: readonly GpuFacts[],
  hasMpi: boolean,
  accumulate: Accumulation,
): TuningKey {
  return {
    hardware: {
      memory: "gpu",
      gpus: facts.map(({ gpu }) => gpu),
      ranks: ranksByMachine(members),
      hasMpi,
      ...unlessDefault(accumulate),
    },
    versions: () => ({
      ...vendor.versions(),
      nccl: (facts[0]!.probes.nccl as NcclFacts | undefined)?.version?.text ?? null,
      mpi: hasMpi ? mpiLibrary().version : null,
    }),
  };
}

/** The GPUs of a DeviceGroup. */
export function onGroupGpus(devices: readonly Device[], accumulate: Accumulation): TuningKey {
  return {
    hardware: { memory: "gpu", gpus: devices.map(({ uuid }) => uuid), ...unlessDefault(accumulate) },
    versions: () => ({ ...vendor.versions(), nccl: installedNccl()?.text ?? null }),
  };
}

/** The same, for plans that are timed against a direct path and run over a transport of their own. */
export function withPaths({ hardware, versions }: TuningKey, transports: readonly string[]): TuningKey {
  return { hardware: { ...hardware, transports }, versions };
}

/** The key for a test of our own kernels, if `auto` has taken them where nothing is known of them. */
export const unprovenKey = (name: TransportName, key: TuningKey): TuningKey | undefined =>
  name === MOST_DIRECT && !vendor.isProven ? withPaths(key, [name]) : undefined;

/** Every split and every group looks for its file. */
const noted = new Set<string>();

/** Whether the first use of some GPUs may time our kernels there. */
export const mayAutotune = (): boolean => fromEnvironment("BUNCCL_AUTOTUNE") !== 0;

/** What was stored under this key. If it cannot be used and `isRetimed`, the caller is about to measure. */
export function loadTimings(key: TuningKey, isRetimed = false): Timings | undefined {
  const { TuningFile } = require("./cache") as typeof import("./cache");
  return TuningFile.ofTransports(key, isRetimed).load((text) => {
    if (!noted.has(text)) note(text);
    noted.add(text);
  });
}
