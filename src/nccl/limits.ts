// What an NCCL of some version can do, and what it needs for ranks that share a GPU.
import { BuncclError, showRanks } from "../core/error";
import { type Device, vendor } from "../cuda/internal";
import { setForNccl } from "./environment";
import { ncclVersion } from "./status";

const SPLITS_VERSION = 21800;
const SHARES_GPUS_VERSION = 23000;

export function objectionToAge({ code, text }: { code: number; text: string }): BuncclError | undefined {
  return code < SPLITS_VERSION
    ? new BuncclError(
        "unavailable",
        `${vendor.collectives} ${text} is too old. Install 2.18 or later, or set ${vendor.collectivesHome}.`,
      )
    : undefined;
}

const sharingSetting = (): string => process.env.NCCL_MULTI_RANK_GPU_ENABLE || "1";

/** Whether the user has told NCCL to keep ranks off each other's GPUs. It takes what is not a number as 0. */
export const isSharingOff = (): boolean => !Number(sharingSetting());

/** Why NCCL cannot have these ranks on one GPU, if it cannot. */
export function objectionToSharing(
  version: { code: number; text: string },
  ranks: readonly number[],
  isOff = isSharingOff(),
): BuncclError | undefined {
  const isOld = version.code < SHARES_GPUS_VERSION;
  if (!isOld && !isOff && vendor.sharesGpus) return undefined;
  const setting = isOld ? "NCCL 2.30 or later" : "unset NCCL_MULTI_RANK_GPU_ENABLE";
  const remedy = vendor.sharesGpus ? setting : "a GPU for each rank";
  return new BuncclError(
    "unavailable",
    `${vendor.collectives} ${version.text} cannot run ${showRanks(ranks)} on a shared GPU. Use the ipc transport, or ${remedy}.`,
    { ranks },
  );
}

/** It must come before this process's first communicator of several ranks, when NCCL reads the setting for good. */
export function allowSharedGpus(): void {
  setForNccl("NCCL_MULTI_RANK_GPU_ENABLE", sharingSetting());
}

/** Readies NCCL for a rank on each device. If some share a GPU, it returns how many thread blocks each may use. */
export function prepareSharing(devices: readonly Device[]): number | undefined {
  const sharers = devices.map((device) => devices.filter(({ ordinal }) => ordinal === device.ordinal).length);
  const ranks = [...sharers.keys()].filter((rank) => sharers[rank]! > 1);
  if (ranks.length === 0) return undefined;
  const objection = objectionToSharing(ncclVersion(), ranks);
  if (objection) throw objection;
  allowSharedGpus();
  return blocksFor(Math.min(...devices.map((device) => device.multiprocessors)) / Math.max(...sharers));
}

/** Ranks on one GPU wait for each other, so all their blocks must fit it at once. Each has this many multiprocessors. */
export const blocksFor = (room: number): number => Math.max(1, Math.min(64, 2 ** Math.floor(Math.log2(room))));
