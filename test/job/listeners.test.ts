// A signal listener that runs inside a blocking call, and takes away what the call is using.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { AS_OWN_MACHINE, NO_UCX, runApart } from "../support/network";
import { expectSuccess, passAlone, passJob, passMpi } from "../support/processes";

setDefaultTimeout(120_000);

needs("full", "a listener that detaches a buffer", () => {
  test.each(["program", "sparse", "sendRecv"])("as %s starts, has that call refused", async (name) => {
    const body = async ({ name }) => {
      using comm = await init();
      const [x, out] = [new Float32Array(2 ** 20).fill(1), new Float32Array(2 ** 20)];
      const composition = comm.compose();
      composition.multicast(x, out, { from: 0, to: [0] });
      const [program, sparse] = [await composition.compile(), comm.sparse()];
      process.on("SIGUSR1", () => x.buffer.transfer(0));
      process.kill(process.pid, "SIGUSR1");
      comm.barrier();
      // For sendRecv, the listener falls due between its two halves.
      let reads = 0;
      const options = {
        get dtype() {
          if (reads++ === 0) Bun.sleepSync(2100);
          return "float32";
        },
      };
      if (name !== "sendRecv") Bun.sleepSync(2100);
      const calls = {
        program: () => program.run(),
        sparse: () => sparse.allReduce(x),
        sendRecv: () => comm.sendRecv(x, 0, out, 0, options),
      };
      assert.throws(calls[name], { code: "usage", message: /detached/ });
      assert.equal(comm.allGatherValues(7)[0], 7);
      comm.sendRecv(Float32Array.of(5), 0, out.subarray(0, 1), 0);
      assert.deepEqual([...out.subarray(0, 2)], [5, 0]);
    };
    await passAlone(body, { data: { name } });
  });
});

full.needs("double", "a listener that runs while a call waits", () => {
  test.each(["read", "staged"])("for the GPU, fails a %s call whose host array it detaches", async (name) => {
    const body = async ({ rank, name }) => {
      using comm = await init({ transport: "nccl" });
      const [x, host] = [comm.gpu.alloc("int32", 2 ** 20), new Int32Array(2 ** 20)];
      comm.allReduce(x);
      comm.allReduce(host);
      assert.equal(comm.transports.host, "nccl");
      let moved = host;
      process.on("SIGUSR1", () => (moved = new Int32Array(host.buffer.transfer()).fill(7)));
      slowFill(comm.gpu)(x, 1, 4000);
      comm.allReduce(x);
      process.kill(process.pid, "SIGUSR1");
      assert.throws(() => (name === "read" ? x.read(host) : comm.allReduce(host)), { code: "usage" });
      assertAll(moved, 7, `rank ${rank}`);
    };
    // Between machines that have no MPI or UCX, host arrays go through the GPU.
    const options = { data: { name }, env: doubleEnvironment(NO_UCX) };
    for (const ended of await runApart([0, 1], body, options)) expectSuccess(ended);
  });

  test("for a peer, is refused an array that a pending call has, which could not go on meanwhile", async () => {
    const body = async ({ rank }) => {
      using comm = await init({ transport: "ipc" });
      const pids = comm.allGatherValues(process.pid);
      const x = upload(comm.gpu, Int32Array.of(rank + 1));
      let hasHeard = false;
      process.on("SIGUSR1", () => {
        hasHeard = true;
        if (rank === 1) return;
        assert.throws(() => x.read(), { code: "usage", message: /set a flag/ });
        process.kill(pids[1], "SIGUSR1");
      });
      comm.barrier();
      if (rank === 0) process.kill(process.pid, "SIGUSR1");
      else while (!hasHeard) await Bun.sleep(5);
      const done = comm.async.allReduce(x);
      comm.barrier();
      await done;
      assert.equal(x.read()[0], 3);
    };
    await passJob(2, body, { env: doubleEnvironment(), timeout: 30_000 });
  });

  test.each(["array", "stream", "device", "graph", "program"])("for a peer, may close its %s", async (name) => {
    const body = async ({ rank, name }) => {
      using comm = await init({ transport: "ipc", timeout: 20_000 });
      const pids = comm.allGatherValues(process.pid);
      const x = upload(comm.gpu, new Int32Array(5000).fill(rank + 1));
      const [stream, host] = [comm.gpu.createStream(), new Int32Array(2 ** 18).fill(rank + 1)];
      const graph = comm.gpu.capture(() => comm.allReduce(x));
      const composition = comm.compose();
      composition.reduce(host, host, { from: [0, 1], to: 0 });
      const program = await composition.compile();
      const closed = { array: x, stream, device: comm.gpu, graph, program }[name];
      let hasHeard = false;
      process.on("SIGUSR1", () => {
        hasHeard = true;
        if (rank === 1) return;
        closed.close();
        process.kill(pids[1], "SIGUSR1");
      });
      comm.barrier();
      if (rank === 0) process.kill(process.pid, "SIGUSR1");
      else while (!hasHeard) await Bun.sleep(5);
      if (name === "program") program.run();
      else if (name === "graph") graph.launch();
      else comm.allReduce(x, { stream });
      if (rank === (name === "program" ? 0 : 1)) assertAll(name === "program" ? host : x.read(), 3);
      comm.barrier();
      await new Promise(setImmediate);
      if (rank === 0 && name !== "program") assert.equal((closed.allocation ?? closed).closed, true);
    };
    await passJob(2, body, { env: doubleEnvironment(), data: { name } });
  });
});

needs("full", "a listener that exits with status 0 inside a call", () => {
  const exits = async ({ rank, transport }) => {
    using comm = await init({ transport, timeout: 20_000 });
    const x = transport === "nccl" ? comm.gpu.alloc("int32", 4) : new Int32Array(4);
    process.on("SIGUSR1", () => process.exit(0));
    if (rank === 1) process.kill(process.pid, "SIGUSR1");
    assert.throws(() => comm.recv(x, 1 - rank), { code: "peer-lost", ranks: [1] });
    console.log("told");
  };

  needs("double", "over NCCL", () => {
    test("is reported to its peer", async () => {
      expect(await passJob(2, exits, { env: doubleEnvironment(), data: { transport: "nccl" } })).toBe("told\n");
    });
  });

  needs("mpi", "between machines", () => {
    describe.each(MPIS)("under $name", (mpi) => {
      test("is reported to its peer", async () => {
        const apart = { ...mpi, command: (size) => [...mpi.command(size), ...AS_OWN_MACHINE] };
        expect(await passMpi(apart, 2, exits, { data: { transport: "auto" } })).toContain("told");
      });
    });
  });
});
