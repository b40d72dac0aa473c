import { NCCL, ncclConfig_t } from "../../ffi/nccl";

const CONFIG_VERSION = 21700;

/** `blocks` is how many thread blocks NCCL may use on a GPU that ranks share. Clusters of them would fit it badly. */
export function configOf(blocking: boolean, blocks?: number): Uint8Array {
  return ncclConfig_t.pack({
    size: ncclConfig_t.size,
    magic: NCCL.NCCL_API_MAGIC,
    version: CONFIG_VERSION,
    blocking: Number(blocking),
    cgaClusterSize: blocks ? 0 : NCCL.NCCL_CONFIG_UNDEF_INT,
    minCTAs: blocks ?? NCCL.NCCL_CONFIG_UNDEF_INT,
    maxCTAs: blocks ?? NCCL.NCCL_CONFIG_UNDEF_INT,
  });
}
