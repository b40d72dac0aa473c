import { COLLECTIVE, REDUCES } from "../../core/call";
import type { Device, DeviceArray } from "../../cuda/internal";
import type { GroupBinder } from "../group/binder";
import type { GroupDispatch } from "../group/dispatch";
import type { ArrayList } from "./list";
import { GpuPacker } from "./packers";

/** Returns a DeviceGroup's all-reduce or broadcast of trees, whose call and streams are in `binder`. `owned` gets its memory. */
export function fusedOn(
  devices: readonly Device[],
  owned: DisposableStack,
): (lists: readonly ArrayList[], binder: GroupBinder, dispatch: GroupDispatch) => void {
  using made = new DisposableStack();
  const packers = devices.map((device) => made.use(new GpuPacker(device)));
  owned.use(made.move());
  return (lists, { call, all }, dispatch) => {
    const [{ op, root }, reduces] = [call, call.has(REDUCES)];
    for (const [rank, { arrays }] of lists.entries()) {
      dispatch.streams[rank] = all[rank]!.stream;
      for (const array of arrays) (array as DeviceArray).order.useOn(all[rank]!.stream);
    }
    for (const bucket of lists[0]!.buckets(call, GpuPacker.ALONE_BYTES, GpuPacker.BYTES)) {
      const { type, bytes } = bucket;
      call.set(reduces ? COLLECTIVE.allReduce : COLLECTIVE.broadcast, type, bytes / type.bytes, op, root);
      for (const [rank, packer] of packers.entries()) packer.pack(lists[rank]!, bucket, all[rank]!, call.sends(rank));
      dispatch.run(call, all);
      for (const [rank, packer] of packers.entries())
        if (reduces || rank !== root) packer.unpack(lists[rank]!, bucket, all[rank]!);
    }
  };
}
