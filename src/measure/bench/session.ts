// Opens the ranks that `bunccl bench` runs on, over each of its transports.

import type { CompileOptions } from "../../comm/composed/composition";
import { DeviceGroup } from "../../comm/group/device-group";
import type { Communicator } from "../../comm/rank/communicator";
import { init } from "../../comm/rank/init";
import { BuncclError, hasCode } from "../../core/error";
import { infoOf, type StreamTransportName } from "../../core/transports";
import { Device } from "../../cuda/internal";
import { shapeIn } from "../../plan/compose/standard";
import type { NcclOptions } from "../backends/nccl";
import { checkRanksFlag } from "../flags";
import type { RankRecord } from "../results/format";
import { rankRecord } from "../results/records";
import {
  ALONE,
  aggregatedSubject,
  allGatherResults,
  communicatorSubject,
  groupSubject,
  mpiSubject,
  ncclSubject,
  notGpuAware,
  openGpuPath,
  type Subject,
  type TimingGroup,
} from "../timing/subjects";
import type { BenchOptions, BenchTransport } from "./options";
import { objectionToTransport, type Setup } from "./setup";

export interface BenchSession {
  /** All the processes that are timed, in every group of a split job. */
  readonly timingGroup: TimingGroup;
  /** The same, if this is a job. */
  readonly comm?: Communicator;
  /** Whether this process prints and writes. */
  readonly isLeader: boolean;
  readonly subjects: readonly Subject[];
  /** The transports that are left out, and why. */
  readonly skipped: ReadonlyMap<string, string>;
  /** Those of them that suit the run, and failed to open. */
  readonly broken: ReadonlySet<string>;
  readonly records: readonly RankRecord[];
}

export const timeoutOf = ({ timeout }: BenchOptions): number | undefined => (timeout > 0 ? 1000 * timeout : undefined);
const ncclOptions = ({ local_register, stream_null }: BenchOptions): NcclOptions => ({
  register: ([undefined, "buffers", "windows"] as const)[local_register],
  defaultStream: stream_null > 0,
});

async function openEach(
  { transports, on }: Setup,
  spansMachines: boolean,
  owned: DisposableStack,
  open: (transport: BenchTransport) => Promise<Subject | undefined>,
): Promise<Pick<BenchSession, "subjects" | "skipped" | "broken">> {
  const [subjects, skipped, broken] = [[] as Subject[], new Map<string, string>(), new Set<string>()];
  for (const transport of transports) {
    const objection = objectionToTransport(transport, on, spansMachines);
    if (objection) skipped.set(transport, objection);
    if (skipped.has(transport)) continue;
    try {
      const subject = await open(transport);
      if (subject) subjects.push(owned.use(subject));
    } catch (error) {
      if (!hasCode(error, "unavailable")) throw error;
      skipped.set(transport, error.message);
      if (error.message !== notGpuAware()) broken.add(transport);
    }
  }
  return { subjects, skipped, broken };
}

/** All the GPUs in this process. */
export async function openGpus(options: BenchOptions, setup: Setup, owned: DisposableStack): Promise<BenchSession> {
  const { algorithm, rehearse, shares } = options;
  const { members, topology, helpers, paths, plans } = setup;
  const timeout = timeoutOf(options);
  const opened = await openEach(setup, false, owned, async (name) => {
    if (name === "nccl" && !plans)
      return ncclSubject(
        members!.map((ordinal) => owned.use(new Device(ordinal))),
        { timeout, ...ncclOptions(options) },
      );
    const transport = name as "auto" | StreamTransportName;
    const settings = { transport, timeout, algorithm, topology, helpers, paths, shares, rehearse };
    return groupSubject(owned.use(await DeviceGroup.open(members!, settings)), name);
  });
  const records = opened.subjects[0]?.backend.devices.map((device, rank) => rankRecord(rank, 0, device)) ?? [];
  return { timingGroup: ALONE, isLeader: true, ...opened, records };
}

