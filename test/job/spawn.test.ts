// Jobs that a script starts by itself.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { BuncclError, spawn } from "bunccl";
import { full, needs } from "../support/needs";
import {
  expectGone,
  expectSuccess,
  isRunning,
  moduleOf,
  newFolder,
  passAlone,
  passJob,
  ROOT,
  run,
  scriptOf,
  start,
  writeFile,
} from "../support/processes";
import { assertSameBits, int32Sum } from "../support/reference";

setDefaultTimeout(120_000);

const SUMS = moduleOf((comm, { memory = "host", length }) => {
  const { from, poisoned, read } = arraysOf(comm, memory);
  const out = poisoned(length);
  comm.allReduce(from(comm.rank, length), { out });
  setInterval(() => {}, 1000);
  return { rank: comm.rank, pid: process.pid, sum: read(out), transports: comm.transports };
});

/** Rank 1 goes wrong, and the others fail in turn because they have lost it. */
const FAILS = moduleOf(async (comm, how) => {
  const ways = {
    throw: () => {
      throw Object.assign(new RangeError("too far", { cause: new Error("a cliff") }), { code: "FAR", retry() {} });
    },
    close: () => {
      using _ = comm;
      comm.broadcast(new Int32Array(1), { root: 9 });
    },
    several: () => {
      using _ = { [Symbol.dispose]: () => assert.fail("in cleanup") };
      throw new AggregateError([Object.assign(new RangeError("too far"), { code: "FAR" }), 7]);
    },
    timer: () => new Promise(() => setTimeout(() => assert.fail("in a timer"))),
    exit: () => process.exit(0),
    never: () => new Promise(() => {}),
    kill: killSelf,
  };
  if (comm.rank === 1) await ways[how]();
  comm.barrier();
});

const failureOf = (promise) =>
  promise.then(
    () => expect.unreachable(),
    (error) => error,
  );

describe.each([false, true])("with threads: %p", (threads) => {
  const failing = (data) => failureOf(spawn(FAILS, { ranks: 3, threads, data }));

  test("results come in rank order, though the ranks leave timers behind", async () => {
    const results = await spawn(Bun.pathToFileURL(SUMS), { ranks: 3, threads, data: { length: 70_001 } });
    expect(results.map(({ rank }) => rank)).toEqual([0, 1, 2]);
    for (const { sum } of results) assertSameBits(sum, int32Sum(70_001, 3));
    const pids = [...new Set(results.map(({ pid }) => pid))];
    expect(threads ? pids : pids.map(isRunning)).toEqual(threads ? [process.pid] : [false, false, false]);
  });

  test("it rejects with what the first rank threw, and not with the others' loss of it", async () => {
    const error = await failing("throw");
    expect(error).toBeInstanceOf(RangeError);
    expect(error).toMatchObject({ message: "too far", code: "FAR", rank: 1, cause: { message: "a cliff" } });
    expect(error.stack).toContain(FAILS);
  });

  full.test("so it does if that rank closes first, or throws in a timer", async () => {
    const error = await failing("close");
    expect(error).toBeInstanceOf(BuncclError);
    expect(error).toMatchObject({ code: "usage", rank: 1 });
    expect(await failing("timer")).toMatchObject({ message: "in a timer", rank: 1 });
  });

  full.test("an error keeps those that it holds", async () => {
    const { name, error, suppressed } = await failing("several");
    expect([name, error.message, suppressed.name]).toEqual(["SuppressedError", "in cleanup", "AggregateError"]);
    expect(suppressed.errors).toMatchObject([{ message: "too far", code: "FAR" }, 7]);
  });

  full.test("a rank that ends with no result is named", async () => {
    for (const how of ["exit", "never", ...(threads ? [] : ["kill"])]) {
      const end = how === "kill" ? "was killed by SIGKILL" : "exited with status 0";
      const message = `Rank 1 ${end} before its function had returned.`;
      expect(await failing(how)).toMatchObject({ code: "peer-lost", ranks: [1], message });
    }
  });

  full.test("a rank that never ends is ended after a failure, here a timeout", async () => {
    const stuck = moduleOf((comm) => {
      while (comm.rank === 1);
      comm.barrier();
    });
    const error = await failureOf(spawn(stuck, { ranks: 2, threads, timeout: 3000 }));
    expect(error).toMatchObject({ code: "timeout", ranks: [1], rank: 0 });
  });

  full.test("a module that cannot serve says why", async () => {
    const why = async (text, data) =>
      (await failureOf(spawn(writeFile("rank.ts", text), { ranks: 2, threads, data }))).message;
    expect(await why("export const main = () => 1;")).toMatch(/must export a function by default/);
    expect(await why('import "./absent";')).toMatch(/Cannot find module.*absent/);
    expect(await why("export default () => () => 1;")).toMatch(/returned cannot be cloned/);
    expect(await why("export default () => 1;", { f() {} })).toMatch(/data cannot be cloned/);
    const endless = `import { spawn } from "${ROOT}/src/index.ts"; await spawn(import.meta.url, { ranks: 2 });`;
    expect(await why(endless)).toMatch(/under if \(import.meta.main\)/);
  });

  full.test("every collective is right", async () => {
    const sweeps = moduleOf(async (comm) => {
      await sweepCommunicator(comm, "host", { lengths: [1, 8193] });
      return comm.size;
    });
    expect(await spawn(sweeps, { ranks: 2, threads })).toEqual([2, 2]);
  });

  full.test("jobs run at once, also inside the ranks of another job", async () => {
    const nested = async ({ module, threads }) => {
      using comm = await init();
      const sizes = [1 + comm.rank, 3];
      const jobs = await Promise.all(sizes.map((ranks) => spawn(module, { ranks, threads, data: { length: 5 } })));
      for (const [i, results] of jobs.entries()) assertSameBits(results[0].sum, int32Sum(5, sizes[i]));
      comm.barrier();
    };
    await passJob(2, nested, { data: { module: SUMS, threads } });
  });

  full.test("it leaves no descriptor open", async () => {
    const counts = [];
    for (let i = 0; i < 6; i++) {
      await (i % 2 ? failing("throw") : spawn(SUMS, { ranks: 2, threads, data: { length: 1 } }));
      counts.push(readdirSync("/proc/self/fd").length);
    }
    expect(Math.min(counts[4], counts[5])).toBeLessThanOrEqual(counts[1]);
  });

  full.onGpus("ranks that share a GPU", (gpus) => {
    test("sum on it by default", async () => {
      const parent = async ({ module, threads }) => {
        const results = await spawn(module, { ranks: 3, threads, data: { memory: "gpu", length: 300_001 } });
        for (const { sum } of results) assertSameBits(sum, int32Sum(300_001, 3));
        console.log(results[0].transports.gpu);
      };
      expect(await passAlone(parent, { data: { module: SUMS, threads }, env: gpus(1) })).toBe("ipc\n");
    });
  });
});

