// Fits the simulator's model to Blink+'s direct-link runs on a DGX-1, then predicts its multi-path runs.
// The figures are GB/s from test_bandwidth/logs of the blinkplus repository (commit 412353f, NCCL 2.7.8).
import { type CostModel, loadTopology, type PlanTree, scheduleTrees, simulate } from "../../src/plan";

interface Log {
  readonly collective: "broadcast" | "all_reduce";
  /** A path is listed once for each of its shares. */
  readonly paths: string;
  readonly rates: readonly number[];
}

const MEBIBYTES = [1, 2, 4, 8, 64, 512, 1024];

const DIRECT: readonly Log[] = [
  { collective: "broadcast", paths: "01", rates: [15.74, 18.67, 20.29, 21.5, 22.71, 22.89, 22.9] },
  { collective: "broadcast", paths: "03", rates: [24.67, 31.77, 36.44, 40.81, 45.1, 45.7, 45.77] },
  { collective: "all_reduce", paths: "01", rates: [10.58, 12.67, 16, 17.69, 21.37, 22.6, 22.8] },
  { collective: "all_reduce", paths: "03", rates: [15.23, 21.25, 27.26, 33.1, 42.51, 45.35, 45.55] },
];

const MULTI_PATH: readonly Log[] = [
  { collective: "broadcast", paths: "01 021 031", rates: [24.66, 35.29, 43.06, 52.55, 64.23, 66.14, 66.63] },
  { collective: "broadcast", paths: "03 03 013", rates: [25.12, 32.96, 44.01, 53.17, 62.41, 66.41, 63.79] },
  { collective: "all_reduce", paths: "01 021 031", rates: [13.52, 19.11, 24.47, 33.05, 50.74, 57.43, 58.93] },
  { collective: "all_reduce", paths: "03 03 013", rates: [13.84, 20.69, 27.11, 34.62, 51.46, 57.75, 58.72] },
  { collective: "broadcast", paths: "01 021 031 0321", rates: [10.32, 14.77, 19, 28.72, 54.94, 61.68, 61.77] },
  { collective: "broadcast", paths: "03 03 013 023", rates: [26.85, 35.9, 45.8, 52.02, 62.7, 61.99, 59.52] },
];

const topology = await loadTopology("dgx1-v100");

/** Predicted over measured bandwidth, at each size. */
function ratios({ collective, paths, rates }: Log, model: CostModel): number[] {
  const trees = Array.from(
    Map.groupBy(paths.split(" "), (path) => path),
    ([path, shares]): PlanTree => {
      const ids = Array.from(path, (gpu) => `gpu${gpu}`);
      return { share: shares.length, root: ids[0]!, edges: ids.slice(1).map((to, i) => [ids[i]!, to]) };
    },
  );
  const members = [0, Number(paths[1])];
  const schedule = scheduleTrees(
    collective,
    { members, helpers: [1, 2, 3].filter((gpu) => gpu !== members[1]) },
    trees,
  );
  return MEBIBYTES.map((size, i) => {
    const count = size * 2 ** 20;
    return count / simulate(schedule, topology, { count, model }).microseconds / 1000 / rates[i]!;
  });
}

/** Least squares on the logarithms, by a pattern search. It sees only the direct runs. */
function calibrate(): CostModel {
  const errorOf = (model: CostModel): number =>
    DIRECT.flatMap((log) => ratios(log, model)).reduce((sum, ratio) => sum + Math.log(ratio) ** 2, 0);
  let best: CostModel = { startup: 10, message: 1, latency: 5, efficiency: 0.9 };
  let least = errorOf(best);
  for (let step = 0.5; step > 0.002; ) {
    const before = least;
    for (const name of Object.keys(best) as (keyof CostModel)[]) {
      for (const factor of [1 + step, 1 / (1 + step)]) {
        const model = { ...best, [name]: best[name] * factor };
        const error = errorOf(model);
        if (error < least) [best, least] = [model, error];
      }
    }
    if (least > before * 0.999) step /= 2;
  }
  return best;
}

const model = calibrate();
console.log(
  Object.entries(model)
    .map(([name, value]) => `${name} ${value.toPrecision(3)}`)
    .join(", "),
);
for (const [title, logs] of [
  ["Fitted", DIRECT],
  ["Predicted", MULTI_PATH],
] as const) {
  console.log(
    `\n| ${title} | Paths | ${MEBIBYTES.map((size) => `${size} MiB`).join(" | ")} |\n|${"---|".repeat(MEBIBYTES.length + 2)}`,
  );
  for (const log of logs) {
    const errors = ratios(log, model).map((ratio) => Math.round(100 * (ratio - 1)));
    console.log(
      `| ${log.collective} | ${log.paths} | ${errors.map((error) => `${error > 0 ? "+" : ""}${error}%`).join(" | ")} |`,
    );
  }
}
