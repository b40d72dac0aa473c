// What a wait counts towards its deadline, what goes on meanwhile, and where its errors point.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { needs, onGpus } from "../support/needs";
import { loopbackJob } from "../support/network";
import { expectSuccess, finish, freePort, passAlone, passJob, runJob, scriptOf, start } from "../support/processes";
import { readLines } from "../support/running";

setDefaultTimeout(120_000);

/** Source for a function that stops processes in 100 ms, and lets the first go on 200 ms before the rest. */
const SUSPEND = `(pids, seconds) => Bun.spawn(["sh", "-c",
  "sleep 0.1; kill -STOP " + pids.join(" ") + "; sleep " + seconds + "; kill -CONT " + pids[0] + "; sleep 0.2; kill -CONT " + pids.join(" ")])`;

needs("full", "time in which a rank does not wait", () => {
  test("does not count while it computes", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      comm.context.control.watchdog.timeout = 2000;
      const x = new Int32Array(2 ** 20).fill(rank + 1);
      const done = comm.async.allReduce(x);
      await Bun.sleep(5);
      const again = comm.async.allReduce(x);
      Bun.sleepSync(2500 + 200 * rank);
      await Promise.all([done, again]);
      assert.equal(x.at(-1), 6);
    });
  });

  test.each(["allReduce", "recv", "shrink"])("does not count while the job is suspended in %s", async (name) => {
    const body = async ({ rank, name, suspend }) => {
      using comm = await init();
      comm.context.control.watchdog.timeout = 2000;
      const pids = comm.allGatherValues(process.pid);
      const x = Int32Array.of(rank + 1);
      if (rank === 0) new Function(`return ${suspend}`)()(pids, 3);
      else for (let i = 0; i < 50; i++) Bun.sleepSync(10);
      if (name === "shrink") comm.shrink().allReduce(x);
      else if (name === "allReduce") comm.allReduce(x);
      else comm[rank === 0 ? "recv" : "send"](x, 1 - rank);
      assert.equal(x[0], name === "recv" ? 2 : 3);
    };
    await passJob(2, body, { data: { name, suspend: SUSPEND } });
  });

  test.each([0, 1])("does not count while rank %d is suspended in init(), before the other has come", async (first) => {
    const script = scriptOf(async () => {
      const opening = init({ timeout: 10_000 });
      for (let i = 0; i < 50; i++) await Bun.sleep(10);
      console.log("waiting");
      using comm = await opening;
      assert.deepEqual(comm.allGatherValues(comm.rank), [0, 1]);
    });
    const port = freePort();
    const env = { ...loopbackJob(2, port), BUNCCL_SECRET: "a secret for one test" };
    const startRank = (rank) => start([process.execPath, script], { env: { ...env, RANK: String(rank) } });
    const early = startRank(first);
    await readLines(early, 1);
    // It stands for a rank that is suspended halfway through its handshake.
    const greeted = first === 0 ? connect(port, "127.0.0.1") : undefined;
    if (greeted) await once(greeted, "data");
    early.kill("SIGSTOP");
    await Bun.sleep(10_500);
    early.kill("SIGCONT");
    await Bun.sleep(300);
    const wasDropped = greeted?.destroyed ?? false;
    greeted?.destroy();
    for (const each of [early, startRank(1 - first)]) expect(await each.exited, await each.stderr.text()).toBe(0);
    expect(wasDropped).toBe(false);
  });

  test("does not count while a rank is suspended at a full socket", async () => {
    await using server = createServer({ pauseOnConnect: true }).listen(0, "127.0.0.1");
    await once(server, "listening");
    const script = scriptOf(
      async ({ port }) => {
        const { PolledSocket, resolveHost } = await import("../../src/job/bootstrap/rendezvous/socket");
        using socket = new PolledSocket(resolveHost("127.0.0.1", port)[0]);
        socket.write(new Uint8Array(2 ** 26), 2000);
        assert.equal(socket.problem, undefined);
      },
      { port: server.address().port },
    );
    const writer = start([process.execPath, script]);
    const [reader] = await once(server, "connection");
    await Bun.sleep(500);
    writer.kill("SIGSTOP");
    await Bun.sleep(2500);
    writer.kill("SIGCONT");
    await Bun.sleep(200);
    reader.resume();
    expectSuccess(await finish(writer));
  });

  onGpus("does not count for a kernel that waits", (gpus) => {
    test("while its process is suspended between two members' launches", async () => {
      const body = async () => {
        using group = await DeviceGroup.open([0, 0], { timeout: 2000 });
        const xs = group.devices.map((device, rank) => upload(device, Int32Array.of(rank + 1)));
        group.allReduce(xs);
        const { stream } = group.devices[1];
        stream.admit = () => {
          delete stream.admit;
          Bun.sleepSync(100);
          Bun.spawnSync(["sh", "-c", `kill -STOP ${process.pid}; sleep 3; kill -CONT ${process.pid}; sleep 0.2`]);
          return stream.admit();
        };
        group.allReduce(xs);
        assert.deepEqual([xs[0].read()[0], xs[1].read()[0], Object.hasOwn(stream, "admit")], [6, 6, false]);
      };
      await passAlone(body, { env: gpus(1) });
    });
  });
});