const leavesNothing = (transport) =>
  full.test(`threads over ${transport} leave no descriptor or staging behind, also when they fail`, async () => {
    const module = moduleOf((comm, fails) => {
      do comm.allReduce(new Int32Array(1e6).fill(comm.rank));
      while (fails && comm.rank > 0);
      if (fails) throw new Error("planned");
    });
    const parent = async ({ module, transport }) => {
      const held = [];
      for (let i = 0; i < 12; i++) {
        const job = spawn(module, { ranks: 4, threads: true, transport, data: i % 2 });
        await (i % 2 ? assert.rejects(job, /planned/) : job);
        const kib = /RssShmem:\s*(\d+)/.exec(await Bun.file("/proc/self/status").text())[1];
        held.push([Number(kib), require("node:fs").readdirSync("/proc/self/fd").length]);
      }
      assert.ok(held[11][0] < held[1][0] + 8192 && held[11][1] < held[1][1] + 20, held.join(" "));
    };
    await passAlone(parent, { data: { module, transport } });
  });
leavesNothing("shm");
needs("ucx", "with UCX", () => leavesNothing("ucx"));

test("threads share a SharedArrayBuffer", async () => {
  const data = new Int32Array(new SharedArrayBuffer(8));
  await spawn(
    moduleOf((comm, shared) => Atomics.store(shared, comm.rank, 10 + comm.rank)),
    { ranks: 2, threads: true, data },
  );
  expect([...data]).toEqual([10, 11]);
});

test.each([
  [SUMS, undefined, /ranks must be a whole number from 1 to 512, but got undefined/],
  [SUMS, { ranks: 513 }, /from 1 to 512/],
  [SUMS, { ranks: 2, thread: true }, /Unknown option "thread"/],
  [SUMS, { ranks: 2, threads: 4 }, /threads must be one of: true, false/],
  [SUMS, { ranks: 2, transport: "tcp" }, /transport must be one of/],
  [SUMS, { ranks: 2, device: {} }, /device must be a whole number/],
  ["absent.ts", { ranks: 2 }, /there is no module \/.*absent.ts/],
  [() => 1, { ranks: 2 }, /path or file URL, but got a function/],
])("bad arguments start nothing: %#", async (module, options, message) => {
  expect(await failureOf(spawn(module, options))).toMatchObject({
    code: "usage",
    message: expect.stringMatching(message),
  });
});

full.test.each(["returns", "throws"])("all of a rank's output reaches a slow pipe when it %s", async (how) => {
  const module = moduleOf((_, how) => {
    setInterval(() => {}, 1000);
    for (const stream of [process.stdout, process.stderr]) stream.write("x".repeat(1e6));
    if (how === "throws") throw new Error("on purpose");
  });
  const script = scriptOf(({ module, how }) => spawn(module, { ranks: 1, data: how }).catch(() => {}), { module, how });
  const counted = await run(["sh", "-c", '"$@" 2>&1 | { sleep 0.5; wc -c; }', "sh", process.execPath, script]);
  expect(Number(expectSuccess(counted))).toBe(2e6);
});

full.test("no rank outlives a script that is killed", async () => {
  const module = moduleOf((comm) => {
    const pids = comm.allGatherValues(process.pid);
    if (comm.rank === 0) console.log(JSON.stringify(pids));
    for (;;);
  });
  const parent = start([process.execPath, scriptOf(({ module }) => spawn(module, { ranks: 2 }), { module })]);
  const pids = JSON.parse(Buffer.from((await parent.stdout.getReader().read()).value).toString());
  expect(pids.map(isRunning)).toEqual([true, true]);
  parent.kill("SIGKILL");
  await expectGone(pids);
});

full.test("a bundle that holds bunccl says what to do", async () => {
  const script = scriptOf(({ module }) => spawn(module, { ranks: 2 }).catch(({ message }) => console.log(message)), {
    module: SUMS,
  });
  const bundle = join(newFolder(), "bundle.js");
  expectSuccess(await run([process.execPath, "build", "--target=bun", script, "--outfile", bundle]));
  expect(expectSuccess(await run([process.execPath, bundle]))).toContain("--external bunccl");
});
