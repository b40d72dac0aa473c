// The files in v1/ are as bunccl 0.1.0 wrote them, and every later release must open them whole. Never edit them.
import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { formatSchedule, loadSchedule, loadTopology } from "bunccl/plan";
import { loadResults } from "../../src/measure/results/load";
import { loadSweep } from "../../src/measure/sweep/file";
import { CLI, expectSuccess, run, runAlone } from "../support/processes";

setDefaultTimeout(60_000);

const FOLDER = join(import.meta.dir, "v1");
const at = (name) => join(FOLDER, name);
const stored = (name) => JSON.parse(readFileSync(at(name), "utf8"));

test("a topology", async () => {
  expect(await loadTopology(at("topology.json"))).toEqual(stored("topology.json"));
});

test("a schedule", async () => {
  expect(JSON.parse(formatSchedule(await loadSchedule(at("schedule.json"))))).toEqual(stored("schedule.json"));
});

test("a plan, which only users' programs read, still has every key", async () => {
  const command = [...CLI, "plan", "broadcast", "--topology", at("topology.json"), "--members", "0,1", "--json"];
  // The simulator's times may get better.
  const { estimate: _, microseconds: __, loads, ...plan } = stored("plan.json");
  const time = expect.any(Number);
  expect(JSON.parse(expectSuccess(await run(command)))).toMatchObject({
    ...plan,
    estimate: time,
    microseconds: time,
    loads: loads.map((load) => ({ ...load, utilization: time })),
  });
});

test("tunings of transports and of paths", async () => {
  const files = readdirSync(at("tuning")).map((name) => stored(`tuning/${name}`));
  const script = async ({ keys, options }) => {
    const { TuningFile } = await import("../../src/comm/select/cache");
    const loaded = keys.map(({ versions, members, helpers, topology, ...hardware }) => {
      const key = { hardware, versions: () => versions };
      return (topology ? TuningFile.ofPaths({ options }, key) : TuningFile.ofTransports(key)).load();
    });
    console.log(JSON.stringify(loaded));
  };
  const options = { members: [0, 1], helpers: [2, 3], planner: { topology: await loadTopology("a100-mesh") } };
  const data = { keys: files.map(({ key }) => key), options };
  const result = await runAlone(script, { data, env: { BUNCCL_CACHE: FOLDER } });
  expect(files).toHaveLength(2);
  expect(JSON.parse(expectSuccess(result))).toEqual(files.map(({ collectives }) => collectives));
});

test("the results of bench, in JSON and as printed", async () => {
  const {
    results: [row],
    bunccl,
    args,
    start_time,
  } = stored("results.json");
  const timingOf = ({ time, cpu_time, alg_bw, bus_bw, nwrong }, { p99_us }) => ({
    time,
    cpuTime: cpu_time,
    algbw: alg_bw,
    busbw: bus_bw,
    wrong: nwrong,
    p99: p99_us,
  });
  const facts = { pattern: "all_reduce", memory: "host", ranks: 2, interrupted: false, notes: [] };
  const what = { size: 1024, count: 256, type: "float", redop: "sum", root: -1, transport: "auto" };
  const outOfPlace = timingOf(row.out_of_place, row.out_of_place_per_iter);
  const inPlace = timingOf(row.in_place, row.in_place_per_iter);
  expect(await loadResults(at("results.json"))).toMatchObject([
    {
      ...facts,
      args,
      started: start_time,
      versions: bunccl.versions,
      rows: [{ ...what, algorithm: row.algorithm, outOfPlace, inPlace }],
    },
  ]);
  expect(await loadResults(at("results.log"))).toMatchObject([
    { ...facts, rows: [{ ...what, inPlace: { time: expect.closeTo(inPlace.time, 0) } }] },
  ]);
});

test("the results of doctor", async () => {
  const { matrix, topology } = stored("doctor.json").bunccl;
  expect(await loadResults(at("doctor.json"))).toMatchObject([{ ranks: 2, matrix, topology, notes: [] }]);
});

test("a sweep, whose runs keep the names of their files", async () => {
  const { runs } = await loadSweep(at("sweep.toml"));
  expect(runs).toHaveLength(32);
  expect(runs[2]).toMatchObject({ name: "pingpong.nccl.half-node.half-node.8e136082", env: { NCCL_P2P_LEVEL: "NVL" } });
});

test("the example that recovered with shrink() still runs", async () => {
  expect(expectSuccess(await run([...CLI, "run", "-n", "3", "--keep-going", at("lost-rank.ts")]))).toBe(
    `lost rank 2\n2 ranks finished with the total ${(9999 * 10_000) / 2}\n`,
  );
});
