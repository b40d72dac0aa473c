import { Watch } from "../job/watch";
import { ShmTransport } from "../transport/shm/transport";
import { Communicator } from "./communicator";

export interface InitOptions {
  readonly transport?: "auto" | "shm";
  readonly algorithm?: "auto" | "direct";
  /** Milliseconds that any one wait may last. The default is `BUNCCL_TIMEOUT`, or 10 minutes. */
  readonly timeout?: number;
}

/**
 * Waits for every rank of the job to call it, and connects them. A script that runs alone is a job of one rank.
 *
 * @example using comm = await init();
 */
export async function init(options?: InitOptions): Promise<Communicator> {
  const [{ parseInitOptions }, { Job }] = await Promise.all([import("./options"), import("../job/job")]);
  const { timeout } = parseInitOptions(options);
  const job = Job.join();
  const shm = new ShmTransport(await job.meet(ShmTransport.partBytes(job.size), timeout), job.rank);
  return new Communicator(shm, new Watch(shm.board, job.roster, timeout));
}
