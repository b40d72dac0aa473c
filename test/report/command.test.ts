import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { CLI, expectSuccess, newFolder, ROOT, run, writeFile } from "../support/processes";
import { HOSTILE, logOf, matrixOf, resultsOf } from "./fixtures";

setDefaultTimeout(120_000);

const JSON_TEXT = JSON.stringify(resultsOf());

/** A folder with these files, and the command to run in it. */
function project(files) {
  const cwd = newFolder();
  for (const [name, text] of Object.entries(files)) writeFile(name, text, cwd);
  return {
    report: (args, options) => run([...CLI, "report", ...args], { cwd, ...options }),
    read: (name) => readFileSync(join(cwd, name), "utf8"),
    list: (name = "") => readdirSync(join(cwd, name)).sort(),
  };
}

test("reads standard input, and exits 7 for a regression with the page written", async () => {
  const { report, read } = project({ "base.json": JSON_TEXT });
  const options = { stdin: Buffer.from(logOf({ speed: 80 })) };
  const { status, stdout } = await report(["-", "--baseline", "base.json"], options);
  expect(status).toBe(7);
  expect(stdout).toContain("Standard input: all_reduce, 4 ranks, 3 rows up to 64 MiB, peak busbw 117.2 GB/s");
  expect(stdout).toContain("2 regressions beyond 10%");
  expect(read("report.html")).toContain("Failed against the baseline");
  expectSuccess(await report(["-", "--baseline", "base.json", "--threshold", "30%"], options));
  expect(read("report.html")).toContain("Passed against the baseline");
});

test("--svg alone writes only charts, and a file's name cannot steer the terminal", async () => {
  const name = `${HOSTILE}\x1b[2J.log`;
  const files = { [name]: logOf({ named: false, pattern: "gather" }), "d.json": JSON.stringify(matrixOf(["a", "b"])) };
  const { report, list } = project(files);
  const result = await report([".", "--svg", "out/charts", "--pattern", "scatter"]);
  expect(expectSuccess(result)).toContain(`${HOSTILE} [2J.log: scatter`);
  expect(result.stderr).toBe("note: Wrote 4 SVG files in out/charts.\n");
  expect(list()).toEqual([name, "d.json", "out"]);
  expect(list("out/charts").join()).toBe(
    "pairs-bandwidth.svg,pairs-latency.svg,scatter-bandwidth.svg,scatter-latency.svg",
  );
});

test.each([
  [["a.json", "-o", "a.json"], '-o would overwrite "a.json"'],
  [["a.json", "-o", "mine.html"], '-o would overwrite "mine.html"'],
  [["a.json", "-o", "new.json"], "must end in .html"],
  [["a.json", "--svg", "."], '--svg would overwrite "all_reduce-latency.svg"'],
  [["a.json", "--baseline", "other.log"], "nothing was compared"],
  [["a.json", "--threshold", "5"], "needs a --baseline"],
  [["-", "--baseline", "-"], "cannot hold both"],
  [["gone\x1b[2J"], "gone [2J cannot be read"],
])("%j is refused, and nothing is written", async (args, message) => {
  const files = {
    "a.json": JSON_TEXT,
    "all_reduce-latency.svg": JSON_TEXT,
    "mine.html": "<!doctype html><p>Mine",
    "other.log": logOf({ pattern: "reduce" }),
  };
  const { report, read, list } = project(files);
  const { status, stderr } = await report(args);
  expect([status, stderr]).toEqual([1, expect.stringContaining(message)]);
  expect(stderr).not.toContain("\x1b[2J");
  expect(Object.fromEntries(list().map((name) => [name, read(name)]))).toEqual(files);
});

test("importing the report's code loads no package", async () => {
  const script = `await import("${ROOT}/src/measure/report");
    console.log(JSON.stringify(Object.keys(require.cache).filter((file) => file.includes("/node_modules/"))));`;
  expect(expectSuccess(await run([process.execPath, "-e", script]))).toBe("[]\n");
});
