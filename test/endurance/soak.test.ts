// What shows only after many calls, many communicators or a collection at the wrong moment.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { apart, full } from "../support/needs";
import { passJob } from "../support/processes";

// Each takes seconds, but far longer where other work keeps its ranks from running at the same moment.
const timeout = 600_000;
setDefaultTimeout(timeout);

full.test("ten million small all-reduces with changing data are all right", async () => {
  const script = async ({ rank }) => {
    using comm = await init();
    // The longest is just too long to ride in a slot.
    const inputs = [1, 2, 7, 28, 29].map((length) => new Int32Array(length));
    const outputs = inputs.map((x) => ({ out: x.slice() }));
    const valueAt = (r, call, i) => Math.imul(call + 1, r === 0 ? 0x9e3779b1 : 0x85ebca6b) ^ (i << (8 * r));
    let call = 0;
    for (; call < 10_000_000; call++) {
      const x = inputs[call % 5];
      const options = outputs[call % 5];
      const { out } = options;
      for (let i = 0; i < x.length; i++) {
        x[i] = valueAt(rank, call, i);
        out[i] = 0xa5a5a5a5;
      }
      comm.allReduce(x, options);
      for (let i = 0; i < x.length; i++)
        if (out[i] !== ((valueAt(0, call, i) + valueAt(1, call, i)) | 0)) assert.fail(`call ${call}, element ${i}`);
    }
    console.log(call);
  };
  expect(await passJob(2, script, { timeout })).toBe("10000000\n".repeat(2));
});

/** Opens, uses and closes something `count` times. Each rank prints how much more it holds afterwards. */
async function cycles({ rank, transport, memory, count, mostResidentMiB }) {
  const { heapStats } = await import("bun:jsc");
  const { reclaim } = await import("../../src/cuda/release");
  using outer = await init({ transport });

  /** Four cycles: a communicator, and within it a split, a subset and a program. */
  const round = async (seed) => {
    using comm = await init({ transport });
    const { from, poisoned, read } = arraysOf(comm, memory);
    const check = async (reduce) => {
      const out = poisoned(300);
      await reduce(from(rank, 300, seed), out);
      assertSameBits(read(out), int32Sum(300, 2, seed), `round ${seed}`);
    };
    await check((x, out) => comm.allReduce(x, { out }));
    using reversed = comm.split(0, -rank);
    await check((x, out) => reversed.allReduce(x, { out }));
    using part = comm.subset([1, 0]);
    await check((x, out) => part.allReduce(x, { out }));
    await check(async (x, out) => {
      const draft = comm.compose();
      draft.reduce(x, out, { from: "all", to: 0 });
      draft.fence();
      draft.multicast(out, out, { from: 0, to: "others" });
      using program = await draft.compile({ hierarchy: [2], pipeline: 1, stripes: 1, ring: 1 });
      program.run();
    });
  };
  const held = async () => {
    // Exported memory goes in two moves: the importer's, and then the owner's.
    for (let move = 0; move < 3; move++) {
      outer.barrier();
      reclaim(true);
    }
    // NCCL's communicators are destroyed in the background.
    await Bun.sleep(transport === "nccl" ? 2000 : 0);
    Bun.gc(true);
    // The double leaves a mapping without access where GPU memory has been, to catch later uses.
    const maps = readFileSync("/proc/self/maps", "utf8").match(/^\S+ r.*/gm);
    return {
      descriptors: readdirSync("/proc/self/fd").length,
      threads: readdirSync("/proc/self/task").length,
      sharedMappings: maps.filter((line) => / r..s /.test(line)).length,
      mappings: maps.length,
      objects: heapStats().objectCount,
      residentMiB: Math.round(process.memoryUsage.rss() / 2 ** 20),
      gpuMiB: memory === "gpu" ? -outer.gpu.memory().free / 2 ** 20 : 0,
    };
  };
  for (let i = 0; i < count / 20; i++) await round(i);
  const grow = async (first) => {
    const before = await held();
    for (let i = 0; i < count / 4; i++) await round(first + i);
    const after = await held();
    return Object.fromEntries(Object.keys(after).map((key) => [key, after[key] - before[key]]));
  };
  const growth = await grow(count);
  // A leak goes on through a second stretch, and the heap's or the compiler's one step up does not.
  if (outer.allGatherValues(growth.residentMiB >= mostResidentMiB).includes(true))
    growth.residentMiB = Math.min(growth.residentMiB, (await grow(2 * count)).residentMiB);
  outer.barrier();
  console.log(JSON.stringify(growth));
}

/** The runtime's own threads, code and heap come and go, so the limits are above 0, but below one leak a round. */
function expectFlat(output, { count, mostResidentMiB }) {
  const growths = output.trim().split("\n").map(JSON.parse);
  expect(growths).toHaveLength(2);
  for (const { descriptors, sharedMappings, threads, mappings, objects, residentMiB, gpuMiB } of growths) {
    expect(Math.max(descriptors, sharedMappings, threads, mappings), output).toBeLessThan(Math.min(20, count / 4));
    expect(objects, output).toBeLessThan(2000);
    expect(residentMiB, output).toBeLessThan(mostResidentMiB);
    expect(gpuMiB, output).toBeLessThan(32);
  }
}

