// Composed collectives on a scale model of machines with one NIC for each rank, beside Open MPI on the same links.
//
//   bun bench/studies/composed.ts 2x4        machines × ranks on each
//   bun bench/studies/composed.ts 2x4 plain  the plain calls instead, with no options and no topology
//   bun bench/studies/composed.ts compile    how long 256 ranks take to compile an all-reduce; it needs no model
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type CompileOptions, init } from "../../src";
import { lowerFor } from "../../src/comm/composed/compile";
import { elementType } from "../../src/core/element";
import { MiB } from "../../src/core/size";
import { Draft, Span } from "../../src/plan";
import { evenTopology } from "../../src/topology/even";
import { median, printRow, scratchFolder } from "../support";
import { caseOf, checkedCall, enterModel, mpiCall, ourCall } from "./on-model";

const [SCALE, BYTES] = [2500, 32 * MiB];
/** MB/s on the model. */
const NIC = 25_000 / SCALE;

const ranksOf = (machines: number, each: number): number[][] =>
  Array.from({ length: machines }, (_, m) => Array.from({ length: each }, (_, i) => m * each + i));

/** Each rank that has a part of the proof compiles in a new process, one at a time, and the slowest counts. */
function timeCompiling(which: string | undefined, rank: number): void {
  const shapes: CompileOptions[] = [{}, { hierarchy: [32, 4, 2], pipeline: 4 }, { ring: 32 }, { hierarchy: [256] }];
  if (which === undefined) {
    for (const [i, shape] of shapes.entries()) {
      const time = (each: number): number =>
        Number(Bun.spawnSync([...process.argv, String(i), String(each)], { stderr: "inherit" }).stdout);
      const run = (): number => Math.max(...[0, 1, 2, 3, 4, 5].map(time));
      printRow([44, 6], JSON.stringify(shape), `${median([run(), run(), run()]).toFixed(2)} s`);
    }
    return;
  }
  const start = performance.now();
  const machines = ranksOf(32, 8);
  const block = (buffer: string, r: number): Span => new Span(buffer, 2 ** 20, r * 2 ** 20);
  const draft = new Draft<Span>(256);
  for (const r of machines.flat()) draft.reduce(block("input", r), block("output", r), { from: "all", to: r });
  draft.fence();
  for (const r of machines.flat()) draft.multicast(block("output", r), block("output", r), { from: r, to: "others" });
  const place = { rank, machines, gpus: machines.flat(), topology: undefined };
  lowerFor(
    place,
    { moves: draft.primitives, type: elementType("float32"), isOnGpu: true, declared: [] },
    shapes[Number(which)]!,
  );
  process.stdout.write(String((performance.now() - start) / 1000));
}

async function timeOnModel(machines: number, each: number, isPlain: boolean): Promise<void> {
  const topology = evenTopology(ranksOf(machines, each));
  if (!process.env.OMPI_COMM_WORLD_SIZE) {
    const folder = scratchFolder();
    writeFileSync(join(folder, "topology.json"), JSON.stringify(topology));
    enterModel(join(folder, "topology.json"), SCALE);
  }
  using comm = await init(isPlain ? {} : { topology, algorithm: "direct" });
  const say = (...cells: (string | number)[]): unknown => comm.rank === 0 && printRow([10, 42, 6, 8], ...cells);
  const levels = { hierarchy: [machines, each], ring: machines > 2 ? machines : 1 };
  const steps: [string, CompileOptions, "whole" | undefined][] = [
    ["flat", { hierarchy: [comm.size], stripes: 1, ring: 1, pipeline: 1 }, "whole"],
    ["+ hierarchy", { ...levels, stripes: 1, pipeline: 1 }, "whole"],
    ["+ stripes", { ...levels, stripes: each, pipeline: 1 }, "whole"],
    ["+ pipeline", { ...levels, stripes: each, pipeline: 256 }, "whole"],
    ["defaults", {}, undefined],
  ];

  say(`${machines}×${each}, 32 MiB`, "", "MB/s", "of bound");
  for (const pattern of ["broadcast", "all_reduce", ...(isPlain ? ["all_gather" as const] : [])] as const) {
    const crossings = { broadcast: machines, all_reduce: 2 * (machines - 1), all_gather: machines - 1 }[pattern];
    const bound = (each * NIC * machines) / crossings;
    const report = (name: string, microseconds: number): unknown =>
      say(pattern, name, (BYTES / microseconds).toFixed(1), `${Math.round((100 * BYTES) / microseconds / bound)}%`);
    const testCase = caseOf(pattern, BYTES);
    if (isPlain) {
      report("plain", median(Array.from({ length: 3 }, ourCall(comm, testCase))));
      continue;
    }
    for (const [name, options, form] of steps) {
      const x = new Float32Array(testCase.count);
      using program = await comm
        .compose()
        .add(pattern, x, x, { form })
        .compile({ ...options, input: x, output: x });
      const call = checkedCall(comm, testCase, (array) => program.run(array, array));
      const { stripes, ring, pipeline } = program.shape;
      // The slow ones take seconds, and need no warming up.
      const times = Array.from({ length: pipeline > 1 ? 9 : 1 }, call).slice(-5);
      report(form ? name : `${name} (stripes ${stripes}, ring ${ring}, pipeline ${pipeline})`, median(times));
    }
    report("Open MPI", mpiCall(comm, testCase)());
  }
}

const [what = "2x4", which, rank] = process.argv.slice(2);
const [, machines, each] = /^(\d+)x(\d+)$/.exec(what) ?? [];
if (what === "compile") timeCompiling(which, Number(rank));
else if (machines) await timeOnModel(Number(machines), Number(each), which === "plain");
else throw new Error('Give "compile", or machines and ranks such as 2x4.');
