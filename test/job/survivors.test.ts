// What the survivors of a failure are told, and how they go on.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { eachSharing, full, has, needs, onGpus } from "../support/needs";
import { LAUNCHERS, onMachines } from "../support/network";
import { expectSuccess, keepGoing, passMpi, scriptOf, sortedLines } from "../support/processes";

setDefaultTimeout(120_000);

/** Ranks of the job die one after another, each in the middle of calls, and the rest add up their own numbers. */
const outlive = async ({ rank, victims, transport, onGpu, isInShrink }) => {
  let comm = await init({ transport, timeout: 60_000 });
  const [length, left] = [onGpu ? 5000 : 300_000, [...Array(comm.size).keys()]];
  const [x, out] = [0, 1].map(() => (onGpu ? comm.gpu.alloc("int32", length) : new Int32Array(length)));
  const sumOf = () => {
    const own = new Int32Array(length).fill(2 ** rank);
    if (onGpu) x.write(own);
    else x.set(own);
    comm.allReduce(x, { out });
    assertAll(
      onGpu ? out.read() : out,
      left.reduce((sum, each) => sum + 2 ** each, 0),
    );
  };
  for (const victim of victims) {
    sumOf();
    if (rank === victim) killSelfIn(0.05);
    const forEver = () => {
      for (;;) sumOf();
    };
    assert.deepEqual(assertFails(forEver, "peer-lost", /Lost rank/).ranks, [left.indexOf(victim)]);
    // The GPU works without the communicator having been closed.
    if (onGpu) assert.equal(x.write(new Int32Array(length).fill(9)).read()[7], 9);
    left.splice(left.indexOf(victim), 1);
    if (isInShrink && rank === left[0]) killSelfIn(0.2);
    if (isInShrink && rank === left[1]) await Bun.sleep(600);
    if (isInShrink) left.shift();
    using old = comm;
    comm = old.shrink();
    assertFails(() => old.barrier(), "peer-lost", /Lost rank/);
    assert.deepEqual(comm.allGatherValues(rank), left);
  }
  sumOf();
  console.log(`${rank} is ${comm.rank} of ${comm.size}`);
};

describe("shrink()", () => {
  test("lets the survivors go on, twice, and the job end well", async () => {
    const result = await keepGoing(5, outlive, { data: { victims: [0, 3] } });
    expect(sortedLines(expectSuccess(result))).toEqual(["1 is 0 of 3", "2 is 1 of 3", "4 is 2 of 3"]);
    expect(result.stderr).toMatch(/rank 0 was killed by SIGKILL.*rank 3 was killed by SIGKILL/s);
  });

  full.test("outlasts a rank that dies in it", async () => {
    const result = await keepGoing(4, outlive, { data: { victims: [1], isInShrink: true } });
    expect(sortedLines(expectSuccess(result))).toEqual(["2 is 0 of 2", "3 is 1 of 2"]);
  });

  full.test("leaves out a rank that threw, names one that never calls it, and excuses only outlived ones", async () => {
    const body = async ({ rank }) => {
      using comm = await init({ timeout: 2000 });
      if (rank === 0) throw new Error("on purpose");
      assertFails(() => comm.barrier(), "peer-lost", /rank 0/);
      using rest = comm.shrink();
      if (rest.rank === 0) assert.deepEqual(assertFails(() => rest.shrink(), "timeout", /must call it/).ranks, [1]);
      else await Bun.sleep(3500);
      console.log(rest.size);
      if (rank === 2) process.exit(3);
    };
    expect(await keepGoing(3, body)).toMatchObject({ status: 3, stdout: "2\n2\n" });
  });

  test("wakes a rank that waits for its caller, and knows of no death", async () => {
    const result = await keepGoing(3, async ({ rank }) => {
      using comm = await init();
      using pair = comm.split(rank === 0 ? null : 0);
      comm.barrier();
      if (rank === 2) killSelf();
      assertFails(() => (pair ? pair.barrier() : comm.recv(new Int8Array(1), 1)), "peer-lost", /Lost rank/);
      using rest = comm.shrink();
      console.log(String(rest.allGatherValues(rank)));
    });
    expect(expectSuccess(result)).toBe("0,1\n0,1\n");
  });

  needs("mpi", "under mpirun", () => {
    test("is refused, with the reason", async () => {
      await passMpi(MPIS[0], 2, async () => {
        using comm = await init();
        assertFails(() => comm.shrink(), "unavailable", /--keep-going/);
      });
    });
  });

  needs("netns", "across machines", () => {
    test("agrees on the survivors, and carries GPU buffers over NCCL", async () => {
      const script = scriptOf(outlive, { victims: [2, 0], onGpu: true });
      const commands = LAUNCHERS["bunccl run"]([2, 2], script).map((words) => words.toSpliced(-1, 0, "--keep-going"));
      const result = await onMachines(2, commands, { env: doubleEnvironment() });
      expect(sortedLines(expectSuccess(result))).toEqual(["1 is 0 of 2", "3 is 1 of 2"]);
    });

    full.test("does not split the job when a death in its last step reaches only some", async () => {
      const body = async ({ rank }) => {
        const { SharedFile } = await import("../../src/host/shared-file");
        let comm = await init();
        comm.barrier();
        if (rank === 3) killSelf();
        const { open } = SharedFile;
        SharedFile.open = (...args) => {
          SharedFile.open = open;
          if (rank === 0) Bun.sleepSync(1000);
          if (rank === 2) killSelfIn(0.3);
          return SharedFile.open(...args);
        };
        while (comm.size > 2) {
          assertFails(() => comm.barrier(), "peer-lost", /Lost rank/);
          using failed = comm;
          comm = failed.shrink();
        }
        console.log(String(comm.allGatherValues(rank)));
      };
      const script = scriptOf(body);
      const commands = LAUNCHERS["bunccl run"]([1, 1, 2], script).map((words) => words.toSpliced(-1, 0, "-k"));
      expect((await onMachines(3, commands)).stdout).toBe("0,1\n0,1\n");
    });
  });
});

