// The body of `bunccl bench`: every case over every transport, in turn.
import { init } from "../../comm/rank/init";
import { hasCode, note } from "../../core/error";
import { checkCreatable } from "../../core/new-file";
import { formatBytes } from "../../core/size";
import { CALLS } from "../../core/stats";
import { isOutOfMemory } from "../../cuda/internal";
import { setForNccl } from "../../nccl/environment";
import type { BenchBackend } from "../backends/backend";
import type { RowRecord } from "../results/format";
import { recordOf, timestamp } from "../results/records";
import { Tally } from "../results/tally";
import { ResultsWriter } from "../results/writer";
import { Table, tableFooter } from "../table";
import { CASE_OPS } from "../timing/elements";
import { AVERAGES, BLOCKINGS, type Effort, isSampled, measure, objectionTo, warmUp } from "../timing/measure";
import { type Case, countFor, PATTERNS, type Pattern, sizeOf } from "../timing/patterns";
import { sizesBetween } from "../timing/sizes";
import { NoRoomError } from "../timing/stopwatch";
import { ALONE, allGatherResults, type Subject } from "../timing/subjects";
import type { Trace } from "../trace";
import { noteTrace } from "../trace/timeline";
import { describeBenchRun, headerLines } from "./header";
import { type Interruption, watchInterruptions } from "./interruption";
import { type BenchOptions, EXIT_STATUS, fileFor, UNSUITED } from "./options";
import { type BenchSession, openGpus, openRanks, timeoutOf } from "./session";
import type { Setup } from "./setup";

/** A case at any size. */
type Kind = Omit<Case, "count">;

/** Runs as one process of a job, or on all the GPUs. Returns the exit status. */
export async function runBench(patterns: readonly Pattern[], options: BenchOptions, setup: Setup): Promise<number> {
  using owned = new DisposableStack();
  if (options.cta_policy !== undefined) setForNccl("NCCL_CTA_POLICY", String(options.cta_policy));
  const trace = options.trace === undefined ? undefined : owned.use((await import("../trace")).startTrace());
  // Only a trace has something to lose by a signal.
  const interruption = watchInterruptions(trace ? ["SIGINT", "SIGTERM"] : [], owned);
  const job = setup.isJob ? owned.use(await init({ timeout: timeoutOf(options) })) : undefined;
  const rank = job?.rank ?? 0;
  const run = async (): Promise<[BenchSession | undefined, number]> => {
    const session = job ? await openRanks(options, setup, job, owned) : await openGpus(options, setup, owned);
    if (!session) return [undefined, 0];
    const subjects = session.subjects.map((subject) => (trace ? traced(subject, trace) : subject));
    let failure = 0;
    for (const pattern of patterns) {
      const own = patterns.length > 1 ? withOwnFiles(options, pattern) : options;
      const status = await sweep(pattern, own, setup, { ...session, subjects }, owned, interruption);
      if (subjects.length === 0 || (status !== 0 && status !== EXIT_STATUS.wrong && status !== EXIT_STATUS.unavailable))
        return [session, status];
      failure = Math.max(failure, status);
    }
    return [session, failure];
  };
  if (!trace) {
    const [session, status] = await run();
    // A rank that ends with a failure takes the job with it, so none does until all has been printed.
    session?.timingGroup.barrier();
    return status;
  }

  const file = options.trace!;
  allGatherResults(job ?? ALONE, () => rank === 0 && checkCreatable(file));
  try {
    const [session, status] = await run();
    // Helpers serve until the members have closed.
    if (session?.comm !== job) session?.comm?.close();
    if (patterns.length === 1 && (job ?? ALONE).allGatherValues(status).includes(EXIT_STATUS.unavailable))
      return status;
    const saved = trace.save(file, job);
    if (rank === 0) noteTrace(saved);
    return status;
  } catch (error) {
    // A peer may be gone or stuck, so each process writes its own.
    try {
      if (!hasCode(error, "usage")) noteTrace(trace.saveAlone(rank === 0 ? file : `${file}.rank${rank}`, rank));
    } catch (second) {
      note((second as Error).message);
    }
    throw error;
  }
}

/** A results file holds one pattern. */
function withOwnFiles(options: BenchOptions, pattern: Pattern): BenchOptions {
  const { output_file, csv } = options;
  return { ...options, output_file: output_file && fileFor(output_file, pattern), csv: csv && fileFor(csv, pattern) };
}