/** Every buffer that a call is given is a temporary, and the collector runs while the call is pending. */
async function underCollection({ rank, transport, memory }) {
  using comm = await init({ transport });
  const { from, poisoned, read } = arraysOf(comm, memory);
  const collect = (length) => {
    Bun.gc(true);
    for (let i = 0; i < 8; i++) new Uint8Array(4 * length).fill(POISON);
  };
  for (const [seed, length] of [1, 28, 250, 3000, 70_000, 300_000].entries()) {
    const [sum, got, gathered] = [length, length, 2 * length].map(poisoned);
    // Rank 0's calls cannot finish before it has collected, since rank 1 starts its own only then.
    if (rank === 1) comm.recv(new Int8Array(1), 0);
    const pending = [
      comm.async.allReduce(from(rank, length, seed), { out: sum }),
      comm.async.allGather(from(rank, length + 1, seed).subarray(0, length), gathered),
      comm.async.broadcast(from(rank, length, seed)),
      rank === 0 ? comm.async.recv(got, 1) : comm.async.send(from(rank, length, seed), 0),
    ];
    collect(length);
    if (rank === 0) comm.send(new Int8Array(1), 1);
    await Promise.all(pending);
    collect(length);
    const inputs = inputsOf("int32", length, 2, { seed });
    assertSameBits(read(sum), reduced("int32", "sum", inputs));
    assertSameBits(read(gathered), Buffer.concat(inputs.map((input) => new Uint8Array(input.buffer))));
    if (rank === 0) assertSameBits(read(got), inputs[1]);
  }
}

describe("on the host", () => {
  full.test("1,000 cycles of init, split, subset and compose hold nothing more", async () => {
    const data = { memory: "host", count: 1000, mostResidentMiB: 32 };
    expectFlat(await passJob(2, cycles, { data, timeout }), data);
  });

  test("calls are right under forced collection", () => passJob(2, underCollection, { data: { memory: "host" } }));

  test("a small array gets its result though it moves during the call", async () => {
    const script = async ({ rank }) => {
      const { idleHooks } = await import("../../src/job/progress");
      using comm = await init();
      const calls = [
        [(x) => comm.allReduce(x), 3],
        [(x) => comm.allReduce([x]), 3],
        [(x) => comm.allReduce(Int32Array.of(rank + 1), { out: x }), 3],
        [(x) => comm.broadcast(x, { root: 1 }), 2],
        [(x) => comm.reduceScatter(Int32Array.of(rank + 1, rank + 1), x), 3],
        [(x) => (rank === 0 ? comm.recv(x, 1) : comm.send(x, 0)), 2],
      ];
      for (const [call, expected] of calls) {
        const x = Int32Array.of(rank + 1);
        // The JIT does the same when it installs code that takes the array for a constant.
        const move = () => x.buffer.byteLength;
        comm.barrier();
        if (rank === 1) Bun.sleepSync(50);
        idleHooks.add(move);
        call(x);
        idleHooks.delete(move);
        assert.equal(x[0], expected, `${call}`);
      }
    };
    await passJob(2, script);
  });

  full.test("sums are right while the JIT compiles the loops that use their arrays", async () => {
    await passJob(2, async () => {
      using comm = await init();
      for (let round = 0; round < 1500; round++) {
        const steps = 20 + (round % 150);
        const loop = `const x = new Float64Array(1);
          const work = () => { for (let i = 0; i < ${steps}; i++) x[0] = x[0] + 1; };
          return Array.from({ length: 100 }, () => ((x[0] = comm.rank), work(), comm.allReduce(x), x[0])); // ${round}`;
        assertAll(new Function("comm", loop)(comm), 1 + 2 * steps);
      }
    });
  });

  test("a peer still reads an array from alloc that its owner has dropped the rest of", async () => {
    await passJob(2, async ({ rank }) => {
      using comm = await init();
      for (let seed = 0; seed < 10; seed++) {
        const x = comm.alloc("int32", 200_000).subarray(25, 100_025);
        x.set(inputOf("int32", x.length, rank, { seed }));
        if (seed % 2 === rank) Bun.gc(true);
        comm.allReduce(x);
        assertSameBits(x, int32Sum(x.length, 2, seed));
      }
    });
  });
});

full.onGpus("endurance", (gpus) => {
  describe.each(["ipc", "nccl", "staged"])("over %s", (transport) => {
    const pass = (body, data) =>
      passJob(2, apart(body), { data: { transport, memory: "gpu", ...data }, env: gpus(2), timeout });

    test("cycles of init, split, subset and compose hold nothing more, alone on the GPU", async () => {
      // The other two take far longer to open.
      const count = transport === "ipc" ? 1000 : 40;
      // The free memory in the malloc arenas of NCCL's threads swings by tens of MiB, while what is in use stays flat.
      const data = { count, mostResidentMiB: transport === "nccl" ? 96 : 32 };
      expectFlat(await pass(cycles, data), data);
    });

    test("calls are right under forced collection", () => pass(underCollection));
  });

  test("a copy from pinned memory that nothing refers to survives a collection, and freeing twice is harmless", async () => {
    const script = async () => {
      using comm = await init();
      const x = comm.gpu.alloc("int32", 100_000);
      slowFill(comm.gpu)(x, 1, 100);
      (() => {
        const pinned = comm.gpu.allocPinned("int32", x.length);
        pinned.array.set(inputOf("int32", x.length, 0));
        x.copyFrom(pinned);
      })();
      Bun.gc(true);
      for (let i = 0; i < 20; i++) new Int32Array(x.length).fill(i);
      assertSameBits(x.read(), inputOf("int32", x.length, 0));
      x.close();
      x.close();
      assertFails(() => comm.allReduce(x), "usage", /after it was closed/);
    };
    await passJob(1, script, { env: gpus(1) });
  });
});
