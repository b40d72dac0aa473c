// The steps that every rank takes to compile a program. Import this on demand: it loads zod.
import { Call, COLLECTIVE } from "../../core/call";
import { showRanks, usageError } from "../../core/error";
import type { Steps } from "../../core/operation";
import { asksForMpi, cannotCarry, carrying, infoOf, type TransportChoice } from "../../core/transports";
import type { ControlPlane } from "../../job/control/control-plane";
import { survivable } from "../../job/health/failure";
import { chooseShape } from "../../plan/compose/choose";
import { Span } from "../../plan/compose/draft";
import { Lowering } from "../../plan/compose/lower";
import type { Move } from "../../plan/compose/overlaps";
import { checkWellFormed } from "../../plan/schedule/shape";
import { GPU_PACE, HOST_PACE, TaskGraph, wideningOf } from "../../plan/schedule/tasks";
import { proofsOf } from "../../plan/schedule/verify";
import { evenTopology } from "../../topology/even";
import type { Topology } from "../../topology/topology";
import { RankSchedule } from "../../transport/schedule/rank-schedule";
import { parseCompileOptions } from "../options";
import { checkSame } from "../rank/context";
import type { Engine } from "../rank/engine";
import { gpusOfRanks } from "../rank/planned";
import { nameBuffers, type ProgramBuffers, type Views } from "./buffers";
import type { CompileOptions } from "./composition";
import { Program, type ProgramShape } from "./program";
import { ProgramRunner } from "./runner";

export function* compile(engine: Engine, views: Views, given: unknown): Steps<Program> {
  const { context, collectives } = engine;
  const { control } = context;
  const number = control.calls;
  let [options, buffers] = [] as unknown as [CompileOptions, ProgramBuffers];
  const summaries = yield* control.allGatherResults(() => {
    options = parseCompileOptions(given);
    buffers = nameBuffers(views, options, () => engine.device);
    return { call: describeCompile(options, buffers), digest: Bun.hash(JSON.stringify(buffers.moves)) };
  });
  if (summaries.some(({ digest }) => digest !== summaries[0]!.digest)) yield* refuseDifference(control, buffers.moves);
  checkSame(
    control,
    summaries.map(({ call }) => call),
  );

  let [rankSchedule, shape] = [] as unknown as [RankSchedule, ProgramShape];
  yield* control.allGatherResults(() => {
    const { rank, jobRanks, machines } = control.members;
    const { moves, type, device, arrays } = buffers;
    const place = {
      rank,
      machines,
      gpus: gpusOfRanks(context, jobRanks),
      topology: context.settings.planner?.topology,
    };
    const declared = Array.from(arrays, ([name, { length }]) => new Span(name, length));
    ({ rankSchedule, shape } = lowerFor(place, { moves, type, declared, isOnGpu: device !== undefined }, options));
  });
  const comm = yield* collectives.planned.ownComm();
  const call = new Call(control.members.size).set(COLLECTIVE.compile);
  const crossesOnHost = control.members.spansMachines && (!buffers.device || shape.transports.some(asksForMpi));
  if (crossesOnHost || shape.transports.some((name) => infoOf(name)?.needsMpi))
    yield* collectives.planned.within(comm, call, comm.context.openMpi());
  if (shape.transports.some((name) => infoOf(name)?.needsUcx))
    yield* collectives.planned.within(comm, call, comm.context.openUcx());
  if (buffers.device) yield* collectives.planned.within(comm, call, comm.openGpu());

  using unlessCompiled = new DisposableStack();
  let runner!: ProgramRunner;
  yield* control.allGatherResults(() => {
    runner = unlessCompiled.use(
      new ProgramRunner(engine, comm, rankSchedule, buffers, shape.transports as TransportChoice[], number),
    );
  });
  unlessCompiled.move();
  return new Program(runner, shape);
}

interface RankPlace {
  readonly rank: number;
  readonly machines: readonly (readonly number[])[];
  readonly gpus: readonly number[];
  readonly topology: Topology | undefined;
}

interface Source extends Pick<ProgramBuffers, "moves" | "type"> {
  readonly declared: readonly Span[];
  readonly isOnGpu: boolean;
}

/** All of one rank's own work in compiling. */
export function lowerFor(
  { rank, machines, gpus, topology }: RankPlace,
  { moves, type, declared, isOnGpu }: Source,
  options: CompileOptions,
): { rankSchedule: RankSchedule; shape: ProgramShape } {
  const forGpus = options.transports?.find((name) => cannotCarry(name, "host"));
  const pace = isOnGpu ? GPU_PACE : HOST_PACE;
  const { shape, schedule } = chooseShape(new Lowering(moves, gpus, declared), options, {
    topology: topology ?? evenTopology(machines.map((ranks) => ranks.map((each) => gpus[each]!))),
    gpus,
    machines: gpus.map((_, each) => machines.findIndex((ranks) => ranks.includes(each))),
    elementBytes: type.bytes,
    pace,
  });
  if (forGpus && !isOnGpu)
    throw usageError(
      `The ${forGpus} transport is for GPU buffers, and this program has host arrays. Use ${carrying("host").join(" or ")}.`,
    );
  // Every rank has the same schedule, so they share out its proof.
  for (const [i, prove] of [() => checkWellFormed(schedule), ...proofsOf(schedule)].entries())
    if (i % gpus.length === rank) prove();
  const spare = Math.min(pace.spare, Math.floor((options.pipeline ?? Number.POSITIVE_INFINITY) / 8));
  const graph = new TaskGraph(schedule, { widening: wideningOf(type, "sum"), spare, rank });
  const pipeline = options.pipeline ?? graph.pipelineFor(type.bytes, pace);
  return { rankSchedule: new RankSchedule(graph, rank).cut(type, 0, 1, pipeline), shape: { ...shape, pipeline } };
}

function describeCompile(
  { input, output, dtype: _, ...shape }: CompileOptions,
  { type, device, isOne }: ProgramBuffers,
): string {
  const named = input
    ? `, with ${isOne ? "an input that is its output," : `an input of ${input.length} and an output`} of ${output!.length}`
    : "";
  return `compile(${JSON.stringify(shape)}) on ${type.name} ${device ? "GPU buffers" : "host arrays"}${named}`;
}

/** Finds the first move on which ranks differ, and throws a mismatch that spells it out. */
function* refuseDifference(control: ControlPlane, moves: readonly Move[]): Steps {
  const all = yield* control.allGatherResults(() =>
    Uint32Array.from(moves, (move) => Bun.hash.crc32(JSON.stringify(move))),
  );
  let first = 0;
  while (first < all[0]!.length && all.every((digests) => digests[first] === all[0]![first])) first++;
  const showSpan = ({ buffer, offset, length }: Span): string => `${length} elements at ${offset} of ${buffer}`;
  const showMove = ({ op, source, target, from, to, epoch, number }: Move): string =>
    `compile() of a different program, whose call ${number}, after ${epoch} fences, is a ${op ? `reduce (${op})` : "multicast"} of ` +
    `${showSpan(source)} on ${showRanks(from)} to ${showSpan(target)} on ${showRanks(to)}`;
  const move = moves[first];
  const texts = yield* control.allGatherResults(() =>
    move ? showMove(move) : "compile() of a different program, which ends sooner",
  );
  // Long lists of ranks are cut short, and may differ only after that.
  checkSame(
    control,
    new Set(texts).size > 1 ? texts : texts.map((text, rank) => `${text} (${all[rank]![first]?.toString(16)})`),
  );
  throw survivable(usageError("The ranks composed different programs."));
}
