// The rules that make a schedule mean something at every size: all places exist, and both ends of a step are cut alike.
import { type BuncclError, show, usageError } from "../../core/error";
import {
  type BufferPlace,
  blocksOf,
  isSlot,
  type Phase,
  type Place,
  receiverOf,
  type Schedule,
  type Step,
  senderOf,
  siteOf,
  sourcesOf,
} from "./format";

type Fault = "malformed" | "deadlock" | "race" | "wrong result";

export const fault = (kind: Fault, why: string): BuncclError =>
  usageError(`The schedule is rejected (${kind}): ${why}.`);

export function showPlace(place: Place): string {
  return isSlot(place) ? `slot ${place.slot}` : `rank ${place.rank}'s ${place.buffer} at unit ${place.offset}`;
}

export const showStep = (phase: number, step: number): string => `step ${step}${phase > 0 ? ` of phase ${phase}` : ""}`;

export function checkWellFormed(schedule: Schedule): void {
  const { members, gpus, buffers, phases } = schedule;
  const lengths = new Map(buffers.map(({ name, length }) => [name, length]));
  if (lengths.size < buffers.length) throw fault("malformed", "two buffers have the same name");
  if (members > gpus.length) throw fault("malformed", `it has ${members} members but ${gpus.length} ranks`);

  const rangeProblem = (place: BufferPlace, length: number): string | undefined => {
    if (!(place.rank >= 0 && place.rank < members))
      return `names a buffer of rank ${place.rank}, which is not a member`;
    if (!lengths.has(place.buffer)) return `names the buffer ${show(place.buffer)}, which is not declared`;
    const fits = place.offset >= 0 && length > 0 && place.offset + length <= lengths.get(place.buffer)!;
    return fits ? undefined : `runs outside the buffer from ${showPlace(place)}`;
  };
  checkGoal(schedule, rangeProblem);
  for (const [p, phase] of phases.entries()) {
    const stray = phase.slots.findIndex(({ rank }) => !(rank >= 0 && rank < gpus.length));
    if (stray >= 0) throw fault("malformed", `slot ${stray} is on a rank that does not exist`);
    // Places come first: the other rules look through them, into other steps too.
    for (const problemOf of [placeProblem, stepProblem]) {
      for (const [s, step] of phase.steps.entries()) {
        const problem = problemOf({ schedule, phase, step, rangeProblem });
        if (problem) throw fault("malformed", `${showStep(p, s)} ${problem}`);
      }
    }
  }
}

type RangeProblem = (place: BufferPlace, length: number) => string | undefined;

interface StepInContext {
  readonly schedule: Schedule;
  readonly phase: Phase;
  readonly step: Step;
  readonly rangeProblem: RangeProblem;
}

function checkGoal({ goal, members, units, buffers }: Schedule, rangeProblem: RangeProblem): void {
  if (goal.collective === "composed") {
    for (const { from, to, length } of goal.epochs.flat()) {
      const problem =
        from.length === 0
          ? "has no source"
          : [...from, ...to].map((place) => rangeProblem(place, length)).find(Boolean);
      if (problem) throw fault("malformed", `a transfer of the goal ${problem}`);
    }
    return;
  }
  if ((goal.root ?? 0) >= members) throw fault("malformed", `the root, rank ${goal.root}, is not a member`);
  for (const [name, blocks] of Object.entries(blocksOf(goal.collective, members))) {
    const buffer = buffers.find((known) => known.name === name);
    if (buffer?.length !== blocks * units || buffer.temporary) {
      throw fault("malformed", `${goal.collective} needs a buffer ${show(name)} of ${blocks * units} units`);
    }
  }
}

function placeProblem({ phase, step, rangeProblem }: StepInContext): string | undefined {
  if (sourcesOf(step).length === 0) return "has no source";
  for (const place of [step.to, ...sourcesOf(step)]) {
    if (isSlot(place) && phase.slots[place.slot]?.length !== step.length) {
      return `needs slot ${place.slot} to exist and have its length`;
    }
    const problem = isSlot(place) ? undefined : rangeProblem(place, step.length);
    if (problem) return problem;
  }
  return undefined;
}

function stepProblem({ schedule, phase, step }: StepInContext): string | undefined {
  const target = siteOf(phase, step.to);
  for (const place of sourcesOf(step)) {
    const { rank, offset } = siteOf(phase, place);
    if (step.kind === "reduce" && rank !== target.rank) return "reduces across ranks; copy to a slot first";
    if ((offset - target.offset) % schedule.units !== 0) {
      return "joins ranges at different positions in their blocks, whose sizes would differ for some counts";
    }
  }
  const ranks = [senderOf(phase, step), target.rank];
  for (const index of step.after) {
    const other = phase.steps[index];
    if (!other) return `waits for step ${index}, which does not exist`;
    if (!ranks.includes(senderOf(phase, other)) && !ranks.includes(receiverOf(phase, other))) {
      return `waits for step ${index}, but no rank takes part in both`;
    }
  }
  return undefined;
}
