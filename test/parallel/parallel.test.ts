import { expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { full } from "../support/needs";
import { expectFailure, ROOT, run, writeFile } from "../support/processes";

setDefaultTimeout(120_000);

const fileOf = (body) =>
  writeFile(
    "x.test.ts",
    `import { describe, expect, test } from "bun:test";
     import { full, needs } from "${ROOT}/test/support/needs.ts";
     ${body}`,
  );
const inParallel = (...files) => run([process.execPath, join(import.meta.dir, "main.ts"), ...files]);

test("the parallel run takes each test of both tiers once, across shards", async () => {
  const { stdout, status } = await inParallel(
    fileOf(
      `describe("a (b)", () => full.test.each([...Array(10).keys()])("c* %d", () => {})); test.skip("d", () => {});`,
    ),
  );
  expect(stdout).toMatch(/cpu 2\/2[\s\S]*Passed in \d+ s: 10 pass, 1 skip, 0 fail, 0 not run\n$/);
  expect(status).toBe(0);
});

full.test(
  "the parallel run fails for a failed test, a crash and a file that does not load, and prints them last",
  async () => {
    const { stdout, status } = await inParallel(
      fileOf(`test("sum", () => expect(1 + 1).toBe(3)); test("other", () => {});`),
      fileOf(`test("dies", () => process.kill(process.pid, "SIGKILL"));`),
      fileOf(`throw new Error("cannot load");`),
    );
    const failures = stdout.slice(stdout.indexOf("===="));
    for (const text of ["Expected: 3", "(no result) dies", "error: cannot load"]) expect(failures).toContain(text);
    expect(failures).toMatch(/FAILED in \d+ s: 1 pass, 0 skip, 2 fail, 1 not run\n$/);
    expect(status).toBe(1);
  },
);

full.test("the quick tier says how to run what it skips, and fails for a need that is required", async () => {
  const file = fileOf(`full.test("a", () => {}); full.needs("samples", "b", () => test("c", () => {}));`);
  const quick = (BUNCCL_REQUIRE) =>
    run([process.execPath, "test", file], { env: { BUNCCL_TEST_FULL: "", BUNCCL_SAMPLES: "", BUNCCL_REQUIRE } });
  expect(await quick("")).toMatchObject({ status: 0, stderr: expect.stringContaining("a (needs BUNCCL_TEST_FULL=1)") });
  expectFailure(await quick("samples"), 1, "names samples");
});
