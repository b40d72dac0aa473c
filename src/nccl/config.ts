import { NCCL, ncclConfig_t } from "../../ffi/nccl";

const CONFIG_VERSION = 21700;

/** `blocks` is how many thread blocks NCCL may use. */
export function configOf(blocking: boolean, blocks: number = NCCL.NCCL_CONFIG_UNDEF_INT): Uint8Array {
  return ncclConfig_t.pack({
    size: ncclConfig_t.size,
    magic: NCCL.NCCL_API_MAGIC,
    version: CONFIG_VERSION,
    blocking: Number(blocking),
    cgaClusterSize: NCCL.NCCL_CONFIG_UNDEF_INT,
    minCTAs: blocks,
    maxCTAs: blocks,
  });
}
