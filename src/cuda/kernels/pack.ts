import { roundUp } from "../../core/size";
import type { Device } from "../device";
import { LaunchShape, ParameterBlock } from "../module";
import type { Stream } from "../stream";
import { LIMITS, loadBuiltin } from "./builtin";

// The layout of `Packing` in pack.cu.
const [BUCKET, PACKS, START, ARRAYS, ENTRIES] = [0, 1, 2, 3, 4];
const THREADS = 256;

type Arrays = Readonly<Record<"addresses" | "bytes", ArrayLike<number>>>;

export type Pack = (bucket: number, arrays: Arrays, positions: readonly number[], packs: boolean, on: Stream) => void;

/** Returns what copies arrays into a bucket, where each starts at a multiple of `alignment`, or back. */
export function loadPack(device: Device, alignment: number): Pack {
  const kernel = loadBuiltin([device], "pack.cu", "pack", [alignment])[0]!;
  const parameters = new ParameterBlock([ENTRIES + 2 * LIMITS.MAX_PACKED]);
  const shape = new LaunchShape(THREADS);

  return (bucket, { addresses, bytes }, positions, packs, stream) => {
    parameters.set(BUCKET, bucket);
    parameters.set(PACKS, Number(packs));
    for (let first = 0, at = 0; first < positions.length; first += LIMITS.MAX_PACKED) {
      const [start, count] = [at, Math.min(LIMITS.MAX_PACKED, positions.length - first)];
      for (let entry = 0; entry < count; entry++) {
        const i = positions[first + entry]!;
        parameters.set(ENTRIES + 2 * entry, addresses[i]!);
        parameters.set(ENTRIES + 2 * entry + 1, at + bytes[i]!);
        at += roundUp(bytes[i]!, alignment);
      }
      parameters.values.fill(0, 2 * (ENTRIES + 2 * count));
      parameters.set(START, start);
      parameters.set(ARRAYS, count);
      shape.gridX = Math.ceil((at - start) / alignment / THREADS);
      kernel.launch(stream, shape, parameters);
    }
  };
}
