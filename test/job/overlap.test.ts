// Long asynchronous calls go on while the script's own thread is busy.

import { describe, setDefaultTimeout, test } from "bun:test";
import { instructionSets } from "../../src/host/kernels";
import { full, needs } from "../support/needs";
import { runOnLoopback } from "../support/network";
import { expectSuccess, passJob } from "../support/processes";

setDefaultTimeout(120_000);

describe.skipIf(!instructionSets().includes("avx2"))("a long asynchronous call", () => {
  describe("on one machine", () => goesOn(passJob));
  needs("ucx", "between machines", () =>
    goesOn(async (size, body, options) => expectSuccess(await runOnLoopback([size - 1, 1], body, options))),
  );
});

function goesOn(passJob) {
  full.test("settles while the script's own reads fill the thread pool", async () => {
    const body = async ({ rank }) => {
      using comm = await init();
      const [{ read, writeSync }, { libc }] = [await import("node:fs"), await import("../../ffi")];
      const ends = new Int32Array(2);
      libc.raw.pipe2(ends, 0);
      for (let i = 0; i < 256; i++) read(ends[0], Buffer.alloc(1), 0, 1, null, () => {});
      await Bun.sleep(50);
      for (const round of [1, 2]) {
        const x = new Int32Array(5 << 20).fill(rank + round);
        await comm.async.allReduce(x);
        assert.equal(x.at(-1), 2 * round + 1);
      }
      writeSync(ends[1], Buffer.alloc(256));
    };
    await passJob(2, body);
  });

  test("leaves alone the memory of another realm's buffer that has been transferred", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = (await import("node:vm")).runInNewContext("new Int32Array(5 << 20)").fill(rank + 1);
      if (rank === 1) Bun.sleepSync(200);
      const pending = comm.async.allReduce(x);
      const moved = rank === 0 && new Int32Array(x.buffer.transfer()).fill(5);
      await assert.rejects(pending, rank === 0 ? { code: "usage" } : { name: "BuncclError" });
      if (moved) assertAll(moved, 5);
    });
  });

  test.each([2, 3])(
    "finishes with no turn of the event loop, as do those queued with it, on %d ranks",
    async (size) => {
      await passJob(size, async ({ rank }) => {
        using comm = await init();
        const [{ size }, length] = [comm, 2 ** 22];
        const filled = (n, value) => new Int32Array(n).fill(value);
        const [sum, small, copy] = [filled(length, rank + 1), filled(3, rank + 2), filled(length, rank + 5)];
        const [all, ...received] = [size * length, length, length].map((n) => filled(n, -1));
        // Between machines, the thread takes no transfers.
        if (comm.localSize < size) received.length = 0;
        const average = new Float16Array(length).fill(2 * rank);
        const [next, previous] = [(rank + 1) % size, (rank + size - 1) % size];
        const pending = [
          comm.async.allReduce(sum),
          comm.async.allReduce(small, { op: "max" }),
          comm.async.broadcast(copy, { root: 1 }),
          comm.async.allReduce(average, { op: "avg" }),
          comm.async.allGather(filled(length, rank + 7), all),
          ...received.map((x, i) => comm.async.sendRecv(filled(length, 10 * rank + i), next, x, previous)),
        ];
        const holds = (x, value) => x.every((each) => each === value);
        const isRight = () =>
          holds(sum, (size * (size + 1)) / 2) &&
          holds(small, size + 1) &&
          holds(copy, 6) &&
          holds(average, size - 1) &&
          all.every((value, i) => value === 7 + Math.floor(i / length)) &&
          received.every((x, i) => holds(x, 10 * previous + i));
        spinUntil(isRight);
        await Promise.all(pending);
        assert(isRight());
        assert.equal(sum.buffer.transfer().byteLength, 4 * length);
        assert.deepEqual([sum.length, Object.getOwnPropertyNames(copy.buffer)], [0, []]);
      });
    },
  );

  test("is all that starts a thread", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = new Float32Array(2 ** 23);
      comm.allReduce(x);
      for (let i = 0; i < 100; i++) await comm.async.allReduce(x.subarray(0, 1000));
      assert(!threadNames().includes("bunccl progress"));
      if (rank === 1) Bun.sleepSync(100);
      await comm.async.allReduce(x);
      if (rank === 0) spinUntil(() => threadNames().includes("bunccl progress"));
    });
  });

  test.each(["transfer", "free", "resize", "grow"])("fails, and writes no more, after a buffer's %s", async (how) => {
    const body = async ({ rank, how }) => {
      using patient = await init();
      using comm = await init();
      const [bytes, memory] = [2 ** 25, new WebAssembly.Memory({ initial: 512 })];
      const buffer =
        how === "grow" ? memory.buffer : new ArrayBuffer(bytes, how === "resize" ? { maxByteLength: bytes } : {});
      if (rank === 1) patient.barrier();
      const pending = comm.async.allReduce(new Int32Array(buffer, 0, bytes / 4).fill(rank + 1));
      let after = new Int32Array(1);
      if (rank === 0) {
        Bun.sleepSync(5);
        if (how === "transfer") after = new Int32Array(buffer.transfer());
        if (how === "free") buffer.transfer(0);
        if (how === "resize") buffer.resize(0);
        if (how === "grow" && memory.grow(1)) after = new Int32Array(memory.buffer);
        after.fill(9);
        Bun.gc(true);
        patient.barrier();
        Bun.sleepSync(50);
      }
      await assertRejects(pending, "usage", /detached/);
      assert.equal(
        after.findIndex((value) => rank === 0 && value !== 9),
        -1,
      );
    };
    await passJob(2, body, { data: { how } });
  });

  test("gives a transfer list a copy of its buffer, and the right sum", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(2 ** 23).fill(rank + 1);
      const pending = comm.async.allReduce(x);
      const copy = structuredClone(x, { transfer: [x.buffer] }).fill(9);
      await pending;
      assert.deepEqual(
        [x.length, x.every((value) => value === 3), copy.every((value) => value === 9)],
        [2 ** 23, true, true],
      );
    });
  });

  test("reports a mismatch that the thread has met", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(2 ** 23).fill(rank + 1);
      const pending = [comm.async.allReduce(x), comm.async.broadcast(new Int8Array(2 ** 24 + rank))];
      spinUntil(() => x.at(-1) === 3);
      const [first, second] = await Promise.allSettled(pending);
      assert.equal(first.status, "fulfilled");
      if (rank === 1) assert.match(second.reason.message, /Ranks disagree on call 2/);
      await assertRejects(comm.async.barrier(), "mismatch", /call 2/);
    });
  });

  full.test("is not failed by a mismatch in a later one, while it waits for a late rank", async () => {
    await passJob(3, async ({ rank }) => {
      using comm = await init();
      if (rank === 2) Bun.sleepSync(1800);
      const pending = [0, 0, rank].map((more) => comm.async.allReduce(new Int32Array(2 ** 22 + more)));
      const ends = await Promise.allSettled(pending);
      assert.deepEqual([ends[0].status, ends[2].reason.code], ["fulfilled", "mismatch"]);
    });
  });

  full.test("outlasts its timeout for as long as the thread gets on", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      // The thread takes no resizable buffer, so rank 1 moves only between its sleeps.
      const x = new Int32Array(new ArrayBuffer(2 ** 24, rank === 1 ? { maxByteLength: 2 ** 24 } : {})).fill(rank + 1);
      let isOver = false;
      const pending = comm.async.allReduce(x, rank === 0 ? { timeout: 1500 } : {}).finally(() => (isOver = true));
      for (let turn = 0; !isOver && turn < 25; turn++) {
        Bun.sleepSync(rank === 0 ? 97 : 230);
        await new Promise(setImmediate);
      }
      await pending;
      assertAll(x, 3);
    });
  });

  full.test("passes between the threads at any moment", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(2 ** 22);
      for (let round = 0; round < 150; round++) {
        let isOver = false;
        const pending = comm.async.allReduce(x.fill(round + rank)).finally(() => (isOver = true));
        for (let turn = round; !isOver; turn++) {
          // Around the time that the thread waits before it steps in.
          for (const end = performance.now() + 0.15 + ((turn * (7 + rank)) % 30) / 100; performance.now() < end; );
          await new Promise(setImmediate);
        }
        await pending;
        assertAll(x, 2 * round + 1);
      }
    });
  });
}
