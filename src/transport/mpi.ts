import type { Call } from "../core/call";
import { type Operation, Procedure, type Steps } from "../core/operation";
import { OPERATORS } from "../core/operator";
import { DeviceArray } from "../cuda/array";
import { launchLocal, loadBuiltin } from "../cuda/builtin";
import type { Device } from "../cuda/device";
import type { Stream } from "../cuda/stream";
import { MpiCollectives } from "../mpi/collectives";
import type { MpiHandle } from "../mpi/handle";
import { HostWorkspace, SCRATCH_BYTES, type Workspace } from "../mpi/workspace";
import type { RankBuffers, Transport } from "./transport";

/** Host arrays through MPI or, given a device, GPU memory through an MPI that is known to take it. */
export class MpiTransport implements Transport {
  readonly name = "mpi";
  readonly #collectives: MpiCollectives;
  readonly #onGpu: GpuWorkspace | undefined;

  constructor(handle: MpiHandle, device?: Device) {
    this.#onGpu = device && new GpuWorkspace(device);
    this.#collectives = new MpiCollectives(handle, this.#onGpu ?? new HostWorkspace());
  }

  start(call: Call, buffers: RankBuffers): Operation {
    this.#onGpu?.useOn(buffers.stream);
    return new Procedure(this.#collectives.run(call, buffers));
  }

  close(): void {
    this.#onGpu?.close();
  }
}

class GpuWorkspace implements Workspace {
  readonly isHost = false;
  readonly scratch: number;
  readonly #memory: DeviceArray;
  #stream: Stream;

  constructor(device: Device) {
    this.#memory = DeviceArray.scratch(device, SCRATCH_BYTES);
    this.scratch = this.#memory.address;
    this.#stream = device.stream;
  }

  useOn(stream: Stream): void {
    this.#memory.order.startOn(stream);
    this.#stream = stream;
  }

  copy(to: number, from: number, bytes: number): void {
    this.#stream.copy(to, from, bytes);
  }

  fold({ type, op, size }: Call, to: number, bytes: number): void {
    const [module] = loadBuiltin([this.#memory.device], "local.cu", "fold", [type.name, OPERATORS[op]!]);
    launchLocal(module!, this.#stream, to, this.scratch, bytes / type.bytes, size);
  }

  settle(): Steps {
    return this.#stream.passed();
  }

  close(): void {
    this.#memory.close();
  }
}
