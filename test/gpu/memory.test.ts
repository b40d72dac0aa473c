import { setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { full, needs, onGpus } from "../support/needs";
import { moduleOf, passAlone, passJob } from "../support/processes";

setDefaultTimeout(120_000);

onGpus("alloc's pool", (gpus) => {
  test("hands a closed array's memory out again, as zeros", async () => {
    const script = () => {
      using gpu = new Device(0);
      const first = gpu.alloc("int32", 1000).fillBytes(7, { stream: gpu.createStream() });
      const { address } = first;
      first.close();
      // CUDA itself would give this one the place of the first.
      gpu.alloc("int32", 999);
      for (let i = 0; i < 300; i++) gpu.alloc("uint8", 4000).close();
      const second = gpu.alloc("float32", 1000);
      assert.equal(second.address, address);
      assert.notEqual(gpu.alloc("float32", 1000).address, address);
      assertSameBits(second.read(), new Float32Array(1000));
      assertFails(() => first.read(), "usage", /after it was closed/);
    };
    await passAlone(script, { env: gpus(1) });
  });

  full.test("never hands out memory that a stream, a graph, an importer or a library may still use", async () => {
    const script = () => {
      using gpu = new Device(0);
      using other = new Device(0);
      const [fill, add] = [slowFill(other), adder(gpu)];
      const zeros = (length) => new Int32Array(length);

      const aliased = gpu.alloc("int32", 100);
      gpu.synchronize();
      fill(other.wrap(aliased.address, "int32", 100), 5, 200);
      aliased.close();
      const next = gpu.alloc("int32", 100);
      other.synchronize();
      assertSameBits(next.read(), zeros(100));

      const captured = gpu.alloc("int32", 200);
      const graph = gpu.capture(() => add(captured, 1));
      graph.launch();
      captured.close();
      assertSameBits(gpu.alloc("int32", 200).read(), zeros(200));
      assertFails(() => graph.launch(), "usage", /after it was closed/);

      const exported = gpu.alloc("int32", 300).fillBytes(1);
      const imported = other.importArray(exported.export());
      exported.close();
      gpu.alloc("int32", 300).read();
      assertSameBits(imported.read(), zeros(300).fill(0x01010101));

      const parked = gpu.alloc("int32", 400);
      const { address } = parked;
      parked.allocation.park();
      parked.close();
      assert.notEqual(gpu.alloc("int32", 400).address, address);
    };
    await passAlone(script, { env: gpus(1) });
  });
});

full.needs("double", "alloc's pool, on a small GPU", () => {
  test("is bounded, counts as free, and is given back for a larger array and on closing", async () => {
    const script = async () => {
      const MiB = 2 ** 20;
      using observer = new Device(0);
      const gpu = new Device(0);
      // The double has a file for each allocation.
      const files = () => readdirSync("/proc/self/fd").length;
      const before = files();
      for (let i = 1; i <= 100; i++) gpu.alloc("uint8", i).close();
      assert.equal(files() - before, 32);
      for (let i = 0; i < 10; i++) gpu.alloc("uint8", 15 * MiB + i).close();
      assert.equal(files() - before, 4);
      assert.equal(observer.memory().free, 100 * MiB);
      observer.alloc("uint8", 100 * MiB).close();
      assert.equal(files(), before);
      gpu.alloc("uint8", MiB).close();
      gpu.alloc("uint8", 5);
      gpu.close();
      assert.equal(files(), before);
    };
    await passAlone(script, { env: doubleEnvironment({ DOUBLE_MEMORY_MIB: "100" }) });
  });
});

needs("two-cores", "with several cores", () =>
  full.onGpus("write and read of large arrays", (gpus) => {
    test("move every byte and no other, after earlier uses, and unpin their memory with the device", async () => {
      const script = async () => {
        const { randomFillSync } = await import("node:crypto");
        const { libcudart } = await import("../../ffi/cudart");
        const MiB = 2 ** 20;
        const { Stream } = await import("../../src/cuda/stream");
        const calls = { plain: 0, unpins: 0 };
        const { raw } = libcudart;
        beforeCalls(Stream, "copy", () => calls.plain++);
        const unpin = (address) => ++calls.unpins && raw.cudaHostUnregister(address);
        libcudart.raw = new Proxy({}, { get: (_, name) => (name === "cudaHostUnregister" ? unpin : raw[name]) });
        // The last GPU, by a number that JavaScript holds as a double.
        const gpu = new Device(Float64Array.of(Device.count() - 1)[0]);
        const x = gpu.alloc("uint8", 65 * MiB);
        for (let i = 0; i < 4; i++) x.read();
        assert.equal(calls.plain, 3);
        calls.plain = 0;
        for (const [skew, bytes] of [64 * MiB + 5, 12 * MiB, 13 * MiB - 1, 16 * MiB + 1, 35 * MiB + 77].entries()) {
          const data = randomFillSync(new Uint8Array(bytes + skew)).subarray(skew);
          const expected = Buffer.concat([Buffer.alloc(3, POISON), data, Buffer.alloc(3, POISON)]);
          const whole = x.subarray(0, bytes + 6).fillBytes(POISON);
          whole.subarray(3, -3).write(data);
          data.fill(0);
          assert(expected.equals(whole.read()));
          const out = new Uint8Array(new SharedArrayBuffer(bytes + 6)).fill(POISON);
          whole.subarray(3, -3).read(out.subarray(3, -3));
          assert(expected.equals(out));
        }
        const y = gpu.alloc("int32", 4 * MiB);
        const [fill, side] = [slowFill(gpu), gpu.createStream()];
        fill(y.subarray(-9), 7, 100, side);
        assert.equal(y.read().at(-1), 7);
        fill(y.subarray(-9), 8, 100, side);
        assert.equal(
          y
            .write(new Int32Array(4 * MiB).fill(9))
            .read()
            .at(-1),
          9,
        );
        assert.equal(calls.plain, 0);

        // Pinned memory needs no pipeline.
        const { array } = gpu.allocPinned("int32", 4 * MiB);
        assert.deepEqual([y.read(array).at(-1), calls.plain], [9, 1]);
        gpu.close();
        assert.equal(calls.unpins, 2);
      };
      await passAlone(script, { env: { ...gpus(2), BUNCCL_SIMD: "portable" } });
    });

    test("do not wait for a collective on another stream, whose peer waits for them", async () => {
      const script = async ({ rank }) => {
        using comm = await init({ timeout: 20_000 });
        const { gpu } = comm;
        const [small, large] = [gpu.alloc("int32", 1).write(Int32Array.of(rank + 1)), gpu.alloc("uint8", 2 ** 26)];
        const stream = gpu.createStream();
        comm.allReduce(small);
        for (const value of [1, 2, 3]) {
          const data = new Uint8Array(2 ** 26).fill(value + rank);
          const pending = rank === 0 && comm.async.allReduce(small, { stream });
          if (rank === 0) assert(Buffer.from(large.write(data).read().buffer).equals(data));
          if (rank === 0) comm.send(Uint8Array.of(1), 1);
          else comm.recv(new Uint8Array(1), 0);
          await (pending || comm.async.allReduce(small, { stream }));
        }
        assert.equal(small.read()[0], 24);
      };
      await passJob(2, script, { env: gpus(1) });
    });

    test("leave a process whole when their Worker is terminated", async () => {
      const copier = () => {
        const [x, data] = [new Device(0).alloc("uint8", 2 ** 26), new Uint8Array(2 ** 26)];
        for (let i = 0; ; i++) if (x.write(data).read(data) && i === 2) postMessage("copying");
      };
      const script = async ({ module }) => {
        const { Worker } = await import("node:worker_threads");
        const worker = new Worker(`import(${JSON.stringify(module)}).then((m) => m.default())`, { eval: true });
        await once(worker, "message");
        await worker.terminate();
        using gpu = new Device(0);
        const data = Buffer.alloc(2 ** 26, "bunccl!");
        for (let i = 0; i < 3; i++) assert(data.equals(gpu.alloc("uint8", data.length).write(data).read()));
      };
      await passAlone(script, { data: { module: moduleOf(copier) }, env: gpus(1) });
    });
  }),
);
