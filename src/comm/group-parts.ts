// What a DeviceGroup loads when the first one opens.
export { FusedGroupCalls } from "./fused/group";
export { GroupBinder } from "./group/binder";
export { areDistinct, GroupPaths } from "./group/dispatch";
export { GroupGraph } from "./group/graph";
export { GroupTransfers } from "./group/p2p";
