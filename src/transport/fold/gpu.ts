import { type Call, SCANS } from "../../core/call";
import { type Operation, Procedure, type Steps } from "../../core/operation";
import { MiB } from "../../core/size";
import { type Device, DeviceArray } from "../../cuda/internal";
import { launchScan, loadScan } from "../../cuda/kernels/local";
import type { RankBuffers, Transport } from "../transport";
import { type Folder, type FoldLimits, foldByMoves } from "./by-moves";

const LIMITS: FoldLimits = { halfBytes: 8 * MiB, gatheredBytes: MiB };

/** Scans of GPU buffers, for the ranks that this thread drives, over whichever transport moves their bytes. */
export class GpuScans {
  readonly #devices: ReadonlyMap<number, Device>;
  #scratch: readonly DeviceArray[] | undefined;

  /** The devices are by rank. */
  constructor(devices: ReadonlyMap<number, Device>) {
    this.#devices = devices;
  }

  /** Loading and allocating can wait for the GPU, so they come before any rank's launch. */
  load(call: Call): ReturnType<typeof loadScan> {
    const devices = [...this.#devices.values()];
    const modules = loadScan(devices, call.type, call.op);
    this.#scratch ??= devices.map((device) => DeviceArray.scratch(device, 2 * LIMITS.halfBytes));
    return modules;
  }

  /** The call is not empty. */
  *run(call: Call, all: readonly RankBuffers[], move: (piece: Call, all: readonly RankBuffers[]) => Operation): Steps {
    const modules = this.load(call);
    const folders = [...this.#devices.keys()].map((rank, i): Folder => {
      const [buffers, array] = [all[i]!, this.#scratch![i]!];
      array.order.startOn(buffers.stream);
      const fold = launchScan.bind(undefined, modules[i]!, buffers.stream, call);
      return { rank, buffers, scratch: { array, address: array.address }, fold };
    });
    yield* foldByMoves(call, folders, LIMITS, move);
  }

  /** A rank's transport, with scans added. An empty one goes through, so that it is still compared. */
  around(transport: Transport): Transport {
    const isScan = (call: Call): boolean => call.has(SCANS) && call.count > 0;
    const move = (piece: Call, [own]: readonly RankBuffers[]): Operation => transport.start(piece, own!);
    return {
      name: transport.name,
      load: (call) => void (isScan(call) ? this.load(call) : transport.load?.(call)),
      start: (call, buffers) =>
        isScan(call) ? new Procedure(this.run(call, [buffers], move)) : transport.start(call, buffers),
      close: () => transport.close(),
    };
  }

  close(): void {
    for (const array of this.#scratch ?? []) array.close();
  }
}
