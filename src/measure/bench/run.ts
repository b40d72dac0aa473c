// The body of `bunccl bench`: every case over every transport, in turn.
import { init } from "../../comm/rank/init";
import { hasCode, note } from "../../core/error";
import { checkCreatable } from "../../core/new-file";
import { formatBytes } from "../../core/size";
import { isOutOfMemory } from "../../cuda/internal";
import { setForNccl } from "../../nccl/environment";
import type { BenchBackend } from "../backends/backend";
import type { ResultsHead, RowRecord } from "../results/format";
import { recordOf, timestamp } from "../results/records";
import { Tally } from "../results/tally";
import { ResultsWriter } from "../results/writer";
import { Table, tableFooter } from "../table";
import { CASE_OPS } from "../timing/elements";
import { AVERAGES, BLOCKINGS, type Effort, measure, objectionTo, warmUp } from "../timing/measure";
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

/** A case at any size, with the subjects that can run it. */
interface Kind {
  readonly kind: Omit<Case, "count">;
  readonly able: readonly Subject[];
}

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
      const status = await new Run(pattern, own, setup, { ...session, subjects }).sweep(owned, interruption);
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

class Run {
  readonly #pattern: Pattern;
  readonly #options: BenchOptions;
  readonly #setup: Setup;
  readonly #effort: Effort;
  readonly #kinds: readonly Kind[];
  /** With only the subjects that can run some case. */
  readonly #session: BenchSession;
  readonly #tally: Tally;
  readonly #writers: ResultsWriter[] = [];
  #turn = 0;

