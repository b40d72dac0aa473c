// Results as JSON, ours and nccl-tests'. Import this on demand: zod takes milliseconds to load.
import * as z from "zod/mini";
import { usageError } from "../../core/error";
import { oneOf, parse, wholeNumber } from "../../core/settings";
import { checkTopology } from "../../topology/schema";
import { checkVersion } from "../../topology/stored";
import { type MatrixRecord, RESULTS_VERSION, SECRET_NAME } from "./format";
import {
  firstGroupSize,
  hasWrongData,
  type LoadedRank,
  type LoadedRow,
  type LoadedTiming,
  ncclRelease,
  sharesGpu,
  type UnnamedRun,
} from "./loaded";
import { identify } from "./log-pattern";

const WHAT = "The results file";
const text = z.string();
const texts = z.array(text);
const amount = z.number().check(z.gte(0, "must be 0 or more"));
/** JSON has no NaN: nccl-tests writes it as text, and JavaScript as null. */
const figure = z.pipe(
  z.nullable(z.union([amount, z.enum(["nan", "-nan", "inf"])], "must be a number, 0 or more")),
  z.transform((value) => (typeof value === "number" ? value : undefined)),
);
const timing = z.nullish(
  z
    .object({
      time: z.optional(figure),
      cpu_time: z.optional(figure),
      alg_bw: figure,
      bus_bw: figure,
      nwrong: figure,
      spread: z.optional(figure),
      barrier: z.optional(figure),
      copy: z.optional(figure),
    })
    .check(z.refine((given) => "time" in given || "cpu_time" in given, "must have a time")),
);
const samples = z.optional(z.object({ p99_us: figure }));

const rowSchema = z.object({
  size: wholeNumber(0),
  count: wholeNumber(0),
  type: text,
  redop: text,
  root: z.union([wholeNumber(-1), text.check(z.regex(/^ *(-1|\d+)$/, "must be a rank or -1"))], "must be a rank or -1"),
  transport: z.optional(text),
  algorithm: z.optional(text),
  out_of_place: timing,
  in_place: timing,
  out_of_place_per_iter: samples,
  in_place_per_iter: samples,
});

const rankSchema = z.object({
  rank: wholeNumber(0),
  group: z._default(z.int(), 0),
  hostname: text,
  device: wholeNumber(-1),
  device_hex: text,
  device_info: text,
  cpus: z.optional(text),
});

const fileSchema = z.object({
  start_time: z.optional(text),
  args: z._default(texts, []),
  env: z._default(texts, []),
  nccl_version: z.nullish(wholeNumber(0)),
  config: z.object({
    devices: z.array(rankSchema),
    nthreads: z._default(wholeNumber(1), 1),
    ngpus: z._default(wholeNumber(0), 1),
  }),
  results: z.array(rowSchema),
  out_of_bounds: z.optional(z.object({ count: amount })),
  errors: z._default(texts, []),
  stopped: z._default(texts, []),
  end_time: z.nullish(text),
});

const pairSchema = z.object({
  from: wholeNumber(0),
  to: wholeNumber(0),
  kind: text,
  bandwidth: z.nullable(amount),
  latency: z.nullable(amount),
  slow: z.boolean(),
  error: z.optional(text),
});

const ownSchema = z.extend(fileSchema, {
  bunccl: z.object({
    pattern: z.optional(text.check(z.minLength(1, "must not be empty"))),
    memory: oneOf(["host", "gpu"]),
    ranks: wholeNumber(0),
    versions: z.record(text, text),
    sharedGpu: z.boolean(),
    scale: z.optional(z.number().check(z.positive("must be above 0"))),
    topology: z.optional(z.unknown()),
    members: z.optional(z.array(wholeNumber(0))),
    helpers: z.optional(z.array(wholeNumber(0))),
    skipped: z._default(z.array(z.object({ transport: text, reason: text })), []),
    matrix: z.optional(z.object({ labels: texts, pairs: z.array(pairSchema) })),
  }),
});

/** The run in a file, or none if the JSON is of some other kind. */
export function checkResults(data: unknown, pattern: string | undefined): UnnamedRun[] {
  if (typeof data !== "object" || data === null) return [];
  if ("bunccl" in data && "version" in data) return [ownRun(data)];
  return "results" in data && "config" in data ? [ncclTestsRun(data, pattern)] : [];
}

