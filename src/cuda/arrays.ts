import type { Memory } from "../core/bind";
import type { DType, ElementType } from "../core/element";
import { show, usageError } from "../core/error";
import { addressOn, type DeviceArray } from "./array";
import type { Device } from "./device";

/** DeviceArrays on one GPU, as the arguments of a call. */
export class GpuArrays implements Memory<DeviceArray> {
  readonly device: Device;
  readonly inputRole: string;
  readonly outputRole: string;

  constructor(device: Device, inputRole = "x", outputRole = "out") {
    this.device = device;
    this.inputRole = inputRole;
    this.outputRole = outputRole;
  }

  typeOf(array: DeviceArray, role: string, dtype: DType | undefined): ElementType {
    addressOn(this.device, array, role);
    if (dtype === undefined || dtype === array.dtype) return array.type;
    throw usageError(`${role} holds ${array.dtype}, but dtype is ${show(dtype)}.`);
  }

  addressOf(array: DeviceArray): number {
    return array.length === 0 ? 0 : array.address;
  }
}
