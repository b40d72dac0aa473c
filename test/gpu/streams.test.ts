// A Communicator's calls beside the caller's own streams: what waits for what, and what closing one does.
import { setDefaultTimeout, test } from "bun:test";
import { apart, full, onGpus } from "../support/needs";
import { passJob } from "../support/processes";

setDefaultTimeout(120_000);

onGpus("a Communicator", (gpus) => {
  full.test.each(["ipc", "nccl"])("over %s makes a transfer beside work on another stream", async (transport) => {
    const script = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [side, fill] = [comm.gpu.createStream(), slowFill(comm.gpu)];
      const [x, unrelated] = [comm.gpu.alloc("int32", 16), comm.gpu.alloc("int32", 16)];
      const move = () =>
        rank === 0 ? comm.async.send(x, 1, { stream: side }) : comm.async.recv(x, 0, { stream: side });
      // This opens the way, and loads the kernels.
      fill(x, rank + 1, 0);
      await move();
      if (rank === 1) fill(x, -1, 0, side);
      comm.barrier();
      if (rank === 0) fill(unrelated, 1, 3000);
      await move();
      if (rank === 0) assert.equal(comm.gpu.stream.idle, false);
      assertAll(x.read(), 1);
    };
    await passJob(2, apart(script), { data: { transport }, env: gpus(2) });
  });

  full.test("keeps the default stream free while a transfer waits for work on another", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "ipc" });
      const [side, fill] = [comm.gpu.createStream(), slowFill(comm.gpu)];
      const [x, unrelated] = [comm.gpu.alloc("int32", 16), comm.gpu.alloc("int32", 16)];
      // The first round opens the way, and loads the kernels.
      for (const milliseconds of [0, 3000]) {
        comm.barrier();
        fill(x, milliseconds + rank, rank === 0 ? milliseconds : 0, side);
        const moved = rank === 0 ? comm.async.send(x, 1) : comm.async.recv(x, 0);
        fill(unrelated, 7, 0);
        assert.equal(unrelated.read()[0], 7);
        if (rank === 0 && milliseconds > 0) assert.equal(side.idle, false);
        await moved;
        assertAll(x.read(), milliseconds);
      }
    };
    await passJob(2, script, { env: gpus(2) });
  });

  full.test.each(["ipc", "nccl"])("over %s reads a pending sum, with a transfer behind it", (transport) => {
    const script = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [side, fill, arena] = [comm.gpu.createStream(), slowFill(comm.gpu), comm.gpu.alloc("int32", 32)];
      const [a, b] = [0, 16].map((start) => arena.subarray(start, start + 16));
      for (const milliseconds of [0, 300]) {
        fill(arena, rank + 1, 0);
        arena.read();
        comm.barrier();
        // Rank 0 makes both calls before its peer comes, whose work then holds the all-reduce up.
        if (rank === 1) {
          Bun.sleepSync(100);
          fill(a, 2, milliseconds);
        }
        const summed = comm.async.allReduce(a);
        const moved = rank === 0 ? comm.async.send(b, 1, { stream: side }) : comm.async.recv(b, 0, { stream: side });
        assertAll(a.read(), 3);
        await Promise.all([summed, moved]);
        assertAll(b.read(), 1);
      }
    };
    return passJob(2, apart(script), { data: { transport }, env: gpus(2) });
  });

  full.test.each(["ipc", "nccl", "staged"])("over %s finishes calls whose stream is closed meanwhile", (transport) => {
    const script = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [x, y, z] = [0, 1, 2].map(() => comm.gpu.alloc("int32", 16));
      const fill = slowFill(comm.gpu);
      const start = (array, call) => {
        using stream = comm.gpu.createStream();
        fill(array, rank + 1, 20, stream);
        return call({ stream });
      };
      if (rank === 1) await Bun.sleep(200);
      await start(x, (options) => comm.async.allReduce(x, options));
      // Both ranks receive first, so closing must not wait for a transfer.
      await Promise.all([
        start(y, (options) => comm.async.recv(y, 1 - rank, options)),
        start(z, (options) => comm.async.send(z, 1 - rank, options)),
      ]);
      assert.deepEqual([...new Set(x.read()), ...new Set(y.read())], [3, 2 - rank]);
    };
    return passJob(2, apart(script), { data: { transport }, env: gpus(2) });
  });

  full.test("finishes a transfer whose peer comes while its stream is closing", async () => {
    const script = async ({ rank }) => {
      using comm = await init({ transport: "ipc" });
      const [x, y] = [0, 1].map(() => comm.gpu.alloc("int32", 16));
      const [stream, fill] = [comm.gpu.createStream(), slowFill(comm.gpu)];
      const move = () => (rank === 0 ? comm.async.recv(y, 1, { stream }) : comm.async.send(y, 0, { stream }));
      await move();
      fill(y, rank + 1, 0, stream);
      await stream.finished();
      // Closing waits for the default stream, which is busy behind a collective.
      comm.allReduce(x);
      if (rank === 0) fill(x, 1, 800);
      else await Bun.sleep(300);
      const moved = move();
      stream.close();
      await moved;
      assertAll(y.read(), 2);
    };
    await passJob(2, script, { env: gpus(2) });
  });

  test.each(["ipc", "nccl"])("over %s keeps no stream that has been closed", (transport) => {
    const script = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [x, fill] = [comm.gpu.alloc("int32", 16), slowFill(comm.gpu)];
      const streams = Array.from({ length: 40 }, () => {
        using stream = comm.gpu.createStream();
        fill(x, rank + 1, 0, stream);
        comm.allReduce(x, { stream });
        return new WeakRef(stream);
      });
      await Bun.sleep(1);
      Bun.gc(true);
      assert.equal(x.read()[0], 3);
      assert(streams.filter((stream) => stream.deref()).length < 20);
    };
    return passJob(2, apart(script), { data: { transport }, env: gpus(2) });
  });
});