/** This process's part in a job. A rank that is no member gets nothing, once it has served as a helper. */
export async function openRanks(
  options: BenchOptions,
  setup: Setup,
  job: Communicator,
  owned: DisposableStack,
): Promise<BenchSession | undefined> {
  const { algorithm, shares, form } = options;
  const { on, topology, paths, plans, gpusEach, colorOf } = setup;
  const [timeout, color] = [timeoutOf(options), colorOf?.(job.rank) ?? 0];
  const memory = options.arrays === "shared" ? "shared" : on;
  const shape = shapeIn(options) as CompileOptions | undefined;
  checkRanksFlag(options.ranks, job.size * gpusEach);
  const devices: Device[] = [];
  allGatherResults(job, () => {
    for (let i = 0; on === "gpu" && i < gpusEach; i++)
      devices.push(owned.use(new Device(ordinalOf(job, i, options, setup))));
  });
  if (gpusEach > 1 && setup.device === undefined) checkDistinct(job, devices);

  let timingGroup: Communicator | undefined = job;
  const join = async (transport: Exclude<BenchTransport, "aggregated">): Promise<Communicator | undefined> => {
    const all = owned.use(await init({ transport, timeout, topology, algorithm, device: devices[0] }));
    if (colorOf) return owned.use(all.split(color));
    if (!setup.members && !setup.helpers?.length) return all;
    const helpers = setup.helpers as readonly number[] | "rest" | undefined;
    const members =
      setup.members ?? [...Array(all.size).keys()].filter((rank) => !(helpers as number[]).includes(rank));
    const part = owned.use(all.subset(members, { helpers, paths, shares }));
    if (!part.isMember) part.serve();
    timingGroup = part.isMember ? part : undefined;
    return timingGroup;
  };
  const openAmong = (comm: Communicator, name: BenchTransport): Subject => {
    if (name === "aggregated") return aggregatedSubject(comm, memory);
    if (name === "nccl" && !plans) return ncclSubject(devices, { comm, timeout, ...ncclOptions(options) });
    if (name === "mpi" && !plans) return mpiSubject(comm, memory);
    if (on === "gpu" && !shape) openGpuPath(comm, infoOf(name)?.needsMpi);
    return communicatorSubject(comm, memory, shape && { ...shape, form });
  };
  const opened = await openEach(setup, job.context.control.members.spansMachines, owned, async (name) => {
    const comm = await join(name !== "aggregated" ? name : job.context.hasMpi ? "mpi" : "auto");
    if (!comm) return undefined;
    let subject!: Subject;
    // The groups of a split job are timed together, so a transport counts only if all of them have it.
    allGatherResults(timingGroup!, () => {
      subject = owned.use(openAmong(comm, name));
    });
    return { ...subject, timingGroup: timingGroup! };
  });
  if (!timingGroup) return undefined;
  const own = (on === "gpu" ? devices : [undefined]).map((device, i) =>
    rankRecord(timingGroup!.rank * gpusEach + i, color, device),
  );
  return {
    timingGroup,
    comm: timingGroup,
    isLeader: timingGroup.rank === 0,
    ...opened,
    records: timingGroup.allGatherValues(own).flat(),
  };
}

/** A launcher may show each process other GPUs under the same numbers, so only their identities tell. */
function checkDistinct(job: Communicator, devices: readonly Device[]): void {
  const all = job.allGatherValues(devices.map(({ uuid }) => uuid)).flat();
  const { size } = new Set(all);
  if (size < all.length)
    throw new BuncclError(
      "unavailable",
      `-g ${devices.length} in ${job.size} processes needs ${all.length} GPUs, and they have ${size}. Lower -g, or start fewer.`,
    );
}

/** As in nccl-tests, the processes of a machine take its GPUs in turn. Here they start again when those run out. */
function ordinalOf(
  { localRank }: Communicator,
  i: number,
  { devices }: BenchOptions,
  { device, gpusEach }: Setup,
): number {
  if (devices) return devices[localRank % devices.length]!;
  return device === undefined ? (localRank * gpusEach + i) % Math.max(1, Device.count()) : device + i;
}