function ownRun(data: object): UnnamedRun {
  checkVersion(data, "results file", RESULTS_VERSION);
  const file = parse(ownSchema, data, WHAT);
  const { skipped, topology, versions, matrix, ...circumstances } = file.bunccl;
  const run = commonParts(file, "auto");
  if (run.rows.length > 0 && circumstances.pattern === undefined)
    throw usageError(`${WHAT} has rows, but no bunccl.pattern to say what they measured.`);
  return {
    ...run,
    ...circumstances,
    program: "bunccl",
    pattern: circumstances.pattern,
    versions: { ...run.versions, ...versions },
    topology: topology === undefined ? undefined : checkTopology(topology),
    matrix: matrix && checkMatrix(matrix),
    notes: [...run.notes, ...skipped.map(({ transport, reason }) => `It skipped ${transport}: ${reason}`)],
  };
}

function ncclTestsRun(data: object, given: string | undefined): UnnamedRun {
  const file = parse(fileSchema, data, WHAT);
  const run = commonParts(file, "nccl");
  // It lists only the first GPU of each process.
  const step = file.config.nthreads * file.config.ngpus;
  const listsAll = run.devices[1]?.rank === 1;
  const ranks = firstGroupSize(run.devices) * (listsAll ? 1 : step) || undefined;
  const { pattern, notes } = identify({ rows: run.rows, ranks, program: file.args[0], columns: ["#wrong"] }, given);
  return {
    ...run,
    program: "nccl-tests",
    pattern,
    memory: "gpu",
    ranks,
    sharedGpu: sharesGpu(run.devices),
    // It records the whole environment.
    env: run.env?.filter((entry) => /^NCCL_\w+=/.test(entry)),
    // It closes the file with an end time even when it fails.
    interrupted: run.interrupted || !file.out_of_bounds,
    notes: [...notes, ...run.notes],
  };
}

type CommonParts = Omit<UnnamedRun, "program" | "pattern" | "memory" | "ranks" | "sharedGpu">;

function commonParts(file: z.infer<typeof fileSchema>, transport: string): CommonParts {
  const rows = file.results.map(
    (row): LoadedRow => ({
      size: row.size,
      count: row.count,
      type: row.type,
      redop: row.redop.trim() || "none",
      root: Number(row.root),
      transport: row.transport ?? transport,
      algorithm: row.algorithm,
      outOfPlace: timingOf(row.out_of_place, row.out_of_place_per_iter),
      inPlace: timingOf(row.in_place, row.in_place_per_iter),
    }),
  );
  const devices = file.config.devices.map(
    ({ hostname, device_hex, device_info, ...rest }): LoadedRank => ({
      ...rest,
      host: hostname,
      busId: device_hex,
      model: device_info,
    }),
  );
  return {
    rows,
    devices,
    versions: file.nccl_version ? { nccl: ncclRelease(file.nccl_version) } : {},
    started: file.start_time,
    args: file.args,
    env: file.env.filter((entry) => !SECRET_NAME.test(entry.split("=")[0]!)),
    interrupted: !file.end_time,
    stoppedEarly: file.stopped.length > 0,
    wrongData: Boolean(file.out_of_bounds?.count) || rows.some(hasWrongData),
    notes: [...file.stopped, ...file.errors].filter((error) => error.trim()).map((error) => `It reported: ${error}`),
  };
}

function timingOf(given: z.infer<typeof timing>, each: z.infer<typeof samples>): LoadedTiming | undefined {
  if (!given) return undefined;
  const { time, cpu_time, alg_bw, bus_bw, nwrong, spread, barrier, copy } = given;
  return {
    time,
    cpuTime: cpu_time,
    algbw: alg_bw,
    busbw: bus_bw,
    wrong: nwrong,
    p99: each?.p99_us,
    spread,
    barrier,
    copy,
  };
}

function checkMatrix(matrix: MatrixRecord): MatrixRecord {
  const { length } = matrix.labels;
  const stray = matrix.pairs.find(({ from, to }) => Math.max(from, to) >= length);
  if (stray) throw usageError(`${WHAT} has a pair from ${stray.from} to ${stray.to}, but only ${length} labels.`);
  return matrix;
}