  constructor(pattern: Pattern, options: BenchOptions, setup: Setup, session: BenchSession) {
    this.#pattern = pattern;
    this.#options = options;
    this.#setup = setup;
    this.#tally = new Tally(setup.leastBandwidth);
    this.#effort = {
      iterations: options.iters,
      warmups: options.warmup_iters,
      checks: options.check,
      calls: options.agg_iters,
      blocking: BLOCKINGS[options.blocking],
      average: AVERAGES[options.average],
      graphLaunches: options.cudagraph,
      samples: options.per_iter_timing > 0 && !options.cudagraph,
      unalign: options.unalign,
    };
    const objections = new Map<Subject, string>();
    const canRun = (subject: Subject, kind: Kind["kind"]): boolean => {
      const objection = objectionTo(subject, { ...kind, count: 0 }, this.#effort);
      if (objection) objections.getOrInsert(subject, objection);
      return !objection;
    };
    this.#kinds = this.#kindsFor(session)
      .map((kind) => ({ kind, able: session.subjects.filter((subject) => canRun(subject, kind)) }))
      .filter(({ able }) => able.length > 0);
    const subjects = session.subjects.filter((subject) => this.#kinds.some(({ able }) => able.includes(subject)));
    const skipped = new Map(session.skipped);
    for (const [subject, why] of objections)
      if (!subjects.includes(subject)) skipped.set(subject.backend.transport, why);
    this.#session = { ...session, subjects, skipped };
  }

  async sweep(owned: DisposableStack, interruption: Interruption): Promise<number> {
    const { subjects, skipped, broken, isLeader, timingGroup } = this.#session;
    const { run_cycles: cycles, report_cputime, report_timestamps } = this.#options;
    for (const [transport, why] of isLeader ? skipped : []) {
      const what = broken.has(transport) ? `${transport} failed to open` : `${this.#pattern} ${UNSUITED} ${transport}`;
      console.error(`bunccl bench: ${what}. ${why}`);
    }
    if (subjects.length === 0) return EXIT_STATUS.unavailable;

    const head = describeBenchRun(this.#pattern, this.#options, this.#setup, this.#session);
    allGatherResults(timingGroup, () => isLeader && this.#openFiles(head, owned));
    const names = subjects.map(({ backend }) => backend.transport);
    if (isLeader && this.#options.timeout > 0 && names.includes("mpi") && !this.#setup.plans)
      note("-T does not cover the mpi transport: MPI's own blocking calls have no deadline.");
    const table = new Table(names, {
      cpuTime: report_cputime > 0,
      samples: this.#effort.samples,
      timestamps: report_timestamps > 0,
    });
    try {
      for (const subject of subjects)
        warmUp(
          subject,
          this.#kinds.find(({ able }) => able.includes(subject))!.kind,
          this.#options.trace ? 0 : this.#options.warmup_ms,
        );
      this.#print(...headerLines(head, this.#options, this.#describeTransports()), table.header());
      for (let cycle = 0; cycles === 0 || cycle < cycles; cycle++) {
        for (const line of this.#kinds.values().flatMap((kind) => this.#linesOf(kind))) {
          this.#print(table.line(line));
          const status = await interruption(timingGroup);
          if (status) return status;
        }
      }
    } catch (error) {
      this.#tally.errors.push((error as Error).message);
      for (const writer of this.#writers) writer.finish(this.#tally.foot());
      throw error;
    }
    const foot = this.#tally.foot(timestamp());
    for (const writer of this.#writers) writer.finish(foot);
    this.#print(
      tableFooter(foot),
      ...this.#describeMemory(),
      "#",
      `# Collective test concluded: ${this.#pattern}_perf`,
      "#",
    );
    for (const [transport, bandwidth] of isLeader && names.length > 1 ? this.#tally.shortfalls() : [])
      note(`${transport} averages ${bandwidth} GB/s, which is under NCCL_TESTS_MIN_BW.`);
    const [failed] = timingGroup.allGatherValues(
      [foot.out_of_bounds, foot.average_bus_bandwidth].some(({ okay }) => okay === "false"),
    );
    return failed ? EXIT_STATUS.wrong : 0;
  }

  #kindsFor({ subjects: [subject], timingGroup }: BenchSession): Kind["kind"][] {
    if (!subject) return [];
    const { datatype, op, peers, pairs, grid } = this.#options;
    const { root, spread } = this.#setup;
    const { reduces, rooted } = PATTERNS[this.#pattern];
    const smallest = Math.min(...timingGroup.allGatherValues(subject.backend.size));
    const ops = !reduces ? [undefined] : op === "all" ? CASE_OPS : [op];
    const roots = !rooted ? [undefined] : root < 0 ? [...Array(smallest).keys()] : [root];
    return datatype.flatMap((dtype) =>
      ops.flatMap((op) =>
        roots.map((root) => ({ pattern: this.#pattern, dtype, op, root, peers, pairs, grid, spread })),
      ),
    );
  }

  /** Each line has a row for each transport. Another goes first each time, so that none always meets a cold machine. */
  *#linesOf({ kind, able }: Kind): Generator<RowRecord[]> {
    const { minbytes, maxbytes, stepbytes, stepfactor, per_iter_skip } = this.#options;
    for (const bytes of sizesBetween(minbytes, maxbytes, stepbytes, stepfactor)) {
      const first = this.#turn++ % able.length;
      const line: RowRecord[] = [];
      for (const subject of [...able.slice(first), ...able.slice(0, first)]) {
        const count = countFor(kind.pattern, kind.dtype, bytes, subject.backend.size);
        try {
          line.push(recordOf(measure(subject, { ...kind, count }, this.#effort), per_iter_skip));
        } catch (error) {
          if (!(error instanceof NoRoomError || isOutOfMemory(error)) || bytes === minbytes) throw error;
          const stop = `Stopping below ${formatBytes(bytes)}, whose buffers do not fit. ${error.message}`;
          this.#tally.stopped.push(stop);
          this.#print(`# ${stop}`);
          return;
        }
        this.#tally.add(line.at(-1)!);
        for (const writer of this.#writers) writer.add(line.at(-1)!, this.#tally.foot());
      }
      yield line;
    }
  }

  #openFiles(head: ResultsHead, owned: DisposableStack): void {
    for (const [format, path] of [
      ["json", this.#options.output_file],
      ["csv", this.#options.csv],
    ] as const) {
      if (path === undefined) continue;
      const writer = owned.use(new ResultsWriter(path, format, head, this.#tally.foot()));
      if (writer.path !== path) note(`${path} exists, so the results go to ${writer.path}.`);
      this.#writers.push(writer);
    }
  }

  #describeTransports(): string[] {
    const { subjects } = this.#session;
    const { maxbytes, arrays } = this.#options;
    const lines = subjects.map((subject) => {
      const { transport, size, algorithm, reason } = subject.backend;
      const { kind } = this.#kinds.find(({ able }) => able.includes(subject))!;
      const largest = { ...kind, count: countFor(kind.pattern, kind.dtype, maxbytes, size) };
      const what = `${algorithm(largest)}. ${(this.#setup.plans && reason?.(largest)) || ""}`;
      return `transport: ${transport} nRanks ${size}${arrays ? ` arrays: ${arrays}` : ""} at ${formatBytes(maxbytes)}: ${what}`;
    });
    return subjects.length > 1
      ? [`transports: ${subjects.map(({ backend }) => backend.transport).join(" ")}`, ...lines]
      : lines;
  }

  /** The buffers have been freed, so this is what the contexts and the transports hold. */
  #describeMemory(): string[] {
    if (!this.#options.memory) return [];
    const used = this.#session.subjects[0]!.backend.devices.map((device) => device.memory()).map(
      ({ total, free }) => total - free,
    );
    const most = Math.max(0, ...this.#session.timingGroup.allGatherValues(used).flat());
    return [`# GPU memory usage     : ${formatBytes(most)} on the fullest GPU, without the buffers`];
  }

  #print(...lines: string[]): void {
    // console.log would hide that the reader has gone.
    if (this.#session.isLeader) process.stdout.write(`${lines.join("\n")}\n`);
  }
}
