// `bunccl check` as the owner of a machine meets it.
import { expect, setDefaultTimeout, test } from "bun:test";
import { existsSync, mkdirSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { loadResults } from "bunccl/measure";
import { isAlive } from "../../src/host/process";
import { judge, speedsOf } from "../../src/measure/check/verdict";
import { doubleEnvironment } from "../support/double";
import { full, ON_LOOPBACK, onNvidia } from "../support/needs";
import { CLI, expectFailure, expectSuccess, newFolder, run, writeFile } from "../support/processes";

setDefaultTimeout(300_000);

/** `lines` has each path's line of the table, and `outcomes` the first word of its result. */
async function check(flags, env, cwd = newFolder()) {
  const result = await run([...CLI, "check", "--quick", ...flags], { env, cwd, timeout: 280_000 });
  const rows = result.stdout.split("\n\n")[0].split("\n").slice(1);
  const lines = Object.fromEntries(rows.map((line) => [line.split(" ")[0], line]));
  const outcomes = Object.fromEntries(
    Object.entries(lines).map(([name, line]) => [name, / {2}(ok|skipped|FAILED)\b/.exec(line)?.[1]]),
  );
  const folder = join(cwd, "bunccl-check");
  return { ...result, lines, outcomes, folder, page: () => readFileSync(join(folder, "report.html"), "utf8") };
}

const named = (outcomes, outcome) => Object.keys(outcomes).filter((name) => outcomes[name] === outcome);

/** The paths that need neither NCCL, MPI nor a second GPU. */
const ANYWHERE = [
  ...["links", "group/ipc", "group/graph-ipc", "group/planned-ipc", "group/fused"],
  ...["ranks/ipc", "ranks/staged", "ranks/graph-ipc", "ranks/fused", "ranks/sparse", "ranks/paths", "ranks/composed"],
];

test("without a GPU it says so, and writes nothing", async () => {
  const { status, stdout, stderr, folder } = await check([], { CUDA_VISIBLE_DEVICES: "" });
  expect([status, stdout, existsSync(folder)]).toEqual([1, "", false]);
  expect(stderr).toStartWith("bunccl check: There is no GPU to check. ");
});

const runOf = (pattern, times, more) => ({
  pattern,
  rows: times.map((time, size) => ({ type: "float", size, outOfPlace: { time, wrong: 0 } })),
  ...more,
});

test.each([
  ["a pattern that left nothing", [], 0, "In reduce: It left no verified result."],
  ["a pattern with no rows", [runOf("reduce", [])], 0, "In reduce: It left no verified result."],
  ["a crash", [runOf("reduce", [1], { interrupted: true })], 139, "In reduce: It ended with status 139."],
  ["a crash after the last row", [runOf("reduce", [1])], 134, "It ended with status 134."],
])("%s fails its path", (_, more, status, why) => {
  const runs = [runOf("gather", [1]), ...more];
  expect(judge({ patterns: ["gather", "reduce"] }, runs, { status, said: "" })).toMatchObject({
    outcome: "FAILED",
    why,
  });
});

test("a speed is NCCL's time over the path's, as a geometric mean", () => {
  const nccl = {
    path: { name: "nccl" },
    outcome: "ok",
    runs: [runOf("gather", [8, 1, 3]), runOf("reduce", [2, 1, 3])],
  };
  const own = {
    path: { against: "nccl" },
    outcome: "ok",
    runs: [runOf("gather", [1, 9, 6]), runOf("reduce", [1, 9, 6])],
  };
  expect(speedsOf(own, [nccl, own])).toEqual([expect.closeTo(4), expect.closeTo(0.5)]);
  expect(speedsOf(own, [{ ...nccl, outcome: "FAILED" }, own])).toBeUndefined();
});

full.needs("double", "check, on the double", () => {
  const oldNccl = { DOUBLE_NCCL: "22803" };

  onNvidia(test)("runs on one GPU, and says what that cannot show", async () => {
    const result = await check(["--devices", "2"], doubleEnvironment(oldNccl));
    expectSuccess(result);
    expect(named(result.outcomes, "ok")).toEqual(ANYWHERE);
    expect(result.lines["group/planned-ipc"]).toMatch(/DGX-1 plans on one GPU.* ok$/);
    expect(result.lines["ranks/nccl"]).toContain("skipped: NCCL 2.28.3 cannot run ranks 0, 1 on a shared GPU");
    for (const text of [result.stdout, result.page()])
      expect(text).toMatch(/There is no comparison with NCCL.*All ranks shared GPU 2, so nothing crossed a link/s);

    const runs = await loadResults(result.folder);
    expect(new Set(runs.flatMap(({ devices }) => devices.map(({ busId }) => busId))).size).toBe(1);
    const staged = runs.filter(({ name }) => name.includes("ranks-staged"));
    expect(staged).toHaveLength(10);
    expect(staged.find(({ pattern }) => pattern === "all_reduce").rows.map(({ count }) => count)).toEqual([
      255, 261888, 1023, 1047552,
    ]);
  });

  test("compares four GPUs with NCCL, also from a shell that Slurm started", async () => {
    const slurm = { SLURM_PROCID: "0", SLURM_STEP_ID: "0", SLURM_NTASKS: "1", NCCL_TESTS_MIN_BW: "1e6" };
    const only = "group/baseline,group/nccl,group/graph-nccl,pair,planned,paths";
    const result = await check(["--only", only], doubleEnvironment(slurm));
    expectSuccess(result);
    expect(named(result.outcomes, "ok")).toHaveLength(8);
    for (const name of ["group/nccl", "group/paths"]) expect(result.lines[name]).toMatch(/\d× +[\d.]+× {2}ok$/);
    expect(result.lines["group/planned-ipc"]).toMatch(/multi-path plans.*No helper was used/);
    expect(result.stdout).not.toContain("nothing crossed");
    expect(result.page()).toMatch(/Passed: 8 paths on GPUs 0-3.*<td>group\/nccl<.*\d×.*<svg/s);
  });

  test("names the path that gives wrong data, and goes on", async () => {
    const env = doubleEnvironment({ DOUBLE_GPUS: "2", DOUBLE_WRONG_SUMS: "1" });
    const { status, stdout, lines, outcomes, page } = await check(["--only", "group/graph-nccl,group/graph-ipc"], env);
    expect([status, outcomes]).toEqual([1, { "group/graph-nccl": "FAILED", "group/graph-ipc": "ok" }]);
    expect(lines["group/graph-nccl"]).toContain("FAILED: Wrong data from all_reduce, first in 1020 B of float.");
    for (const text of [stdout, page()]) expect(text).toContain("FAILED (group/graph-nccl)");
  });

  test("verifies lists and sparse gradients between distinct GPUs", async () => {
    const go = (more) => check(["--only", "fused,sparse"], doubleEnvironment({ DOUBLE_GPUS: "3", ...more }));
    expect(named((await go()).outcomes, "ok")).toEqual(["group/fused", "ranks/fused", "ranks/sparse"]);
    const { status, lines } = await go({ DOUBLE_WRONG_SUMS: "1" });
    expect(status).toBe(1);
    expect(lines["group/fused"]).toMatch(/FAILED: Wrong data from a fused all-reduce, in \w+ array \d+: element/);
  });

  test("fails a link that delivers zeros, and skips only what needs a link that is absent", async () => {
    const env = doubleEnvironment({ DOUBLE_GPUS: "2", DOUBLE_DEAD_LINK: "0-1" });
    expect(await check(["--only", "links,group/ipc"], env)).toMatchObject({
      status: 1,
      outcomes: { links: "FAILED", "group/ipc": "FAILED" },
    });
    const absent = await check(["--only", "group/ipc"], doubleEnvironment({ DOUBLE_NO_PEERS: "1-3" }));
    expect(absent.lines["group/ipc"]).toContain("skipped: GPUs 1 and 3 have no peer access");
    expect([absent.status, /FAILED \(nothing ran\)/.test(absent.stdout)]).toEqual([1, true]);
  });

  test("ends a path that hangs and ignores SIGTERM, and goes on", async () => {
    const home = newFolder();
    mkdirSync(join(home, "bin"));
    const script = `#!/bin/sh\necho $$ > "$MPI_HOME/pid"\ntrap "" TERM\nexec sleep 100\n`;
    await run(["chmod", "+x", writeFile("bin/mpirun", script, home)]);
    const flags = ["--only", "mpi,ranks/graph-nccl", "--timeout", "3"];
    const { status, lines, outcomes } = await check(
      flags,
      doubleEnvironment({ ...oldNccl, DOUBLE_GPUS: "1", MPI_HOME: home }),
    );
    expect([status, outcomes]).toEqual([1, { "ranks/mpi": "FAILED", "ranks/graph-nccl": "skipped" }]);
    expect(lines["ranks/mpi"]).toContain("It missed its deadline");
    expect(isAlive(Number(readFileSync(join(home, "pid"), "utf8")))).toBe(false);
  });

  test("keeps earlier results, and refuses what it does not know", async () => {
    const [cwd, env] = [newFolder(), doubleEnvironment({ ...oldNccl, DOUBLE_GPUS: "1" })];
    for (let again = 0; again < 2; again++) await check(["--only", "baseline"], env, cwd);
    for (const [flags, message] of [
      [["--out", "bunccl-check"], /not empty/],
      [["--only", "rdma"], /"rdma".* group\/ipc/],
      [["--devices", "0,1"], /There is no GPU 1/],
    ])
      expectFailure(await check(flags, env, cwd), 1, message);
    expect(readdirSync(cwd).sort()).toEqual(["bunccl-check", "bunccl-check.0"]);
  });
});

full.needs("cuda", "check, on a real GPU", () => {
  test("passes", async () => {
    const result = await check(["--devices", "0"], ON_LOOPBACK);
    expectSuccess(result);
    expect(named(result.outcomes, "ok")).toEqual(expect.arrayContaining(ANYWHERE));
    expect(result.lines["group/ipc"]).toMatch(result.outcomes["group/baseline"] === "ok" ? /\d× {2}ok$/ : /ipc +ok$/);
    expect(result.page()).toContain("nothing crossed a link");
  });
});
