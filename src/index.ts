export { type AllReduceOptions, type BroadcastOptions, Communicator } from "./comm/communicator";
export { DeviceGroup, type DeviceGroupOptions, type GroupBufferOptions } from "./comm/device-group";
export { type InitOptions, init } from "./comm/init";
export { type ArrayOf, type DType, fromBfloat16, type TypedArray, toBfloat16 } from "./core/element";
export { BuncclError, type ErrorCode, type NativeFailure } from "./core/error";
export type { Op } from "./core/operator";
export { DeviceArray } from "./cuda/array";
export { Device } from "./cuda/device";
