import { operatorOf, rootOf } from "../../core/bind";
import { COLLECTIVE, REDUCES } from "../../core/call";
import { timeoutOption } from "../../core/environment";
import { complete, Procedure, type Steps } from "../../core/operation";
import { KiB } from "../../core/size";
import type { DeviceArray } from "../../cuda/internal";
import type { Engine } from "../rank/engine";
import { type Binder, checkOptions, type Options, Request } from "../rank/request";
import { ArrayList, type Bucket, checkListsApart } from "./list";
import { TreeMismatches } from "./mismatch";
import { GpuPacker, HostPacker, type Packer } from "./packers";
import { flatten } from "./tree";

/** A communicator's all-reduces and broadcasts of trees. Each is one call, whose buckets go as any other such collective would. */
export function fusedCalls(
  engine: Engine,
): (binder: Binder, collective: number, tree: object, options: Options | undefined) => Request {
  const { collectives, context, dependents } = engine;
  const { rank, size } = context.control.members;
  const mismatches = new TreeMismatches(engine);
  /** On the host, copying a larger array in and out takes longer than a call of its own. */
  const aloneBytes = Math.min(128, context.hostTransport !== context.shm ? 128 : 2 * size) * KiB;
  const part = new Request(size);
  let onHost: HostPacker | undefined;
  let onGpu: GpuPacker | undefined;
  dependents.add({ [Symbol.dispose]: () => onGpu?.[Symbol.dispose]() });

  return (binder, collective, tree, options) => {
    const request = engine.newRequest();
    const list = bind(binder, request, collective, tree, options);
    if (request.isOnGpu) onGpu ??= new GpuPacker(context.gpu.device);
    else onHost ??= new HostPacker();
    request.operation = new Procedure(
      request.isOnGpu
        ? run(request, list, list.buckets(request.call, GpuPacker.ALONE_BYTES, GpuPacker.BYTES), onGpu!)
        : run(request, list, list.buckets(request.call, aloneBytes, HostPacker.BYTES), onHost!),
    );
    request.explain = (error) => mismatches.explain(error, request.call, list);
    return request;
  };

  function* run(
    { call, buffers, isOnGpu }: Request,
    list: ArrayList,
    buckets: readonly Bucket[],
    packer: Packer,
  ): Steps {
    const collective = call.has(REDUCES) ? COLLECTIVE.allReduce : COLLECTIVE.broadcast;
    const mayRunAhead = isOnGpu || collective === COLLECTIVE.broadcast;
    if (buckets.length === 0 || (mayRunAhead && mismatches.isNew(call, list)))
      yield* complete(context.control.matchCall());
    part.buffers.stream = buffers.stream;
    if (isOnGpu) for (const array of list.arrays) (array as DeviceArray).order.startOn(buffers.stream);
    try {
      for (const bucket of buckets) {
        const { type, bytes } = bucket;
        part.call.set(collective, type, bytes / type.bytes, call.op, call.root).flags = call.flags;
        packer.pack(list, bucket, part.buffers, call.sends(rank));
        yield collectives.startPart(part);
        if (call.has(REDUCES) || rank !== call.root) packer.unpack(list, bucket, part.buffers);
      }
    } finally {
      part.clear();
    }
  }
}

function bind(binder: Binder, request: Request, collective: number, tree: object, options?: Options): ArrayList {
  checkOptions(collective, options);
  const { shape, leaves } = flatten(tree, "x");
  const memory = binder.memoryOf(leaves[0]);
  const list = new ArrayList(memory, shape, leaves, options?.dtype, "x");
  checkListsApart([list]);
  list.describeIn(request.call, collective, operatorOf(memory, options), rootOf(options, request.call.size));
  request.buffers.input = leaves[0];
  request.others = leaves;
  if (leaves.length > 0) binder.place(request, leaves[0], options);
  else request.timeout = timeoutOption(options);
  return list;
}
