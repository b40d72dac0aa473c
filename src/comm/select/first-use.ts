// The first time that some distinct GPUs work together, our kernels are put to the test there, and timed against NCCL.
import { Call, collectiveNamed, type DataCallName, GATHERS, ON_GPU, SCATTERS } from "../../core/call";
import { elementType } from "../../core/element";
import { BuncclError, note } from "../../core/error";
import { Procedure, type Steps } from "../../core/operation";
import { KiB, MiB, roundDown } from "../../core/size";
import { takeTurns } from "../../core/stats";
import { survivable } from "../../job/health/failure";
import { MOST_DIRECT } from "../../transport/select";
import type { Transport } from "../../transport/transport";
import { TuningFile, type TuningKey } from "./cache";
import type { DefaultTransport, Ranks } from "./ranks";
import type { Timed, Timings } from "./timings";
import { Trial } from "./trial";

/**
 * No step starts after `milliseconds`. A kernel may wait for `timeout`, and must be right in all of the `rounds`. A trial that
 * runs out of time after more than `compiling` of it went to that is not stored, since the next run will find the kernels.
 */
export const EFFORT = {
  milliseconds: 2400,
  compiling: 600,
  timeout: 500,
  rounds: 2000,
  turns: 3,
  longestTurn: 1000,
  sizes: [4 * KiB, 32 * KiB, 256 * KiB, 2 * MiB, 16 * MiB],
};
/** With nothing to fall back on, a kernel may wait this long. It may be taking turns on its GPU. */
const PROOF_TIMEOUT_MS = 20_000;
const LONGEST_STRESS_BYTES = 3 * MiB;
/** The commonest first, since NCCL may take long to connect for the last ones. */
const TIMED: readonly DataCallName[] = [
  "all_reduce",
  "all_gather",
  "reduce_scatter",
  "broadcast",
  "reduce",
  "alltoall",
  "gather",
  "scatter",
];
/** NCCL keeps a size unless it takes this many times as long. */
const MARGIN = 1.1;
/** A rank that makes no progress for this long is busy with its script, which says nothing of the kernels. */
const AWAY_MS = 100;
const TOO_SLOW = "were too slow to be tested in time";
const AGAIN = "Compiling took too much of it, so the next run tries again.";

/** Ends a trial on all ranks at once. Without a `reason` nothing was learnt, and the next run tries again. */
class Doubt extends Error {
  readonly reason: string | undefined;

  constructor(reason?: string) {
    super(reason);
    this.reason = reason;
  }
}

/** What `auto` goes by from now on. Every rank runs it, and gets the same. */
export function* measureOnFirstUse<B>(
  ranks: Ranks<B>,
  usual: DefaultTransport<B>,
  key: TuningKey,
): Steps<Timings | undefined> {
  const tell = (text: string): void => void (ranks.isLeader && note(`All GPU calls go over ${usual.name}. ${text}`));
  const firstUse = new FirstUse(ranks, usual);
  let timings: Timings = {};
  let isFinal = true;
  try {
    timings = yield* firstUse.run();
    const isWhole = timings[TIMED.at(-1)!]?.length === EFFORT.sizes.length;
    isFinal = isWhole || !firstUse.wasCompiling;
    const next = isFinal ? "`bunccl tune` times them all." : AGAIN;
    if (ranks.isLeader && !isWhole)
      note(`There was no time to try every call on these GPUs, so some keep to ${usual.name}. ${next}`);
  } catch (error) {
    if (error instanceof Doubt && error.reason === TOO_SLOW && firstUse.wasCompiling) {
      isFinal = false;
      tell(`There was no time to test bunccl's own kernels. ${AGAIN}`);
    } else if (error instanceof Doubt && error.reason) {
      tell(`On these GPUs, bunccl's own kernels ${error.reason}. \`bunccl check\` tests them in full.`);
    } else {
      if (!(error instanceof Doubt || ranks.isSurvivable(error))) throw error;
      if (!(error instanceof Doubt)) tell(`bunccl's own kernels could not be tried. ${(error as Error).message}`);
      return undefined;
    }
  }
  const store = (): Timings => {
    if (!isFinal) return timings;
    const file = TuningFile.ofTransports(key);
    // Another job may have stored its own meanwhile. Loading also finds out whether a damaged file is in the way.
    return file.load(() => {}) ?? file.store(timings);
  };
  return (yield* ranks.allGatherResults(() => (ranks.isLeader ? store() : undefined)))[0];
}

/** Where our kernels are the default, and their vendor's GPUs are unproven. All ranks throw `unavailable` unless they pass. */
export function* proveOnFirstUse<B>(ranks: Ranks<B>, usual: DefaultTransport<B>, key: TuningKey): Steps {
  const file = ranks.isLeader ? TuningFile.ofTransports(key, true) : undefined;
  const [hasPassed] = yield* ranks.allGatherResults(() => file?.load() !== undefined);
  if (hasPassed) return;
  try {
    yield* new FirstUse(ranks, usual).prove();
  } catch (error) {
    if (!(error instanceof Doubt)) throw error;
    const what = error.reason
      ? `On these GPUs, bunccl's own kernels ${error.reason}. Install RCCL and give each rank its own GPU, or name the staged transport.`
      : "bunccl's own kernels cannot be tested in a graph. Make one call before capture().";
    throw survivable(new BuncclError("unavailable", what));
  }
  yield* ranks.allGatherResults(() => void file?.store({}));
}

class FirstUse<B> {
  readonly #ranks: Ranks<B>;
  readonly #usual: DefaultTransport<B>;
  readonly #end = performance.now() + EFFORT.milliseconds;
  #trial!: Trial<B>;
  #ours!: Transport<B>;
  #wasAway = false;
  /** As all ranks agreed after their last batch of calls. */
  #isLate = false;
  #loading = 0;

