// bunccl/cuda: GPUs, their memory, streams and kernels. Importing this loads no library.
export { DeviceArray, type StreamOption } from "./array";
export { Device } from "./device";
export { discoverTopology } from "./discovery";
export { Event, type EventOptions } from "./event";
export { Graph } from "./graph";
export { type CompileOptions, Kernel, type KernelArgument, type LaunchOptions, type Parameter } from "./kernel";
export { PinnedArray } from "./pinned";
export { Stream } from "./stream";
