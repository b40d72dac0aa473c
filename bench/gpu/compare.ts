// bunccl beside NCCL on GPUs: a table for each clock, with a row for each pattern and type.
import { Device, DeviceGroup, type DeviceGroupOptions, spawn } from "bunccl";
import { libnccl } from "bunccl/ffi";
import { ncclVersion } from "bunccl/nccl";
import { formatBytes } from "../../src/core/size";
import { allowSharedGpus, objectionToSharing } from "../../src/nccl/limits";
import { geometricMean, markdownTable, skip } from "../support";
import { type Course, measure, type Point } from "./measure";

/** A DeviceGroup, or a Communicator with one of these for each rank. */
export const INTERFACES = ["group", "threads", "processes"] as const;

interface Setup extends Omit<Course, "blocks">, Pick<DeviceGroupOptions, "transport" | "accumulate"> {
  readonly ranks: number;
  readonly through: (typeof INTERFACES)[number];
}

export async function compareOnGpus({ ranks, through, transport, accumulate, ...rest }: Setup): Promise<void> {
  const gpus = Device.count();
  const sharers = Math.ceil(ranks / gpus);
  const course = { ...rest, blocks: ncclSettings(sharers, through) };
  const options = { ...(transport && { transport }), ...(accumulate && { accumulate }) };
  let points: Point[];
  if (through === "group") {
    using group = await DeviceGroup.open(
      Array.from({ length: ranks }, (_, rank) => rank % gpus),
      options,
    );
    points = measure(group, course);
  } else {
    const threads = through === "threads";
    points = (
      await spawn<Point[]>(new URL("./measure.ts", import.meta.url), { ranks, threads, data: course, ...options })
    )[0]!;
  }

  using first = new Device(0);
  const where = `${sharers > 1 ? `sharing ${gpus} ×` : "on"} ${first.name}`;
  const who = through === "group" ? `A DeviceGroup of ${ranks}` : `${ranks} ${through}`;
  const peer = course.blocks.length > 0 ? `, and NCCL ${ncclVersion().text}'s time over ours` : "";
  for (const [clock, all] of Map.groupBy(points, ({ clock }) => clock)) {
    console.log(`\n${who} ${where}, over ${transport ?? "auto"}: our ${clock} time in µs${peer}\n`);
    printTable(all, course.sizes);
  }
}

/** Ranks whose kernels run at once on one GPU hang unless all their blocks fit it. The best count depends on the size. */
function ncclSettings(sharers: number, through: Setup["through"]): Course["blocks"] {
  if (!libnccl.isInstalled()) return skip("NCCL", "it is not installed");
  if (sharers === 1) return [null];
  if (objectionToSharing(ncclVersion(), [])) return skip(`NCCL ${ncclVersion().text}`, "sharing a GPU needs 2.30");
  allowSharedGpus();
  return through === "processes" ? [null] : [64, 128].map((total) => Math.max(1, Math.floor(total / sharers)));
}

function printTable(points: readonly Point[], sizes: readonly number[]): void {
  const ratioOf = ({ ours, nccl }: Point): number => nccl / ours;
  const times = (ratio: number): string => (Number.isFinite(ratio) ? `${ratio.toFixed(2)}×` : "");
  const summary = (some: readonly Point[]): string[] =>
    [geometricMean(some.map(ratioOf)), Math.min(...some.map(ratioOf))].map(times);
  const cell = (point: Point): string => `${point.ours.toFixed(point.ours < 100 ? 1 : 0)} ${times(ratioOf(point))}`;
  const columns = sizes.map((bytes) => formatBytes(bytes).padStart(10));
  const print = markdownTable(["Call".padEnd(23), ...columns, " Mean", "Worst"]);
  for (const [name, row] of Map.groupBy(points, ({ pattern, dtype }) => `${pattern} ${dtype}`))
    print([name, ...row.map(cell), ...summary(row)]);
  const bySize = sizes.map((size) => summary(points.filter(({ bytes }) => bytes === size))[0]!);
  print(["All", ...bySize, ...summary(points)]);
  for (const { copy, ours, dtype, bytes } of points) {
    if (copy && bytes === Math.max(...sizes))
      console.log(
        `\nThe all-reduce of ${formatBytes(bytes)} of ${dtype} has ${((100 * copy) / ours).toFixed(1)}% of a copy's speed.`,
      );
  }
}