/** Calls that go straight to NCCL or MPI pass nothing that a trace watches, so each call becomes a span. */
function traced(subject: Subject, trace: Trace): Subject {
  const { backend } = subject;
  const bind: BenchBackend["bind"] = (testCase, ...rest) => {
    const call = backend.bind(testCase, ...rest);
    const details = { bytes: sizeOf(testCase, backend.size), dtype: testCase.dtype, transport: backend.transport };
    return () => trace.span(testCase.pattern, call, details);
  };
  return { ...subject, backend: { ...backend, bind } };
}

const effortOf = (options: BenchOptions): Effort => ({
  // Samples would fill a trace with calls.
  iterations: options.iters ?? (options.trace ? CALLS : undefined),
  warmups: options.warmup_iters,
  checks: options.check,
  calls: options.agg_iters,
  blocking: BLOCKINGS[options.blocking],
  average: AVERAGES[options.average],
  graphLaunches: options.cudagraph,
  samples: options.per_iter_timing > 0 && !options.cudagraph,
  unalign: options.unalign,
});

function kindsFor(pattern: Pattern, options: BenchOptions, { root, spread }: Setup, session: BenchSession): Kind[] {
  if (session.subjects.length === 0) return [];
  const { datatype, op, peers, pairs, grid } = options;
  const { reduces, rooted } = PATTERNS[pattern];
  const smallest = Math.min(...session.timingGroup.allGatherValues(session.subjects[0]!.backend.size));
  const ops = !reduces ? [undefined] : op === "all" ? CASE_OPS : [op];
  const roots = !rooted ? [undefined] : root < 0 ? [...Array(smallest).keys()] : [root];
  return datatype.flatMap((dtype) =>
    ops.flatMap((op) => roots.map((root) => ({ pattern, dtype, op, root, peers, pairs, grid, spread }))),
  );
}

