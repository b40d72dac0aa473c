import { expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import {
  CLI,
  expectFailure,
  expectGone,
  expectSuccess,
  finish,
  isRunning,
  passJob,
  ROOT,
  run,
  runJob,
  scriptOf,
  start,
  startJob,
  writeFile,
} from "../support/processes";
import { readLines } from "../support/running";

setDefaultTimeout(120_000);

/** Reads the pid that each rank prints once it is ready. */
const readyPids = async (child, size) => (await readLines(child, size)).map(Number);

test("lines stay whole and in each rank's order, however they are written", async () => {
  const script = scriptOf(async ({ rank }) => {
    for (let line = 0; line < 60; line++) {
      const to = line % 2 ? Bun.stdout : Bun.stderr;
      const text = Buffer.from(`${rank} ${line} ${"é".repeat(line === 30 ? 200_000 : 500)}${line < 59 ? "\n" : ""}`);
      const cut = text.length - 102;
      await Bun.write(to, text.subarray(0, cut));
      await Bun.sleep(line % 3);
      await Bun.write(to, text.subarray(cut));
    }
  });
  const lines = expectSuccess(
    await run(["sh", "-c", '"$@" 2>&1 | (sleep 0.7; cat)', "sh", ...CLI, "run", "-n", "4", script]),
  ).split("\n");
  expect(lines.pop()).toBe("");
  expect(lines.filter((line) => !/^\d \d+ (é{500}|é{200000})$/.test(line))).toEqual([]);
  for (const rank of ["0", "1", "2", "3"]) {
    const numbers = lines.filter((line) => line[0] === rank).map((line) => Number(line.split(" ")[1]));
    expect(numbers.filter((n) => n % 2)).toEqual(Array.from({ length: 30 }, (_, i) => 2 * i + 1));
    expect(numbers).toHaveLength(60);
  }
});

test("arguments pass as they are, and only rank 0 reads standard input", async () => {
  const script = writeFile("a b.ts", "console.log(JSON.stringify([process.argv.slice(2), await Bun.stdin.text()]))");
  const args = ["-n", "3", "--help", "$HOME; x", "", "--"];
  const output = expectSuccess(await run([...CLI, "run", "-n", "2", script, ...args], { stdin: Buffer.from("typed") }));
  expect(output.trim().split("\n").sort()).toEqual([JSON.stringify([args, ""]), JSON.stringify([args, "typed"])]);
});

full.test("the status is the first failure's, and a rank that lingers is ended", async () => {
  const { status, stderr } = await runJob(3, async ({ rank }) => {
    process.on("SIGTERM", () => {});
    (await init()).barrier();
    await Bun.sleep([60_000, 0, 500][rank]);
    process.exit(10 + rank);
  });
  expect(status).toBe(11);
  expect(stderr.trimEnd().split("\n")).toEqual([
    "bunccl run: rank 1 exited with status 11",
    "bunccl run: rank 2 exited with status 12",
    "bunccl run: the first failure was that rank 1 exited with status 11",
  ]);
});

test("a survivor that exits before the rank that it lost is not the first failure", async () => {
  const { status } = await runJob(2, async ({ rank }) => {
    const comm = await init();
    if (rank === 0) comm.barrier();
    comm.close();
    await Bun.sleep(500);
    process.exit(42);
  });
  expect(status).toBe(42);
});

test.each(["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2"])("%s reaches every rank", async (signal) => {
  const job = startJob(
    2,
    async ({ signal }) => {
      process.on(signal, () => {
        console.error(`got ${signal}`);
        process.exit(0);
      });
      console.log(process.pid);
      await Bun.sleep(60_000);
    },
    { data: { signal } },
  );
  await readyPids(job, 2);
  job.kill(signal);
  expect([await job.stderr.text(), await job.exited]).toEqual([`got ${signal}\n`.repeat(2), 0]);
});

async function savesOnce({ signal }) {
  process.once(signal, async () => {
    await Bun.sleep(signal === "SIGTERM" ? 4500 : 300);
    console.error("saved");
    process.exit(0);
  });
  console.log(process.pid);
  await Bun.sleep(60_000);
}

full.test("after a signal from outside, ranks have time to save, and are not signalled again", async () => {
  const job = startJob(2, savesOnce, { data: { signal: "SIGTERM" } });
  await readyPids(job, 2);
  job.kill("SIGTERM");
  expect([await job.stderr.text(), await job.exited]).toEqual(["saved\nsaved\n", 0]);
});

test("Ctrl-C in a terminal reaches each rank once", async () => {
  let [output, isSent] = ["", false];
  const data = (terminal, bytes) => {
    output += Buffer.from(bytes);
    if (isSent || output.split("\n").length <= 3) return;
    isSent = true;
    terminal.write("\x03");
  };
  const cmd = [...CLI, "run", "-n", "3", scriptOf(savesOnce, { signal: "SIGINT" })];
  const job = Bun.spawn({ cmd, terminal: { data }, timeout: 100_000, killSignal: "SIGKILL" });
  expect(await job.exited).toBe(0);
  job.terminal.close();
});

test.each([
  ["SIGTERM", 143],
  ["SIGKILL", 137],
])("no rank outlives a launcher that gets %s", async (signal, status) => {
  const job = startJob(3, async ({ rank }) => {
    const comm = await init();
    console.log(process.pid);
    if (rank === 0) Bun.sleepSync(60_000);
    comm.barrier();
  });
  const pids = await readyPids(job, 3);
  job.kill(signal);
  expect(await job.exited).toBe(status);
  await expectGone(pids);
});

full.test("the job ends when nobody reads its output", async () => {
  const script = writeFile("chatty.ts", "for (;;) console.log('more');");
  expect((await finish(start(["sh", "-c", '"$@" | head -n 1', "sh", ...CLI, "run", "-n", "2", script]))).stdout).toBe(
    "more\n",
  );
});

test("a stray child that holds a rank's output open does not hold up the launcher", async () => {
  const output = await passJob(1, async () => {
    const stray = Bun.spawn(["sleep", "200"], { stdout: "inherit" });
    stray.unref();
    console.log(stray.pid);
  });
  expect(isRunning(Number(output))).toBe(true);
  process.kill(Number(output));
});

test.each([
  [["-n", "0", "x.ts"], /whole number from 1 to 512/],
  [["-n", "2.5", "x.ts"], /whole number/],
  [["-n", "100000", "x.ts"], /from 1 to 512/],
  [["-n", "1", "--nodes", "2", "package.json"], /--nodes needs --node-rank and --rendezvous/],
  [["-n", "1", "--nodes", "2", "--node-rank", "2", "package.json"], /must be below --nodes/],
  [["x.ts"], /required option '-n/],
  [["-n", "2", "missing.ts"], /There is no file "missing.ts"/],
])("run %j is refused", async (args, message) => {
  expectFailure(await run([...CLI, "run", ...args], { cwd: ROOT }), 1, message);
});
