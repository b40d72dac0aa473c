// Copies a list's small arrays into one buffer, and back.
import { stableAddressOf } from "../../../ffi/struct";
import type { Sized } from "../../core/bind";
import { MiB, roundUp } from "../../core/size";
import { type Device, DeviceArray, type Stream } from "../../cuda/internal";
import { loadPack, type Pack } from "../../cuda/kernels/pack";
import { hostKernels } from "../../host/kernels";
import type { RankBuffers } from "../../transport/transport";
import { ARRAY_ALIGNMENT, type ArrayList, type Bucket } from "./list";

export abstract class Packer {
  protected abstract readonly memory: Sized;
  protected abstract readonly address: number;

  /** Points `buffers` at the bucket, which it fills if this rank `sends`. GPU arrays must have been ordered on its stream. */
  pack(list: ArrayList, bucket: Bucket, buffers: RankBuffers, sends: boolean): void {
    const { positions } = bucket;
    const isAlone = positions.length === 1;
    buffers.input = buffers.output = isAlone ? list.arrays[positions[0]!] : this.memory;
    buffers.inputAddress = buffers.outputAddress = isAlone ? list.addresses[positions[0]!]! : this.address;
    if (!isAlone && sends) this.copy(list, bucket, true, buffers.stream);
  }

  unpack(list: ArrayList, bucket: Bucket, { stream }: RankBuffers): void {
    if (bucket.positions.length > 1) this.copy(list, bucket, false, stream);
  }

  /** Copies the arrays one by one. */
  protected copy(
    { addresses, bytes }: ArrayList,
    { positions, alignment }: Bucket,
    packs: boolean,
    stream: Stream,
  ): void {
    let at = this.address;
    for (const i of positions) {
      this.copyOne(packs ? at : addresses[i]!, packs ? addresses[i]! : at, bytes[i]!, stream);
      at += roundUp(bytes[i]!, alignment);
    }
  }

  protected abstract copyOne(to: number, from: number, bytes: number, stream: Stream): void;
}

export class HostPacker extends Packer {
  /** It stays in a core's cache. */
  static readonly BYTES = MiB / 2;
  protected readonly memory = new Uint8Array(HostPacker.BYTES);
  protected readonly address = stableAddressOf(this.memory);
  readonly #copy = hostKernels().copy;

  protected copyOne(to: number, from: number, bytes: number): void {
    this.#copy(to, from, bytes);
  }
}

export class GpuPacker extends Packer implements Disposable {
  static readonly BYTES = 16 * MiB;
  /** Copying a larger array in and out takes longer than a call of its own. */
  static readonly ALONE_BYTES = 4 * MiB;
  protected readonly memory: DeviceArray;
  /** NCCL needs no compiler, so a list must not either. */
  readonly #kernel: Pack | undefined;

  constructor(device: Device) {
    super();
    this.#kernel = device.canCompile ? loadPack(device, ARRAY_ALIGNMENT) : undefined;
    this.memory = DeviceArray.scratch(device, GpuPacker.BYTES);
  }

  protected get address(): number {
    return this.memory.address;
  }

  [Symbol.dispose](): void {
    this.memory.close();
  }

  protected override copy(list: ArrayList, bucket: Bucket, packs: boolean, stream: Stream): void {
    this.memory.order.startOn(stream);
    if (this.#kernel && bucket.alignment === ARRAY_ALIGNMENT)
      this.#kernel(this.address, list, bucket.positions, packs, stream);
    else super.copy(list, bucket, packs, stream);
  }

  protected copyOne(to: number, from: number, bytes: number, stream: Stream): void {
    stream.copy(to, from, bytes);
  }
}