onGpus("the survivors", (gpus, isReal) => {
  eachSharing(isReal, [
    ["ipc", 1],
    ["ipc", 3],
    ["nccl", 3],
  ])("shrink over %s on up to %i GPUs", async (transport, count) => {
    const result = await keepGoing(3, outlive, { env: gpus(count), data: { victims: [1], transport, onGpu: true } });
    expect(sortedLines(expectSuccess(result))).toEqual(["0 is 0 of 2", "2 is 1 of 2"]);
  });

  eachSharing(
    isReal,
    ["ipc", "nccl"],
    full.test,
  )("get a rejection for every unfinished call over %s", async (transport) => {
    const body = async ({ rank, transport }) => {
      using comm = await init({ transport });
      const [x, y] = [0, 1].map(() => comm.gpu.alloc("int32", 5000));
      comm.allReduce(x);
      x.read();
      if (rank === 1) slowFill(comm.gpu)(x, 1, 3000);
      comm.barrier();
      const calls = [comm.async.allReduce(x), comm.async.allReduce(y)];
      if (rank === 1) setTimeout(killSelf, 500);
      const codes = (await Promise.allSettled(calls)).map(({ reason }) => reason?.code);
      // A promise may never be looked at, so the first blocking wait says it again.
      assertFails(() => y.read(), "peer-lost", /Lost rank 1/);
      console.log(`${codes} ${y.fillBytes(0).read()[0]}`);
    };
    const { stdout } = await keepGoing(2, body, { env: gpus(2), data: { transport } });
    expect(stdout).toBe("peer-lost,peer-lost 0\n");
  });

  needs(isReal ? "nccl-ranks" : "double", "over NCCL", () =>
    // The double lets only a revoke end a call that is connecting, and RCCL has none.
    test.each(["ncclCommInitRankConfig", "ncclCommSplit", ...(has("nvidia") ? ["ncclAllReduce"] : [])])(
      "hear of a rank that dies before its first %s",
      async (name) => {
        const body = async ({ rank, name }) => {
          const { libnccl } = await import("../../ffi");
          const { NcclCallThread } = await import("../../src/nccl/call-thread");
          if (rank === 1) libnccl.raw = Object.create(libnccl.raw, { [name]: { value: killSelf } });
          // The call thread calls by address. Its peers are then inside NCCL, and waiting to connect.
          beforeCalls(NcclCallThread, "add", (added) => {
            if (rank === 1 && added === name) Bun.sleepSync(300) ?? killSelf();
          });
          using comm = await init({ transport: "nccl", timeout: 60_000 });
          const x = comm.gpu.alloc("int32", 1 << 20);
          const work = () => {
            comm.allReduce(x);
            x.read();
          };
          console.log(assertFails(work, "peer-lost", /Lost rank 1/).ranks[0], x.fillBytes(1).read()[0]);
        };
        const { stdout } = await keepGoing(3, body, {
          env: gpus(3),
          data: { name },
        });
        expect(Bun.stripANSI(stdout)).toBe("1 16843009\n".repeat(2));
      },
    ),
  );
});
