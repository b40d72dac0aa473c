import { COLLECTIVE } from "../../core/call";
import { complete, Procedure, type Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/internal";
import type { Collectives } from "../rank/collectives";
import type { CommContext } from "../rank/context";
import { Request } from "../rank/request";
import type { ArrayList, Bucket } from "./list";
import { GpuPacker, HostPacker, type Packer } from "./packers";

/** A communicator's all-reduces of lists. Each is one call, whose buckets go as any other all-reduce would. */
export class FusedCalls implements Disposable {
  readonly #collectives: Collectives;
  readonly #context: CommContext;
  /** On the host, copying a larger array in and out takes longer than a call of its own. */
  readonly #aloneBytes: number;
  readonly #part: Request;
  #onHost: HostPacker | undefined;
  #onGpu: GpuPacker | undefined;

  constructor(collectives: Collectives, context: CommContext) {
    const { size } = context.control.members;
    this.#collectives = collectives;
    this.#context = context;
    this.#aloneBytes = Math.min(128, context.hostTransport !== context.shm ? 128 : 2 * size) * KiB;
    this.#part = new Request(size);
  }

  /** Gives a request that has been bound to `list` its operation. */
  prepare(request: Request, list: ArrayList): Request {
    if (request.isOnGpu) this.#onGpu ??= new GpuPacker(this.#context.gpu.device);
    else this.#onHost ??= new HostPacker();
    request.operation = new Procedure(
      request.isOnGpu
        ? this.#run(request, list, list.buckets(GpuPacker.ALONE_BYTES, GpuPacker.BYTES), this.#onGpu!)
        : this.#run(request, list, list.buckets(this.#aloneBytes, HostPacker.BYTES), this.#onHost!),
    );
    return request;
  }

  [Symbol.dispose](): void {
    this.#onGpu?.[Symbol.dispose]();
  }

  *#run({ call, buffers, isOnGpu }: Request, list: ArrayList, buckets: readonly Bucket[], packer: Packer): Steps {
    const part = this.#part;
    if (buckets.length === 0) yield* complete(this.#context.control.matchCall());
    part.buffers.stream = buffers.stream;
    if (isOnGpu) for (const array of list.arrays) (array as DeviceArray).order.startOn(buffers.stream);
    try {
      for (const bucket of buckets) {
        part.call.set(COLLECTIVE.allReduce, call.type, bucket.bytes / call.type.bytes, call.op).flags = call.flags;
        packer.pack(list, bucket, part.buffers);
        yield this.#collectives.startPart(part);
        packer.unpack(list, bucket, part.buffers);
      }
    } finally {
      part.clear();
    }
  }
}
