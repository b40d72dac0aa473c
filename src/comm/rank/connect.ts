// The work of `init`.

import { noFTL } from "bun:jsc";
import { checkChoice, checkOptionNames } from "../../core/arguments";
import { COLLECTIVE, DATA_CALLS } from "../../core/call";
import { resolveTimeout } from "../../core/environment";
import { hasCode, show, usageError } from "../../core/error";
import { Procedure } from "../../core/operation";
import { ACCUMULATIONS, ALGORITHMS, TRANSPORTS } from "../../core/transports";
import { Device } from "../../cuda/internal";
import { watchSignals } from "../../host/signals";
import type { ControlPlane } from "../../job/control/control-plane";
import { Job } from "../../job/job";
import { drive } from "../../job/progress";
import type { Planner } from "../../plan/planner";
import type { Topology } from "../../topology/topology";
import { AsyncCalls } from "./async";
import { ControlQueue } from "./collectives";
import { Communicator } from "./communicator";
import { CommContext, type Settings } from "./context";
import { Engine } from "./engine";
import { FastPath } from "./fast-path";
import type { InitOptions } from "./init";
import { Request } from "./request";
import { SharedDevice } from "./shared-device";

export const INIT_OPTIONS = ["transport", "algorithm", "accumulate", "topology", "timeout", "device"];

// The JIT's last tier takes a core for milliseconds for each function, which holds up every rank of a full machine. These
// would gain a few nanoseconds by it.
for (const name of [...Object.values(DATA_CALLS), "scan", "send", "recv", "sendRecv", "barrier"] as const)
  for (const { prototype } of [Communicator, AsyncCalls]) noFTL(prototype[name]);
const { whole, transfer, sendRecv } = FastPath.prototype;
for (const method of [whole, transfer, sendRecv, Engine.prototype.isIdle]) noFTL(method);

/** The jobs that have had a communicator. */
const opened = new WeakSet<Job>();

export async function connect(options: InitOptions | undefined): Promise<Communicator> {
  const { transport, algorithm, accumulate, topology, timeout, device } = checkInitOptions(options);
  watchSignals();
  const open = async (source: string | Topology): Promise<Planner> =>
    (await import("../../plan/planner")).Planner.open(source);
  const given = topology === undefined ? undefined : await open(topology);
  const job = await Job.join(timeout);
  const gpus = given && (await import("../../topology/topology")).gpusOf(given.topology).length;
  if (gpus !== undefined && gpus < job.members.size)
    throw usageError(`The job has ${job.members.size} ranks, but its topology only ${gpus} GPUs. Rank r is GPU r.`);
  const planner =
    given ??
    (algorithm === "planned"
      ? await open((await import("../../topology/even")).evenTopology(job.members.machines))
      : undefined);
  const shared = [
    `transport: "${transport}"`,
    algorithm !== "auto" && `algorithm: "${algorithm}"`,
    accumulate !== "float32" && `accumulate: "${accumulate}"`,
    given &&
      `topology: ${gpus} GPUs whose links hash to ${Bun.hash.crc32(JSON.stringify(given.topology.links)).toString(16)}`,
  ];
  const settings = {
    transport,
    algorithm,
    accumulate,
    planner,
    shared: `init({ ${shared.filter(Boolean).join(", ")} })`,
    timeout,
    device: new SharedDevice(device, job.localRank),
  };

  if (job.placement.isNewcomer) {
    if (job.hasPlace)
      throw usageError("A newcomer calls init() once. To get another communicator, split() the one that it gave.");
    return new Communicator(await (await import("./grow")).awaitGrowth(job, settings), undefined, true);
  }
  for (;;) {
    const { hasLostRank } = job;
    const { control } = hasLostRank ? (await import("./world")).ranksLeft(job, settings) : job;
    try {
      const context = await openWorld(job, control, settings);
      opened.add(job);
      return new Communicator(context);
    } catch (error) {
      // A rank that had no call with the lost one learns of it here, and the others are waiting where survivors meet.
      if (hasLostRank || !opened.has(job) || !hasCode(error, "peer-lost") || !job.hasLostRank) throw error;
    }
  }
}

async function openWorld(job: Job, control: ControlPlane, settings: Settings): Promise<CommContext> {
  control.watchdog.timeout = settings.timeout;
  const opening = new Procedure(CommContext.open(job, control, { isFirst: true }, settings, { color: 0, key: 0 }));
  const request = new Request(control.members.size, COLLECTIVE.init, opening);
  await new Promise<void>((resolve) => {
    request.onDone = resolve;
    new ControlQueue(control).add(request);
    drive();
  });
  if (request.error) throw request.error;
  return opening.result!;
}

/** By hand, since loading zod would take a quarter of a short job's time. */
export function checkInitOptions(
  options: InitOptions | undefined,
): InitOptions & Required<Omit<InitOptions, "topology" | "device">> {
  checkOptionNames(options, INIT_OPTIONS);
  const { transport = "auto", algorithm = "auto", accumulate = "float32", topology, timeout, device } = options ?? {};
  checkChoice("init(): transport", transport, TRANSPORTS);
  checkChoice("init(): algorithm", algorithm, ALGORITHMS);
  checkChoice("init(): accumulate", accumulate, ACCUMULATIONS);
  if (topology === null || !["undefined", "string", "object"].includes(typeof topology))
    throw usageError(`init(): topology must be a preset's name, a file or a topology, but got ${show(topology)}.`);
  if (!(device === undefined || device instanceof Device || (Number.isInteger(device) && device >= 0)))
    throw usageError(`init(): device must be a GPU's number, or a Device, but got ${show(device)}.`);
  return { transport, algorithm, accumulate, topology, device, timeout: resolveTimeout(timeout) };
}
