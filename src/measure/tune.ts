// Times the transports against each other, and stores the choice where `auto` will find it.

import { DeviceGroup } from "../comm/group/device-group";
import type { Communicator } from "../comm/rank/communicator";
import { OTHER_CACHE, TuningFile, type TuningKey } from "../comm/select/cache";
import type { Timed, Timings } from "../comm/select/timings";
import { onGroupGpus, onHost, onRanksGpus } from "../comm/select/tuning-key";
import type { DataCallName } from "../core/call";
import { BuncclError, hasCode } from "../core/error";
import { ready, runNow } from "../core/operation";
import { formatBytes } from "../core/size";
import { takeTurns } from "../core/stats";
import {
  type Accumulation,
  carrying,
  STREAM_TRANSPORTS,
  type StreamTransportName,
  TRANSPORT_INFO,
  type TransportName,
} from "../core/transports";
import { chooseHostRoute } from "../transport/select";
import { warmUp } from "./timing/measure";
import { type Case, countFor, sizeOf } from "./timing/patterns";
import { sizesBetween } from "./timing/sizes";
import { NoRoomError, Stopwatch } from "./timing/stopwatch";
import { allGatherResults, communicatorSubject, groupSubject, openGpuPath, type Subject } from "./timing/subjects";

export interface TuneOptions {
  readonly collectives: readonly DataCallName[];
  readonly maxbytes: number;
  /** The choice for GPU buffers is stored for programs that pass the same. */
  readonly accumulate: Accumulation;
}

const TURNS = 7;
const LONGEST_TURN_MICROSECONDS = 100_000;
/** A transport must gain this much on the last size's winner, or at first on the default, so that noise does not choose. */
const MARGIN = 1.03;

/** Each one's median microseconds for a call. Every process gets the same. */
export function timeInTurns(stopwatches: readonly Stopwatch[], turns: number): number[] {
  const effort = { turns, longestTurn: LONGEST_TURN_MICROSECONDS };
  return runNow(takeTurns(stopwatches, (stopwatch, calls) => ready(stopwatch.time(calls)[0]), effort));
}

interface Race {
  readonly title: string;
  readonly speaks: boolean;
  /** The transports that can run here, with the default first. */
  readonly subjects: Map<TransportName, Subject>;
}

async function enter(
  { title, speaks, subjects }: Race,
  name: TransportName,
  open: () => Promise<Subject>,
): Promise<void> {
  try {
    if (!subjects.has(name)) subjects.set(name, await open());
  } catch (error) {
    if (!hasCode(error, "unavailable")) throw error;
    if (speaks) console.error(`${title}: ${name} is left out. ${error.message}`);
  }
}

/** Every process runs it. What was stored for other collectives, and for larger sizes, stays. */
function run({ title, speaks, subjects }: Race, tuningKey: TuningKey, { collectives, maxbytes }: TuneOptions): void {
  const names = [...subjects.keys()];
  const say = (text: string): unknown => speaks && console.log(text);
  if (names.length < 2) return void say(`${title}: there is nothing to choose, with only ${names}.`);

  const { backend, timingGroup } = subjects.get(names[0]!)!;
  const file = TuningFile.ofTransports(tuningKey);
  const timings: Partial<Record<DataCallName, readonly Timed[]>> = { ...(speaks && file.load(() => {})) };
  say(`${title}: timing ${names.join(", ")}`);
  for (const pattern of collectives) {
    for (const subject of subjects.values()) warmUp(subject, { pattern, dtype: "float32" }, 100);
    const sizes: Timed[] = [];
    try {
      for (const bytes of sizesBetween(4, maxbytes, 0, 2)) {
        const count = countFor(pattern, "float32", bytes, backend.size);
        if (count > 0) sizes.push(time(subjects, { pattern, dtype: "float32", count }, backend.size, sizes.at(-1)));
      }
    } catch (error) {
      if (!(error instanceof NoRoomError)) throw error;
      if (speaks) console.error(`${pattern} stops early. ${error.message}`);
    }
    const larger = timings[pattern]?.filter(({ bytes }) => bytes > (sizes.at(-1)?.bytes ?? 0)) ?? [];
    timings[pattern] = [...sizes, ...larger];
    say(`  ${pattern.padEnd(15)} ${summarize(sizes, names[0]!)}`);
  }
  allGatherResults(timingGroup, () => {
    if (speaks && !file.save(timings as Timings, true))
      throw new BuncclError("unavailable", `${file.path} cannot be written. ${OTHER_CACHE}`);
  });
  say(`  stored in ${file.path}`);
}

