// The entry point of upper layers to the GPU. Every program loads it, so what only GPU work needs is loaded
// on demand: from `onDemand`, or by importing a launcher in kernels/.
export type { GpuRecording } from "./activity/recording";
export type { Activity } from "./activity/records";
export { addressOn, DeviceArray, GpuArrays, type StreamOption } from "./array";
export { brokenPeers, canAccess, checkCanCompile, checkOrdinal, Device, pairOf, uuidOf } from "./device";
export { Graph } from "./graph";
export type { Export } from "./ipc/export";
export { PeerMemory } from "./ipc/import";
export type { Reference, TablePlace } from "./ipc/table";
export { beginLaunch, endLaunch, holdLaunches, whileLocked } from "./launch-lock";
export type { MemoryOps } from "./memory-ops";
export type { Module } from "./module";
export { type PinnedArray, pin, pinnedAddressOn, unpin } from "./pinned";
export { freePostponed, freeSafely, isAllWorkDone, openScopes, reclaim } from "./release";
export { Resource } from "./resource";
export { areGpusHidden, isOutOfMemory, SET_DEVICE, setDeviceAddress } from "./runtime";
export { meet, type Stream, streamOn, UsedStreams, type UseOrder } from "./stream";
export { type LibraryRow, vendor } from "./vendor";
export { block, type StreamWatchdog, unreported, untilReady } from "./wait";

export const onDemand = {
  discovery: (): typeof import("./discovery") => require("./discovery"),
  memoryOps: (): typeof import("./memory-ops") => require("./memory-ops"),
  peerTest: (): typeof import("./peer-test") => require("./peer-test"),
  recording: (): typeof import("./activity/recording") => require("./activity/recording"),
};
