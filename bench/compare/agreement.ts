// How far the times of `bunccl bench` are from those of a plain C loop over the same library. The two take turns.
//
//   bun bench/compare/agreement.ts mpi [TURNS]
//   bun bench/compare/agreement.ts nccl [TURNS] [GPU,GPU...]
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { formatBytes, KiB, MiB } from "../../src/core/size";
import type { Results } from "../../src/measure";
import { printRow, scratchFolder } from "../support";
import { CLI, WORKERS } from "./entries";
import { ncclFlags } from "./gpu-entries";

const [library, turns = "5", gpus = "0"] = process.argv.slice(2);
if (library !== "mpi" && library !== "nccl") throw new Error('Give "mpi" or "nccl".');
const folder = scratchFolder();

// Ranks that share a GPU get these settings from bunccl.
const devices = gpus.split(",");
const blocks = String(Math.min(64, 2 ** Math.floor(Math.log2(128 / devices.length))));
const sharing = { NCCL_MULTI_RANK_GPU_ENABLE: "1", NCCL_MIN_CTAS: blocks, NCCL_MAX_CTAS: blocks };
const env = {
  ...process.env,
  OMPI_ALLOW_RUN_AS_ROOT: "1",
  OMPI_ALLOW_RUN_AS_ROOT_CONFIRM: "1",
  ...(new Set(devices).size < devices.length && sharing),
};

function output(...cmd: (string | number)[]): string {
  const { success, stdout } = Bun.spawnSync({ cmd: cmd.map(String), env, stderr: "inherit" });
  if (!success) throw new Error(`${cmd.join(" ")} failed.`);
  return stdout.toString();
}

const plain = join(folder, "plain");
const source = ["-O3", join(WORKERS, "plain.c"), "-o", plain];
output(...(library === "mpi" ? ["mpicc", ...source] : ["cc", "-DWITH_NCCL", ...source, ...ncclFlags()]));
const launcher = library === "mpi" ? ["mpirun", "-n", "2"] : [];

/** The pattern, the iterations, and the first size, last size and factor. */
const SWEEPS: readonly (readonly [string, number, number, number, number])[] =
  library === "nccl"
    ? [["all_reduce", 100, MiB, 256 * MiB, 4]]
    : ["all_reduce", "pingpong"].flatMap((pattern) => [
        [pattern, 20_000, 8, 4 * KiB, 8] as const,
        [pattern, 50, 64 * KiB, 16 * MiB, 4] as const,
      ]);

/** A virtual machine has spells in which everything takes twice as long, and the two would not meet as many. */
const lowDecile = (times: readonly number[]): number => times.toSorted((a, b) => a - b)[Math.floor(times.length / 10)]!;

printRow([10, 8, 11], "", "size", "bunccl, µs", "C, µs", "difference");
for (const [s, [pattern, iterations, first, last, factor]] of SWEEPS.entries()) {
  const [ours, theirs] = [[], []] as [size: number, microseconds: number][][];
  for (let turn = 0; turn < Number(turns); turn++) {
    const file = join(folder, `${s}-${turn}.json`);
    const flags = ["-n", iterations, "-w", iterations / 5, "-b", first, "-e", last, "-f", factor, "-N", 3, "-J", file];
    output(
      ...launcher,
      process.execPath,
      CLI,
      "bench",
      pattern,
      "--transport",
      library,
      ...(library === "nccl" ? ["--devices", gpus] : []),
      ...flags,
    );
    for (const row of (JSON.parse(readFileSync(file, "utf8")) as Results).results)
      ours!.push([row.size, row.out_of_place.time]);
    for (const line of output(...launcher, plain, pattern, iterations, first, last, factor, ...devices).match(
      /^\d+ [\d.]+/gm,
    )!)
      theirs!.push(line.split(" ").map(Number) as [number, number]);
  }
  for (let bytes = first; bytes <= last; bytes *= factor) {
    const [a, b] = [ours!, theirs!].map((all) =>
      lowDecile(all.flatMap(([size, time]) => (size === bytes ? time : []))),
    ) as [number, number];
    printRow(
      [10, 8, 11],
      pattern,
      formatBytes(bytes),
      a.toPrecision(4),
      b.toPrecision(4),
      `${(100 * (a / b - 1)).toFixed(1)}%`,
    );
  }
}
