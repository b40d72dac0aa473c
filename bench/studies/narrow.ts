// bfloat16 reductions of a DeviceGroup over NCCL, beside NCCL's own calls on the same buffers and streams. Each figure is
// NCCL's time over ours, from the first enqueue until the GPUs have finished.
//
//   CUDA_DEVICE_MAX_CONNECTIONS=32 bun bench/studies/narrow.ts [RANKS...]
import { Device, DeviceGroup } from "bunccl";
import { libnccl } from "../../ffi/nccl";
import { elementType } from "../../src/core/element";
import { operatorId } from "../../src/core/operator";
import { formatBytes, KiB, MiB } from "../../src/core/size";
import { NcclHandle } from "../../src/nccl/handle";
import { nccl, ncclOp, ncclType } from "../../src/nccl/status";
import { geometricMean, markdownTable, timeInTurns } from "../support";

const SIZES = Array.from({ length: 8 }, (_, i) => 4 * KiB * 4 ** i);
const [CALLS, TURNS] = [40, 15];
/** In elements. Each call has views of its own, which start this much later than the last's. */
const SHIFT = 128;
const [TYPE, SUM] = [ncclType(elementType("bfloat16")), ncclOp(operatorId("sum"))];
const [NAMES, ACCUMULATIONS] = [
  ["allReduce", "reduceScatter"],
  ["float32", "native"],
] as const;

const print = markdownTable(["Ranks", "Collective   ", "accumulate", ...SIZES.map(formatBytes), "Mean", "Worst"]);
for (const ranks of Bun.argv.length > 2 ? Bun.argv.slice(2).map(Number) : [4, 3]) {
  const members = Array.from({ length: ranks }, (_, rank) => rank % Device.count());
  for (const accumulate of ACCUMULATIONS) {
    using gpus = await DeviceGroup.open(members, { transport: "nccl", accumulate });
    const comms = NcclHandle.openAll(gpus.devices, 60_000).map(({ comm }) => comm);
    const streams = gpus.devices.map(({ stream }) => stream.unsafeHandle);
    const [xs, outs] = [0, 1].map(() => gpus.devices.map((device) => device.alloc("bfloat16", 33 * MiB)));

    function ratio(name: (typeof NAMES)[number], bytes: number): number {
      const scatters = name === "reduceScatter";
      // Blocks are whole multiples of 16 bytes.
      const count = scatters ? 8 * Math.floor(bytes / 16 / ranks) : bytes / 2;
      const calls = Array.from({ length: CALLS * (TURNS + 1) }, (_, i) => {
        const from = xs!.map((x) => x.subarray(i * SHIFT, i * SHIFT + (scatters ? count * ranks : count)));
        const out = outs!.map((x) => x.subarray(i * SHIFT, i * SHIFT + count));
        return { from, out, sources: from.map((x) => x.address), targets: out.map((x) => x.address) };
      });
      const own = scatters ? libnccl.raw.ncclReduceScatter : libnccl.raw.ncclAllReduce;
      let [i, k] = [0, 0];
      const theirs = (): void => {
        const { sources, targets } = calls[i++]!;
        nccl.ncclGroupStart();
        for (let r = 0; r < ranks; r++) own(sources[r]!, targets[r]!, count, TYPE, SUM, comms[r]!, streams[r]!);
        nccl.ncclGroupEnd();
      };
      const ours = (): void => {
        const { from, out } = calls[k++]!;
        if (scatters) gpus.reduceScatter(from, out);
        else gpus.allReduce(from, { out });
      };
      const [peer, bunccl] = timeInTurns([theirs, ours], () => gpus.synchronize(), CALLS, TURNS);
      return peer! / bunccl!;
    }

    for (const name of NAMES) {
      // The JIT's turn.
      ratio(name, SIZES[0]!);
      const ratios = SIZES.map((bytes) => ratio(name, bytes));
      const figures = [...ratios, geometricMean(ratios), Math.min(...ratios)].map((each) => each.toFixed(2));
      print([String(ranks), name, accumulate, ...figures]);
    }
  }
}
