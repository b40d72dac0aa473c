// Chooses a job's one fault: which rank, at which step, and how.
import { ARRAYS, DTYPES, OPS } from "../support/reference";
import { planOf, SHAPES } from "../support/sweep";

export const FAULTS = ["kill", "exit", "throw", "stop", "mismatch"];

const COLLECTIVES = Object.keys(SHAPES).filter((name) => name !== "sendRecv");

export function addFault(job, dice, wanted) {
  const drawn = dice.pick([...FAULTS, "kill", "mismatch"]);
  const kind = wanted ?? drawn;
  job.fault = kind === "mismatch" ? mismatchIn(job, dice) : lossIn(job, dice, kind);
}

/** With `after`, it strikes that many microseconds into the step's call. Without, it comes before the step. */
function lossIn({ steps, onGpu }, dice, kind) {
  const step = dice.chance(0.2) ? dice.pick([0, steps.length - 1]) : dice.below(steps.length);
  const isSlow = onGpu || ["init", "program", "serve"].includes(steps[step].kind);
  return {
    kind,
    step,
    rank: dice.pick(steps[step].ranks),
    after: dice.chance(0.6) ? 10 * dice.spread(isSlow ? 10_000 : 500) : undefined,
    status: { kill: 137, exit: dice.pick([0, 7]), throw: 1 }[kind],
    // What becomes of a stopped rank once the others have given up on it.
    release: kind === "stop" ? dice.pick(["SIGCONT", "SIGKILL"]) : undefined,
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
