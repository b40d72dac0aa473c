import { BuncclError, hasCode } from "../../core/error";
import { MiB } from "../../core/size";
import { mean, median, SHORTEST_TURN } from "../../core/stats";
import type { Effort } from "./measure";
import type { Case } from "./patterns";
import { allGatherResults, type Subject } from "./subjects";
import { Trial } from "./trial";

/** Microseconds until the work had finished, and until the last call had returned. */
type Lap = readonly [finished: number, returned: number];

/** Copying this much takes about a millisecond. */
const COPIED_BYTES = 32 * MiB;

/** Long samples are fewer. But the median needs three to ignore a stall, so it takes a whole second to stop sooner. */
const isEnough = (samples: number, microseconds: number): boolean =>
  samples >= 7 || microseconds >= (samples >= 3 ? 50_000 : 1_000_000);

/** A case's buffers do not fit. Every process gets it. */
export class NoRoomError extends BuncclError {}

/** A case that is ready to run in every process of a subject. Each method is collective, and gives all the same. */
export class Stopwatch implements Disposable {
  readonly #subject: Subject;
  readonly #effort: Effort;
  readonly #trial: Trial;
  readonly #call: () => void;
  readonly #iteration: () => void;

  constructor(subject: Subject, testCase: Case, effort: Effort, inPlace: boolean) {
    const { backend, timingGroup } = subject;
    const { calls = 1, blocking, graphLaunches, unalign = 0 } = effort;
    using unlessReady = new DisposableStack();
    let trial!: Trial;
    try {
      allGatherResults(timingGroup, () => {
        trial = unlessReady.use(new Trial(backend, testCase, inPlace, unalign));
      });
    } catch (error) {
      if (!hasCode(error, "unavailable")) throw error;
      throw new NoRoomError(error.code, error.message);
    }
    this.#subject = subject;
    this.#effort = effort;
    this.#trial = trial;
    trial.reset();
    const call = backend.bind(testCase, trial.rankData, trial.owned);
    this.#call = call;
    unlessReady.move();

    const blocks = !graphLaunches && (blocking === "wait" || blocking === "barrier");
    const inARow = (): void => {
      for (let i = 0; i < calls; i++) {
        call();
        if (blocks) this.#finish();
        if (blocks && blocking === "barrier") timingGroup.barrier();
      }
    };
    // The rounds of one call follow each other, which they would not in a group.
    const groups = calls > 1 && !blocks && backend.group && trial.rankData[0]!.rounds.length < 2;
    this.#iteration = groups ? (): void => backend.group!(inARow) : calls > 1 || blocks ? inARow : call;
  }

  /** Some iterations in a row. */
  time(iterations: number): Lap {
    return this.#combine([this.#lap(this.#iteration, iterations)])[0]!;
  }

  /**
   * Samples of at least `least` iterations in a row, each long enough that the barrier and the clock do not count. The
   * laps are for one iteration.
   */
  sample(least: number): Lap[] {
    const laps: Lap[] = [];
    for (let iterations = least, spent = 0; !isEnough(laps.length, spent); ) {
      const [finished, returned] = this.time(iterations);
      if (finished >= SHORTEST_TURN / 2) {
        laps.push([finished / iterations, returned / iterations]);
        spent += finished;
      } else {
        // Any samples so far were long only because the JIT or another process held them up.
        [laps.length, spent] = [0, 0];
        iterations = Math.ceil(iterations * Math.min(100, SHORTEST_TURN / finished));
      }
    }
    return laps;
  }

  /** The best of a few short tries, which leaves out stalls and code that is not yet compiled. */
  timeBarrier(): number {
    const barrier = (): void => this.#subject.timingGroup.barrier();
    let best = Number.POSITIVE_INFINITY;
    for (
      let tries = 0, calls = 1;
      tries < 8 && (tries < 2 || best < 200);
      tries++, calls = Math.ceil(Math.min(1000, 200 / best))
    )
      best = Math.min(best, this.#combine([this.#lap(barrier, calls)])[0]![0] / calls);
    return best;
  }

  /** The median of a few samples in which all ranks copy within their buffers, and call nothing. It spoils their data. */
  timeCopy(bytes: number): number {
    const [copy, times] = [(): void => this.#trial.stir(), Math.ceil(COPIED_BYTES / bytes)];
    const laps = this.#combine(Array.from({ length: 3 }, () => this.#lap(copy, times)));
    return median(laps.map(([finished]) => finished / times));
  }

  /** Each iteration by itself, after a barrier. */
  timeEach(iterations: number): Lap[] {
    return this.#combine(Array.from({ length: iterations }, () => this.#lap(this.#iteration, 1)));
  }

  timeGraph(iterations: number, launches: number): Lap {
    this.#finish();
    using graph = this.#subject.backend.capture!(() => {
      for (let i = 0; i < iterations; i++) this.#iteration();
    });
    const launch = (): void => graph.launch();
    this.#lap(launch, 1);
    return this.#combine([this.#lap(launch, launches)])[0]!;
  }

  /**
   * Runs one call on fresh data, and counts the wrong elements of all ranks. If graphs are timed, the call is a graph's
   * second launch, since the first would pass with barriers that work only once.
   */
  check(): number {
    this.#finish();
    using graph = this.#effort.graphLaunches ? this.#subject.backend.capture!(this.#call) : undefined;
    const call = graph ? (): void => graph.launch() : this.#call;
    if (graph) this.#lap(call, 1);
    this.#trial.reset();
    this.#lap(call, 1);
    return this.#subject.timingGroup.allGatherValues(this.#trial.countWrong()).reduce((a, b) => a + b);
  }

  [Symbol.dispose](): void {
    this.#trial[Symbol.dispose]();
  }

  #lap(step: () => void, times: number): Lap {
    this.#finish();
    this.#subject.timingGroup.barrier();
    const start = Bun.nanoseconds();
    for (let i = 0; i < times; i++) step();
    const returned = Bun.nanoseconds();
    this.#finish();
    return [(Bun.nanoseconds() - start) / 1e3, (returned - start) / 1e3];
  }

  #finish(): void {
    const { backend } = this.#subject;
    backend.finish?.();
    // A collective's side streams have joined the device's own.
    for (let i = 0; i < backend.devices.length; i++) backend.devices[i]!.stream.synchronize();
  }

  /** Processes with no part in the pattern do not count. */
  #combine(own: readonly Lap[]): Lap[] {
    const gathered = this.#subject.timingGroup.allGatherValues(this.#trial.isIdle ? undefined : own);
    const busy = gathered.filter((laps) => laps !== undefined);
    const all = busy.length > 0 ? busy : this.#subject.timingGroup.allGatherValues(own);
    const { average = "max" } = this.#effort;
    const over = (times: readonly number[]): number => {
      if (average === "mean") return mean(times);
      return average === "first" ? times[0]! : times.reduce((a, b) => Math[average](a, b));
    };
    return own.map((_, i) => [over(all.map((laps) => laps[i]![0])), over(all.map((laps) => laps[i]![1]))]);
  }
}
