// Copies a list's small arrays into one buffer, and back.
import { stableAddressOf } from "../../../ffi/struct";
import type { Sized } from "../../core/bind";
import { MiB, roundUp } from "../../core/size";
import { DeviceArray } from "../../cuda/array";
import { LIMITS, loadBuiltin } from "../../cuda/builtin";
import type { Device } from "../../cuda/device";
import { LaunchShape, type Module, ParameterBlock } from "../../cuda/module";
import { compilesFor } from "../../cuda/nvrtc";
import type { Stream } from "../../cuda/stream";
import { hostKernels } from "../../host/kernels";
import type { RankBuffers } from "../../transport/transport";
import { ARRAY_ALIGNMENT, type ArrayList, type Bucket } from "./list";

export abstract class Packer {
  protected abstract readonly memory: Sized;
  protected abstract readonly address: number;

  /** Fills the bucket, and points `buffers` at it. GPU arrays must have been ordered on its stream. */
  pack(list: ArrayList, { positions }: Bucket, buffers: RankBuffers): void {
    const isAlone = positions.length === 1;
    buffers.input = buffers.output = isAlone ? list.arrays[positions[0]!] : this.memory;
    buffers.inputAddress = buffers.outputAddress = isAlone ? list.addresses[positions[0]!]! : this.address;
    if (!isAlone) this.copy(list, positions, true, buffers.stream);
  }

  unpack(list: ArrayList, { positions }: Bucket, { stream }: RankBuffers): void {
    if (positions.length > 1) this.copy(list, positions, false, stream);
  }

  /** Copies the arrays one by one. */
  protected copy({ addresses, bytes }: ArrayList, positions: readonly number[], packs: boolean, stream: Stream): void {
    let at = this.address;
    for (const i of positions) {
      this.copyOne(packs ? at : addresses[i]!, packs ? addresses[i]! : at, bytes[i]!, stream);
      at += roundUp(bytes[i]!, ARRAY_ALIGNMENT);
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

// The layout of `Packing` in pack.cu.
const [BUCKET, PACKS, START, ARRAYS, ENTRIES] = [0, 1, 2, 3, 4];
const THREADS = 256;

export class GpuPacker extends Packer implements Disposable {
  static readonly BYTES = 16 * MiB;
  /** Copying a larger array in and out takes longer than a call of its own. */
  static readonly ALONE_BYTES = 4 * MiB;
  protected readonly memory: DeviceArray;
  /** NCCL needs no NVRTC, so a list must not either. */
  readonly #kernel: Module | undefined;
  readonly #parameters = new ParameterBlock([ENTRIES + 2 * LIMITS.MAX_PACKED]);
  readonly #shape = new LaunchShape();

  constructor(device: Device) {
    super();
    this.#kernel = compilesFor(device.architecture)
      ? loadBuiltin([device], "pack.cu", "pack", [ARRAY_ALIGNMENT])[0]
      : undefined;
    this.memory = DeviceArray.scratch(device, GpuPacker.BYTES);
    this.#shape.blockX = THREADS;
  }

  protected get address(): number {
    return this.memory.address;
  }

  [Symbol.dispose](): void {
    this.memory.close();
  }

  protected override copy(list: ArrayList, positions: readonly number[], packs: boolean, stream: Stream): void {
    this.memory.order.startOn(stream);
    if (this.#kernel) this.#launch(this.#kernel, list, positions, packs, stream);
    else super.copy(list, positions, packs, stream);
  }

  protected copyOne(to: number, from: number, bytes: number, stream: Stream): void {
    stream.copy(to, from, bytes);
  }

  #launch(
    kernel: Module,
    { addresses, bytes }: ArrayList,
    positions: readonly number[],
    packs: boolean,
    stream: Stream,
  ): void {
    const parameters = this.#parameters;
    parameters.set(BUCKET, this.address);
    parameters.set(PACKS, Number(packs));
    for (let first = 0, at = 0; first < positions.length; first += LIMITS.MAX_PACKED) {
      const [start, count] = [at, Math.min(LIMITS.MAX_PACKED, positions.length - first)];
      for (let entry = 0; entry < count; entry++) {
        const i = positions[first + entry]!;
        parameters.set(ENTRIES + 2 * entry, addresses[i]!);
        parameters.set(ENTRIES + 2 * entry + 1, at + bytes[i]!);
        at += roundUp(bytes[i]!, ARRAY_ALIGNMENT);
      }
      parameters.values.fill(0, 2 * (ENTRIES + 2 * count));
      parameters.set(START, start);
      parameters.set(ARRAYS, count);
      this.#shape.gridX = Math.ceil((at - start) / ARRAY_ALIGNMENT / THREADS);
      kernel.launch(stream, this.#shape, parameters);
    }
  }
}