/** Runs one pattern, over the subjects that can run some case of it. Returns the exit status. */
async function sweep(
  pattern: Pattern,
  options: BenchOptions,
  setup: Setup,
  session: BenchSession,
  owned: DisposableStack,
  interruption: Interruption,
): Promise<number> {
  const { broken, isLeader, timingGroup } = session;
  const effort = effortOf(options);
  const kinds = kindsFor(pattern, options, setup, session);
  // Every process takes part in each of these.
  const objections = kinds.map((kind) =>
    session.subjects.map((one) => objectionTo(one, { ...kind, count: 0 }, effort)),
  );
  const ableFor = new Map(kinds.map((kind, k) => [kind, session.subjects.filter((_, i) => !objections[k]![i])]));
  const firstKindOf = (subject: Subject): Kind | undefined =>
    kinds.find((kind) => ableFor.get(kind)!.includes(subject));
  const subjects = session.subjects.filter(firstKindOf);
  const skipped = new Map(session.skipped);
  for (const [i, subject] of session.subjects.entries())
    if (objections[0] && !firstKindOf(subject)) skipped.set(subject.backend.transport, objections[0][i]!);
  for (const [transport, why] of isLeader ? skipped : []) {
    const what = broken.has(transport) ? `${transport} failed to open` : `${pattern} ${UNSUITED} ${transport}`;
    console.error(`bunccl bench: ${what}. ${why}`);
  }
  if (subjects.length === 0) return EXIT_STATUS.unavailable;

  const head = describeBenchRun(pattern, options, setup, { ...session, subjects, skipped });
  const tally = new Tally(setup.leastBandwidth);
  const writers: ResultsWriter[] = [];
  allGatherResults(timingGroup, () => {
    for (const [format, path] of [["json", options.output_file] as const, ["csv", options.csv] as const]) {
      if (!isLeader || path === undefined) continue;
      const writer = owned.use(new ResultsWriter(path, format, head, tally.foot()));
      if (writer.path !== path) note(`${path} exists, so the results go to ${writer.path}.`);
      writers.push(writer);
    }
  });
  const names = subjects.map(({ backend }) => backend.transport);
  if (isLeader && options.timeout > 0 && names.includes("mpi") && !setup.plans)
    note("-T does not cover the mpi transport: MPI's own blocking calls have no deadline.");
  const table = new Table(names, {
    cpuTime: options.report_cputime > 0,
    samples: effort.samples,
    timestamps: options.report_timestamps > 0,
  });
  // console.log would hide that the reader has gone.
  const print = (...lines: string[]): boolean => isLeader && process.stdout.write(`${lines.join("\n")}\n`);

  let turn = 0;
  /** Each line has a row for each transport. Another goes first each time, so that none always meets a cold machine. */
  function* linesOf([kind, able]: [Kind, Subject[]]): Generator<RowRecord[]> {
    const { minbytes, maxbytes, stepbytes, stepfactor, per_iter_skip } = options;
    for (const bytes of able.length > 0 ? sizesBetween(minbytes, maxbytes, stepbytes, stepfactor) : []) {
      const first = turn++ % able.length;
      const line: RowRecord[] = [];
      for (const subject of [...able.slice(first), ...able.slice(0, first)]) {
        const count = countFor(pattern, kind.dtype, bytes, subject.backend.size);
        try {
          line.push(recordOf(measure(subject, { ...kind, count }, effort), per_iter_skip));
        } catch (error) {
          if (!(error instanceof NoRoomError || isOutOfMemory(error)) || bytes === minbytes) throw error;
          const stop = `Stopping below ${formatBytes(bytes)}, whose buffers do not fit. ${error.message}`;
          tally.stopped.push(stop);
          print(`# ${stop}`);
          return;
        }
        tally.add(line.at(-1)!);
        for (const writer of writers) writer.add(line.at(-1)!, tally.foot());
      }
      yield line;
    }
  }

  try {
    for (const subject of subjects) warmUp(subject, firstKindOf(subject)!, options.trace ? 0 : options.warmup_ms);
    const transports = subjects.map((subject) => describeTransport(subject, firstKindOf(subject)!, options, setup));
    if (names.length > 1) transports.unshift(`transports: ${names.join(" ")}`);
    if (isSampled(effort))
      transports.push(
        `Each time is the median of samples of ${CALLS} iterations or more. Give -n for an exact number.`,
      );
    print(...headerLines(head, options, transports), table.header());
    for (let cycle = 0; options.run_cycles === 0 || cycle < options.run_cycles; cycle++) {
      for (const line of ableFor.entries().flatMap(linesOf)) {
        print(table.line(line));
        const status = await interruption(timingGroup);
        if (status) return status;
      }
    }
  } catch (error) {
    tally.errors.push((error as Error).message);
    for (const writer of writers) writer.finish(tally.foot());
    throw error;
  }
  const foot = tally.foot(timestamp());
  for (const writer of writers) writer.finish(foot);
  const memory = options.memory ? [describeMemory(subjects[0]!, session)] : [];
  print(tableFooter(foot), ...memory, "#", `# Collective test concluded: ${pattern}_perf`, "#");
  for (const [transport, bandwidth] of isLeader && names.length > 1 ? tally.shortfalls() : [])
    note(`${transport} averages ${bandwidth} GB/s, which is under NCCL_TESTS_MIN_BW.`);
  const hasFailed = [foot.out_of_bounds, foot.average_bus_bandwidth].some(({ okay }) => okay === "false");
  return timingGroup.allGatherValues(hasFailed)[0] ? EXIT_STATUS.wrong : 0;
}

function describeTransport({ backend }: Subject, kind: Kind, { maxbytes, arrays }: BenchOptions, setup: Setup): string {
  const { transport, size, algorithm, reason } = backend;
  const largest = { ...kind, count: countFor(kind.pattern, kind.dtype, maxbytes, size) };
  const what = `${algorithm(largest)}. ${(setup.plans && reason?.(largest)) || ""}`;
  return `transport: ${transport} nRanks ${size}${arrays ? ` arrays: ${arrays}` : ""} at ${formatBytes(maxbytes)}: ${what}`;
}

/** The buffers have been freed, so this is what the contexts and the transports hold. */
function describeMemory({ backend }: Subject, { timingGroup }: BenchSession): string {
  const used = backend.devices.map((device) => device.memory()).map(({ total, free }) => total - free);
  const most = Math.max(0, ...timingGroup.allGatherValues(used).flat());
  return `# GPU memory usage     : ${formatBytes(most)} on the fullest GPU, without the buffers`;
}
