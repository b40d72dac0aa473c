// Jobs on several machines, which are network namespaces with names of their own.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { MPIS } from "../support/mpi";
import { full, needs, onGpus } from "../support/needs";
import { LAUNCHERS, mpirun, NO_UCX, onMachines, runOnMachines } from "../support/network";
import { CLI, expectSuccess, scriptOf, sortedLines } from "../support/processes";
import { asynchrony, control, sameBits, transfers } from "../support/scenarios";
import { sweepScript } from "../support/sweep";

setDefaultTimeout(120_000);

const pass = async (...args) => expectSuccess(await runOnMachines(...args));
const ours = LAUNCHERS["bunccl run"];

/** Every rank's verdict on one failure, which must be the same. */
function expectOneVerdict({ stdout, stderr }, count, verdict) {
  const verdicts = sortedLines(stdout).map((line) => JSON.parse(line));
  expect(verdicts, stderr).toEqual(Array(count).fill(verdict));
}

full.needs("netns", "a job on several machines", () => {
  describe.each(Object.keys(LAUNCHERS))("under %s", (name) => {
    test("has barriers, values and split with no library at all", async () => {
      expect(sortedLines(await pass(LAUNCHERS[name], [2, 1, 2], control, { env: NO_UCX }))).toEqual(
        [0, 1, 2, 3, 4].map((rank) => `rank ${rank} of 5`),
      );
    });

    needs("ucx", "with UCX", () => {
      test("moves arrays over the interface that reached the rendezvous, and listens on no other", async () => {
        await pass(LAUNCHERS[name], [1, 2], async () => {
          using comm = await init();
          const x = new Float32Array(100_000).fill(comm.rank + 1);
          comm.allReduce(x);
          assert.deepEqual([comm.transports.host, new Set(x)], ["shm+ucx", new Set([6])]);
          const sockets = Bun.spawnSync(["ss", "-Hltn"]).stdout.toString().trim().split("\n");
          const addresses = sockets.map((line) => line.split(/\s+/)[3].replace(/:\d+$/, ""));
          // The rendezvous listens on all.
          const own = addresses.filter((address) => address !== "*");
          assert.deepEqual(
            own.map((address) => address.slice(0, 8)),
            Array(comm.localSize).fill("10.77.0."),
          );
          comm.barrier();
        });
      });
    });

    test("shares memory within each machine, and says how to get arrays between them", async () => {
      const output = await pass(LAUNCHERS[name], [2, 2], async () => {
        process.env.CUDA_VISIBLE_DEVICES = "";
        process.env.BUNCCL_LIBUCX = "/nowhere";
        await assertRejects(init({ transport: "shm" }), "unavailable", /works only within one machine/);
        using comm = await init();
        const x = Int32Array.of(comm.rank);
        assertFails(
          () => comm.allReduce(x),
          "unavailable",
          /through MPI, UCX or NCCL.*UCX does not work for ranks 0.*Cannot load UCX/,
        );
        assertFails(() => comm.sendRecv(x, comm.rank ^ 2, x.slice(), comm.rank ^ 2), "unavailable", /Cannot load UCX/);
        const { hostname } = await import("node:os");
        using machine = comm.split(Number(hostname().at(-1)));
        machine.allReduce(x);
        comm.sendRecv(x.slice(), comm.rank ^ 1, x, comm.rank ^ 1);
        console.log(`${comm.rank} ${comm.localRank} ${x[0]}`);
      });
      expect(sortedLines(output)).toEqual(["0 0 1", "1 1 1", "2 0 5", "3 1 5"]);
    });
  });

  test("goes on in communicators that the rank with the rendezvous has left", async () => {
    await pass(LAUNCHERS.torchrun, [1, 1, 1], async ({ rank }) => {
      using comm = await init();
      using rest = comm.split(rank === 0 ? null : 0);
      if (!rest) return;
      await Bun.sleep(1500);
      assert.deepEqual(rest.allGatherValues(rank), [1, 2]);
    });
  });

  test.each([
    [
      "disagrees",
      "comm.allGatherValues(0)",
      "mismatch",
      /ranks 0, 1, 2 called barrier\(\); rank 3 called allGatherValues/,
      4,
    ],
    ["is killed", "process.kill(process.pid, 'SIGKILL')", "peer-lost", /Lost rank 3/, 3],
    ["closes", "return comm.close()", "peer-lost", /Lost rank 3: it closed/, 3],
    ["is late", "return Bun.sleep(4000)", "timeout", /1000 ms for rank 3 in call 2, barrier/, 3],
  ])("names a rank that %s, on every machine", async (_, how, code, message, reporters) => {
    const result = await runOnMachines(
      ours,
      [2, 2],
      async ({ rank, how }) => {
        (await init()).close();
        using comm = await init({ timeout: 1000 });
        try {
          // A slow rank may still be in this one when a peer's failure in the next reaches it.
          comm.barrier();
          await (rank === 3 ? new Function("comm", how)(comm) : comm.barrier());
        } catch ({ code, ranks, message }) {
          console.log(JSON.stringify({ code, ranks, message }));
        }
      },
      { data: { how } },
    );
    expectOneVerdict(result, reporters, { code, ranks: [3], message: expect.stringMatching(message) });
  });

  test("ends on every machine with the status of its first failure", async () => {
    const { statuses, stderr } = await runOnMachines(ours, [1, 2], async ({ rank }) => {
      if (rank === 2) process.exit(9);
      await assertRejects(init(), "peer-lost", /Lost rank 2: it exited with status 9/);
      await Bun.sleep(60_000);
    });
    expect([statuses, stderr]).toEqual([[9, 9], "bunccl run: rank 2 exited with status 9\n".repeat(2)]);
  });

  test("ends if a machine's launcher is killed", async () => {
    const { statuses, stderr } = await runOnMachines(ours, [1, 1], async ({ rank }) => {
      await init();
      if (rank === 1) process.kill(process.ppid, "SIGKILL");
      await Bun.sleep(60_000);
    });
    expect(statuses).toEqual([1, 137]);
    expect(stderr).toContain("bunccl run: the launcher of node 1 (host1) died or exited");
  });

  test("says which rank tried which address, port and interface", async () => {
    const [, second] = LAUNCHERS.torchrun(
      [1, 1],
      scriptOf(() => init({ timeout: 500 })),
    );
    const { stderr } = await onMachines(2, [second]);
    expect(stderr).toMatch(
      /Rank 1 tried for 500 ms to reach the rendezvous at host0:\d+-\d+ \(10.77.0.1:\d+ through eth0: Connection refused\)/,
    );
  });

  onGpus("without MPI or UCX", (gpus, isReal) => {
    const env = () => ({ ...gpus(2), ...NO_UCX, NCCL_SOCKET_IFNAME: undefined, NCCL_IB_DISABLE: "1" });
    // Ranks of one machine can share a real GPU only from NCCL 2.30.
    const layout = isReal ? [1, 1] : [2, 2];

    test("takes GPU buffers and host arrays through NCCL", async () => {
      const data = {
        memories: ["gpu", "host"],
        settings: { dtypes: ["int16", "float64"], ops: ["avg"], lengths: [5], long: [300_001], exact: true },
      };
      expect(await pass(ours, layout, sweepScript, { data, env: env() })).toContain("host nccl, GPU nccl");
    });

    test("builds what NCCL lacks from its transfers", async () => {
      const settings = { dtypes: ["int8", "float8e5m2"], ops: ["avg", "xor", "defined"], lengths: [1001], exact: true };
      const data = {
        memories: ["gpu", "host"],
        settings: { ...settings, names: ["allReduce", "reduceScatter", "scan"] },
      };
      expect(await pass(ours, layout, sweepScript, { data, env: env() })).toContain("host nccl, GPU nccl");
    });

    test.each(["gpu", "host"])("makes transfers of %s memory", (memory) =>
      pass(ours, layout, transfers, { data: { memory, long: 2e6 }, env: env() }),
    );

    test("leaves staging out of a tuning, as it would need MPI or UCX", async () => {
      const commands = LAUNCHERS["bunccl run"]([1, 1], CLI[1]).map((words) => [...words, "tune", "--on", "gpu"]);
      const result = await onMachines(2, commands, { env: env() });
      expect(expectSuccess(result)).toContain("nothing to choose, with only nccl");
      expect(result.stderr).toContain("staged is left out. The staged transport needs MPI or UCX");
    });

    test("points NCCL at the interface that reached the rendezvous", async () => {
      const script = async () => {
        using comm = await init();
        comm.allReduce(comm.gpu.alloc("int32", 1));
        console.log(process.env.NCCL_SOCKET_IFNAME);
      };
      expect(await pass(LAUNCHERS.torchrun, [1, 1], script, { env: env() })).toBe("=eth0\n=eth0\n");
    });
  });

  needs("mpi", "under mpirun", () => {
    describe.each(MPIS)("of $name", (mpi) => {
      // MPICH spins, so it gets only as many ranks as CI has cores.
      const layout = mpi.abi === "openmpi" ? [2, 2] : [1, 1];

      test("runs every collective, over shared memory and MPI", async () => {
        const settings = { lengths: [0, 1001], long: [200_003], exact: true };
        expect(await pass(mpirun(mpi), layout, sweepScript, { data: { memories: ["host"], settings } })).toContain(
          "host shm+mpi",
        );
      });

      test("makes transfers", () => pass(mpirun(mpi), layout, transfers, { data: { memory: "host", long: 2e6 } }));
      test("makes asynchronous calls", () => pass(mpirun(mpi), layout, asynchrony, { data: { memory: "host" } }));
      test("gives the same bits in every run", () => pass(mpirun(mpi), layout, sameBits));
      test("has values and split", () => pass(mpirun(mpi), layout, control));

      test.if(mpi.abi === "openmpi")(
        "sends an all-reduce and a broadcast over the network once for each machine",
        async () => {
          await pass(mpirun(mpi), [3, 3], async () => {
            const sent = async () =>
              Number(
                /eth0:(?:\s+\d+){9}/
                  .exec(await Bun.file("/proc/net/dev").text())[0]
                  .split(/\s+/)
                  .at(-1),
              );
            using comm = await init();
            const x = comm.alloc("float32", 4e6).fill(comm.rank);
            const before = await sent();
            comm.allReduce(x, { op: "avg" });
            comm.broadcast(x, { root: 4 });
            comm.barrier();
            assert.equal(x.at(-1), 2.5);
            const copies = ((await sent()) - before) / x.byteLength;
            assert(copies < (comm.rank < 3 ? 1.2 : 2.2), `${copies} copies`);
          });
        },
      );
    });
  });
});
