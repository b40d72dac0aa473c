// What can be measured. In a job of several processes, every rank makes its subject together.

import type { DeviceGroup } from "../../comm/group/device-group";
import type { Communicator } from "../../comm/rank/communicator";
import { checkOptionNames } from "../../core/arguments";
import { resolveTimeout } from "../../core/environment";
import { BuncclError, hasCode } from "../../core/error";
import { outcomeOf, ready, resultsOf, runNow, type Steps } from "../../core/operation";
import { carrying, TRANSPORT_INFO } from "../../core/transports";
import { type Device, vendor } from "../../cuda/internal";
import { NcclHandle } from "../../nccl/handle";
import { chooseGpuRoute, gatherFacts } from "../../transport/select-gpu";
import type { BenchBackend } from "../backends/backend";
import { mpiBackend } from "../backends/mpi";
import { type NcclOptions, ncclBackend } from "../backends/nccl";
import {
  type ComposedOptions,
  communicatorBackend,
  composedBackend,
  groupBackend,
  type MemoryKind,
} from "../backends/own";

/** The processes that are timed together. */
export type TimingGroup = Pick<Communicator, "barrier" | "allGatherValues">;
export const ALONE: TimingGroup = { barrier: () => {}, allGatherValues: (value) => [value] };

/** Some ranks and a transport. Disposing of it closes only what it opened itself. */
export interface Subject extends Disposable {
  /** @internal */
  readonly backend: BenchBackend;
  /** @internal */
  readonly timingGroup: TimingGroup;
}

function subjectOf(backend: BenchBackend, timingGroup: TimingGroup, owned = new DisposableStack()): Subject {
  return { backend, timingGroup, [Symbol.dispose]: () => owned.dispose() };
}

/** Runs `action` in every process, and gives all their results. If it throws in any, it throws in all. */
export function allGatherResults<T>(timingGroup: TimingGroup, action: () => T): T[] {
  const outcome = outcomeOf(action, (error) => {
    if (!hasCode(error, "usage", "unavailable")) throw error;
    return { code: error.code, message: error.message };
  });
  return resultsOf(timingGroup.allGatherValues(outcome), ({ code, message }) => new BuncclError(code, message));
}

/** A communicator's own calls, or with `composed`, the standard compositions. */
export function communicatorSubject(
  comm: Communicator,
  memory: MemoryKind = "host",
  composed?: ComposedOptions,
): Subject {
  return subjectOf(composed ? composedBackend(comm, memory, composed) : communicatorBackend(comm, memory), comm);
}

/** A DeviceGroup's own calls. `name` is what its rows call the transport. */
export function groupSubject(gpus: DeviceGroup, name: string = gpus.transport): Subject {
  return subjectOf(groupBackend(gpus, name), ALONE);
}

/** The leader-aggregated form of `multi_pingpong`: through `comm` between leaders, and `ipc` or `shm` within a machine. */
export function aggregatedSubject(comm: Communicator, memory: MemoryKind = "host"): Subject {
  using owned = new DisposableStack();
  const local = carrying(memory === "gpu" ? "gpu" : "host").find((name) => TRANSPORT_INFO[name].reach === "machine")!;
  const near = owned.use(comm.splitOver(local, comm.context.control.members.locals[0]));
  for (const each of memory === "gpu" ? [comm, near] : []) allGatherResults(comm, () => openGpuPath(each));
  return subjectOf(communicatorBackend(comm, memory, near), comm, owned.move());
}

/** MPI's own blocking calls, among the ranks of a communicator whose transport is `mpi`. They have no deadline. */
export function mpiSubject(comm: Communicator, memory: MemoryKind = "host"): Subject {
  const { mpi } = comm.context;
  if (!mpi || comm.transports.host !== "mpi")
    throw new BuncclError("usage", 'mpiSubject() needs init({ transport: "mpi" }).');
  if (memory === "gpu") openGpuPath(comm, true);
  comm.barrier();
  const owned = new DisposableStack();
  const handle = owned.adopt(mpi.duplicate(), (each) => each.free());
  return subjectOf(mpiBackend(handle, communicatorBackend(comm, memory)), comm, owned);
}

/** For `ncclSubject`. The default `timeout` is `BUNCCL_TIMEOUT`, or 10 minutes. */
export interface NcclSubjectOptions extends NcclOptions {
  /** Joins the devices of all its ranks, which must each have as many. Without it, this process stands alone. */
  readonly comm?: Communicator | undefined;
  /** Milliseconds that a wait may last. */
  readonly timeout?: number | undefined;
}

/** NCCL itself, with a rank for each device. */
export function ncclSubject(devices: readonly Device[], options: NcclSubjectOptions = {}): Subject {
  checkOptionNames(options, ["comm", "timeout", "register", "defaultStream"]);
  const { comm, timeout } = options;
  const ranksOf = (process: number): number[] => devices.map((_, i) => process * devices.length + i);
  const context = comm?.context;
  let part: Parameters<typeof NcclHandle.openAll>[2];
  if (comm && context) {
    const ranks = { allGatherResults: <T>(action: () => T): Steps<T[]> => ready(allGatherResults(comm, action)) };
    chooseGpuRoute(context, runNow(gatherFacts(context, ranks, "nccl")), { wanted: "nccl", hasMpi: false });
    const [id] = allGatherResults(comm, () => (comm.rank === 0 ? NcclHandle.uniqueId() : undefined));
    part = { id: id!, first: comm.rank * devices.length, size: comm.size * devices.length };
  }
  const owned = new DisposableStack();
  const handles = NcclHandle.openAll(devices, resolveTimeout(timeout), part).map((handle) => owned.use(handle));
  const machines = (context?.control.members.machines ?? [[0]]).map((processes) => processes.flatMap(ranksOf));
  return subjectOf(ncclBackend(handles, machines, options), comm ?? ALONE, owned);
}

export const notGpuAware = (): string =>
  `This MPI is not ${vendor.name}-aware. Use the staged transport, or name another in MPI_HOME. ${vendor.advice.awareMpi}`;

/** A communicator chooses its way for GPU buffers in its first call on any, and throws if it has none. */
export function openGpuPath(comm: Communicator, needsMpi = false): void {
  using one = comm.gpu.alloc("uint8", 1);
  comm.broadcast(one);
  if (needsMpi && comm.transports.gpu !== "mpi") throw new BuncclError("unavailable", notGpuAware());
}
