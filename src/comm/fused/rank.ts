import { COLLECTIVE } from "../../core/call";
import { complete, Procedure, type Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/internal";
import type { Engine } from "../rank/engine";
import { Request } from "../rank/request";
import type { ArrayList, Bucket } from "./list";
import { GpuPacker, HostPacker, type Packer } from "./packers";

/** A communicator's all-reduces of lists. Each is one call, whose buckets go as any other all-reduce would. */
export function fusedCalls({
  collectives,
  context,
  dependents,
}: Engine): (request: Request, list: ArrayList) => Request {
  const { size } = context.control.members;
  /** On the host, copying a larger array in and out takes longer than a call of its own. */
  const aloneBytes = Math.min(128, context.hostTransport !== context.shm ? 128 : 2 * size) * KiB;
  const part = new Request(size);
  let onHost: HostPacker | undefined;
  let onGpu: GpuPacker | undefined;
  dependents.add({ [Symbol.dispose]: () => onGpu?.[Symbol.dispose]() });

  // It gives a request that has been bound to `list` its operation.
  return (request, list) => {
    if (request.isOnGpu) onGpu ??= new GpuPacker(context.gpu.device);
    else onHost ??= new HostPacker();
    request.operation = new Procedure(
      request.isOnGpu
        ? run(request, list, list.buckets(GpuPacker.ALONE_BYTES, GpuPacker.BYTES), onGpu!)
        : run(request, list, list.buckets(aloneBytes, HostPacker.BYTES), onHost!),
    );
    return request;
  };

  function* run(
    { call, buffers, isOnGpu }: Request,
    list: ArrayList,
    buckets: readonly Bucket[],
    packer: Packer,
  ): Steps {
    if (buckets.length === 0) yield* complete(context.control.matchCall());
    part.buffers.stream = buffers.stream;
    if (isOnGpu) for (const array of list.arrays) (array as DeviceArray).order.startOn(buffers.stream);
    try {
      for (const bucket of buckets) {
        part.call.set(COLLECTIVE.allReduce, call.type, bucket.bytes / call.type.bytes, call.op).flags = call.flags;
        packer.pack(list, bucket, part.buffers);
        yield collectives.startPart(part);
        packer.unpack(list, bucket, part.buffers);
      }
    } finally {
      part.clear();
    }
  }
}
