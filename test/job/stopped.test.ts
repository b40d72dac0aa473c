// A rank that stands still where its peers cannot simply wait: in an opening, and in NCCL.
import { expect, setDefaultTimeout, test } from "bun:test";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { LAUNCHERS, onMachines } from "../support/network";
import { expectSuccess, passJob, passMpi, runJob, scriptOf } from "../support/processes";

setDefaultTimeout(120_000);

full.describe("a rank that wakes in the last step of an opening, after its peers gave up", () => {
  const wakesLate = async ({ rank, how }) => {
    const { SharedFile } = await import("../../src/host/shared-file");
    using patient = await init();
    using parent = await init({ timeout: 2000 });
    // Memory is committed between the last two steps.
    beforeCalls(SharedFile, "commit", () => rank === 1 && Bun.sleepSync(5000));
    const opening = how === "init" ? init({ timeout: 2000 }) : Promise.try(() => parent.split(rank));
    const { code, ranks } = await opening.catch((error) => error);
    assert.deepEqual([code, ranks], ["timeout", [1]]);
    patient.barrier();
  };

  test.each(["init", "split"])("gets their timeout from %s", async (how) => {
    await passJob(3, wakesLate, { data: { how } });
  });

  needs("netns", "on another machine", () => {
    test("gets it too", async () => {
      const script = scriptOf(wakesLate, { how: "split" });
      expectSuccess(await onMachines(2, LAUNCHERS["bunccl run"]([1, 1], script)));
    });
  });

  needs("mpi", "under mpirun", () => {
    test("stays out of MPI's split", async () => {
      await passMpi(MPIS[0], 2, wakesLate, { data: { how: "split" } });
    });
  });
});

full.needs("double", "a rank that is stopped during NCCL's work", () => {
  test("is named, with the call", async () => {
    const body = async ({ rank }) => {
      using comm = await init({ transport: "nccl", timeout: 4000 });
      const x = comm.gpu.alloc("int32", 5000);
      comm.allReduce(x);
      x.read();
      comm.barrier();
      if (rank === 1) slowFill(comm.gpu)(x, 1, 2000);
      comm.allReduce(x);
      if (rank === 1) process.kill(process.pid, "SIGSTOP");
      console.log(String(assertFails(() => x.read(), "timeout", /on the GPU, up to call 3 .*allReduce/).ranks));
      process.exitCode = 1;
    };
    expect((await runJob(3, body, { env: doubleEnvironment() })).stdout).toBe("1\n1\n");
  });
});
