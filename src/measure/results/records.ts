// From what was measured, and where, to what is stored.

import { readFileSync } from "node:fs";
import { cpus } from "node:os";
import { version } from "../../../package.json";
import { type Device, vendor } from "../../cuda/internal";
import { hostKernels } from "../../host/kernels";
import { machineName } from "../../host/machine";
import { hasMpiStarted, mpiLibrary } from "../../mpi/runtime";
import { installedNccl } from "../../nccl/status";
import { printedName } from "../timing/elements";
import type { Row, Timing } from "../timing/measure";
import { PATTERNS } from "../timing/patterns";
import {
  type Circumstances,
  type RankRecord,
  RESULTS_VERSION,
  type ResultsHead,
  type RowRecord,
  type SamplesRecord,
  SECRET_NAME,
  type TimingRecord,
} from "./format";

/** A row as files and `Table` take it. The first `skip` samples are stored, but left out of the statistics. */
export function recordOf(row: Row, skip = 0): RowRecord {
  const { reduces, rooted } = PATTERNS[row.pattern];
  const half = (timing: Timing): TimingRecord => ({
    time: rounded(timing.microseconds),
    cpu_time: rounded(timing.cpuMicroseconds),
    alg_bw: rounded(timing.algorithmBandwidth),
    bus_bw: rounded(timing.busBandwidth),
    nwrong: timing.wrong ?? null,
    spread: timing.spread && Number(timing.spread.toPrecision(2)),
    barrier: timing.barrier && Number(timing.barrier.toPrecision(3)),
    copy: timing.copy && Number(timing.copy.toPrecision(3)),
  });
  return {
    size: row.bytes,
    count: row.count,
    type: printedName(row.dtype),
    redop: reduces ? (row.op ?? "sum") : "none",
    root: rooted ? (row.root ?? 0) : -1,
    transport: row.transport,
    algorithm: row.algorithm,
    out_of_place: half(row.outOfPlace),
    in_place: half(row.inPlace),
    out_of_place_per_iter: row.outOfPlace.samples && statisticsOf(row.outOfPlace.samples, skip),
    in_place_per_iter: row.inPlace.samples && statisticsOf(row.inPlace.samples, skip),
  };
}

export const rounded = (value: number): number => Number(value.toPrecision(6));

/** Of the samples after the first `skip`. A percentile is the smallest that at least that part do not exceed. */
export function statisticsOf(samples: readonly number[], skip = 0): SamplesRecord {
  const sorted = samples.slice(skip).sort((a, b) => a - b);
  const percentile = (part: number): number =>
    rounded(sorted[Math.max(0, Math.ceil((part * sorted.length) / 100) - 1)]!);
  const mean = sorted.reduce((a, b) => a + b) / sorted.length;
  const deviation = Math.sqrt(sorted.reduce((sum, time) => sum + (time - mean) ** 2, 0) / sorted.length);
  return {
    min_us: percentile(0),
    max_us: percentile(100),
    avg_us: rounded(mean),
    p50_us: percentile(50),
    p95_us: percentile(95),
    p99_us: percentile(99),
    stdev_us: rounded(deviation),
    cv_pct: rounded((100 * deviation) / mean),
    times_us: samples.map(rounded),
  };
}

/** One rank of this process. */
export function rankRecord(rank: number, group: number, device: Device | undefined): RankRecord {
  return {
    rank,
    group,
    pid: process.pid,
    hostname: machineName(),
    device: device?.ordinal ?? -1,
    device_hex: device?.pciBusId.slice(0, 10).toLowerCase() ?? "",
    device_info: device?.name ?? cpus()[0]?.model ?? process.arch,
    uuid: device?.uuid,
    cpus: allowedCpus(),
  };
}

export const allowedCpus = (): string | undefined =>
  /^Cpus_allowed_list:\s*(\S+)/m.exec(readFileSync("/proc/self/status", "utf8"))?.[1];

const SETTINGS = /^([NR]CCL_|BUNCCL_(TIMEOUT|SIMD|LIB[A-Z]+)$)/;

interface HeadParts extends Pick<ResultsHead, "args" | "config"> {
  readonly circumstances: Omit<Circumstances, "versions" | "sharedGpu" | "scale">;
}

export function headOf({ args, config, circumstances }: HeadParts): ResultsHead {
  const nccl = circumstances.memory === "gpu" ? installedNccl() : undefined;
  const gpus = config.devices.flatMap(({ uuid }) => uuid ?? []);
  return {
    version: RESULTS_VERSION,
    start_time: timestamp(),
    args,
    env: Object.keys(process.env)
      .filter((name) => SETTINGS.test(name) && !SECRET_NAME.test(name))
      .sort()
      .map((name) => `${name}=${process.env[name]}`),
    nccl_version: nccl?.code ?? null,
    config,
    bunccl: {
      ...circumstances,
      versions: {
        bunccl: version,
        bun: Bun.version,
        ...(circumstances.memory === "gpu" ? vendor.versions() : { kernels: hostKernels().name }),
        ...(nccl && { nccl: nccl.text }),
        ...(hasMpiStarted() && { mpi: mpiLibrary().version }),
      },
      sharedGpu: new Set(gpus).size < gpus.length,
      scale: modelScale(),
    },
  };
}

/** The scale model tells its ranks how much slower its links are. */
export const modelScale = (): number | undefined => Number(process.env.BUNCCL_SCALE_MODEL) || undefined;

/** Local time. Swedish writes it as nccl-tests does. */
export const timestamp = (): string => new Date().toLocaleString("sv-SE");
