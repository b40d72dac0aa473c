import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import { passJob, runJob } from "../support/processes";

setDefaultTimeout(120_000);

const reports = (stdout) =>
  stdout
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));

describe("ranks that disagree", () => {
  test.each([
    [
      "length",
      "allReduce(new Float32Array(100))",
      "allReduce(new Float32Array(200))",
      "allReduce(200 × float32, op sum)",
    ],
    ["path", "allReduce(new Float32Array(1e6))", "allReduce(new Float32Array(2))", "allReduce(2 × float32, op sum)"],
    ["emptiness", "allReduce(new Int8Array(1))", "allReduce(new Int8Array(0))", "allReduce(0 × int8, op sum)"],
    ["type", "allReduce(new Float32Array(9))", "allReduce(new Int32Array(9))", "allReduce(9 × int32, op sum)"],
    [
      "operator",
      "allReduce(new Int8Array(9))",
      "allReduce(new Int8Array(9), { op: 'max' })",
      "allReduce(9 × int8, op max)",
    ],
    ["root", "broadcast(new Int8Array(9))", "broadcast(new Int8Array(9), { root: 2 })", "broadcast(9 × int8, root 2)"],
    ["collective", "broadcast(new Int8Array(1e7))", "barrier()", "barrier()"],
    [
      "block",
      "allGather(new Int8Array(2), new Int8Array(6))",
      "allGather(new Int8Array(1), new Int8Array(3))",
      "allGather(blocks of 1 × int8)",
    ],
    [
      "counts",
      "reduceScatter(new Int8Array(4), new Int8Array(1), { counts: [1, 1, 2] })",
      "reduceScatter(new Int8Array(4), new Int8Array(2), { counts: [2, 0, 2] })",
      "reduceScatter(uneven blocks of int8 whose counts hash to",
    ],
    ["kind of call", "allGatherValues(1)", "split(0)", "split()"],
    ["allocation", "alloc('int8', 5)", "alloc('int8', 6)", "alloc(6 × int8)"],
  ])("on the %s all get the same mismatch", async (_, usual, odd, described) => {
    const output = await passJob(
      3,
      async ({ rank, usual, odd }) => {
        using comm = await init();
        comm.barrier();
        const call = new Function("comm", `comm.${rank === 2 ? odd : usual}`);
        const attempt = () => {
          call(comm);
          // Only a rank that agrees with its source may hear of it one call late.
          if (usual.startsWith("broadcast")) comm.barrier();
        };
        const { message, ranks } = assertFails(attempt, "mismatch", /call 2: ranks 0, 1 called/);
        assertFails(() => comm.barrier(), "mismatch", /call 2/);
        console.log(JSON.stringify({ message, ranks }));
      },
      { data: { usual, odd } },
    );
    const [first, ...rest] = reports(output);
    expect(first).toEqual({ message: expect.stringContaining(`rank 2 called ${described}`), ranks: [2] });
    expect(rest).toEqual([first, first]);
  });

  test("and are both roots hear of it when they close", async () => {
    const { status, stderr } = await runJob(2, async () => {
      using comm = await init();
      comm.broadcast(new Int8Array(4), { root: comm.rank });
    });
    expect(status).toBe(1);
    expect(stderr).toContain("rank 1 called broadcast(4 × int8, root 1)");
  });
});

