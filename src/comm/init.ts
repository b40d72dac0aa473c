import { COLLECTIVE } from "../core/call";
import { Procedure, type Steps } from "../core/operation";
import type { Device } from "../cuda/device";
import { drive } from "../job/track";
import type { TransportName } from "../transport/route";
import { Meetings } from "./collectives";
import { Communicator } from "./communicator";
import { Connection } from "./connection";
import { Request } from "./request";
import { SharedDevice } from "./shared-device";

export interface InitOptions {
  /** Every rank passes the same. One that cannot carry a kind of buffer leaves that kind to `auto`. */
  readonly transport?: TransportName;
  readonly algorithm?: "auto" | "direct";
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
  /** This rank's GPU. By default the ranks of a machine take the GPUs that they can see in turn. */
  readonly device?: number | Device;
}

/** The job's calls of `init`, which happen in the order made. */
let meetings: Meetings | undefined;

/**
 * Waits for every rank of the job to call it, and connects them. It works under `bunccl run`, mpirun, srun and
 * torchrun. A script that runs alone is a job of one rank.
 *
 * @example using comm = await init();
 */
export async function init(options?: InitOptions): Promise<Communicator> {
  const [{ parseInitOptions }, { Job }] = await Promise.all([import("./options"), import("../job/job")]);
  const { transport, timeout, device } = parseInitOptions(options);
  const job = await Job.join(timeout);
  const settings = { transport, timeout, device: new SharedDevice(device, job.localRank) };

  const opening = new Procedure(
    (function* (): Steps<Connection | null> {
      job.control.watch.timeout = timeout;
      return yield* Connection.open(job, job.control, undefined, settings, { color: 0, key: 0 });
    })(),
  );
  const request = new Request(job.members.size);
  request.call.set(COLLECTIVE.init);
  request.operation = opening;
  await new Promise<void>((resolve) => {
    request.onDone = resolve;
    meetings ??= new Meetings(job.control);
    meetings.add(request);
    drive();
  });
  if (request.error) throw request.error;
  return new Communicator(opening.result!);
}
