// What a communicator loads for its first call that needs a GPU.
export { libnccl } from "../../ffi/nccl";
export { filterForNccl, ownInterfaces } from "../job/bootstrap/rendezvous/interfaces";
export { ncclSetting, setForNccl } from "../nccl/environment";
export { NcclHandle } from "../nccl/handle";
export { allowSharedGpus } from "../nccl/limits";
export { GpuRank } from "../transport/gpu-rank";
export { IpcJobTransport } from "../transport/ipc/job";
export { forOneRank, NcclTransport } from "../transport/nccl/collectives";
export { GpuTransfers } from "../transport/p2p/gpu";
export { testRankPeers } from "../transport/peer-test";
export { chooseRoute, factsOf, sharers } from "../transport/select";
export { StagedTransport } from "../transport/staged/collectives";
