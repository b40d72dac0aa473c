// Holds what the ranks of a job wrote down against what docs/api.md promises.
import { planOf, SHAPES } from "../support/sweep";
import { REPORTED } from "./diary";

/** For calls that need no peer at all. It is this long only because the machine may be busy. */
const AT_ONCE_MS = 1000;
const CRASH = /^.*(panic|Segmentation fault|has crashed|terminate called|double free).*$/m;

const same = (a, b) => Bun.deepEquals(a.toSorted(), b.toSorted());
const isSameError = (a, b) => a.code === b.code && same(a.ranks, b.ranks);

/** Returns a sentence for each broken promise. `releasedAt` is when a stopped rank was let go. */
export function judge(job, outcome) {
  const { diaries, output, isLate } = outcome;
  const crash = CRASH.exec(output);
  const complaints = [
    isLate && "hang: the job passed its deadline",
    crash && `crash: ${crash[0]}`,
    job.fault && !diaries[job.fault.rank].struck && "the fault was never reached",
    ...diaries.flatMap((_, rank) =>
      [ending, lateWrite, unnoticed, blame, agreement, laterCalls, survival].map((rule) => {
        const complaint = rule(job, outcome, rank);
        return complaint && `rank ${rank}: ${complaint}`;
      }),
    ),
  ].filter(Boolean);
  return complaints.length > 0 ? complaints : [status(job, outcome)].filter(Boolean);
}

function ending({ fault, steps }, { diaries }, rank) {
  const { broke, ended, failed, began, struck } = diaries[rank];
  if (broke) return `wrong result or stray error in step ${began.step}: ${broke.message}`;
  if (ended || (struck && (fault.status !== undefined || fault.release === "SIGKILL"))) return undefined;
  return `hang or crash ${failed ? "after its failure " : ""}in step ${began?.step}, ${steps[began?.step]?.kind}`;
}

function lateWrite(_, { diaries }, rank) {
  const { checked, failed } = diaries[rank];
  return (
    checked?.changed > 0 &&
    `late write: ${checked.changed} bytes changed after the ${failed.code} of step ${failed.step}`
  );
}

/** A rank may run ahead of a fault, but not past a step that it cannot take without the faulty rank. */
function unnoticed(job, { diaries }, rank) {
  const { fault, steps } = job;
  const { failed, began, ended } = diaries[rank];
  if (!fault || fault.isHarmless || !began || (rank === fault.rank && !fault.odd)) return undefined;
  // The call may have finished before it lost its buffer.
  if (fault.kind === "detach" && !diaries[fault.rank].failed) return undefined;
  const first = fault.after === undefined ? fault.step : fault.step + 1;
  const last = steps.findIndex((step, index) => index >= first && needsFaultyRank(job, step, index, rank));
  const reached = failed?.step ?? (ended ? steps.length : began.step);
  return last >= 0 && reached > last && `got through step ${last}, ${steps[last].kind}, in spite of the fault`;
}

function needsFaultyRank({ fault }, { kind, ranks, calls, messages }, index, rank) {
  if (!ranks.includes(rank) || !ranks.includes(fault.rank)) return false;
  if (fault.odd && index === fault.step) {
    const own = ranks.indexOf(rank);
    if (messages) return own === messages[0].to;
    const call = rank === fault.rank ? fault.odd : calls[0];
    const plan = planOf(call, ranks.length);
    // From a root that it agrees with, a rank may get its result, and hear of the rest in the next call.
    const agrees = own === plan.root || ![rank, ranks[plan.root]].includes(fault.rank);
    return plan.resultOf(own)?.length > 0 && !(SHAPES[call.name].fromRoot && agrees);
  }
  // A call that returns without the faulty rank's data fails the check of its result instead.
  return ["init", "barrier", "values", "split", "subset"].includes(kind);
}

