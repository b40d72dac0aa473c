import { setDefaultTimeout, test } from "bun:test";
import { full, has, onGpus } from "../support/needs";
import { passAlone, passJob } from "../support/processes";

setDefaultTimeout(120_000);

onGpus("a graph", (gpus, isReal) => {
  const hasSeveral = !isReal || has("two-gpus");

  test("runs nothing while it is captured, and its work in order at each launch", async () => {
    const script = async () => {
      using gpu = new Device(0);
      const [add, side] = [adder(gpu), gpu.createStream()];
      const [x, y] = [gpu.alloc("int32", 100), gpu.alloc("int32", 100)];
      const graph = gpu.capture(() => {
        add(x, 1);
        y.copyFrom(x, { stream: side });
        add(y, 10, side);
      });
      assert.equal(x.read()[0], 0);
      add(x, 100, side);
      for (const stream of [undefined, side, undefined]) graph.launch({ stream });
      assert.deepEqual([y.read()[99], x.read()[99]], [113, 103]);

      for (const [work, message] of [
        [() => x.read(), /read\(\) or write\(\) cannot be part of a graph/],
        [() => gpu.synchronize(), /Waiting for a stream cannot/],
        [() => gpu.alloc("int8", 1), /alloc\(\) cannot/],
        [() => gpu.capture(() => {}), /capture\(\) cannot/],
        [() => graph.launch(), /Launching a graph cannot/],
      ]) {
        const partly = () => {
          add(x, 1, side);
          work();
        };
        assertFails(() => gpu.capture(partly), "usage", message);
      }
      assertFails(() => gpu.capture(async () => {}), "usage", /synchronous/);
      const closing = gpu.capture(() => {
        add(y, 1);
        y.close();
      });
      for (const stale of [graph, closing])
        assertFails(() => stale.launch(), "usage", /DeviceArray was used after it was closed/);
      assert.equal(x.read()[0], 103);
    };
    await passAlone(script, { env: gpus(1) });
  });

  full.test.each([...(has("nvidia") ? [["ipc", 1]] : []), ...(hasSeveral ? [["ipc", 2]] : []), ["nccl", 2]])(
    "replays a Communicator's collectives over %s on %i GPUs",
    async (transport, count) => {
      const script = async ({ rank, transport }) => {
        process.env.NCCL_HOSTID = `host${rank}`;
        using comm = await init({ transport, timeout: 30_000 });
        const { gpu } = comm;
        const add = adder(gpu);
        const [x, half, plain] = [3000, 1500, 10].map((length) => gpu.alloc("int32", length));
        const narrow = gpu.alloc("int16", 7);
        gpu.synchronize();
        const borrowed = gpu.wrap(x.address, "int32", 3000);
        // Nothing has run yet, so the transport is set up during the capture.
        const graph = gpu.capture(() => {
          add(x, rank + 1);
          comm.reduceScatter(x, half);
          comm.allGather(half, x);
          comm.allReduce(borrowed, { op: "max" });
          comm.allReduce(narrow);
          add(x, 5);
        });
        for (let seed = 0; seed < 20; seed++) {
          x.write(inputOf("int32", 3000, rank, { seed }));
          narrow.write(inputOf("int16", 7, rank, { seed }));
          if (seed % 5 === rank) Bun.sleepSync(10);
          graph.launch();
          if (seed % 2) comm.allReduce(plain);
          assertSameBits(
            x.read(),
            int32Sum(3000, 2, seed).map((sum) => sum + 8),
          );
          assertSameBits(narrow.read(), reduced("int16", "sum", inputsOf("int16", 7, 2, { seed })));
        }

        assertFails(
          () => gpu.capture(() => comm.send(x, 1 - rank)),
          "usage",
          /A send or recv cannot be part of a graph/,
        );
        let refused: unknown;
        gpu.capture(() => {
          refused = assertRejects(comm.async.allReduce(x), "usage", /An asynchronous call cannot/);
        });
        await refused;

        // Collectives on different streams keep their order, whichever stream is ready first.
        const [sides, fill] = [[gpu.createStream(), gpu.createStream()], slowFill(gpu)];
        const pair = [x, half];
        const branching = gpu.capture(() => {
          for (const [i, array] of pair.entries()) fill(array, 10 * i + rank, i === rank ? 20 : 0, sides[i]);
          for (const [i, array] of pair.entries()) comm.allReduce(array, { stream: sides[i] });
        });
        for (let i = 0; i < 4; i++) {
          branching.launch();
          assert.deepEqual([...new Set(x.read()), ...new Set(half.read())], [1, 21]);
        }

        // The same calls, cut into graphs differently.
        const calls = (count) => gpu.capture(() => Array.from({ length: count }, () => comm.allReduce(plain)));
        const [first] = rank === 0 ? [calls(2)] : [calls(1), calls(1)];
        assertFails(() => first.launch(), "mismatch", /rank 0 called launch\(\) of the graph that captured 2 calls/);
      };
      await passJob(2, script, { data: { transport }, env: gpus(count) });
    },
  );

  test("cannot hold a path through the host, and the communicator goes on", async () => {
    const script = async () => {
      using comm = await init({ transport: "staged" });
      const x = upload(comm.gpu, Int32Array.of(2));
      assertFails(() => comm.gpu.capture(() => comm.allReduce(x)), "usage", /staged transport works on the host/);
      comm.allReduce(x);
      assert.equal(x.read()[0], 4);
    };
    await passJob(2, script, { env: gpus(2) });
  });

  test.each([
    [[0, 0, 0], "ipc"],
    [[0], "ipc"],
    [[0], "nccl"],
    ...(hasSeveral
      ? [
          [[0, 1], "ipc"],
          [[0, 1], "nccl"],
          [[0, 1, 0], "ipc"],
        ]
      : []),
  ])("replays the collectives of a DeviceGroup of %j over %s", async (members, transport) => {
    const script = async ({ members, transport }) => {
      using group = await DeviceGroup.open(members, { transport, timeout: 30_000 });
      const { size, devices } = group;
      const adders = devices.map(adder);
      const [xs, ys] = [1, 2].map(() => devices.map((device) => device.alloc("int32", 6000)));
      const graph = group.capture(() => {
        for (const [rank, add] of adders.entries()) add(xs[rank], 1);
        group.allReduce(xs, { out: ys });
        adders.at(-1)(ys.at(-1), 5);
        group.broadcast(ys, { root: size - 1 });
      });
      for (let seed = 0; seed < 20; seed++) {
        const inputs = inputsOf("int32", 6000, size, { seed });
        for (const [rank, x] of xs.entries()) x.write(inputs[rank]);
        graph.launch();
        if (seed % 2) group.allReduce(ys, { op: "max" });
        for (const y of ys)
          assertSameBits(
            y.read(),
            reduced("int32", "sum", inputs).map((sum) => sum + size + 5),
          );
      }
      if (size > 1) assertFails(() => devices[0].capture(() => group.allReduce(xs)), "usage", /Only some members/);
      assertFails(() => group.capture(() => group.barrier()), "usage", /cannot be part of a graph/);
      assertFails(() => group.capture(() => group.group(() => {})), "usage", /cannot be part of a graph/);
      if (members.join() === "0,1")
        assertFails(() => group.capture(() => ys[0].copyFrom(xs[1])), "usage", /another member's array/);
      xs.at(-1).close();
      assertFails(() => graph.launch(), "usage", /closed/);
      group.synchronize();
    };
    await passAlone(script, { data: { members, transport }, env: { ...gpus(2), CUDA_DEVICE_MAX_CONNECTIONS: "1" } });
  });
});
