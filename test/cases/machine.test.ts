// What a job needs of its machine, and what it leaves there.
import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { cpuMask, cpusIn, homeCpuAmong } from "../../src/host/cpus";
import { doubleEnvironment } from "../support/double";
import { full, needs } from "../support/needs";
import {
  CLI,
  expectGone,
  expectSuccess,
  isRunning,
  newFolder,
  run,
  scriptOf,
  start,
  startJob,
} from "../support/processes";
import { readLines, stop, sumsUntilStopped } from "../support/running";

setDefaultTimeout(120_000);

needs("netns", "with a /dev/shm of its own", () => {
  test("of one page, four ranks all-reduce 256 MB and leave it empty", async () => {
    const script = scriptOf(async ({ rank }) => {
      using comm = await init();
      const x = inputOf("int32", 2 ** 26, rank);
      comm.allReduce(x);
      // The data repeats every 251 elements.
      const sum = int32Sum(251_000, 4);
      for (let at = 0; at < x.length; at += sum.length)
        assertSameBits(x.subarray(at, at + sum.length), sum.subarray(0, x.length - at));
    });
    const shell = 'mount -t tmpfs -o size=4k small /dev/shm && "$@" && ls -A /dev/shm';
    const cmd = ["unshare", "--mount", "sh", "-c", shell, "sh", ...CLI, "run", "-n", "4", script];
    expect(expectSuccess(await run(cmd))).toBe("");
  });
});

test.each(["SIGINT", "SIGTERM", "SIGKILL"])(
  "%s to the launcher ends ranks that are in a native call, and no other process",
  async (signal) => {
    await using bystander = start(["sleep", "100"]);
    const script = async () => {
      const { libc } = await import("../../ffi");
      (await init()).barrier();
      console.log(process.pid);
      for (;;) libc.raw.poll(null, 0, -1);
    };
    const job = startJob(2, script);
    const pids = (await readLines(job, 2)).map(Number);
    job.kill(signal);
    expect(await job.exited).not.toBe(0);
    await expectGone(pids);
    expect(isRunning(bystander.pid)).toBe(true);
  },
);

full.test("20 jobs whose ranks are all killed, some in init, leave nothing, and do not disturb another", async () => {
  await using neighbour = startJob(2, sumsUntilStopped, { stdin: "pipe" });
  await readLines(neighbour, 2);
  const folder = newFolder();
  const env = { HOME: folder, TMPDIR: folder, BUNCCL_CACHE: folder, BUN_RUNTIME_TRANSPILER_CACHE_PATH: "0" };
  const script = async ({ rank, isInInit }) => {
    // One rank waits in init for the other, which never comes.
    const opening = isInInit && rank === 1 ? undefined : init();
    const comm = isInInit ? await Bun.sleep(20) : await opening;
    const x = comm?.alloc("int32", 100_000);
    console.log(process.pid);
    for (;;) await (comm ? comm.async.allReduce(x) : Bun.sleep(1000));
  };
  for (let i = 0; i < 20; i++) {
    const job = startJob(2, script, { data: { isInInit: i % 2 === 0 }, env, cwd: folder });
    const pids = (await readLines(job, 2)).map(Number);
    // Memory without a name goes with the last process that maps it.
    const shared = pids.flatMap((pid) => readFileSync(`/proc/${pid}/maps`, "utf8").match(/ rw.s .*/g) ?? []);
    expect(shared.filter((line) => !/ \/memfd:bunccl:\w+ \(deleted\)$/.test(line))).toEqual([]);
    for (const pid of pids) process.kill(pid, "SIGSTOP");
    for (const pid of pids) process.kill(pid, "SIGKILL");
    expect(await job.exited).toBe(137);
    await expectGone(pids);
  }
  // Reports of where the ranks were are kept on purpose, up to a fixed number.
  expect(readdirSync(folder)).toEqual(["reports"]);
  await stop(neighbour);
});

const bench = async (flags, { prefix = [], env } = {}) =>
  expectSuccess(await run([...prefix, ...CLI, "bench", "all_reduce", ...flags.split(" ")], { env }));

full.needs("taskset", "four ranks on one core", () => {
  test("take turns, and the report shows their mask", async () => {
    const core = /Cpus_allowed_list:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1];
    // Waits that spun through their time slices would not get through this many calls in minutes.
    const output = await bench("--on host --ranks 4 -b 8 -e 8 -n 5000", { prefix: ["taskset", "-c", core] });
    expect(output).toContain(`# CPUs of each process: ${core}\n`);
    expect(output).toContain("# Out of bounds values : 0 OK");
  });
});

full.test.each([
  ["--hierarchy 2x2", 4, /composed. hierarchy: 2,2/],
  ["--topology dgx1-v100 --members 0,1,2 --helpers 3 --algorithm planned", 3, /trees? through GPU 3/],
])("bench %s keeps nccl-tests' formula, and names what ran", async (flags, members, name) => {
  const output = await bench(`--on host -b 1M -e 1M -n 2 ${flags}`);
  const [, , , , , , algbw, busbw] = /^ *\d+ +\d+ +float.*/m.exec(output)[0].trim().split(/ +/).map(Number);
  // Both are printed to two decimals.
  expect(Math.abs(busbw - (algbw * 2 * (members - 1)) / members)).toBeLessThan(0.02);
  expect(output).toMatch(name);
});

test("bench says that one rank gives no bus figure", async () => {
  expect(await bench("--on host --ranks 1 -b 1K -e 1K -n 1")).toContain("One rank moves no data between ranks");
});

needs("double", "bench on GPUs that were renumbered", () => {
  test("prints each rank's ordinal and bus id", async () => {
    const env = doubleEnvironment({ CUDA_VISIBLE_DEVICES: "3,1" });
    expect(await bench("-g 2 -b 1K -e 1K -n 1", { env })).toMatch(/device +0 \[.*13.*\].*\n.*device +1 \[.*11.*\]/);
  });
});

full.needs("two-cores", "on a full machine", () => {
  needs("taskset", "under taskset", () => {
    test("each rank has a CPU of its own, and stays free to use the other", async () => {
      const script = async ({ rank }) => {
        const { cpuMask, cpusIn, moveToCpu } = await import("../../src/host/cpus");
        using comm = await init();
        const cpus = cpusIn(cpuMask());
        moveToCpu((cpu) => cpu === cpus[1]);
        for (let i = 0; i < 200; i++) comm.barrier();
        assert.equal(comm.context.control.ring.shared.homeCpu, cpus[rank]);
        assert.deepEqual(cpusIn(cpuMask()), cpus);
      };
      const pinned = ["taskset", "-c", cpusIn(cpuMask()).slice(0, 2).join()];
      expectSuccess(await run([...pinned, ...CLI, "run", "-n", "2", scriptOf(script)]));
    });

    test("so does each that fills it from a container of its own, whatever runs on other kernels", () => {
      const cpus = cpusIn(cpuMask());
      const peers = cpus.flatMap(() => ["here", "elsewhere"]);
      expect(cpus.map((_, i) => homeCpuAmong(peers, 2 * i))).toEqual(cpus);
      expect(homeCpuAmong(peers.slice(2), 0)).toBe(-1);
    });
  });
});