  constructor(ranks: Ranks<B>, usual: DefaultTransport<B>) {
    this.#ranks = ranks;
    this.#usual = usual;
  }

  get wasCompiling(): boolean {
    return this.#loading > EFFORT.compiling;
  }

  *run(): Steps<Timings> {
    const procedure = new Procedure(this.#stressAndTime());
    using _unlessFinished = { [Symbol.dispose]: () => procedure.abandon() };
    while (!procedure.advance()) {
      const left = performance.now();
      yield;
      this.#wasAway ||= performance.now() - left > AWAY_MS;
    }
    return procedure.result;
  }

  /** The stress test alone. If time runs out, it is enough that each of its calls has been right. */
  *prove(): Steps {
    using owned = new DisposableStack();
    yield* this.#open(owned, LONGEST_STRESS_BYTES, PROOF_TIMEOUT_MS);
    yield* this.#stress(true);
  }

  *#open(owned: DisposableStack, bytes: number, timeout: number): Steps {
    const ranks = this.#ranks;
    const isCapturing = (): boolean => ranks.devices.values().some(({ capturing }) => capturing);
    if ((yield* ranks.allGatherResults(isCapturing)).includes(true)) throw new Doubt();
    const start = performance.now();
    yield* ranks.allGatherResults(() => {
      this.#trial = owned.use(new Trial(ranks, bytes, Math.min(timeout, ranks.timeout / 4)));
    });
    yield* this.#trial.begin();
    // That compiles too, and waits for the script's earlier work.
    this.#loading += performance.now() - start;
    this.#ours = this.#trial.own(yield* ranks.openTrial(this.#trial.status));
  }

  *#stressAndTime(): Steps<Timings> {
    using owned = new DisposableStack();
    yield* this.#open(owned, Math.max(LONGEST_STRESS_BYTES, ...EFFORT.sizes), EFFORT.timeout);
    yield* this.#stress(false);

    const timings: Partial<Record<DataCallName, Timed[]>> = {};
    for (const name of TIMED) {
      const row: Timed[] = [];
      for (const bytes of EFFORT.sizes) if (!this.#isLate) row.push(yield* this.#time(name, bytes));
      if (row.length > 0) timings[name] = row;
    }
    return timings;
  }

  /** Short calls store to the peers, one way or both, and long ones load from them too. Their order keeps changing. */
  *#stress(mayEndEarly: boolean): Steps {
    const short = [4 * KiB, 100, 40 * KiB, 12].flatMap((bytes) =>
      (["all_reduce", "broadcast", "alltoall", "reduce", "all_gather"] as const).map((name) =>
        this.#callOf(name, bytes),
      ),
    );
    const long = [
      this.#callOf("all_reduce", 512 * KiB),
      this.#callOf("all_reduce", 2 * MiB),
      this.#callOf("alltoall", LONGEST_STRESS_BYTES),
    ];
    yield* this.#load([...short, ...long]);
    for (let rounds = 0, batch = 0; rounds < EFFORT.rounds; batch++) {
      if (this.#isLate && !mayEndEarly) throw new Doubt(TOO_SLOW);
      if (this.#isLate && batch >= long.length) return;
      const calls = [...short, ...short].toSpliced((7 * batch) % 40, 0, long[batch % long.length]!);
      yield* this.#run(this.#ours, calls, true);
      rounds += calls.length;
    }
  }

  *#time(name: DataCallName, bytes: number): Steps<Timed> {
    const call = this.#callOf(name, bytes);
    yield* this.#load([call]);
    yield* this.#run(this.#ours, [call], true);
    const time = (transport: Transport<B>, calls: number): Steps<number> =>
      this.#run(transport, Array(calls).fill(call), false);
    const times = yield* takeTurns([this.#usual.transport, this.#ours], time, EFFORT);
    const [theirs, ours] = times.map((each) => Number(each.toPrecision(3))) as [number, number];
    const { name: usual } = this.#usual;
    return {
      bytes,
      transport: ours * MARGIN < theirs ? MOST_DIRECT : usual,
      microseconds: { [usual]: theirs, [MOST_DIRECT]: ours },
    };
  }

  /** The slowest rank's microseconds. It throws on all ranks if any found a fault. */
  *#run(transport: Transport<B>, calls: readonly Call[], verifies: boolean): Steps<number> {
    const finding = yield* this.#trial.run(transport, calls, verifies, transport === this.#ours);
    const all = yield* this.#ranks.allGatherResults(() => ({
      ...finding,
      wasAway: this.#wasAway,
      isLate: performance.now() > this.#end,
    }));
    if (all.some(({ wasAway }) => wasAway)) throw new Doubt();
    // A rank that waited for one that gave up may have wrong results too.
    const faults = all.flatMap(({ fault }) => fault ?? []).sort();
    if (faults.length > 0) throw new Doubt(faults[0]);
    this.#isLate = all.some(({ isLate }) => isLate);
    return Math.max(...all.map(({ microseconds }) => microseconds));
  }

  /** Compiling takes longer than a kernel may wait. */
  *#load(calls: readonly Call[]): Steps {
    const start = performance.now();
    yield* this.#ranks.allGatherResults(() => {
      for (const call of calls) this.#ours.load?.(call);
    });
    this.#loading += performance.now() - start;
  }

  /** `bytes` is the size of a rank's longer buffer. */
  #callOf(name: DataCallName, bytes: number): Call {
    const call = new Call(this.#ranks.size).set(collectiveNamed(name));
    const block = call.has(SCATTERS | GATHERS) ? roundDown(bytes / call.size, 16) : bytes;
    call.set(call.collective, elementType("float32"), Math.max(1, block / 4)).flags = ON_GPU;
    return call;
  }
}
