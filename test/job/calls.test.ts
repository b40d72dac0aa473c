// Transfers, asynchronous calls, values and split, under `bunccl run`.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import { passJob, runJob, sortedLines } from "../support/processes";
import { asynchrony, control, transfers } from "../support/scenarios";

setDefaultTimeout(120_000);

describe.each([2, 3])("on %i ranks", (size) => {
  test("transfers", () => passJob(size, transfers, { data: { memory: "host" } }));
  test("asynchronous calls", () => passJob(size, asynchrony, { data: { memory: "host" } }));
  test("values and split", async () => expect(sortedLines(await passJob(size, control))).toHaveLength(size));
});

full.test("a stream of short messages keeps its order, and a sender may leave before they are read", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    const arrays = [1, 28, 29, 3000].map((length) => new Int32Array(length));
    for (let i = 0; i < 200_000; i++) {
      const x = arrays[i % 4];
      if (i === 199_995 && rank === 1) await Bun.sleep(200);
      if (rank === 0) comm.send(x.fill(i), 1);
      else comm.recv(x, 0);
      if (x[0] !== i || x.at(-1) !== i) assert.fail(`message ${i} held ${x[0]}…${x.at(-1)}`);
    }
  });
});

test("host calls on two communicators may be started in opposite orders", async () => {
  await passJob(2, async ({ rank }) => {
    using a = await init();
    using b = a.split(0);
    const xs = [Int32Array.of(rank + 1), new Int32Array(1e6).fill(rank + 10)];
    const calls = [() => a.async.allReduce(xs[0]), () => b.async.allReduce(xs[1])];
    await Promise.all((rank === 0 ? calls : calls.reverse()).map((call) => call()));
    assert.deepEqual([xs[0][0], xs[1].at(-1)], [3, 21]);
  });
});

full.test("a long asynchronous call gives the event loop turns, even if it never has to wait", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    for (const x of [new Float32Array(2 ** 26), comm.alloc("float32", 2 ** 26)]) {
      if (rank === 1) {
        comm.allReduce(x);
        continue;
      }
      let [turns, isOver] = [0, false];
      const turn = () => !isOver && ++turns && setImmediate(turn);
      turn();
      await comm.async.allReduce(x);
      isOver = true;
      assert(turns > 10, `${turns} turns`);
    }
  });
});

test("a small array may move while a call is pending, and one that shrinks fails the call", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    const [small, large] = [new Int8Array(5), new Int32Array(new ArrayBuffer(4e6, { maxByteLength: 4e6 }))];
    if (rank === 1) {
      comm.barrier();
      comm.send(inputOf("int8", 5, 1), 0);
      return void assertFails(() => comm.recv(small, 0), "usage", /Rank 0: An array's buffer was detached/);
    }
    const pending = comm.async.recv(small, 1);
    assert(small.buffer);
    comm.barrier();
    await pending;
    assertSameBits(small, inputOf("int8", 5, 1));

    const doomed = comm.async.recv(large, 1);
    large.buffer.resize(4096);
    await assertRejects(doomed, "usage", /detached/);
  });
});

describe("a transfer that cannot finish", () => {
  test("names a peer that has gone", async () => {
    await passJob(3, async ({ rank }) => {
      using comm = await init();
      if (rank === 2) return;
      const call = rank === 0 ? () => comm.recv(new Int8Array(4), 2) : () => comm.send(new Int8Array(1e8), 2);
      assert.deepEqual(
        assertFails(call, "peer-lost", /Lost rank 2.*rank \d's (send|recv)\(\d+ × int8, (to|from) 2\)/).ranks,
        [2],
      );
    });
  });

  full.test("because both ranks send first says what to use", async () => {
    await passJob(2, async ({ rank }) => {
      (await init()).close();
      using comm = await init({ timeout: 1000 });
      assertFails(() => comm.send(new Int8Array(2 ** 26), 1 - rank), "timeout", /need sendRecv or group/);
    });
  });
});

test("uneven blocks on which a pair disagrees are a mismatch on every rank", async () => {
  await passJob(3, async ({ rank }) => {
    using comm = await init();
    const recvCounts = [1, rank === 2 ? 2 : 1, 1];
    const call = () =>
      comm.allToAll(new Int8Array(3), new Int8Array(rank === 2 ? 4 : 3), { sendCounts: [1, 1, 1], recvCounts });
    assert.deepEqual(assertFails(call, "mismatch", /rank 1 sends 1 elements to rank 2, which expects 2/).ranks, [1, 2]);
  });
});

describe("closing", () => {
  test("tells a sender that ran ahead of a mismatch", async () => {
    await passJob(2, async ({ rank }) => {
      using other = await init();
      const comm = await init();
      if (rank === 0) comm.send(new Int8Array(4), 1);
      else assertFails(() => comm.recv(new Int8Array(5), 0), "mismatch", /sent 4/);
      other.barrier();
      if (rank === 0) assertFails(() => comm.close(), "mismatch", /sent 4/);
    });
  });

  test("rejects what is pending, and a standing recv harms nobody else", async () => {
    await passJob(3, async ({ rank }) => {
      const comm = await init();
      if (rank === 0) {
        const standing = comm.async.recv(new Int8Array(1), 1);
        comm.close();
        return void (await assertRejects(standing, "usage", /closed before this call had finished/));
      }
      await Bun.sleep(100);
      const got = new Int8Array(1);
      comm.sendRecv(Int8Array.of(rank), 3 - rank, got, 3 - rank);
      assert.equal(got[0], 3 - rank);
    });
  });

  test("with a collective unfinished fails it everywhere, and the forgotten await is seen", async () => {
    const { status, stdout, stderr } = await runJob(2, async ({ rank }) => {
      using comm = await init();
      if (rank === 0) return void comm.async.allReduce(new Int8Array(1e7));
      await Bun.sleep(100);
      console.log(assertFails(() => comm.allReduce(new Int8Array(1e7)), "peer-lost", /Lost rank 0/).code);
    });
    expect([status, stdout]).toEqual([1, "peer-lost\n"]);
    expect(stderr).toContain("Await it first");
  });
});

test("ranks that ask for different transports are told, and can try again", async () => {
  await passJob(2, async ({ rank }) => {
    await assertRejects(
      init({ transport: rank ? "shm" : "auto" }),
      "mismatch",
      /rank 1 called init\(\{ transport: "shm" \}\)/,
    );
    await assertRejects(init({ transport: "mpi" }), "unavailable", /MPI cannot join the ranks that bunccl run started/);
    (await init()).barrier();
  });
});
