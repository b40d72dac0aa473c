// Once a call has failed, its buffers are the script's again, whatever a slow or stopped peer goes on to do.
import { describe, setDefaultTimeout, test } from "bun:test";
import { eachSharing, full, needs, onGpus } from "../support/needs";
import { expectSuccess, keepGoing, passAlone, passJob } from "../support/processes";

setDefaultTimeout(120_000);

describe("a peer that reaches a comm.alloc array after the call has failed", () => {
  // Machine code, which the progress thread runs, would not call a method that has been replaced.
  const env = { BUNCCL_SIMD: "portable" };
  const comesLate = async ({ rank, name, ending }) => {
    const { Windows } = await import("../../src/transport/shm/windows");
    using patient = await init();
    using comm = (await init()).split(0);
    const length = 300_000;
    const [whole, other] = [comm.alloc("int32", 2 * length + 2000).fill(-7), comm.alloc("int32", 2 * length)];
    const x = whole.subarray(1000, -1000).fill(rank + 1);
    const start = {
      allReduce: () => comm.async.allReduce(x),
      reduce: () => comm.async.reduce(x),
      allToAll: () => comm.async.allToAll(x, other),
    }[name];

    if (rank === 1) {
      // It stands still after the ranks have met, until rank 0 has given up and refilled its array.
      const { inputOf } = Windows.prototype;
      Windows.prototype.inputOf = function (peer) {
        Windows.prototype.inputOf = inputOf;
        process.kill(process.pid, "SIGSTOP");
        return inputOf.call(this, peer);
      };
    }
    const pid = patient.allGatherValues(process.pid)[1];
    const ended = start().then(assert.fail, (error) => error);
    let array = whole;
    if (rank === 0) {
      await untilStopped(pid);
      if (ending === "timeout") comm.context.control.watchdog.timeout = 50;
      if (ending === "close") comm.close();
      if (ending === "transfer") array = new Int32Array(whole.buffer.transfer());
      if (ending === "discard") whole.buffer.transfer(0);
      Bun.gc(true);
      await ended;
      if (ending !== "discard") array.fill(100, 1000, -1000);
      process.kill(pid, "SIGCONT");
    }
    const { code } = await ended;
    assert.equal(code, { timeout: "timeout", close: rank === 0 ? "usage" : "peer-lost" }[ending] ?? "usage");
    patient.barrier();
    if (rank !== 0 || ending === "discard") return;
    assert.equal(
      array.findIndex((value, i) => value !== (i < 1000 || i >= array.length - 1000 ? -7 : 100)),
      -1,
    );
  };

  test("leaves it alone after a timeout in allReduce, and gets no result", async () => {
    await passJob(2, comesLate, { env, data: { name: "allReduce", ending: "timeout" } });
  });

  needs("full", "in each collective that works in place, however it ends", () => {
    test.each([
      ["allToAll", "timeout", 3],
      ["reduce", "timeout", 4],
      ["allReduce", "close", 3],
      ["allReduce", "transfer", 2],
      ["allReduce", "discard", 3],
    ])("%s, %s", async (name, ending, size) => {
      await passJob(size, comesLate, { env, data: { name, ending } });
    });
  });
});

