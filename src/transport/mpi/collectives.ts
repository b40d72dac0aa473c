import { type Call, REDUCES } from "../../core/call";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import { MiB, roundUp } from "../../core/size";
import { type Device, DeviceArray, type Stream } from "../../cuda/internal";
import { launchFold, loadFold } from "../../cuda/kernels/local";
import { mpiCollectives } from "../../mpi/collectives";
import type { MpiHandle } from "../../mpi/handle";
import type { Workspace } from "../../mpi/workspace";
import type { RankBuffers, Transport } from "../transport";

/** GPU memory through an MPI that is known to take it. */
export class MpiTransport implements Transport {
  readonly name = "mpi";
  readonly #run: ReturnType<typeof mpiCollectives>;
  readonly #onGpu: GpuWorkspace;
  readonly #device: Device;

  constructor(handle: MpiHandle, device: Device) {
    this.#device = device;
    this.#onGpu = new GpuWorkspace(device);
    this.#run = mpiCollectives(handle, this.#onGpu);
  }

  load(call: Call): void {
    if (call.has(REDUCES) && call.count > 0 && call.size > 1) loadFold([this.#device], call.type, call.op);
  }

  start(call: Call, buffers: RankBuffers): Operation {
    this.#onGpu.useOn(buffers.stream);
    return new Procedure(this.#run(call, buffers));
  }

  close(): void {
    this.#onGpu.close();
  }
}

class GpuWorkspace implements Workspace {
  /** Each round waits for the stream, so rounds are long. */
  readonly sliceBytes = 4 * MiB;
  readonly #device: Device;
  #memory: DeviceArray | undefined;
  #stream: Stream;

  constructor(device: Device) {
    this.#device = device;
    this.#stream = device.stream;
  }

  useOn(stream: Stream): void {
    this.#stream = stream;
  }

  /** It grows in few steps, as freeing waits for the GPU. */
  take(bytes: number): number {
    if (!this.#memory || this.#memory.byteLength < bytes) {
      this.close();
      this.#memory = DeviceArray.scratch(this.#device, roundUp(bytes, 16 * MiB));
    }
    this.#memory.order.startOn(this.#stream);
    return this.#memory.address;
  }

  release(): void {}

  park(): void {
    this.#memory?.allocation.park();
    this.#memory = undefined;
  }

  copy(to: number, from: number, bytes: number): void {
    this.#stream.copy(to, from, bytes);
  }

  fold(call: Call, to: number, from: number, bytes: number, rank: number, own: number): void {
    const [module] = loadFold([this.#device], call.type, call.op);
    launchFold(module!, this.#stream, call, to, from, bytes, rank, own);
  }

  settle(): Steps {
    return this.#stream.passed();
  }

  close(): void {
    this.#memory?.close();
    this.#memory = undefined;
  }
}
