import { BuncclError, orError } from "../../core/error";
import { type BufferPlace, epochsOf, isSlot, type Phase, type Place, type Schedule, stepOrder } from "./format";
import { checkProgress, checkRaces, type Resolve } from "./ordering";
import { checkWellFormed, fault, showPlace } from "./shape";
import { alongside, combine, type Expression, numbering, type Run, termsOf, type Value, ValueMemory } from "./symbolic";

const CALL_OPERATOR = "op";

/**
 * Proves, for every size, element type and number of chunks, that a schedule cannot deadlock or race, that each
 * result holds exactly the right contributions once each, with the same bits on every rank, and that nothing
 * else changes. Throws a `usage` error that names the first fault.
 */
export function verify(schedule: Schedule): void {
  checkWellFormed(schedule);
  for (const prove of proofsOf(schedule)) prove();
}

/** The parts of `verify` after the schedule's shape, for ranks to share out. Each takes those before it for granted. */
export function proofsOf(schedule: Schedule): (() => void)[] {
  const { phases } = schedule;
  const orders: number[][] = [];
  const eachPhase = (check: (phase: Phase, p: number, order: number[]) => void): void => {
    for (const [p, phase] of phases.entries()) {
      orders[p] ??= stepOrder(phase);
      check(phase, p, orders[p]);
    }
  };
  const proofs = (resolve: Resolve): (() => void)[] => [
    () => eachPhase((phase, p, order) => checkRaces(phase, p, order, resolve)),
    () => {
      const memory = new ValueMemory();
      // With no races, every order that the ranks may take gives what this one does.
      eachPhase((phase, _, order) => execute(phase, order, memory, resolve));
      compare(schedule, memory, expectedMemory(schedule, resolve));
    },
  ];
  const inPlace = (prove: () => void) => (): void => {
    const error = orError(prove);
    if (error) throw new BuncclError(error.code, `${error.message} This happens only in place.`);
  };
  return [
    () => eachPhase(checkProgress),
    ...proofs((place) => place),
    ...(schedule.inPlace ? proofs(sharingMemory(schedule)).map(inPlace) : []),
  ];
}

/** As in NCCL, the smaller buffer of an all-gather or a reduce-scatter is the rank's own block of the larger. */
function sharingMemory({ goal: { collective }, units }: Schedule): Resolve {
  const [inner, outer] = collective === "reduce_scatter" ? ["output", "input"] : ["input", "output"];
  const stride = collective === "all_gather" || collective === "reduce_scatter" ? units : 0;
  return (place) =>
    place.buffer === inner ? { rank: place.rank, buffer: outer, offset: place.offset + place.rank * stride } : place;
}

function execute(
  { steps, slots: { length: slotCount } }: Phase,
  order: readonly number[],
  memory: ValueMemory,
  resolve: Resolve,
): void {
  const slots = Array<Run[]>(slotCount).fill([]);
  const read = (place: Place, length: number): Run[] =>
    isSlot(place) ? slots[place.slot]! : memory.read(resolve(place), length);
  for (const s of order) {
    const step = steps[s]!;
    const runs =
      step.kind === "copy"
        ? read(step.from, step.length)
        : combine(
            step.from.map((place) => read(place, step.length)),
            step.op ?? CALL_OPERATOR,
            step.completes,
          );
    if (isSlot(step.to)) slots[step.to.slot] = runs;
    else memory.write(resolve(step.to), runs);
  }
}

/** What the goal says that every buffer ends up holding. */
export function expectedMemory(schedule: Schedule, resolve: Resolve = (place) => place): ValueMemory {
  const memory = new ValueMemory();
  for (const epoch of epochsOf(schedule)) {
    const results = epoch.map(({ from, length, op = CALL_OPERATOR }) => {
      const sources = from.map((place) => memory.read(resolve(place), length));
      return sources.length === 1 ? sources[0]! : combine(sources, op, sources.length);
    });
    for (const [i, { to }] of epoch.entries()) for (const place of to) memory.write(resolve(place), results[i]!);
  }
  return memory;
}

function compare({ members, buffers }: Schedule, actual: ValueMemory, expected: ValueMemory): void {
  const [numberOf, bitsOf] = [numbering(members, false), numbering(members, true)];
  const firstSeen = new Map<Expression, Map<number, Value>>();
  const hasOtherBits = (got: Value, { of, at }: Value): boolean => {
    const first = (firstSeen.get(of) ?? firstSeen.getOrInsert(of, new Map())).getOrInsert(at, got);
    return (first.of !== got.of || first.at !== got.at) && bitsOf(first) !== bitsOf(got);
  };
  for (const { name, length } of buffers.filter(({ temporary }) => !temporary)) {
    for (let rank = 0; rank < members; rank++) {
      const whole: BufferPlace = { rank, buffer: name, offset: 0 };
      let offset = 0;
      for (const pair of alongside([actual.read(whole, length), expected.read(whole, length)])) {
        const got = pair[0]!;
        const wanted = pair[1]!;
        const problem =
          numberOf(got) !== numberOf(wanted)
            ? difference(got, wanted, numberOf)
            : "op" in wanted.of &&
              hasOtherBits(got, wanted) &&
              "is added up in another order than on an earlier rank, so their bits could differ";
        if (problem) throw fault("wrong result", `${showPlace({ ...whole, offset })} ${problem}`);
        offset += got.length;
      }
    }
  }
}

function difference(got: Value, wanted: Value, numberOf: (value: Value) => number): string {
  if (!("op" in wanted.of)) return `should hold ${showValue(wanted)}, but holds ${showValue(got)}`;
  const wantedTerms = termsOf(wanted, Number.POSITIVE_INFINITY);
  const owed = Map.groupBy(wantedTerms, numberOf);
  for (const term of termsOf(got, wantedTerms.length)) {
    const left = owed.get(numberOf(term));
    if (!left) return `takes in ${showValue(term)}, which does not belong there`;
    if (!left.pop()) return `takes in ${showValue(term)} twice`;
  }
  const [missing] = [...owed.values()].flat();
  return missing ? `lacks ${showValue(missing)}` : `should hold ${showValue(wanted)}, but holds ${showValue(got)}`;
}

function showValue({ of, at }: Value): string {
  if (!("op" in of)) return `what ${showPlace({ ...of, offset: at })} held at the start`;
  const name = of.op === CALL_OPERATOR ? "reduction" : of.op;
  return of.completes === undefined
    ? `a ${name} that no step completes`
    : `a completed ${name} of ${of.completes} values`;
}