describe("awaited calls that finish at once", () => {
  test("let timers run, and settle in order", async () => {
    await passAlone(async () => {
      using comm = await init();
      const [x, y] = [Int32Array.of(1), Int32Array.of(2)];
      for (const call of [() => comm.async.allReduce(x), () => comm.async.sendRecv(x, 0, y, 0)]) {
        let ticks = 0;
        const timer = setInterval(() => ticks++, 1);
        for (let step = 0; step < 20; step++) {
          Bun.sleepSync(3);
          await call();
        }
        clearInterval(timer);
        assert.ok(ticks >= 15, `${ticks} ticks`);
      }
      const order = [];
      await Promise.all(
        [0, 1, 2].map((i) => {
          Bun.sleepSync(3 * (i % 2));
          return comm.async.barrier().then(() => order.push(i));
        }),
      );
      assert.deepEqual(order, [0, 1, 2]);
    });
  });
});

describe("an error names", () => {
  test("the script's line, also when the event loop found it", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(1 + rank);
      if (rank === 1) await Bun.sleep(50);
      const collective = comm.async.allReduce(x).catch((error) => error);
      const transfer = comm.async.recv(x.slice(), 1 - rank).catch((error) => error);
      const errors = [await collective, await transfer, assertFails(() => comm.barrier(), "mismatch", /./)];
      const lines = (await Bun.file(import.meta.path).text()).split("\n");
      for (const [i, { code, ranks, stack }] of errors.entries()) {
        assert.deepEqual([code, ranks], ["mismatch", [0, 1]]);
        assert.match(stack, /^BuncclError: Ranks disagree on call 1/);
        assert.match(lines[/script\.ts:(\d+)/.exec(stack)[1] - 1], [/async.allReduce/, /async.recv/, /barrier/][i]);
      }
    });
  });

  test("a mismatch to a sender that closes before its receiver has looked", async () => {
    await passJob(2, async ({ rank }) => {
      using patient = await init();
      const comm = await init();
      const message = /Rank 0 sent 4 × int32, but rank 1 expected 5 × int32/;
      const received = rank === 1 && assertRejects(comm.async.recv(new Int32Array(5), 0), "mismatch", message);
      const pid = patient.allGatherValues(process.pid)[1];
      if (rank === 1) process.kill(pid, "SIGSTOP");
      if (rank === 1) return void (await received);
      await untilStopped(pid);
      comm.send(new Int32Array(4), 1);
      try {
        assertFails(() => comm.close(), "mismatch", message);
      } finally {
        process.kill(pid, "SIGCONT");
      }
    });
  });

  test("no death, when that sender had exited by itself", async () => {
    const { stderr, status } = await runJob(2, async ({ rank }) => {
      using comm = await init();
      const pids = comm.allGatherValues([process.pid, process.ppid])[0];
      if (rank === 0) return comm.send(new Int32Array(4), 1);
      // The launcher would say how rank 0 ended, which others cannot.
      process.kill(pids[1], "SIGSTOP");
      try {
        while (
          /\) [^Z]/.test(
            await Bun.file(`/proc/${pids[0]}/stat`)
              .text()
              .catch(() => ""),
          )
        )
          await Bun.sleep(1);
        comm.recv(new Int32Array(5), 0);
      } finally {
        process.kill(pids[1], "SIGCONT");
      }
    });
    expect(stderr).toMatch(/rank 0: send\(4 × int32, to 1\) of communicator 1; it exited/);
    expect(status).toBe(1);
  });
});