/** The ranks of the job that an error names. A subset has two numberings. */
function accused({ groups, steps }, { step, code, ranks }) {
  const { members, helpers, names } = groups[steps[step].group];
  return ranks.map((name) => (code === "mismatch" ? members[name] : [...members, ...helpers][names.indexOf(name)]));
}

/**
 * A failure belongs to one communicator. So a rank that leaves because of it is truly lost to its others, and a
 * communicator without the stopped rank can name only those whom that rank holds up.
 */
function blame(job, { diaries, releasedAt = Infinity }, rank) {
  const { fault, steps, groups } = job;
  const { failed } = diaries[rank];
  if (!failed) return undefined;
  const said = `${failed.code} in step ${failed.step}, ${steps[failed.step].kind}: ${failed.message}`;
  if (!fault || !(diaries[fault.rank].struck?.at <= failed.at)) return `failed with no fault to cause it: ${said}`;
  if (fault.isHarmless) return `failed though the fault should do no harm: ${said}`;
  if (steps[fault.step].kind === "finish") return `failed though every rank had done its part: ${said}`;

  const { group } = steps[failed.step];
  const named = accused(job, failed);
  const namesFaulty = same(named, [fault.rank]);
  const failedElsewhere = (other) => diaries[other]?.failed && steps[diaries[other].failed.step].group !== group;
  const isRight = {
    mismatch: () =>
      fault.odd &&
      group === steps[fault.step].group &&
      same(failed.ranks, fault.blamed) &&
      (steps[fault.step].messages || /call \d+: .* called .*; .* called /.test(failed.message)),
    usage: () => fault.kind === "detach" && group === steps[fault.step].group && /detached/.test(failed.message),
    "peer-lost": () =>
      (namesFaulty && (fault.status !== undefined || (fault.release === "SIGKILL" && releasedAt <= failed.at))) ||
      (named.length === 1 && failedElsewhere(named[0]) && diaries[named[0]].failed.at <= failed.at),
    timeout: () =>
      fault.kind === "stop" &&
      ([...groups[group].members, ...groups[group].helpers].includes(fault.rank)
        ? namesFaulty
        : named.length > 0 && named.every((other) => diaries[other]?.failed)),
  }[failed.code]?.();
  return !isRight && `wrong code or culprit, [${named}] as ranks of the job: ${said}`;
}

/** All ranks of a communicator report its first failure. */
function agreement({ steps }, { diaries }, rank) {
  const { failed } = diaries[rank];
  if (!failed) return undefined;
  const first = diaries.find((other) => other.failed && steps[other.failed.step].group === steps[failed.step].group);
  return !isSameError(failed, first.failed) && `disagrees with a peer: ${failed.message} / ${first.failed.message}`;
}

function laterCalls(_, { diaries }, rank) {
  const { failed, later } = diaries[rank];
  if (!later) return undefined;
  const odd = later.errors.find((error) => !isSameError(error, failed));
  if (odd) return `after ${failed.code}, a later call gave: ${odd.message}`;
  return later.milliseconds > AT_ONCE_MS && `later calls took ${Math.round(later.milliseconds)} ms to fail`;
}

/** All that call `shrink()` must find each other. */
function survival(_, { diaries }, rank) {
  const { shrank } = diaries[rank];
  const all = [...diaries.keys()].filter((other) => diaries[other].shrank);
  return shrank && !Bun.deepEquals(shrank.survivors, all) && `went on with [${shrank.survivors}], and not [${all}]`;
}

/** The launcher exits with the status of the first failure, unless the survivors went on without that rank. */
function status({ fault }, { diaries, status }) {
  const reported = diaries.some(({ failed }) => failed) ? REPORTED : 0;
  let allowed = fault?.release === "SIGKILL" ? [137, reported || 137] : [fault?.status || reported];
  if (diaries.some(({ shrank }) => shrank)) allowed = [0];
  return !allowed.includes(status) && `the launcher's status is ${status}, and should be ${allowed[0]}`;
}
