// What can be told about a sweep's run without starting it.
import { infoOf, type MemorySpace } from "../../core/transports";
import { commonObjection, NOT_AGGREGATED } from "../backends/own";
import { type BenchOptions, UNSUITED } from "../bench/options";
import { memoryInFlags, objectionToTransport, transportsFor } from "../bench/setup";
import { PATTERNS, type Pattern } from "../timing/patterns";
import type { SweepRun } from "./file";

/** A run with its flags as `bench` reads them. */
export interface CheckedRun extends SweepRun {
  readonly options: BenchOptions;
}

const patternOf = ({ args }: SweepRun): Pattern => args[0] as Pattern;
const transportOf = (run: CheckedRun): string => transportsFor([patternOf(run)], run.options, 1)[0]!;

/** It is undefined if that depends on whether the machine has a GPU. */
export const memoryOf = (run: CheckedRun): MemorySpace | undefined =>
  memoryInFlags(run.options) ?? infoOf(transportOf(run))?.memory[0];

/** Why no machine could do the run, if that is so. */
export function objectionToRun(run: CheckedRun, on: MemorySpace | undefined): string | undefined {
  const [pattern, transport] = [patternOf(run), transportOf(run)];
  const { nodes, ranks } = run.layout;
  const { op, root = 0, peers, pairs, grid, cudagraph, members, helpers, paths } = run.options;
  const testCase = {
    pattern,
    dtype: "uint8",
    count: 0,
    op: op === "all" ? "sum" : op,
    root: Math.max(0, root),
    peers,
    pairs,
    grid,
  } as const;
  const machines = Array.from({ length: nodes }, (_, node) =>
    Array.from({ length: ranks }, (_, i) => node * ranks + i),
  );
  const takesAllRanks = !(
    members ||
    helpers ||
    paths ||
    Object.keys(run.env).some((name) => name.startsWith("NCCL_TESTS_SPLIT"))
  );
  const why =
    (on && objectionToTransport(transport, on, nodes > 1)) ||
    (transport === "aggregated" && pattern !== "multi_pingpong" && NOT_AGGREGATED) ||
    (transport !== "nccl" && commonObjection(testCase, on === "host" ? on : transport, cudagraph > 0)) ||
    (takesAllRanks && PATTERNS[pattern].objection?.(testCase, { size: nodes * ranks, machines }));
  return why ? `${pattern} ${UNSUITED} ${transport}. ${why}` : undefined;
}
