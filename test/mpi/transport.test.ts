// A Communicator under each MPI's launcher.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { passAlone, passMpi, runMpi, sortedLines } from "../support/processes";
import { asynchrony, control, sameBits, transfers } from "../support/scenarios";
import { BRIEF, FULL, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

needs("mpi", "a Communicator", () => {
  test("that runs alone can use MPI", async () => {
    const data = { transport: "mpi", memories: ["host"], settings: BRIEF };
    expect(await passAlone(sweepScript, { data })).toBe("1 ranks, host mpi, GPU undefined\n");
  });

  describe.each(MPIS)("under $name", (mpi) => {
    const overMpi = { data: { transport: "mpi", memory: "host" } };

    full.test("runs every collective, type, operator and length over mpi", async () => {
      const data = { transport: "mpi", memories: ["host"], settings: { ...FULL, long: [1_300_007], exact: true } };
      expect(await passMpi(mpi, mpi.ranks, sweepScript, { data })).toContain(`${mpi.ranks} ranks, host mpi`);
    });

    full.test("keeps to shared memory on one machine", async () => {
      expect(await passMpi(mpi, 2, sweepScript, { data: { memories: ["alloc"], settings: BRIEF } })).toContain(
        "2 ranks, host shm",
      );
    });

    test("makes transfers", () => passMpi(mpi, mpi.ranks, transfers, overMpi));
    full.test("makes asynchronous calls", () => passMpi(mpi, mpi.ranks, asynchrony, overMpi));
    full.test("has values and split", async () => {
      expect(sortedLines(await passMpi(mpi, mpi.ranks, control, overMpi))).toHaveLength(mpi.ranks);
    });

    full.test("passes NaN on in min and max, wraps narrow integers, and orders unsigned ones", async () => {
      const settings = { names: ["allReduce", "reduce"], ops: ["min", "max", "avg"], lengths: [1000] };
      await passMpi(mpi, 2, sweepScript, { data: { transport: "mpi", memories: ["host"], settings } });
    });

    full.test("gives every rank the same bits in every run, whoever comes first", () =>
      passMpi(mpi, mpi.ranks, sameBits, overMpi),
    );

    full.test("ends the job at the deadline if a rank leaves before init", async () => {
      const { status, stdout, stderr } = await runMpi(
        mpi,
        2,
        async ({ rank }) => rank === 0 && (await init({ timeout: 1000 })),
      );
      // Some launchers notice first.
      expect(stdout + stderr).toMatch(/MPI has waited 1000 ms for a rank to call init|without calling .?init/i);
      expect(status).not.toBe(0);
    });

    test.if(mpi.abi !== "openmpi")("is one job also when the launcher gives no size", async () => {
      const onPort = { ...mpi, command: (size) => [...mpi.command(size), "-pmi-port"] };
      expect(await passMpi(onPort, 2, async () => console.log((await init()).size))).toBe("2\n2\n");
    });

    full.test("keeps a wait's deadline while other calls go on", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        using busy = await init({ transport: "mpi" });
        using hasty = await init({ transport: "mpi", timeout: 1000 });
        const [isWaiting, nothing] = [Int32Array.of(1 - rank), new Int8Array(1)];
        const standing =
          rank === 0 && assertRejects(hasty.async.recv(nothing, 1), "timeout", /rank 1/).then(() => isWaiting.fill(0));
        for (let anyWaits = 1; anyWaits; await Bun.sleep(20)) {
          const flag = isWaiting.slice();
          busy.allReduce(flag);
          [anyWaits] = flag;
        }
        await standing;
      });
    });

    full.test("moves over 2^31 bytes", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        using comm = await init({ transport: "mpi" });
        const whole = new Uint8Array(2 ** 31 + 8);
        const x = whole.subarray(0, 2 ** 31 + 5);
        const marks = [0, 2 ** 31 - 1, 2 ** 31, 2 ** 31 + 4];
        const after = (call, expected) => {
          for (const at of marks) x[at] = rank + 1;
          call();
          assertSameBits(
            Uint8Array.from(marks, (at) => x[at]),
            Uint8Array.from(expected),
          );
        };
        after(() => comm.allReduce(x), [3, 3, 3, 3]);
        after(() => comm.allReduce(new Int32Array(whole.buffer)), [3, 3, 3, 3]);
        after(() => comm.broadcast(x, { root: 1 }), [2, 2, 2, 2]);
        after(() => (rank === 0 ? comm.send(x, 1) : comm.recv(x, 0)), [1, 1, 1, 1]);
        after(
          () => comm.allGather(rank ? x.subarray(1) : x.subarray(0, 1), x, { counts: [1, x.length - 1] }),
          [1, 2, 2, 2],
        );
      });
    });

    full.test("names a rank that has left, and a late one, and the job still ends cleanly", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        using patient = await init({ transport: "mpi" });
        using hasty = await init({ transport: "mpi", timeout: 1000 });
        if (rank === 1) return await Bun.sleep(2000);
        assert.deepEqual(assertFails(() => hasty.allReduce(new Int32Array(9)), "timeout", /rank 1/).ranks, [1]);
        assertFails(() => patient.allReduce(new Int32Array(9)), "peer-lost", /Lost rank 1/);
      });
    });

    full.test("refuses a split while an init is pending, and goes on", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        using comm = await init();
        const pending = init();
        assertFails(() => comm.split(0), "usage", /Await init/);
        assertFails(() => comm.subset([0]), "usage", /Await init/);
        using other = await pending;
        using child = comm.split(0, -rank);
        assert.deepEqual([...other.allGatherValues(rank), ...child.allGatherValues(rank)], [0, 1, 1, 0]);
      });
    });

    full.test("ends the job if a rank never gets to MPI's split", async () => {
      const body = async ({ rank }) => {
        // MPI's start can take longer than the short deadline.
        await init();
        const comm = await init({ timeout: 2000 });
        const { control } = comm.context;
        const { allGatherResults } = control;
        let steps = 0;
        control.allGatherResults = function* (action) {
          const results = yield* allGatherResults.call(control, action);
          if (++steps === 4 && rank === 1) Bun.sleepSync(60_000);
          return results;
        };
        comm.split(0);
      };
      const { status, stdout, stderr } = await runMpi(mpi, 2, body);
      expect(stdout + stderr).toMatch(/ending the job, because MPI has waited 5000 ms for a rank in call 1, split/);
      expect(status).not.toBe(0);
    });

    full.test.each([
      ["throws", "throw new Error('on purpose')"],
      ["leaves a promise rejected", "Promise.reject(new Error('on purpose'))"],
    ])("ends the job if a rank %s", async (_, how) => {
      const { status, stdout, stderr } = await runMpi(
        mpi,
        2,
        async ({ rank, how }) => {
          const comm = await init({ transport: "mpi" });
          if (rank === 1) new Function(how)();
          else comm.barrier();
        },
        { data: { how } },
      );
      expect(stdout + stderr).toContain("error: on purpose");
      expect(status).not.toBe(0);
      expect(status).not.toBe(137);
    });
  });
});
