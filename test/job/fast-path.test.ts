// Calls that run whole in machine code behave as those that go the general way. The sweeps check their results.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { init } from "bunccl";
import { instructionSets } from "../../src/host/kernels";
import { COMPILER_TEXTS } from "../../src/host/x86/compiler-texts";
import { full } from "../support/needs";
import { CLI, expectSuccess, keepGoing, passJob, ROOT, run, scriptOf } from "../support/processes";
import { assertFails, assertSameBits, inputOf, inputsOf, POISON, randomPicker, reduced } from "../support/reference";

setDefaultTimeout(120_000);

test("an edit to any file of the compiler changes the cache's key", async () => {
  const names = COMPILER_TEXTS.flatMap((text) => [...text.matchAll(/from "\.\/(.+)"/g)].map((match) => match[1]));
  expect(names).toContain("parser");
  for (const name of names)
    assert(COMPILER_TEXTS.includes(await Bun.file(`${ROOT}/src/host/x86/${name}.ts`).text()), name);
});

describe.skipIf(!instructionSets().includes("avx2"))("the fast path", () => {
  test("takes every kind of plain call once a job has made some", async () => {
    const counts = async ({ rank }) => {
      const { Binder } = await import("../../src/comm/rank/request");
      let bound = 0;
      for (const name of ["whole", "blocks", "allToAll", "transfer"]) {
        const bind = Binder.prototype[name];
        Binder.prototype[name] = function (...args) {
          bound++;
          return bind.apply(this, args);
        };
      }
      using comm = await init();
      const [x, all, out, peer] = [new Int32Array(3), new Int32Array(6), new Int32Array(6), 1 - rank];
      const calls = [
        ["allReduce", x, { op: "max" }],
        ["reduce", all, { root: 1, out }],
        ["broadcast", x],
        ["allGather", all.subarray(3 * rank, 3 * rank + 3), all],
        ["gather", x, rank === 0 ? all : null],
        ["reduceScatter", all, x],
        ["scatter", rank === 0 ? all : undefined, x],
        ["allToAll", all, out],
        ["sendRecv", all, peer, out, peer],
        [rank === 0 ? "send" : "recv", x, peer],
      ];
      for (let round = 0; round < 8; round++) {
        bound = 0;
        for (const [name, ...args] of calls) await comm.async[name](...args).then(() => comm[name](...args));
        if (rank === 0 && round % 7 === 0) console.log(bound);
      }
    };
    expect(await passJob(2, counts)).toBe("22\n0\n");
  });

  full.test("keeps transfers apart while their channels trade buffers, also after a rank has left", () =>
    passJob(3, async ({ rank }) => {
      using comm = await init();
      const pick = randomPicker(1);
      const bytes = inputOf("uint8", 1 << 20, 0);
      for (let round = 0, size = 3; rank < size && round < 1500; size = ++round < 1000 ? 3 : 2) {
        const [to, from] = pick([1, size - 1].map((by) => [(rank + by) % size, (rank + size - by) % size]));
        const lengths = [0, 1, 2].map(() => pick([100, 1000, 2048, 20_001, 20_001, 150_000, 700_000]));
        const way = [0, 1, 2].map(() => pick(["plain", "plain", "awaited", "general"]))[rank];
        const sentBy = (r) => bytes.subarray(3 * round + r, 3 * round + r + lengths[r]);
        const out = new Uint8Array(lengths[from]).fill(POISON);
        const options = way === "general" ? { timeout: 60_000 } : undefined;
        await (way === "awaited" ? comm.async : comm).sendRecv(sentBy(rank), to, out, from, options);
        assert.equal(Buffer.compare(out, sentBy(from)), 0, `round ${round}`);
      }
    }),
  );

  full.test("takes transfers of any type and form in any order", () =>
    passJob(2, async ({ rank }) => {
      using comm = await init();
      const [pick, peer] = [randomPicker(3), 1 - rank];
      for (let seed = 0; seed < 600; seed++) {
        const [dtype, length] = [pick(["uint8", "float32", "float64"]), pick([3, 1000, 9000])];
        const [on, isPaired] = [[0, 1].map(() => pick([comm, comm.async]))[rank], [0, 1].map(() => pick([0, 1]))[rank]];
        const [x, expected] = [rank, peer].map((r) => inputOf(dtype, length, r, { seed }));
        const whole = new x.constructor(8 * length).fill(POISON);
        const out = whole.subarray(0, length);
        const halves = [() => on.send(x, peer), () => on.recv(out, peer)];
        if (isPaired) await on.sendRecv(x, peer, out, peer);
        else for (const half of rank === 0 ? halves : halves.reverse()) await half();
        assertSameBits(out, expected, `round ${seed}`);
        assert(whole.subarray(length).every((value) => value === POISON));
      }
    }),
  );

  full.test("holds every rank in a barrier until the last has come, by either way", () =>
    passJob(3, async ({ rank }) => {
      using comm = await init();
      for (let round = 0; round < 60; round++) {
        if (rank === round % 3) Bun.sleepSync(round % 10);
        const came = Date.now();
        await (round % 2 ? comm.async : comm).barrier(rank === round % 5 ? { timeout: 60_000 } : undefined);
        const left = Date.now();
        assert(Math.max(...comm.allGatherValues(came)) <= left, `round ${round}`);
      }
    }),
  );

  full.test("gives bad arguments the same errors, and touches nothing", async () => {
    const misuses = async ({ rank }) => {
      const { warmUp } = await import("../../src/comm/rank/fast-path");
      using comm = await init();
      const [x, all, peer] = [new Int32Array(4), new Int32Array(8), 1 - rank];
      const [detached, shrunk] = [new Int32Array(4), new Int32Array(new ArrayBuffer(16, { maxByteLength: 16 }), 0, 4)];
      detached.buffer.transfer();
      shrunk.buffer.resize(8);
      const odd = [detached, shrunk, new DataView(x.buffer), { constructor: Int32Array, length: 4 }, null];
      const bad = [
        ...odd.flatMap((each) => [
          ["allReduce", each],
          ["broadcast", x, { out: each }],
          ["scatter", all, each],
          ["gather", each, all],
          ["send", each, peer],
          ["sendRecv", x, peer, each, peer],
        ]),
        ...[null, 1, [], { op: "mean" }, { root: 0 }, { opp: 1 }, { dtype: "float32" }, { stream: {} }].map(
          (options) => ["allReduce", x, options],
        ),
        ...[2, -1, 0.5, "1", Number.NaN].flatMap((each) => [
          ["broadcast", x, { root: each }],
          ["recv", x, each],
          ["sendRecv", x, each, all, peer],
        ]),
        ["allReduce", x, { out: all }],
        ["allReduce", x, { out: new Uint32Array(4) }],
        ["allReduce", all.subarray(0, 4), { out: all.subarray(1, 5) }],
        ["allGather", x, x],
        ["allGather", x, all, { counts: [4, 3] }],
        ["allGather", all.subarray(4 * peer, 4 * peer + 4), all],
        ["reduceScatter", all, all.subarray(2, 6)],
        ["gather", x, undefined, { root: rank }],
        ["scatter", undefined, x, { root: rank }],
        ["scatter", x, undefined, { root: peer }],
        ["allToAll", all, all],
        ["allToAll", new Int32Array(7), new Int32Array(7)],
        ["sendRecv", all, peer, all.subarray(7), peer],
        ["send", x, peer, { root: 0 }],
      ];
      const errors = async () => {
        const messages = [];
        for (const [name, ...args] of bad) {
          // These prepare the fast path for the same types.
          const sum = inputOf("int32", 4, rank);
          comm.allReduce(sum);
          await comm.async.sendRecv(sum, peer, x, peer);
          assertSameBits(x, reduced("int32", "sum", inputsOf("int32", 4, 2)));
          const { message } = assertFails(() => comm[name](...args), "usage", /./);
          await assert.rejects(comm.async[name](...args), { code: "usage", message });
          messages.push(message);
        }
        return messages;
      };
      warmUp.callsLeft = Number.POSITIVE_INFINITY;
      const general = await errors();
      warmUp.callsLeft = 0;
      assert.deepEqual(await errors(), general);
      assertFails(() => comm.group(() => comm.allReduce(x)), "usage", /inside group/);
      comm.close();
      assertFails(() => comm.allReduce(x), "usage", /closed/);
    };
    await passJob(2, misuses);
  });

  full.test("goes on with a late peer, on new arrays, beside a rank without machine code", async () => {
    const waits = async ({ rank }) => {
      if (rank === 2) process.env.BUNCCL_SIMD = "portable";
      (await import("../../src/comm/rank/fast-path")).warmUp.callsLeft = 0;
      using comm = await init();
      const [next, previous] = [(rank + 1) % 3, (rank + 2) % 3];
      for (let seed = 0; seed < 60; seed++) {
        const calls = seed % 4 < 2 ? comm : comm.async;
        const length = [3, 500, 300_001][seed % 5] ?? 28;
        // An array whose buffer has never been asked for moves when it is.
        const [x, out] = [new Int32Array(inputOf("int32", length, rank, { seed })), new Int32Array(length).fill(-1)];
        if (seed % 3 === rank) Bun.sleepSync(2);
        await calls.sendRecv(x, next, out, previous);
        assertSameBits(out, inputOf("int32", length, previous, { seed }));
        const sum = new Int32Array(x);
        if (seed % 3 === next) Bun.sleepSync(2);
        await calls.allReduce(sum);
        assertSameBits(sum, reduced("int32", "sum", inputsOf("int32", length, 3, { seed })));
      }
    };
    await passJob(3, waits);
  });

  full.test.each([
    ["allReduce", /call 2\b.*allReduce\(2 × int32.*allReduce\(3 × int32/s],
    ["sendRecv", /sent \d × int32, but rank \d expected \d × int32/],
  ])("reports a mismatch in %s, and gives no result", async (name, pattern) => {
    const differs = async ({ rank, name }) => {
      (await import("../../src/comm/rank/fast-path")).warmUp.callsLeft = 0;
      using comm = await init();
      const call = (x, out) =>
        name === "allReduce" ? comm.allReduce(x, { out }) : comm.sendRecv(x, 1 - rank, out, 1 - rank);
      call(new Int32Array(1), new Int32Array(1));
      const out = new Int32Array(2 + rank).fill(-1);
      for (let i = 0; i < 2; i++)
        console.log(assertFails(() => call(new Int32Array(out.length), out), "mismatch", /./).message);
      assert(out.every((each) => each === -1));
    };
    expect(expectSuccess(await keepGoing(2, differs, { data: { name } }))).toMatch(pattern);
  });

  full.test("lets go of an asynchronous call's arrays, as the general way does", async () => {
    const drops = async () => {
      const { warmUp } = await import("../../src/comm/rank/fast-path");
      using comm = await init();
      const used = async (name) => {
        const x = new Float32Array(2 ** 21);
        await comm.async[name](x);
        return new WeakRef(x);
      };
      for (warmUp.callsLeft of [Number.POSITIVE_INFINITY, 0]) {
        const refs = [await used("broadcast"), await used("allReduce")];
        for (let tries = 0; refs.some((ref) => ref.deref()); tries++) {
          assert(tries < 50, "an array is still held");
          await Bun.sleep(1);
          Bun.gc(true);
        }
      }
    };
    await passJob(2, drops);
  });

  full.needs("containers", "for a user who has no home folder", () => {
    test("runs without a cache", async () => {
      const sums = async ({ rank }) => {
        using comm = await init();
        for (let i = 0; i < 30; i++) {
          const x = Int32Array.of(i + rank);
          comm.allReduce(x);
          assert.equal(x[0], 2 * i + 1);
        }
      };
      const homeless = ["unshare", "--user", "--map-user=54321", "env", "-uHOME", "-uXDG_CACHE_HOME", "-uBUNCCL_CACHE"];
      expectSuccess(await run([...homeless, ...CLI, "run", "-n", "2", scriptOf(sums)]));
    });
  });

  full.test("keeps promises in order", async () => {
    const orders = async () => {
      (await import("../../src/comm/rank/fast-path")).warmUp.callsLeft = 0;
      using comm = await init();
      for (let round = 0; round < 200; round++) {
        const order = [];
        const lengths = [1, round % 2 ? 20_000 : 1, 1, 1];
        await Promise.all(
          lengths.map((length, i) => comm.async.broadcast(new Int32Array(length)).then(() => order.push(i))),
        );
        assert.deepEqual(order, [0, 1, 2, 3]);
      }
    };
    await passJob(2, orders);
  });
});
