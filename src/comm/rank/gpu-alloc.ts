import type { Call } from "../../core/call";
import type { Steps } from "../../core/operation";
import type { DeviceArray } from "../../cuda/internal";
import { moduleOf } from "../../transport/registry";
import type { Collectives } from "./collectives";
import type { CommContext } from "./context";

/** The work of `comm.alloc` on the GPU. The default transport says what makes an array fastest for it. */
export function* allocOnGpu(context: CommContext, collectives: Collectives, { type, count }: Call): Steps<DeviceArray> {
  const { name } = yield* collectives.selector(true).open();
  const { gpu } = context;
  if (!collectives.allocator) {
    const allocator = yield* moduleOf(name).gpu!.openAllocator?.(context, context.gpuRoute!) ?? [];
    collectives.allocator = allocator && context.own(allocator);
  }
  if (collectives.allocator) return yield* collectives.allocator.alloc(type, count);

  using unlessShared = new DisposableStack();
  let array!: DeviceArray;
  yield* context.allGatherResults(() => {
    array = unlessShared.use(gpu.device.alloc(type.name, count));
  });
  yield* moduleOf(name).gpu!.share?.(context, array) ?? [];
  unlessShared.move();
  return array;
}
