import { COLLECTIVE } from "../../core/call";
import type { Device, DeviceArray } from "../../cuda/internal";
import type { GroupBinder } from "../group/binder";
import type { GroupDispatch } from "../group/dispatch";
import type { ArrayList } from "./list";
import { GpuPacker } from "./packers";

/** A DeviceGroup's all-reduces of lists. */
export class FusedGroupCalls implements Disposable {
  readonly #packers: readonly GpuPacker[];
  readonly #owned: DisposableStack;

  constructor(devices: readonly Device[]) {
    using owned = new DisposableStack();
    this.#packers = devices.map((device) => owned.use(new GpuPacker(device)));
    this.#owned = owned.move();
  }

  /** `binder` has the operator and the streams. */
  run(lists: readonly ArrayList[], { call, all }: GroupBinder, dispatch: GroupDispatch): void {
    const { type, op } = call;
    for (const [rank, { arrays }] of lists.entries()) {
      dispatch.streams[rank] = all[rank]!.stream;
      for (const array of arrays) (array as DeviceArray).order.useOn(all[rank]!.stream);
    }
    for (const bucket of lists[0]!.buckets(GpuPacker.ALONE_BYTES, GpuPacker.BYTES)) {
      for (const [rank, packer] of this.#packers.entries()) packer.pack(lists[rank]!, bucket, all[rank]!);
      dispatch.run(call.set(COLLECTIVE.allReduce, type, bucket.bytes / type.bytes, op), all);
      for (const [rank, packer] of this.#packers.entries()) packer.unpack(lists[rank]!, bucket, all[rank]!);
    }
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }
}
