// Real processes under `bunccl run`.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { full } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { sameBits } from "../support/scenarios";
import { FULL, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

describe("collectives", () => {
  const title = "every collective, type, operator and length on %i ranks, in %j %s";
  const sweep = async (size, memories, simd) => {
    const output = await passJob(size, sweepScript, { data: { memories, settings: FULL }, env: { BUNCCL_SIMD: simd } });
    expect(output).toBe(`${size} ranks, host shm, GPU undefined\n`);
  };
  test.each([
    [1, ["host"], ""],
    [3, ["host", "alloc"], ""],
  ])(title, sweep);
  full.test.each([
    [2, ["host", "alloc"], ""],
    [5, ["host", "alloc"], ""],
    [3, ["host"], "portable"],
  ])(title, sweep);

  full.test("on more ranks than share a step evenly", async () => {
    const settings = { dtypes: ["int8", "float64"], ops: ["sum"], lengths: [1, 700], long: [9001] };
    await passJob(19, sweepScript, { data: { memories: ["host"], settings } });
  });

  test("a sum has the same bits on every rank and in every run, whoever comes first", async () => {
    await passJob(4, sameBits);
  });

  full.test("messages that bypass the caches, at odd offsets", async () => {
    await passJob(3, async () => {
      using comm = await init();
      const length = 2 ** 24 + 77;
      const inputs = inputsOf("uint8", length, 3);
      for (const whole of [new Uint8Array(length + 200), comm.alloc("uint8", length + 200)]) {
        const x = guardedView(whole, length, comm.rank);
        x.set(inputs[comm.rank]);
        comm.broadcast(x, { root: 1 });
        assertSameBits(x, inputs[1]);
        x.set(inputs[comm.rank]);
        comm.allReduce(x);
        assertSameBits(x, reduced("uint8", "sum", inputs));
        assertGuardsIntact(whole, length, comm.rank);
      }
    });
  });

  full.test("a message of over 2^31 bytes", async () => {
    await passJob(2, async () => {
      using comm = await init();
      const x = new Uint8Array(2 ** 31 + 5);
      const marks = [0, 2 ** 31 - 1, 2 ** 31, 2 ** 31 + 4];
      for (const at of marks) x[at] = comm.rank + 1;
      comm.allReduce(x);
      for (const at of marks) x[at] += comm.rank;
      comm.broadcast(x, { root: 1 });
      for (const at of marks) x[at] += comm.rank;
      if (comm.rank === 0) comm.send(x, 1);
      else comm.recv(x, 0);
      assert.deepEqual(
        marks.map((at) => x[at]),
        [4, 4, 4, 4],
      );
    });
  });

  full.test("many small calls with changing data, roots and delays", async () => {
    await passJob(2, async () => {
      using comm = await init();
      const arrays = [2, 20, 300].map((length) => new Int32Array(length));
      for (let i = 0; i < 300_000; i++) {
        const x = arrays[i % 3].fill(i + comm.rank);
        const root = (i >> 7) & 1;
        if (i % 50_000 === comm.rank) Bun.sleepSync(5);
        if (i & 64) comm.allReduce(x);
        else comm.broadcast(x, { root });
        const expected = i & 64 ? 2 * i + 1 : i + root;
        if (x[0] !== expected || x.at(-1) !== expected) assert.fail(`call ${i} gave ${x[0]}…${x.at(-1)}`);
      }
    });
  });

  test("16-bit floats accumulate in float32", async () => {
    await passJob(5, async () => {
      using comm = await init();
      const x = Float16Array.of(comm.rank === 0 ? 2048 : 1);
      comm.allReduce(x);
      assert.equal(x[0], 2052);
    });
  });

  test("no rank leaves a barrier before all have reached it", async () => {
    await passJob(3, async () => {
      using comm = await init();
      Bun.sleepSync(50 * comm.rank);
      const reached = Float64Array.of(Date.now());
      comm.barrier();
      const left = Date.now();
      comm.allReduce(reached, { op: "max" });
      assert(left >= reached[0]);
    });
  });

  full.test("calls allocate nothing", async () => {
    await passJob(2, async () => {
      const { heapStats } = await import("bun:jsc");
      using comm = await init();
      const arrays = [new Float32Array(2), new Float32Array(5000), comm.alloc("float32", 5000)];
      const [options, gathered] = [{ op: "max" }, new Float32Array(4)];
      const calls = (count) => {
        for (let i = 0; i < count; i++) {
          comm.allReduce(arrays[i % 3], options);
          comm.broadcast(arrays[i % 3]);
          comm.barrier();
          comm.allGather(arrays[0], gathered);
          comm.allToAll(arrays[1], arrays[2]);
          comm.sendRecv(arrays[1], 1 - comm.rank, arrays[2], 1 - comm.rank);
          if (comm.rank === 0) comm.send(arrays[i % 3], 1);
          else comm.recv(arrays[i % 3], 0);
        }
      };
      calls(30_000);
      Bun.gc(true);
      const before = heapStats().objectCount;
      calls(10_000);
      const made = heapStats().objectCount - before;
      assert(made < 1000, `${made} new objects`);
    });
  });
});

describe("memory", () => {
  test("an array from alloc is ordinary, outlives its communicator, and is unmapped when collected", async () => {
    await passJob(2, async () => {
      const mapped = async () => (await Bun.file("/proc/self/maps").text()).match(/memfd:bunccl/g).length;
      let kept = new Float64Array();
      {
        using comm = await init();
        kept = comm.alloc("float64", 5000);
        assert.deepEqual(kept, new Float64Array(5000));
        comm.allReduce(kept.fill(comm.rank + 1));
        for (let i = 0; i < 200; i++) comm.alloc("uint8", 100_000);
      }
      await Bun.sleep(0);
      Bun.gc(true);
      assert((await mapped()) < 20);
      assertAll(kept, 3);
    });
  });

  test("opening and closing leaves no descriptor or mapping, and needs no socket or /dev/shm", async () => {
    await passJob(2, async () => {
      const { readlinkSync } = await import("node:fs");
      const maps = () => readFileSync("/proc/self/maps", "utf8");
      const files = () => readdirSync("/proc/self/fd");
      const held = () => [files().length, maps().match(/memfd:bunccl/g).length];
      (await init()).close();
      const before = held();
      for (let i = 0; i < 30; i++) {
        using comm = await init();
        comm.barrier();
        assert(!maps().includes("/dev/shm"));
      }
      assert.deepEqual(held(), before);
      // The listing includes the descriptor that it was read through, which is closed by now.
      const open = files()
        .slice(3)
        .map((fd) => `/proc/self/fd/${fd}`)
        .filter(existsSync);
      for (const path of open) assert(!readlinkSync(path).startsWith("socket"));
    });
  });

  test("two communicators opened at once keep apart", async () => {
    await passJob(2, async () => {
      const [a, b] = await Promise.all([init(), init()]);
      const [x, y] = [inputOf("int32", 9, a.rank), inputOf("int8", 5, a.rank)];
      // A root runs ahead, so the ranks can take the two in opposite orders.
      if (a.rank === 0) a.broadcast(x);
      b.broadcast(y);
      if (a.rank === 1) a.broadcast(x);
      assertSameBits(x, inputOf("int32", 9, 0));
      assertSameBits(y, inputOf("int8", 5, 0));
    });
  });

  test("calls of init are matched in the order made, even where a later one is ready first", async () => {
    await passJob(2, async ({ rank }) => {
      // The first has a planner to load, and the third is refused.
      const calls = [{ algorithm: "planned" }, {}, { timeout: -1 }, {}].map((options) => () => init(options));
      const ends = rank === 0 ? await Promise.allSettled(calls.map((call) => call())) : [];
      if (rank === 1) for (const call of calls) ends.push(...(await Promise.allSettled([call()])));
      assert.deepEqual(
        ends.map(({ value, reason }) => value?.allGatherValues(rank) ?? reason.code),
        [[0, 1], [0, 1], "usage", [0, 1]],
      );
    });
  });

  test("running out of memory is an error on every rank, and the communicator goes on", async () => {
    const size = Math.floor((await import("node:os")).totalmem() / 2 ** 32) + 1;
    await passJob(Math.min(size, 512), async () => {
      using comm = await init();
      assertFails(
        () => comm.alloc("uint8", 2 ** 32),
        "unavailable",
        /Out of host memory: comm.alloc .* needs [\d.]+ [GT]iB/,
      );
      comm.barrier();
    });
  });
});

describe("bad input", () => {
  test("throws a usage error that names the cause, and the communicator goes on", async () => {
    await passJob(2, async () => {
      const comm = await init();
      const x = new Float32Array(8).fill(comm.rank + 1);
      const cases = [
        [() => comm.allReduce([1, 2]), /typed array.*Array/],
        [() => comm.allReduce(undefined), /typed array.*undefined/],
        [() => comm.allReduce(new DataView(x.buffer)), /DataView/],
        [() => comm.allReduce(x, { op: "mean" }), /Unknown operator "mean".*avg/],
        [() => comm.allReduce(x, "max"), /Expected options/],
        [() => comm.allReduce(x, x), /Expected options/],
        [() => comm.allReduce(x, { opp: "max" }), /Unknown option "opp"/],
        [() => comm.allReduce(x, { dtype: "float8" }), /Unknown element type "float8"/],
        [() => comm.allReduce(x, { dtype: "bfloat16" }), /bfloat16 data belongs in a Uint16Array/],
        [() => comm.allReduce(x, { out: new Float32Array(7) }), /out has length 7, but it must have 8/],
        [() => comm.allReduce(x, { out: new Int32Array(8) }), /out holds int32/],
        [() => comm.allReduce(x, { out: null }), /typed array.*null/],
        [() => comm.allReduce(x.subarray(0, 4), { out: x.subarray(3, 7) }), /overlaps/],
        ...[2, -1, 0.5, "1", null].map((root) => [() => comm.broadcast(x, { root }), /root .* out of range.* 0 to 1/]),
        ...[-1, 1.5, Number.NaN, "8"].map((length) => [() => comm.alloc("int8", length), /whole number/]),
        [() => comm.alloc("float32", 2 ** 30 + 1), /ends at 4 GiB/],
        [() => comm.allReduce(x, { stream: 0 }), /stream is for GPU buffers/],
        [() => comm.allGather(x, x), /out has length 8, but it must have 16/],
        [() => comm.allGather(x.subarray(2, 6), x), /x overlaps out, but is not this rank's block/],
        [() => comm.allGather(x, new Float32Array(9), { counts: [8, 1] }), /x has length 8, but it must have 1/],
        [() => comm.allGather(x, x, { counts: [8] }), /counts must have one entry for each of the 2 ranks, but got 1/],
        ...[-1, 1.5, Number.NaN, "1"].map((count) => [
          () => comm.gather(x, null, { counts: [count, 8] }),
          /counts\[0\] must be a whole number/,
        ]),
        [() => comm.gather(x, null, { root: 1 }), /typed array.*null/],
        [() => comm.scatter(null, x, { root: 1 }), /typed array.*null/],
        [() => comm.reduceScatter(x, new Int32Array(4)), /x holds float32, but it must hold int32/],
        [() => comm.allToAll(x, x), /needs two separate buffers/],
        [() => comm.allToAll(x.subarray(0, 3), x.subarray(3, 6)), /length 3, which does not divide among 2 ranks/],
        [() => comm.allToAll(x, x.slice(), { sendCounts: [1, 2] }), /x has length 8, but it must have 3/],
        [
          () => comm.allToAll(x, x.slice(), { sendCounts: [1, 7] }),
          /sendCounts\[1\] is 7, but without recvCounts every block is taken to have 4. Pass recvCounts too/,
        ],
        [() => comm.send(x, 2), /to 2 is out of range/],
        [() => comm.send(x, 1), /send to itself would wait for ever/],
        [() => comm.recv(x, 1), /recv from itself would wait for ever/],
        [() => comm.sendRecv(x, 0, x, 0), /overlaps/],
        [() => comm.group(() => comm.barrier()), /Only send, recv and sendRecv/],
        [() => comm.group(async () => {}), /synchronous/],
        [() => comm.allGatherValues(() => {}), /cannot be cloned/],
        [() => comm.broadcastValue(1, { root: 2 }), /root 2 is out of range/],
        [() => comm.split(undefined), /colour is an integer or null/],
        [() => comm.split(0, 0.5), /key is an integer/],
        [() => comm.alloc("complex64", 1), /Unknown element type/],
      ];
      // Only one rank errs: nothing may have reached the other.
      if (comm.rank === 1) for (const [action, message] of cases) assertFails(action, "usage", message);
      comm.allReduce(x, { out: x.subarray() });
      assert.deepEqual(x, new Float32Array(8).fill(3));

      comm.close();
      comm.close();
      for (const action of [
        () => comm.allReduce(x),
        () => comm.broadcast(x),
        () => comm.barrier(),
        () => comm.send(x, 0),
        () => comm.split(0),
        () => comm.gpu,
        () => comm.alloc("int8", 1),
      ]) {
        assertFails(action, "usage", /closed/);
      }
    });
  });

  test("Buffers, clamped arrays and subclasses count as typed arrays", async () => {
    await passJob(2, async () => {
      using comm = await init();
      for (const x of [Buffer.of(200), Uint8ClampedArray.of(200), new (class extends Uint8Array {})([200])]) {
        comm.allReduce(x);
        assert.equal(x[0], 144);
      }
    });
  });

  test("init checks its options and environment", async () => {
    await passAlone(async () => {
      await assertRejects(init({ transport: "tcp" }), "usage", /transport must be one of: auto, shm, mpi.*"tcp"/);
      await assertRejects(init({ device: "0" }), "usage", /device must be a GPU's number/);
      await assertRejects(init({ timeout: -1 }), "usage", /timeout must be above 0/);
      await assertRejects(init({ timout: 1 }), "usage", /Unknown option "timout"/);
      process.env.BUNCCL_TIMEOUT = "10s";
      await assertRejects(init(), "usage", /BUNCCL_TIMEOUT must be a number of milliseconds, but got "10s"/);
      process.env.BUNCCL_TIMEOUT = " 5000 ";
      process.env.BUNCCL_SIMD = "sse";
      await assertRejects(init(), "usage", /BUNCCL_SIMD must be one of/);
      delete process.env.BUNCCL_SIMD;
      using comm = await init();
      assert.deepEqual([comm.rank, comm.size, comm.localRank], [0, 1, 0]);
    });
  });
});