describe("a rank that is lost", () => {
  test.each([
    ["is killed before init", "init", "process.kill(process.pid, 'SIGKILL')", 137, /killed by SIGKILL.*init/],
    ["exits before init", "init", "process.exit(0)", 0, /exited with status 0.*init/],
    ["is killed", "call", "process.kill(process.pid, 'SIGKILL')", 137, /(died|killed).*call 2, allReduce/],
    ["exits early", "call", "process.exit(0)", 0, /exited.*call 2, allReduce/],
    ["throws", "call", "throw new Error('on purpose')", 1, /closed its communicator.*call 2, allReduce/],
  ])("because it %s is named by every survivor", async (_, when, how, wantedStatus, message) => {
    const { status, stdout } = await runJob(
      3,
      async ({ rank, when, how }) => {
        const leaveAt = (point) => rank === 1 && when === point && new Function(how)();
        try {
          leaveAt("init");
          using comm = await init();
          comm.barrier();
          leaveAt("call");
          comm.allReduce(new Float32Array(1e6));
        } catch (error) {
          if (rank === 1) throw error;
          console.log(JSON.stringify({ code: error.code, ranks: error.ranks, message: error.message }));
        }
      },
      { data: { when, how } },
    );
    const [first, ...rest] = reports(stdout);
    expect(first).toEqual({ code: "peer-lost", ranks: [1], message: expect.stringMatching(message) });
    expect(rest).toEqual([first]);
    expect(status).toBe(wantedStatus);
  });

  test("in the middle of a stream of calls is named, and its status is the job's", async () => {
    const { status, stderr } = await runJob(4, async ({ rank }) => {
      using comm = await init();
      const x = comm.alloc("float32", 1e6);
      if (rank === 2) killSelfIn(0.2);
      for (;;) comm.allReduce(x);
    });
    expect(stderr.match(/BuncclError: Lost rank \d/g)).toEqual(Array(3).fill("BuncclError: Lost rank 2"));
    expect(stderr).toEndWith("bunccl run: the first failure was that rank 2 was killed by SIGKILL\n");
    expect(status).toBe(137);
  });

  full.test("is noticed while an earlier rank is only slow, and with the launcher stopped", async () => {
    const { stdout } = await runJob(3, async ({ rank }) => {
      using comm = await init();
      if (rank === 2) {
        process.kill(process.ppid, "SIGSTOP");
        killSelf();
      }
      if (rank === 1) await Bun.sleep(60_000);
      try {
        console.log(assertFails(() => comm.barrier(), "peer-lost", /died or exited/).ranks[0]);
      } finally {
        process.kill(process.ppid, "SIGCONT");
      }
    });
    expect(stdout).toBe("2\n");
  });

  test("is no loss once it has done its part", async () => {
    await passJob(3, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(20_000).fill(rank + 7);
      if (rank > 0) await Bun.sleep(150 * rank);
      comm.broadcast(x);
      assertAll(x, 7);
    });
  });
});

describe("a rank that is late", () => {
  full.test("gives a timeout that names it, and then hears of it too", async () => {
    await passJob(
      3,
      async ({ rank }) => {
        (await init({ timeout: 60_000 })).close();
        using comm = await init();
        if (rank === 1) await Bun.sleep(2500);
        assert.deepEqual(
          assertFails(() => comm.barrier(), "timeout", /1000 ms for rank 1 in call 1, barrier/).ranks,
          [1],
        );
      },
      { env: { BUNCCL_TIMEOUT: "1000" } },
    );
  });

  full.test("to init gives a timeout, and timers run meanwhile", async () => {
    await passJob(2, async ({ rank }) => {
      if (rank === 1) return await Bun.sleep(1500);
      let ticks = 0;
      const timer = setInterval(() => ticks++, 1);
      await assertRejects(init({ timeout: 200 }), "timeout", /rank 1 in call 1, init/);
      clearInterval(timer);
      assert(ticks > 0);
    });
  });

  full.test("is waited for in a sleep, not a spin", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      if (rank === 1) await Bun.sleep(1000);
      const { voluntaryContextSwitches } = process.resourceUsage();
      comm.barrier();
      assert(rank === 1 || process.resourceUsage().voluntaryContextSwitches > voluntaryContextSwitches + 10);
    });
  });
});

test("a rank's child process cannot take its place", async () => {
  await passJob(1, async () => {
    using _comm = await init();
    if (process.argv[2]) return;
    const { stderr } = Bun.spawnSync([process.execPath, Bun.main, "child"]);
    assert.match(stderr.toString(), /has already joined this job as rank 0/);
  });
});
