// Programs made by `bun build`. They run in a folder of their own, and the source that they came from is gone.
import { beforeAll, describe, expect, setDefaultTimeout, test } from "bun:test";
import { cpSync, readFileSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { needs, onGpus } from "./support/needs";
import { CLI, expectSuccess, freePort, newFolder, ROOT, run, sortedLines } from "./support/processes";
import { newFile, readTrace } from "./trace/support";

setDefaultTimeout(120_000);

/** Returns the path of the one file that is built. */
async function build(entry, flags) {
  const [source, folder] = [newFolder(), newFolder()];
  for (const part of ["package.json", "src", "ffi", "test/support/bundled.ts"])
    cpSync(join(ROOT, part), join(source, part), { recursive: true });
  symlinkSync(join(ROOT, "node_modules"), join(source, "node_modules"));
  const output = join(folder, flags.includes("--compile") ? "program" : "program.js");
  expectSuccess(await run([process.execPath, "build", ...flags, entry, "--outfile", output], { cwd: source }));
  rmSync(source, { recursive: true });
  return output;
}

const elsewhere = (cmd, env) => run(cmd, { cwd: newFolder(), env: { BUNCCL_CACHE: newFolder(), ...env } });
const linesOf = async (cmd, env) => sortedLines(expectSuccess(await elsewhere(cmd, env)));
const job = (size, ...words) => [...CLI, "run", "-n", String(size), ...words];

needs("full", "a program", () => {
  describe.each([
    ["bundled", ["--target", "bun"]],
    ["compiled and minified", ["--compile", "--minify"]],
  ])("that is %s", (_, flags) => {
    let program: string;
    let command: string[];
    beforeAll(async () => {
      program = await build("test/support/bundled.ts", flags);
      command = program.endsWith(".js") ? [process.execPath, program] : [program];
    });

    test("makes planned calls, and is traced", async () => {
      const file = newFile();
      const lines = await linesOf(job(3, "--trace", file, program, "host"));
      expect(lines).toEqual(["0: 6 6", "1: 6 6", "2: 6 6", "started", "started", "started"]);
      const ranks = readTrace(file).where({ name: "allReduce" });
      expect(ranks.map(({ rank }) => rank).sort()).toEqual([0, 0, 1, 1, 2, 2]);
    });

    test("hosts the rendezvous, and runs only once", async () => {
      const env = { WORLD_SIZE: "2", BUNCCL_RENDEZVOUS: `127.0.0.1:${freePort()}`, BUNCCL_TIMEOUT: "60000" };
      const ranks = await Promise.all(["0", "1"].map((RANK) => linesOf([...command, "host"], { ...env, RANK })));
      expect(ranks).toEqual([
        ["0: 3 3", "started"],
        ["1: 3 3", "started"],
      ]);
    });

    test("solves a plan's linear program, and draws it", async () => {
      const expected = await linesOf([process.execPath, join(ROOT, "test/support/bundled.ts"), "plan"]);
      expect(expected[0]).toMatch(/^\d+ GB\/s, drawn$/);
      expect(await linesOf([...command, "plan"])).toEqual(expected);
    });

    onGpus("uses GPUs", (gpus) => {
      test("between processes", async () => {
        const lines = await linesOf(job(2, program, "gpu"), gpus(2));
        expect(lines).toEqual(["0: 3 3", "1: 3 3", "started", "started"]);
      });

      test("in one process, and measures them", async () => {
        expect(await linesOf([...command, "group"], gpus(2))).toEqual(["measured", "started", "sums agree"]);
      });
    });
  });

  test("that is bunccl itself, compiled, starts its own ranks and has its own sweep", async () => {
    const bunccl = await build("src/cli/main.ts", ["--compile"]);
    const flags = "all_reduce --on host -b 64 -e 64 -n 2 -w 1".split(" ");
    const output = expectSuccess(await elsewhere([bunccl, "run", "-n", "2", "bench", ...flags]));
    expect(output.match(/Rank +\d+ /g)).toHaveLength(2);
    const sweep = ["sweep", "blink-gpu", "--list"];
    expect((await linesOf([bunccl, ...sweep])).length).toBe((await linesOf([...CLI, ...sweep])).length);
  });
});

test("only doctor's probe, which can do without, and spawn(), which says so, look for a file beside the source", () => {
  const sources = [...new Bun.Glob("{src,ffi}/**/*.ts").scanSync(ROOT)];
  const looks = (file) => /import\.meta\.(dir|url|path|resolve)|__dirname/.test(readFileSync(join(ROOT, file), "utf8"));
  expect(sources.filter(looks).sort()).toEqual(["src/comm/spawn/parent.ts", "src/measure/doctor/probes.ts"]);
});
