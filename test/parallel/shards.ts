// Cuts the suite into shards: some tests of one file, which one process runs.
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { newFolder, ROOT, run } from "../support/processes";

export const WITHOUT_GPU = { CUDA_VISIBLE_DEVICES: "" };
/** In the title of a test that reads the GPU's free memory, which every other process on that GPU changes. */
const ALONE = "alone on the GPU";
const SHARD_SECONDS = 25;
/** What a test is taken to cost until its file has been timed. */
const GUESSED_SECONDS = { cpu: 3, gpu: 6, alone: 10 };

function* testsOf({ testsuite = [], testcase = [] }, titles) {
  for (const each of [testcase].flat()) {
    const status = "failure" in each ? "fail" : "skipped" in each ? "skip" : "pass";
    yield { file: each["@file"], name: [...titles.slice(1), each["@name"]].join(" "), status };
  }
  for (const suite of [testsuite].flat()) yield* testsOf(suite, [...titles, suite["@name"]]);
}

/** Runs the tests whose names match. `tests` has all those of the files, with the others as skipped. */
export async function bunTest(paths, pattern, options) {
  const report = join(newFolder(), "junit.xml");
  const flags = ["--only-failures", "--pass-with-no-tests", "--reporter=junit", `--reporter-outfile=${report}`];
  const command = [process.execPath, "test", ...flags, "-t", pattern, ...paths];
  const { stdout, stderr, status } = await run(command, { cwd: ROOT, timeout: 900_000, ...options });
  const tests = existsSync(report) ? [...testsOf(Bun.XML.parse(readFileSync(report, "utf8")).testsuites, [])] : [];
  const output = (stdout + stderr).replace(/^\(skip\) .*\n/gm, "");
  return { tests, status, output };
}

/**
 * Returns the shards, longest first. A shard's `kind` is "cpu", "gpu" or "alone". `timings` has the seconds that each
 * `key` took before. Bun lists a file that does not load as one failed test.
 */
export async function findShards(paths, timings) {
  const list = (env) => bunTest(paths, "(?!)", { env });
  const [all, withoutGpu] = await Promise.all([list({}), list(WITHOUT_GPU)]);
  if (all.tests.length === 0) throw new Error(`No test was found:\n${all.output}`);
  // `needs` renames what it skips, so the tests of a real GPU are those whose names change when it is hidden.
  const onCpu = new Set(withoutGpu.tests.map(({ file, name }) => `${file} ${name}`));
  const kindOf = ({ file, name }) => (onCpu.has(`${file} ${name}`) ? "cpu" : name.includes(ALONE) ? "alone" : "gpu");

  const shards = [...Map.groupBy(all.tests, (test) => `${test.file} ${kindOf(test)}`)].flatMap(([key, tests]) => {
    const [{ file }, kind] = [tests[0], kindOf(tests[0])];
    const names = [...new Set(tests.map(({ name }) => name))];
    const seconds = timings[key] ?? names.length * GUESSED_SECONDS[kind];
    const count = kind === "alone" ? 1 : Math.min(names.length, Math.ceil(seconds / SHARD_SECONDS) || 1);
    // Slow tests tend to be neighbours, so they are dealt out in turn.
    return Array.from({ length: count }, (_, index) => ({
      key,
      file,
      kind,
      title: count > 1 ? `${key} ${index + 1}/${count}` : key,
      names: names.filter((_, i) => i % count === index),
      expected: seconds / count,
    }));
  });
  return shards.sort((a, b) => b.expected - a.expected);
}
