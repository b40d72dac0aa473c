// What any call may be given: a deadline of its own, and a null peer.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import { expectSuccess, passJob, runJob } from "../support/processes";

setDefaultTimeout(120_000);

describe("a call's own deadline", () => {
  const CALLS = [
    "allReduce(x, T)",
    "async.allReduce(x, T)",
    "recv(x, 1, T)",
    "sendRecv(x, null, x, 1, T)",
    "group(() => comm.recv(x, 1), T)",
    "barrier(T)",
    "async.allGatherValues(1, T)",
    "split(0, 0, T)",
    "alloc('int8', 1, T)",
    "shrink(T)",
    "async.barrier().catch(() => {}) && comm.barrier(T)",
  ];
  full.test.each(CALLS)("ends %s", async (call) => {
    const body = async ({ rank, call }) => {
      using comm = await init();
      const x = new Int32Array(4);
      // Enough for the fast path to take over.
      for (let i = 0; i < 30; i++) comm.allReduce(x);
      if (rank === 1) return void comm.recvValue({ from: 0 });
      const make = new Function("comm", "x", "T", `return comm.${call}`);
      await assertRejects(Promise.try(make, comm, x, { timeout: 50 }), "timeout", /Waited 50 ms for rank 1/);
      comm.sendValue(0, 1);
    };
    await passJob(2, body, { data: { call } });
  });

  full.test("of Infinity outlasts the communicator's, prints no note, and binds no later call", async () => {
    const result = await runJob(2, async ({ rank }) => {
      using comm = await init({ timeout: Number.POSITIVE_INFINITY });
      comm.context.control.watchdog.timeout = 100;
      const [x, T] = [Int32Array.of(rank + 1), { timeout: Number.POSITIVE_INFINITY }];
      const waits = [
        () => comm.allReduce(x, T),
        () => comm.async.allReduce(x, T),
        () => (rank ? comm.sendValue(0, 0) : comm.recvValue(T)),
        () => (rank ? comm.sendValue(0, 0) : comm.async.recvValue(T)),
      ];
      for (const wait of waits) {
        if (rank === 1) await Bun.sleep(300);
        await wait();
      }
      assert.equal(x[0], 6);
      console.error("waited");
      if (rank === 1) return void comm.recvValue(T);
      await Bun.sleep(100);
      assertFails(() => comm.allReduce(x), "timeout", /Waited 100 ms/);
      comm.sendValue(0, 1);
    });
    expectSuccess(result);
    expect(result.stderr).toStartWith("waited\n");
  });
});

test("a null peer leaves out its half of a transfer", async () => {
  await passJob(3, async ({ rank }) => {
    using comm = await init();
    const [to, from] = [rank < 2 ? rank + 1 : null, rank > 0 ? rank - 1 : null];
    const [x, outs] = [Int32Array.of(rank + 10), [0, 1, 2].map(() => Int32Array.of(-1))];
    comm.sendRecv(x, to, outs[0], from);
    await comm.async.sendRecv(x, to, outs[1], from);
    comm.group(() => void [comm.send(x, to), comm.recv(outs[2], from)]);
    await comm.async.sendRecv(x, null, x, null);
    assert.deepEqual(
      [...outs, x].map(([value]) => value),
      [...Array(3).fill(rank > 0 ? rank + 9 : -1), rank + 10],
    );
  });
});