function time(subjects: Race["subjects"], testCase: Case, ranks: number, last: Timed | undefined): Timed {
  using owned = new DisposableStack();
  const bytes = sizeOf(testCase, ranks);
  const names = [...subjects.keys()];
  const stopwatches = [...subjects].map(([name, subject]) => {
    const stopwatch = owned.use(new Stopwatch(subject, testCase, {}, false));
    if (stopwatch.check() === 0) return stopwatch;
    const what = `${testCase.pattern} of ${formatBytes(bytes)} over ${name}`;
    throw new BuncclError("native", `${what} gave wrong results, so nothing is stored. Run \`bunccl doctor\`.`);
  });
  const times = timeInTurns(stopwatches, TURNS);
  const least = Math.min(...times);
  const holder = last ? names.indexOf(last.transport) : 0;
  const winner = least * MARGIN < times[holder]! ? times.indexOf(least) : holder;
  const microseconds = Object.fromEntries(names.map((name, i) => [name, Number(times[i]!.toPrecision(3))]));
  return { bytes, transport: names[winner]!, microseconds };
}

/** Such as `ipc from 4 B (up to 2.1× nccl), nccl from 4 MiB`. */
function summarize(sizes: readonly Timed[], usual: TransportName): string {
  const starts = [...sizes.keys()].filter((i) => sizes[i]!.transport !== sizes[i - 1]?.transport);
  const describe = (start: number, i: number): string => {
    const { transport, bytes } = sizes[start]!;
    const gains = sizes
      .slice(start, starts[i + 1])
      .map(({ microseconds }) => microseconds[usual]! / microseconds[transport]!);
    const gain = transport === usual ? "" : ` (up to ${Math.max(...gains).toFixed(1)}× ${usual})`;
    return `${transport} from ${formatBytes(bytes)}${gain}`;
  };
  return starts.map(describe).join(", ") || "no size was timed";
}

/** For a DeviceGroup of these GPUs. */
export async function tuneGroup(members: readonly number[], options: TuneOptions): Promise<void> {
  using owned = new DisposableStack();
  const race: Race = { title: `GPUs ${members} in one process`, speaks: true, subjects: new Map() };
  const usual = owned.use(await DeviceGroup.open(members));
  for (const transport of [usual.transport as StreamTransportName, ...STREAM_TRANSPORTS])
    await enter(race, transport, async () => groupSubject(owned.use(await DeviceGroup.open(members, { transport }))));
  run(race, onGroupGpus(usual.devices, options.accumulate), options);
}

/** For the job of `comm`, whose transport is `auto`. Every rank calls it. */
export async function tuneJob(comm: Communicator, on: "host" | "gpu", options: TuneOptions): Promise<void> {
  const { control, hasMpi, site } = comm.context;
  const title = `${on === "gpu" ? "GPU buffers" : "Host arrays"} of ${comm.size} processes${hasMpi ? " under MPI" : ""}`;
  const race: Race = { title, speaks: comm.rank === 0, subjects: new Map() };
  using owned = new DisposableStack();
  if (on === "gpu") openGpuPath(comm);
  const near = chooseHostRoute("auto", { isLocal: true, hasMpi })!.name;
  const usual = on === "gpu" ? (comm.transports.gpu as TransportName) : near;
  for (const name of [usual, ...carrying(on)]) {
    const { needsMpi, needsUcx, stagesThrough } = TRANSPORT_INFO[name];
    if ((needsMpi && !hasMpi) || (needsUcx && site.isLocal)) continue;
    await enter(race, name, async () => {
      // On one machine `auto` stages through shared memory, even in a job with MPI.
      const named = owned.use(comm.splitOver(stagesThrough && site.isLocal ? near : name));
      if (on === "gpu") openGpuPath(named, needsMpi);
      return communicatorSubject(named, on);
    });
  }
  const facts = on === "gpu" && comm.context.gpuRoute!.facts;
  const key = facts ? onRanksGpus(control.members, facts, hasMpi, options.accumulate) : onHost(control.members, hasMpi);
  run(race, key, options);
}