needs("full", "a GPU array", () => {
  onGpus("that is refilled while a peer is stopped", (gpus) => {
    const stopsAPeer = async ({ rank, length, awaits }) => {
      using patient = await init();
      const pid = patient.allGatherValues(process.pid)[1];
      for (const name of ["allReduce", "broadcast", "allGather", "sendRecv"]) {
        using comm = await init({ transport: "ipc" });
        const [x, y] = [comm.gpu.alloc("int32", length), comm.gpu.alloc("int32", length / 2)];
        const calls = awaits ? comm.async : comm;
        const call = {
          allReduce: () => calls.allReduce(x, { op: "max" }),
          broadcast: () => calls.broadcast(x, { root: 1 }),
          allGather: () => calls.allGather(y, x),
          sendRecv: () => calls.sendRecv(y, 1 - rank, x.subarray(length / 2), 1 - rank),
        }[name];
        x.fillBytes(rank + 1);
        await call();
        comm.gpu.synchronize();
        comm.barrier();
        comm.context.control.watchdog.timeout = 300;
        if (rank === 0) Bun.spawn(["sh", "-c", `sleep 0.1; kill -STOP ${pid}`]);
        try {
          for (;;) {
            await call();
            comm.gpu.synchronize();
          }
        } catch (error) {
          assert.equal(error.code, "timeout", error.message);
        }
        if (rank === 0) {
          x.write(new Int32Array(length).fill(100));
          process.kill(pid, "SIGCONT");
        }
        comm.context.control.watchdog.timeout = 20_000;
        using _next = comm.shrink();
        patient.barrier();
        if (rank === 0) assertAll(x.read(), 100, name);
      }
    };

    test.each([
      ["one GPU, through the inbox", 1, 2 ** 22, false],
      ["one GPU, in slices", 1, 2 ** 23, true],
      ["one GPU, pushed", 1, 2 ** 12, false],
      ["a GPU each, pushed", 2, 2 ** 12, false],
      ["a GPU each, in slices", 2, 2 ** 23, false],
    ])("keeps what was written: %s", async (_, count, length, awaits) => {
      await passJob(2, stopsAPeer, { env: gpus(count), data: { length, awaits } });
    });
  });

  onGpus("of an awaited call that has failed", (gpus) => {
    test("may be written over any number of times, and summed after shrink()", async () => {
      const refills = async ({ rank }) => {
        using comm = await init();
        const { from, read } = arraysOf(comm, "gpu");
        const x = from(rank, 100);
        await comm.async.allReduce(x);
        comm.barrier();
        if (rank === 2) killSelf();
        await assert.rejects(comm.async.allReduce(x), { code: "peer-lost" });
        // A stream that waits for peers holds its host back after some hundreds of calls.
        for (let i = 0; i < 600; i++) x.write(inputOf("int32", 100, rank));
        using survivors = comm.shrink();
        survivors.allReduce(x);
        assertSameBits(read(x), int32Sum(100, 2));
      };
      expectSuccess(await keepGoing(3, refills, { env: gpus(1) }));
    });
  });

  onGpus("of a planned call that has failed", (gpus, isReal) => {
    const recovers = async ({ rank, transport, awaits }) => {
      const { ScheduleComm } = await import("../../src/comm/rank/schedule-comm");
      using comm = await init({ transport, algorithm: "planned", timeout: 20_000 });
      const [x, own] = [comm.gpu.alloc("int32", 2 ** 17), new Int32Array(2 ** 17).fill(rank + 1)];
      comm.allReduce(x.write(own));
      assert.equal(x.read().at(-1), 6);
      comm.barrier();
      // It dies when the others have gone past the step in which calls are compared.
      if (rank === 2) ScheduleComm.prototype.run = () => Bun.sleepSync(200) ?? killSelf();
      if (awaits) await assert.rejects(comm.async.allReduce(x), { code: "peer-lost" });
      else assert.throws(() => comm.allReduce(x) ?? x.read(), { code: "peer-lost" });
      x.write(own);
      if (!awaits) assert.deepEqual(x.read(), own);
      using next = comm.shrink();
      next.allReduce(x);
      assertAll(x.read(), 3);
    };

    eachSharing(isReal, [
      ["ipc", false],
      ["ipc", true],
      ["nccl", false],
    ])("can be used again, over %s, awaited: %p", async (transport, awaits) => {
      expectSuccess(await keepGoing(3, recovers, { env: gpus(3), data: { transport, awaits } }));
    });
  });

  onGpus("between processes", (gpus) => {
    test.each([1, 3])("gets the right result on each side of the inbox's size, with %d GPUs", async (count) => {
      const body = async ({ rank }) => {
        using comm = await init({ transport: "ipc" });
        for (const length of [2 ** 22, 2 ** 22 + 1, 2 ** 22 + 1001]) {
          using whole = comm.gpu.alloc("int32", 2 * length + 16);
          const inputOf = (r, i) => (i % 1021) * (r + 1) + r;
          for (const [name, isInPlace] of [
            ["allReduce", true],
            ["allReduce", false],
            ["broadcast", true],
            ["broadcast", false],
          ]) {
            const [from, to] = [rank + 1, isInPlace ? rank + 1 : length + 8];
            const expected = new Int32Array(whole.length).fill(-1);
            for (let i = 0; i < length; i++) expected[from + i] = inputOf(rank, i);
            whole.write(expected);
            const out = whole.subarray(to, to + length);
            comm[name](whole.subarray(from, from + length), name === "broadcast" ? { out, root: 1 } : { out });
            for (let i = 0; i < length; i++)
              expected[to + i] = name === "broadcast" ? inputOf(1, i) : inputOf(0, i) + inputOf(1, i) + inputOf(2, i);
            assert.ok(Bun.deepEquals(whole.read(), expected), `${name} of ${length}, in place: ${isInPlace}`);
          }
        }
      };
      await passJob(3, body, { env: gpus(count) });
    });
  });
});

