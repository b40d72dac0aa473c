// What `init_process_group` and ProcessGroupNCCL do for the default group, as far as their peers can tell.
import { BuncclError } from "../../core/error";
import { type Device, vendor } from "../../cuda/internal";
import { NcclHandle } from "../handle";
import { objectionToAge } from "../limits";
import { libnccl, ncclVersion, versionText } from "../status";
import { readTorchJob, type TorchJob } from "./job";
import { TcpStore } from "./store";

/** A rank 0 that runs the store waits until every rank has added to this. */
const WORKERS_KEY = "init/";
/** In the default group: the group's name, the kind of device, and the number of the communicator. */
const ID_KEY = "0//cuda//0";
const BARRIER_KEY = "store_based_barrier_key:0";
const ID_BYTES = 128;

const sameNccl = (): string =>
  `All ranks must load the same ${vendor.collectives}. PyTorch's torch.cuda.nccl.version() tells its own, and ${vendor.collectivesFile} names the file for this rank.`;

export async function joinTorch(device: Device, timeout: number): Promise<NcclHandle> {
  const job = readTorchJob();
  const { rank, size } = job;
  // A missing NCCL should not show only after minutes of waiting.
  const objection = objectionToAge(ncclVersion());
  if (objection) throw objection;

  using store = await TcpStore.connect(job.host, job.port, `/bunccl/greeting/${rank}`, timeout);
  await store.add(WORKERS_KEY, 1);
  if (job.hasInitBarrier) await arriveAtBarrier(store, job);
  const id = rank === 0 ? await publishId(store, job, device) : await awaitId(store, job, timeout);
  try {
    return new NcclHandle(device, { id, rank, size, timeout, blocking: size === 1 });
  } catch (error) {
    const isFromNccl = error instanceof BuncclError && (error.native !== undefined || error.code === "timeout");
    throw isFromNccl ? explained(error, job) : error;
  }
}

/** Where a key of the default group may be. In an agent's store, older versions keep each attempt's keys apart. */
function placesOf(key: string, { usesAgentStore, restarts }: TorchJob): string[] {
  const prefixes = usesAgentStore ? ["/", `//worker/attempt_${restarts}/`] : ["/"];
  return prefixes.map((prefix) => `${prefix}default_pg/${key}`);
}

/** It does not wait there: PyTorch comes to this barrier after NCCL has connected if it has a `device_id`, and else before. */
async function arriveAtBarrier(store: TcpStore, job: TorchJob): Promise<void> {
  for (const key of placesOf(BARRIER_KEY, job)) {
    if ((await store.add(key, 1)) === job.size) await store.set(`${key}:last_worker`, "1");
  }
}

async function publishId(store: TcpStore, job: TorchJob, device: Device): Promise<Uint8Array> {
  device.activate();
  const id = NcclHandle.uniqueId();
  for (const key of placesOf(ID_KEY, job)) await store.set(key, id);
  return id;
}

async function awaitId(store: TcpStore, job: TorchJob, timeout: number): Promise<Uint8Array> {
  let hasOldId = false;
  do {
    for (const key of placesOf(ID_KEY, job)) {
      const id = await store.get(key);
      if (!id) continue;
      if (id.length !== ID_BYTES) {
        const found = `it has ${id.length} bytes at ${key}, where an NCCL id of ${ID_BYTES} belongs`;
        throw new BuncclError("unavailable", `${store.name} is of an unknown version: ${found}.`);
      }
      // An agent's store outlives its ranks, and keeps the last attempt's id until rank 0 replaces it.
      if ((await store.add(`/bunccl/taken/${job.rank}/${Bun.hash(id)}`, 1)) === 1) return Uint8Array.from(id);
      hasOldId = true;
    }
  } while (await store.pause());
  throw new BuncclError(
    "timeout",
    `Rank ${job.rank} waited ${timeout} ms for rank 0 to put ${hasOldId ? "a new" : "an"} NCCL id in ${store.name}. ` +
      'PyTorch does that in init_process_group("nccl") if it has a device_id, and else in its first collective. A job ' +
      "that also has Gloo cannot be joined, and a PyTorch after 2.14 may use another key. If that much delay is " +
      "normal, raise the timeout option or BUNCCL_TIMEOUT.",
    { ranks: [0] },
  );
}

/** NCCL compares versions only from 2.23, and only once their ranks have understood each other's first messages. */
function explained(cause: BuncclError, { rank, restarts }: TorchJob): BuncclError {
  const own = `NCCL ${ncclVersion().text} from ${libnccl.path}`;
  const [, peer, version] = /Mismatched NCCL version detected : rank (\d+) version (\d+)/.exec(cause.message) ?? [];
  const { native } = cause;
  if (peer) {
    const message = `Rank ${peer} has NCCL ${versionText(Number(version))}, but rank ${rank} has ${own}. ${sameNccl()}`;
    return new BuncclError("mismatch", message, { ranks: [Number(peer)], native, cause });
  }
  const stale = restarts > 0 ? " After a restart, a rank may also have read the last attempt's id." : "";
  const message = `Rank ${rank} could not connect to PyTorch's ranks with ${own}. ${cause.message} ${sameNccl()}${stale}`;
  return new BuncclError(cause.code, message, { native, cause });
}
