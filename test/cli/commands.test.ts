// What `bunccl run` can start, and that none of it outlives the launcher.
import { expect, setDefaultTimeout, test } from "bun:test";
import { chmodSync } from "node:fs";
import { join } from "node:path";
import { needs } from "../support/needs";
import {
  CLI,
  expectFailure,
  expectGone,
  expectSuccess,
  isRunning,
  newFolder,
  ROOT,
  run,
  scriptOf,
  sortedLines,
  start,
  writeFile,
} from "../support/processes";
import { readLines } from "../support/running";

setDefaultTimeout(120_000);

const RUN = [...CLI, "run", "-n", "2"];
const linesOf = async (words, options) => sortedLines(expectSuccess(await run([...RUN, ...words], options)));

function shellScript(text) {
  const path = writeFile("wrapper", `#!/bin/sh\n${text}\n`);
  chmodSync(path, 0o755);
  return path;
}

const testFile = (sum) =>
  writeFile(
    "sum.test.ts",
    `import { expect, test } from "bun:test";
    import { init } from "${ROOT}/src/index.ts";
    const comm = await init();
    test("sum", () => {
      const x = Int32Array.of(comm.rank + 1);
      comm.allReduce(x);
      expect(x[0]).toBe(comm.rank === 0 ? 3 : ${sum});
    });`,
  );

test("a program on the PATH is started for each rank", async () => {
  expect(await linesOf(["printenv", "BUNCCL_RANK"])).toEqual(["0", "1"]);
});

needs("full", "bunccl run", () => {
  test.each([[[]], [["--"]], [["bun"]]])("passes Bun its flags, after %j", async (before) => {
    const script = writeFile("flags.ts", "console.log(ANSWER, process.execArgv[0], ...process.argv.slice(2))");
    const lines = await linesOf([...before, "--smol", "--define", "ANSWER:42", script, "-n", "--smol"]);
    expect(lines).toEqual(Array(2).fill("42 --smol -n --smol"));
  });

  test.each([[["bun", "test"]], [["test"]]])("runs %j on every rank, and fails if one does", async (words) => {
    const [passed, failed] = await Promise.all(
      [3, 4].map((sum) => run([...RUN, ...words, testFile(sum)], { cwd: newFolder() })),
    );
    expect([passed.status, passed.stderr.match(/^ 1 pass$/gm).length]).toEqual([0, 2]);
    expect(failed.stderr).toContain("bunccl run: rank 1 exited with status 1");
    expect(failed.status).toBe(1);
  });

  test.each([[["bunccl", "bench"]], [["bench"]]])("runs %j as one job", async (words) => {
    const flags = "all_reduce --on host -b 64 -e 64 -n 2 -w 1".split(" ");
    const output = expectSuccess(await run([...CLI, "run", "-n", "3", ...words, ...flags], { cwd: newFolder() }));
    expect(output.match(/Rank +\d+ /g)).toHaveLength(3);
  });

  test("runs doctor as one job", async () => {
    const { stdout } = await run([...RUN, "bunccl", "doctor", "--json", "--on", "host"], { cwd: newFolder() });
    expect(JSON.parse(stdout).labels).toEqual(["rank 0", "rank 1"]);
  });

  const waits = async ({ rank }) => {
    const comm = await init();
    console.log(process.pid);
    if (rank === 0) Bun.sleepSync(60_000);
    comm.barrier();
  };
  test.each([
    ["a program that knows nothing of bunccl", () => ["sh", "-c", "exec 3>&- 9>&-; echo $$; exec sleep 60"]],
    [
      "a script two shells down",
      () => [shellScript(`sh -c '"$@"; true' sh "$@"; true`), process.execPath, scriptOf(waits)],
    ],
  ])("leaves behind no rank of %s when it is killed", async (_, words) => {
    const job = start([...RUN, ...words()]);
    const pids = (await readLines(job, 2)).map(Number);
    expect(pids.filter(isRunning)).toHaveLength(2);
    job.kill("SIGKILL");
    await expectGone(pids);
  });

  test("survives a logout under nohup, and so do its ranks", async () => {
    const script = scriptOf(async ({ rank }) => {
      using comm = await init();
      console.log(process.pid);
      if (rank === 0) await Bun.stdin.text();
      console.error(comm.allGatherValues(rank).join());
    });
    const job = start(["nohup", ...RUN, script], { stdin: "pipe", detached: true });
    await readLines(job, 2);
    process.kill(-job.pid, "SIGHUP");
    await job.stdin.end();
    expect([await job.stderr.text(), await job.exited]).toEqual(["0,1\n0,1\n", 0]);
  });

  test("names the limit on open files", async () => {
    const command = [...CLI, "run", "-n", "128", "sleep", "60"];
    expectFailure(
      await run(["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", ...command]),
      1,
      /^bunccl run: Cannot start rank \d+: 128 ranks need about \d+ open files.*ulimit -n`.\n$/,
    );
  });

  test.each([
    [() => ["--keep-goin", "x.ts"], /"--keep-goin" is not a flag of Bun's/],
    [() => ["--smol", "--keep-going", "x.ts"], /"--keep-going" is not a flag of Bun's/],
    [() => ["--smol"], /A script must follow/],
    [() => [writeFile("program", "\x7fELF")], /is not executable/],
    [() => [join(shellScript(""), "below")], /There is no file/],
  ])("refuses a command that cannot work (%#)", async (words, message) => {
    expectFailure(await run([...RUN, ...words()]), 1, message);
  });
});
