// Times the whole of `bunccl plan`, in a new process each time: start-up, loading the solver, planning, verifying,
// the rings and the simulation.

import { cpus } from "node:os";
import { type Collective, type Plan, Planner } from "../../src/plan";
import { CLI } from "../compare/entries";

const RUNS = 3;

/** Plans for every set of members, with and without helpers. Returns the arguments of the slowest. */
async function slowestOnDgx1(): Promise<string> {
  const planner = await Planner.open("dgx1-v100");
  const gpus = [0, 1, 2, 3, 4, 5, 6, 7];
  const sets = Array.from({ length: 256 }, (_, bits) => gpus.filter((gpu) => bits & (1 << gpu))).filter(
    ({ length }) => length > 1,
  );
  const timed: { words: string; ms: number; reached: number }[] = [];
  // A reduce and a reduce-scatter use the trees of a broadcast and an all-gather.
  for (const collective of ["broadcast", "all_gather", "all_reduce"] satisfies Collective[]) {
    for (const members of sets) {
      for (const helpers of ["none", "rest"] as const) {
        const start = performance.now();
        const { rate, bound } = planner.plan(collective, { members, helpers });
        const words = `${collective} --topology dgx1-v100 --members ${members} --helpers ${helpers}`;
        timed.push({ words, ms: performance.now() - start, reached: rate / bound });
      }
    }
  }
  timed.sort((a, b) => a.ms - b.ms);
  const least = Math.min(...timed.map(({ reached }) => reached));
  console.error(
    `${timed.length} DGX-1 plans in one process: median ${timed[timed.length >> 1]!.ms.toFixed(1)} ms, slowest ` +
      `${timed.at(-1)!.ms.toFixed(0)} ms, and none below ${(100 * least).toFixed(2)}% of its bound.\n`,
  );
  return timed.at(-1)!.words;
}

function row(words: string): string {
  const runs = Array.from({ length: RUNS }, () => {
    const start = performance.now();
    const { stdout, stderr, success, resourceUsage } = Bun.spawnSync([
      process.execPath,
      CLI,
      "plan",
      ...words.split(" "),
      "--json",
    ]);
    if (!success) throw new Error(stderr.toString());
    return { seconds: (performance.now() - start) / 1000, stdout, bytes: resourceUsage.maxRSS };
  });
  const { seconds, stdout, bytes } = runs.sort((a, b) => a.seconds - b.seconds)[RUNS >> 1]!;
  const { rate, bound, trees, depth }: Plan = JSON.parse(stdout.toString());
  const cells = [
    `\`${words}\``,
    rate.toFixed(1),
    `${((100 * rate) / bound).toFixed(1)}%`,
    trees.length,
    depth,
    seconds.toFixed(2),
    Math.round(bytes / 2 ** 20),
  ];
  return `| ${cells.join(" | ")} |`;
}

// A child's peak memory starts from its parent's, so the sweep gets a process of its own.
if (process.argv[2] === "--sweep") {
  console.log(await slowestOnDgx1());
  process.exit();
}

console.log(`${cpus().length} cores of ${cpus()[0]?.model}, Bun ${Bun.version}. The median of ${RUNS} runs.\n`);
const cases = [
  Bun.spawnSync([process.execPath, import.meta.path, "--sweep"], { stderr: "inherit" })
    .stdout.toString()
    .trim(),
  "all_gather --topology dgx1-v100",
  "all_gather --topology 4xdgx-a100",
  "all_reduce --topology 4xdgx-a100",
  "broadcast --topology 32xdgx-a100",
  "all_gather --topology 32xdgx-a100",
];
console.log(`| \`bunccl plan\` | GB/s | Of the bound | Trees | Depth | Seconds | Peak MiB |\n|${"---|".repeat(7)}`);
for (const words of cases) console.log(row(words));
