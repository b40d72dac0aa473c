// What a DeviceGroup loads when the first one opens.
export { FusedGroupCalls } from "./fused/group";
export { GroupBinder } from "./group-binder";
export { GroupGraph } from "./group-graph";
export { areDistinct, GroupPaths } from "./group-paths";
export { GroupTransfers } from "./group-transfers";
