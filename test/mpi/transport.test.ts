// A Communicator under each MPI's launcher.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { init } from "bunccl";
import { MPIS } from "../support/mpi";
import { needs } from "../support/needs";
import { passAlone, passMpi, runMpi, sortedLines } from "../support/processes";
import { assertFails, assertSameBits } from "../support/reference";
import { asynchrony, control, transfers } from "../support/scenarios";
import { BRIEF, FULL, sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

needs("mpi", "a Communicator", () => {
  test("that runs alone can use MPI", async () => {
    const data = { transport: "mpi", memories: ["host"], settings: BRIEF };
    expect(await passAlone(sweepScript, { data })).toBe("1 ranks, host mpi, GPU undefined\n");
  });

  describe.each(MPIS)("under $name", (mpi) => {
    const overMpi = { data: { transport: "mpi", memory: "host" } };

    test("runs every collective, type, operator and length over mpi", async () => {
      const data = { transport: "mpi", memories: ["host"], settings: { ...FULL, long: [1_300_007], exact: true } };
      expect(await passMpi(mpi, mpi.ranks, sweepScript, { data })).toContain(`${mpi.ranks} ranks, host mpi`);
    });

    test("keeps to shared memory on one machine", async () => {
      expect(await passMpi(mpi, 2, sweepScript, { data: { memories: ["alloc"], settings: BRIEF } })).toContain(
        "2 ranks, host shm",
      );
    });

    test("makes transfers", () => passMpi(mpi, mpi.ranks, transfers, overMpi));
    test("makes asynchronous calls", () => passMpi(mpi, mpi.ranks, asynchrony, overMpi));
    test("has values and split", async () => {
      expect(sortedLines(await passMpi(mpi, mpi.ranks, control, overMpi))).toHaveLength(mpi.ranks);
    });

    test("passes NaN on in min and max, wraps narrow integers, and orders unsigned ones", async () => {
      const settings = { names: ["allReduce", "reduce"], ops: ["min", "max", "avg"], lengths: [1000] };
      await passMpi(mpi, 2, sweepScript, { data: { transport: "mpi", memories: ["host"], settings } });
    });

    test("moves over 2^31 bytes", async () => {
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

    test("names a rank that has left, and a late one, and the job still ends cleanly", async () => {
      await passMpi(mpi, 2, async ({ rank }) => {
        using patient = await init({ transport: "mpi" });
        using hasty = await init({ transport: "mpi", timeout: 1000 });
        if (rank === 1) return await Bun.sleep(2000);
        assert.deepEqual(assertFails(() => hasty.allReduce(new Int32Array(9)), "timeout", /rank 1/).ranks, [1]);
        assertFails(() => patient.allReduce(new Int32Array(9)), "peer-lost", /Lost rank 1/);
      });
    });

    test.each([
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
