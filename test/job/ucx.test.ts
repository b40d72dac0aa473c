// Jobs on several machines with no MPI. The machines are on loopback, and told apart by BUNCCL_HOSTID.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { full, needs, onGpus } from "../support/needs";
import { LAUNCHERS, NO_UCX, onMachines, runOnLoopback } from "../support/network";
import { expectSuccess, passJob, ROOT, sortedLines } from "../support/processes";
import { asynchrony, control, sameBits, transfers } from "../support/scenarios";
import { onSlurm } from "../support/slurm";
import { BRIEF, FULL, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

const pass = async (...args) => expectSuccess(await runOnLoopback(...args));
const sweep = (settings, more?) => ({ data: { memories: ["host"], settings: { ...settings, exact: true }, ...more } });

test("without UCX, naming it says what to install", async () => {
  await passJob(2, () => assertRejects(init({ transport: "ucx" }), "unavailable", /ranks 0, 1.*Cannot load UCX/), {
    env: NO_UCX,
  });
  const { libucp } = await import("bunccl/ffi");
  expect(libucp.definition.advice).toContain("libucx0");
});

needs("ucx", "over UCX", () => {
  test("a job takes it between machines by itself", async () => {
    expect(await pass([1, 1], sweepScript, sweep(BRIEF))).toBe("2 ranks, host shm+ucx, GPU undefined\n");
  });

  full.test("every collective, type, operator and length is right", async () => {
    expect(await pass([2, 1], sweepScript, sweep(FULL))).toContain("3 ranks, host shm+ucx");
  });

  full.test("it can be named on one machine, and runs with the portable kernels", async () => {
    const options = { ...sweep(BRIEF, { transport: "ucx" }), env: { BUNCCL_SIMD: "portable" } };
    expect(await passJob(3, sweepScript, options)).toContain("3 ranks, host ucx");
  });

  full.test("its log stays out of the script's output", async () => {
    const { stdout, stderr } = await runOnLoopback([1, 1], async () => void (await init()), {
      env: { UCX_LOG_LEVEL: "info" },
    });
    expect([stdout, /UCX +INFO/.test(stderr)]).toEqual(["", true]);
  });

  full.describe("the README's script for launchers runs on two machines", () => {
    const script = join(ROOT, "examples/all-reduce.ts");
    const expected = [0, 1, 2, 3].map((rank) => `rank ${rank} of 4: sum 6, seed 42`);
    const expectSums = (result) => expect(sortedLines(expectSuccess(result))).toEqual(expected);

    needs("netns", "in namespaces", () => {
      test("under bunccl run", async () => expectSums(await onMachines(2, LAUNCHERS["bunccl run"]([2, 2], script))));
      needs("torchrun", "under torchrun", () => {
        test("itself", async () => {
          const job = "torchrun --nnodes 2 --nproc-per-node 2 --master-addr 10.77.0.1 --no-python".split(" ");
          const agents = [0, 1].map((node) => [node, ...job, "--node-rank", node, process.execPath, script]);
          expectSums(await onMachines(2, agents));
        });
      });
    });
    needs("slurm", "under srun", () => {
      test("itself", async () => expectSums(await onSlurm(["srun", "-N2", "-n4", process.execPath, script])));
    });
  });

  full.test("transfers work", () => pass([2, 1], transfers, { data: { memory: "host", long: 2e6 } }));
  full.test("asynchronous calls work", () => pass([2, 1], asynchrony, { data: { memory: "host" } }));
  full.test("every run gives the same bits", () => pass([2, 2, 1], sameBits));
  full.test("values and split work", () => pass([2, 1, 2], control));

  full.test("it can be a level of a composed program", async () => {
    const body = async () => {
      using comm = await init();
      await checkPrograms(comm, { seeds: 6, transports: ["ucx", "shm", "ucx"] });
    };
    await passJob(4, body);
  });

  needs("full", "GPU buffers", () =>
    onGpus("are staged", (gpus) => {
      test("when they are told to", async () => {
        const data = { transport: "staged", memories: ["gpu"], settings: { ...BRIEF, exact: true } };
        expect(await pass([1, 1], sweepScript, { data, env: gpus(2) })).toContain("host shm+ucx, GPU staged");
      });
    }),
  );

  describe.each([
    ["the length", "allReduce(new Int32Array(9))", "allReduce(new Int32Array(1e6))"],
    ["the type", "allReduce(new Int32Array(9))", "allReduce(new Float32Array(9))"],
    ["the root", "broadcast(new Int32Array(9))", "broadcast(new Int32Array(9), { root: 3 })"],
    ["the collective", "reduce(new Int32Array(9))", "barrier()"],
  ])("ranks that disagree on %s", (_, usual, odd) => {
    full.test.each([[[2, 2]], [[1, 1, 1, 1]]])("all get the same mismatch on %j", async (layout) => {
      const body = async ({ rank, usual, odd }) => {
        using comm = await init();
        const attempt = new Function("comm", `comm.${rank === 3 ? odd : usual}; comm.barrier();`);
        console.log(
          assertFails(() => attempt(comm), "mismatch", /call 1: ranks 0, 1, 2 called .*; rank 3 called/).message,
        );
      };
      expect(new Set(sortedLines(await pass(layout, body, { data: { usual, odd } }))).size).toBe(1);
    });
  });

  full.test("a rank gets no result from a source that made another call earlier", async () => {
    await pass([1, 1], async ({ rank }) => {
      using comm = await init();
      comm.broadcast(Int32Array.of(1), { root: rank });
      const x = Int32Array.of(rank + 5);
      assertFails(() => comm.allReduce(x), "mismatch", /call 1: rank 0 called broadcast/);
      assert.equal(x[0], rank + 5);
    });
  });

  full.test("a sender that closes leaves its data, and one that only sends is held back", async () => {
    const body = async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(3);
      if (rank === 1) Bun.sleepSync(500);
      let readAt = Date.now();
      for (let i = 0; i < 100; i++) {
        comm.broadcast(x.fill(rank ? -1 : i));
        assert.equal(x[2], i);
        if (i === 80 && rank === 0) readAt = Date.now();
        if (i === 80 && rank === 1) Bun.sleepSync(300);
      }
      console.log(readAt);
    };
    const [rootPast80, receiverStarts] = (await pass([1, 1], body)).split("\n").map(Number);
    expect(rootPast80).toBeGreaterThanOrEqual(receiverStarts);
  });

  full.test.each([
    "allReduce(x)",
    "broadcast(x, { root: 2 })",
    "sendRecv(x, (comm.rank + 1) % 3, x.slice(), (comm.rank + 2) % 3)",
  ])("a rank that is killed in %s is named, and the rest go on", async (call) => {
    const body = async ({ rank, call }) => {
      using comm = await init();
      const [x, make] = [new Int32Array(1e6), new Function("comm", "x", `comm.${call}`)];
      if (rank === 2) killSelfIn(0.2);
      const loop = () => {
        for (;;) make(comm, x);
      };
      assert.deepEqual(assertFails(loop, "peer-lost", /Lost rank 2/).ranks, [2]);
      using rest = comm.shrink();
      rest.allReduce(x.fill(rank + 1));
      console.log(new Set(x).size, x[0]);
    };
    const { stdout, stderr } = await runOnLoopback([1, 1, 1], body, { data: { call }, flags: ["-k"] });
    expect(stdout, stderr).toBe("1 3\n1 3\n");
  });

  full.test.each([2, 7])(
    "a barrier on %d machines takes log M messages of each, and none through the rendezvous",
    async (count) => {
      const body = async () => {
        const { UcxNetwork } = await import("../../src/ucx/network");
        using comm = await init();
        const { oob } = comm.context.control;
        const [sendOob, counts] = [oob.send, { direct: 0, steps: 0 }];
        beforeCalls(UcxNetwork, "send", () => counts.direct++);
        oob.send = (kind, ...args) => {
          counts.steps += Number(kind === 0);
          sendOob.call(oob, kind, ...args);
        };
        for (let i = 0; i < 10; i++) comm.barrier();
        console.log(counts.direct / 10, counts.steps);
      };
      const output = await pass(Array(count).fill(1), body);
      expect(output).toBe(`${Math.ceil(Math.log2(count))} 0\n`.repeat(count));
    },
  );

  full.test("a stranger's connections to a rank's port change nothing", async () => {
    await pass([1, 1], async ({ rank }) => {
      using comm = await init();
      const own = Bun.spawnSync(["ss", "-Hltnp"])
        .stdout.toString()
        .split("\n")
        .filter((line) => line.includes(`pid=${process.pid},`));
      assert.equal(own.length, 1);
      const port = Number(/127\.0\.0\.1:(\d+)/.exec(own[0])[1]);
      for (const bytes of [
        new Uint8Array(),
        Buffer.from("GET / HTTP/1.1\r\n\r\n"),
        new Uint8Array(100_000).fill(255),
      ]) {
        const socket = await Bun.connect({ hostname: "127.0.0.1", port, socket: { data() {}, error() {} } });
        socket.write(bytes);
        await Bun.sleep(60);
        const x = new Int32Array(1000).fill(rank + 1);
        comm.allReduce(x);
        assertAll(x, 3);
        socket.end();
      }
    });
  });
});