describe("a view that has lost its memory", () => {
  test("is refused by every kind of call, and an empty one is not", async () => {
    await passAlone(async () => {
      using comm = await init();
      const memory = new WebAssembly.Memory({ initial: 1 });
      const resizable = new ArrayBuffer(64, { maxByteLength: 64 });
      const views = [new Float32Array(memory.buffer, 0, 8), new Float32Array(resizable, 32, 8), new Float32Array(8)];
      memory.grow(1);
      resizable.resize(16);
      views[2].buffer.transfer();
      const empty = new Float32Array(0);
      for (const x of views) {
        const calls = [
          (on) => on.allReduce(x),
          (on) => on.allReduce(empty, { out: x }),
          (on) => on.allReduce([Float32Array.of(1), x]),
          (on) => on.allGather(x, empty),
          (on) => on.allToAll(empty, x),
          (on) => on.sendRecv(empty, 0, x, 0),
        ];
        for (const call of calls) {
          assertFails(() => call(comm), "usage", /Float32Array has no memory/);
          await assertRejects(call(comm.async), "usage", /Float32Array has no memory/);
        }
        assertFails(() => comm.sparse().allReduce(x), "usage", /has no memory/);
        assertFails(() => comm.compose().reduce(x, x, { from: "all", to: 0 }), "usage", /has no memory/);
      }
      comm.allReduce(empty);
      comm.allReduce(new Float32Array(resizable, 16));
    });
  });

  onGpus("cannot be made of pinned memory", (gpus) => {
    test("which CUDA knows by its address", async () => {
      const body = () => {
        using gpu = new Device(0);
        const { array } = gpu.allocPinned("int32", 1024);
        assertFails(() => array.buffer.transfer(0), "usage", /cannot be transferred/);
        assert.throws(() => structuredClone(array, { transfer: [array.buffer] }));
        assert.equal(array.length, 1024);
      };
      await passAlone(body, { env: gpus(1) });
    });
  });
});

full.test.each(["transfer", "resize"])(
  "readers of a scatter get no wrong block after the root's buffer's %s",
  (how) => {
    const script = async ({ rank, how }) => {
      using comm = await init();
      const bytes = 1 << 20;
      const buffer = new ArrayBuffer(4 * bytes, how === "resize" ? { maxByteLength: 4 * bytes } : undefined);
      const block = new Uint8Array(bytes);
      if (rank > 0) await Bun.sleep(200);
      const pending = comm.async.scatter(new Uint8Array(buffer, 0, 4 * bytes).fill(7), block);
      if (rank === 0 && how === "resize") buffer.resize(0);
      else if (rank === 0) new Uint8Array(buffer.transfer()).fill(9);
      const error = await pending.catch((error) => error);
      assert(error ? error.code === "usage" : rank > 0 && block.every((value) => value === 7), error);
    };
    return passJob(4, script, { data: { how } });
  },
);

full.test("a scatter posts steps as its long blocks move, so that a deadline sees it go on", () =>
  passJob(4, async ({ rank }) => {
    using comm = await init();
    const [all, { ring }] = [inputOf("uint8", 4 * 8_000_001, 0), comm.context.control];
    const [block, before] = [new Uint8Array(8_000_001), ring.posted];
    comm.scatter(rank === 1 ? all : undefined, block, { root: 1 });
    assert(ring.posted - before >= 8);
    assertSameBits(block, all.subarray(rank * block.length, (rank + 1) * block.length));
  }),
);
