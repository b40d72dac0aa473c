import { expect, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { checkCreatable, createNew } from "../../src/core/new-file";
import { headOf } from "../../src/measure/results/records";
import { Tally } from "../../src/measure/results/tally";
import { resultsOf, runOf } from "../report/fixtures";
import { expectSuccess, newFolder, ROOT, run, writeFile } from "../support/processes";
import { assertFails } from "../support/reference";

test("a file stays whole when the disk takes only a part of a row", async () => {
  const path = join(newFolder(), "r.json");
  const script = writeFile(
    "fill.ts",
    `import { ResultsWriter } from "${ROOT}/src/measure/results/writer.ts";
    const writer = new ResultsWriter("${path}", "json", { version: 1 }, { errors: [] });
    try {
      for (;;) writer.add({ text: "x".repeat(700) }, { errors: [] });
    } catch ({ code }) {
      writer.finish({ errors: [code] });
    }`,
  );
  expectSuccess(await run(["bash", "-c", `trap "" XFSZ; ulimit -f 2; exec "$@"`, "-", process.execPath, script]));
  expect(JSON.parse(readFileSync(path, "utf8"))).toMatchObject({ results: [{}, {}], errors: ["unavailable"] });
});

test("a folder or a fifo is refused, and trying a name leaves nothing", () => {
  const folder = newFolder();
  Bun.spawnSync(["sh", "-c", "mkdir folder; mkfifo fifo"], { cwd: folder });
  for (const name of ["folder", "fifo"])
    assertFails(() => createNew(join(folder, name)), "usage", /not a regular file/);
  checkCreatable(join(folder, "new"));
  expect(readdirSync(folder).sort()).toEqual(["fifo", "folder"]);
});

test("the same names are secret in writing and in reading", async () => {
  const names = ["NCCL_FOO_PASS", "NCCL_PASSPHRASE", "NCCL_MYKEY", "NCCL_AUTH", "NCCL_CREDENTIALS"];
  using undo = new DisposableStack();
  for (const name of names) {
    process.env[name] = "hush";
    undo.defer(() => delete process.env[name]);
  }
  expect(headOf({ args: [], config: { devices: [] }, circumstances: { memory: "host" } }).env.join()).not.toContain(
    "hush",
  );
  const { bunccl, ...theirs } = resultsOf({ file: { env: [...names.map((name) => `${name}=hush`), "NCCL_A=KEY"] } });
  for (const file of [theirs, { ...theirs, bunccl }]) expect((await runOf(file)).env).toEqual(["NCCL_A=KEY"]);
});

test("a fast transport does not make up for one under the least bandwidth", () => {
  const tally = new Tally(10);
  for (const row of resultsOf({ speeds: { nccl: 400, staged: 1 } }).results) tally.add(row);
  const { bandwidth, okay } = tally.foot().average_bus_bandwidth;
  expect([bandwidth > 10, okay, tally.shortfalls().map(([name]) => name)]).toEqual([true, "false", ["staged"]]);
});
