import { COLLECTIVE } from "../../core/call";
import type { Device, DeviceArray } from "../../cuda/internal";
import type { GroupBinder } from "../group/binder";
import type { GroupDispatch } from "../group/dispatch";
import type { ArrayList } from "./list";
import { GpuPacker } from "./packers";

/** Returns a DeviceGroup's all-reduce of lists, whose operator and streams are in `binder`. `owned` gets its memory. */
export function fusedOn(
  devices: readonly Device[],
  owned: DisposableStack,
): (lists: readonly ArrayList[], binder: GroupBinder, dispatch: GroupDispatch) => void {
  using made = new DisposableStack();
  const packers = devices.map((device) => made.use(new GpuPacker(device)));
  owned.use(made.move());
  return (lists, { call, all }, dispatch) => {
    const { type, op } = call;
    for (const [rank, { arrays }] of lists.entries()) {
      dispatch.streams[rank] = all[rank]!.stream;
      for (const array of arrays) (array as DeviceArray).order.useOn(all[rank]!.stream);
    }
    for (const bucket of lists[0]!.buckets(GpuPacker.ALONE_BYTES, GpuPacker.BYTES)) {
      for (const [rank, packer] of packers.entries()) packer.pack(lists[rank]!, bucket, all[rank]!);
      dispatch.run(call.set(COLLECTIVE.allReduce, type, bucket.bytes / type.bytes, op), all);
      for (const [rank, packer] of packers.entries()) packer.unpack(lists[rank]!, bucket, all[rank]!);
    }
  };
}
