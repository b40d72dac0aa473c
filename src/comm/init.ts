import { COLLECTIVE } from "../core/call";
import { usageError } from "../core/error";
import { Procedure } from "../core/operation";
import type { TransportName } from "../core/transport";
import type { Device } from "../cuda/device";
import { drive } from "../job/track";
import type { Planner } from "../plan/planner";
import { evenTopology } from "../topology/even";
import { gpusOf, type Topology } from "../topology/topology";
import { Meetings, pendingInits } from "./collectives";
import { Communicator } from "./communicator";
import { Connection } from "./connection";
import type { Algorithm } from "./planned/chooser";
import { Request } from "./request";
import { SharedDevice } from "./shared-device";

export interface InitOptions {
  /** Every rank passes the same. One that cannot carry a kind of buffer leaves that kind to `auto`. */
  readonly transport?: TransportName;
  /** `auto` plans large messages where that pays, and `planned` plans all that it can. Every rank passes the same. */
  readonly algorithm?: Algorithm;
  /** A preset, a file or an object, as for `bunccl plan`. Rank r is its GPU r. Every rank passes the same. */
  readonly topology?: string | Topology;
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
  /** This rank's GPU. By default the ranks of a machine take the GPUs that they can see in turn. */
  readonly device?: number | Device;
}

/**
 * The latest call of `init`, which the next waits for. Calls take different times to get ready, so they would
 * otherwise overtake each other on some ranks, and join the wrong communicators.
 */
let latest: Promise<void> = Promise.resolve();

/**
 * Waits for every rank of the job to call it, and connects them. It works under `bunccl run`, mpirun, srun and
 * torchrun. A script that runs alone is a job of one rank.
 *
 * @example using comm = await init();
 */
export async function init(options?: InitOptions): Promise<Communicator> {
  const [earlier, { promise, resolve }] = [latest, Promise.withResolvers<void>()];
  latest = promise;
  pendingInits.count++;
  try {
    await earlier;
    return await connect(options);
  } finally {
    pendingInits.count--;
    resolve();
  }
}

async function connect(options: InitOptions | undefined): Promise<Communicator> {
  const [{ parseInitOptions }, { Job }] = await Promise.all([import("./options"), import("../job/job")]);
  const { transport, algorithm, topology, timeout, device } = parseInitOptions(options);
  const open = async (source: string | Topology): Promise<Planner> =>
    (await import("../plan/planner")).Planner.open(source);
  const given = topology === undefined ? undefined : await open(topology);
  const job = await Job.join(timeout);
  const gpus = given && gpusOf(given.topology).length;
  if (gpus !== undefined && gpus < job.members.size)
    throw usageError(`The job has ${job.members.size} ranks, but its topology only ${gpus} GPUs. Rank r is GPU r.`);
  const planner = given ?? (algorithm === "planned" ? await open(evenTopology(job.members.machines)) : undefined);
  const shared = [
    `transport: "${transport}"`,
    algorithm !== "auto" && `algorithm: "${algorithm}"`,
    given &&
      `topology: ${gpus} GPUs whose links hash to ${Bun.hash.crc32(JSON.stringify(given.topology.links)).toString(16)}`,
  ];
  const settings = {
    transport,
    algorithm,
    planner,
    shared: `init({ ${shared.filter(Boolean).join(", ")} })`,
    timeout,
    device: new SharedDevice(device, job.localRank),
  };

  job.control.watch.timeout = timeout;
  const opening = new Procedure(Connection.open(job, job.control, undefined, settings, { color: 0, key: 0 }));
  const request = new Request(job.members.size);
  request.call.set(COLLECTIVE.init);
  request.operation = opening;
  await new Promise<void>((resolve) => {
    request.onDone = resolve;
    new Meetings(job.control).add(request);
    drive();
  });
  if (request.error) throw request.error;
  return new Communicator(opening.result!);
}
