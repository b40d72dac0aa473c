// Chooses a job's one fault: which rank, at which step, and how.
import { ARRAYS, DTYPES, OPS } from "../support/reference";
import { planOf, SHAPES } from "../support/sweep";

/**
 * A rank is killed, exits or throws; is stopped past the timeout, or paused for less; makes another call than its peers;
 * or takes a buffer away from its call. With `suspend`, the whole job is stopped and resumed.
 */
export const FAULTS = ["kill", "exit", "throw", "stop", "pause", "suspend", "mismatch", "detach"];

const COLLECTIVES = Object.keys(SHAPES).filter((name) => name !== "sendRecv" && name !== "scan");

/**
 * A job must finish in spite of a fault that `isHarmless`. After an error, a rank that `refills` writes to the failed
 * call's buffers at once, and one that `shrinks` goes on with the survivors.
 */
export function addFault(job, dice, wanted) {
  const drawn = dice.pick([...FAULTS, "kill", "kill", "stop", "mismatch"]);
  const kind = wanted ?? drawn;
  job.fault = ({ mismatch: mismatchIn, detach: detachIn }[kind] ?? interruptionIn)(job, dice, kind);
  job.refills = dice.chance(0.85) && job.fault?.step > 0;
  job.shrinks = dice.chance(0.5) && job.refills && job.fault.status !== undefined;
}

/** With `after`, it strikes that many microseconds into the step's call. Without, it comes before the step. */
function interruptionIn(job, dice, kind) {
  const { steps, onGpu } = job;
  const isInLoop = dice.chance(0.4);
  const memory = onGpu ? "gpu" : dice.pick(["alloc", "alloc", "alloc", "host"]);
  const anyStep = () => (dice.chance(0.2) ? dice.pick([0, steps.length - 1]) : dice.below(steps.length));
  const step = isInLoop ? addLongCall(job, dice, memory, 12) : anyStep();
  const isSlow = onGpu || ["init", "program", "serve"].includes(steps[step].kind);
  const anyTime = () => (dice.chance(0.6) ? 10 * dice.spread(isSlow ? 10_000 : 500) : undefined);
  return {
    kind,
    step,
    rank: dice.pick(steps[step].ranks),
    after: isInLoop ? 100 + dice.below(onGpu ? 50_000 : 4000) : anyTime(),
    status: { kill: 137, exit: dice.pick([0, 7]), throw: 1 }[kind],
    // What becomes of a stopped rank once the others have given up on it.
    release: kind === "stop" ? dice.pick(["SIGCONT", "SIGCONT", "SIGKILL"]) : undefined,
    // How long a pause or a suspension lasts, beyond any timeout that it outlasts.
    milliseconds: kind === "pause" || kind === "suspend" ? dice.spread(1500) : undefined,
    outlastsTimeout: kind === "stop" || (kind === "suspend" && dice.chance(0.6)),
    isHarmless: kind === "pause" || kind === "suspend",
  };
}

/**
 * Adds a step of large calls on the same buffers, as training makes them, and returns its index. Faults at random
 * steps seldom land while a rank is writing. Repeating an integer `max` changes nothing, so one check serves all rounds.
 */
function addLongCall({ steps, size, onGpu }, dice, memory, rounds) {
  const name = dice.chance(0.6) ? "allReduce" : dice.pick(COLLECTIVES);
  const { splits, joins } = SHAPES[name];
  const length = Math.ceil(((onGpu ? 2 ** 17 : 2 ** 19) + dice.below(2 ** 17)) / (splits || joins ? size : 1));
  const calls = [{ name, dtype: "int32", op: "max", length, seed: dice.below(10_000) }];
  const { ranks } = steps[0];
  const index = dice.pick([1, steps.length - 2]);
  const asyncRanks = ranks.filter(() => dice.chance(0.35));
  steps.splice(index, 0, { kind: "collectives", group: 0, ranks, delays: {}, asyncRanks, memory, calls, rounds });
  return index;
}

/**
 * `how` is "move" for `transfer()`, "free" for `transfer(0)` or `resize(0)`, and "close" for a GPU array, which waits
 * for its call. With "stale" the view has lost its buffer before the call, which is refused and sends nothing.
 */
function detachIn(job, dice) {
  const { steps, onGpu } = job;
  const candidates = [...steps.keys()].filter((i) => steps[i].calls || steps[i].messages);
  const memory = dice.pick(["host", "resizable", "alloc", ...(onGpu ? ["gpu"] : [])]);
  const step = candidates.length > 0 && dice.chance(0.6) ? dice.pick(candidates) : addLongCall(job, dice, memory, 1);
  const how = dice.chance(0.15) ? "stale" : steps[step].memory === "gpu" ? "close" : dice.pick(["move", "free"]);
  return {
    kind: "detach",
    step,
    rank: dice.pick(steps[step].ranks),
    after: how === "stale" ? undefined : dice.pick([0, 0, 1000, 3000]),
    how,
    choice: dice.below(12),
    isHarmless: how === "stale" || how === "close",
  };
}

/** `odd` is what the rank passes in place of the step's first call or message. `blamed` are ranks of the group. */
function mismatchIn({ steps, groups }, dice) {
  for (const what of dice.shuffled(["collective", "length", "type", "operator", "root"])) {
    for (const step of dice.shuffled([...steps.keys()])) {
      const { group, ranks, calls, messages } = steps[step];
      const found = ranks.length > 1 && (calls ? oddCall : messages && oddMessage)?.(steps[step], what, dice);
      if (!found) continue;
      if (calls) calls.length = 1;
      // A rank that only sends may hear of it a call late, and this is that call.
      const next = { kind: "barrier", group, ranks: groups[group].members, delays: {}, asyncRanks: [] };
      steps.splice(step + 1, 0, next);
      return { kind: "mismatch", what, step, ...found };
    }
  }
}

function oddCall({ calls: [call], ranks }, what, dice) {
  const size = ranks.length;
  const optionsOf = (each) => planOf(each, size).optionsOf(0);
  const { op, root, counts, sendCounts } = optionsOf(call);
  if (call.name === "sendRecv") return undefined;

  let odd =
    counts || sendCounts ? (what === "type" ? oddData(call, what, dice) : undefined) : oddData(call, what, dice);
  if (what === "collective") odd = { ...call, name: another(COLLECTIVES, call.name, dice) };
  if (what === "operator" && op) odd = { ...call, op: another(OPS, op, dice) };
  // The root and the counts both follow from the seed.
  for (let seed = 0; what === "root" && root !== undefined && !counts && !odd; seed++) {
    const options = optionsOf({ ...call, seed });
    if (options.root !== root && !options.counts) odd = { ...call, seed };
  }
  const culprit = dice.below(size);
  return odd && { odd, rank: ranks[culprit], blamed: size === 2 ? [0, 1] : [culprit] };
}

function oddMessage({ messages: [message], ranks }, what, dice) {
  const { from, to } = message;
  const odd = from !== to && oddData(message, what, dice);
  return odd && { odd, rank: ranks[dice.pick([from, to])], blamed: [from, to] };
}

/** Another type keeps the number of bytes, which is the harder case to notice. */
function oddData(data, what, dice) {
  const { dtype, length } = data;
  const alike = DTYPES.filter((other) => ARRAYS[other].BYTES_PER_ELEMENT === ARRAYS[dtype].BYTES_PER_ELEMENT);
  if (what === "type") return { ...data, dtype: another(alike, dtype, dice) };
  if (what === "length") return { ...data, length: another([0, length + 1, length >> 1], length, dice) };
}

const another = (list, usual, dice) => dice.pick(list.filter((item) => item !== usual));
