// Ranks that come to a running job.
import { expect, setDefaultTimeout, test } from "bun:test";
import { tryGrowth } from "../chaos/growth-trial";
import { apart, full, needs, onGpus } from "../support/needs";
import { onMachines } from "../support/network";
import { CLI, expectSuccess, freePort, keepGoing, passJob, run, scriptOf, sortedLines } from "../support/processes";

setDefaultTimeout(120_000);

const launch = (flags, body, { data, ...options } = {}) =>
  run([...CLI, "run", ...flags.map(String), scriptOf(body, data)], options);

test("a job with no rendezvous has nobody to take in", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    assert.deepEqual([await comm.grow(), comm.isNewcomer, comm.localSize, comm.machine], [null, false, 2, 0]);
    await assertRejects(comm.grow({ ranks: 1 }), "unavailable", /--restarts or --rendezvous/);
    await assertRejects(comm.grow({ ranks: 0 }), "usage", /ranks/);
    assert.deepEqual(comm.allGatherValues(rank), [0, 1]);
  });
});

const replaces = async ({ rank, transport, onGpu }) => {
  let comm = await init({ transport });
  if (!comm.isNewcomer) {
    if (rank === 0) killSelf();
    using failed = comm;
    assertFails(() => failed.barrier(), "peer-lost", /Lost rank 0/);
    using rest = failed.shrink();
    comm = await rest.grow({ ranks: 1 });
  }
  const own = new Int32Array(5000).fill(10 ** comm.rank);
  const x = onGpu ? upload(comm.gpu, own) : own;
  comm.allReduce(x);
  const sums = [...new Set(onGpu ? x.read() : x)];
  console.log(
    `${rank} ${comm.rank} ${comm.isNewcomer} ${comm.localSize} ${comm.transports[onGpu ? "gpu" : "host"]} ${sums}`,
  );
  comm.close();
};
const afterReplacing = (transport) => [
  `0 2 true 3 ${transport} 111`,
  `1 0 false 3 ${transport} 111`,
  `2 1 false 3 ${transport} 111`,
];

test("--restarts replaces a rank, which comes last and shares its machine's memory", async () => {
  expect(sortedLines(expectSuccess(await launch(["-n", 3, "--restarts", 1], replaces)))).toEqual(afterReplacing("shm"));
});

needs("full", "a replacement", () => {
  onGpus("takes part", (gpus) => {
    test.each(["ipc", "nccl"])("over %s", async (transport) => {
      const options = { data: { transport, onGpu: true }, env: gpus(transport === "nccl" ? 3 : 1) };
      const result = await launch(
        ["-n", 3, "--restarts", 1],
        transport === "nccl" ? apart(replaces) : replaces,
        options,
      );
      expect(sortedLines(expectSuccess(result))).toEqual(afterReplacing(transport));
    });
  });

  test("that nobody takes in ends quietly, and the job's status is that of the rest", async () => {
    const body = async ({ rank, goesOn }) => {
      using comm = await init();
      if (rank === 1) process.exit(7);
      assertFails(() => comm.barrier(), "peer-lost", /Lost rank 1/);
      if (goesOn) comm.shrink().close();
    };
    for (const goesOn of [true, false]) {
      const { status, stderr } = await launch(["-n", 2, "--restarts", 3], body, { data: { goesOn } });
      expect([status, stderr.match(/is not needed/g)?.length], stderr).toEqual([goesOn ? 0 : 7, 1]);
    }
  });

  test("that dies during grow is itself replaced", async () => {
    const body = async ({ rank, mark }) => {
      if (process.env.BUNCCL_ROLE === "replacement" && !(await Bun.file(mark).exists())) {
        await Bun.write(mark, "");
        const { CommContext } = await import("../../src/comm/rank/context");
        CommContext.open = killSelf;
      }
      let comm = await init();
      if (!comm.isNewcomer) {
        if (rank === 1) process.exit(3);
        assertFails(() => comm.barrier(), "peer-lost", /Lost rank 1/);
        comm = await comm.shrink().grow({ ranks: 1 });
      }
      console.log(comm.allGatherValues(comm.isNewcomer).join());
    };
    const options = { data: { mark: `${scriptOf("")}.mark` } };
    expect(expectSuccess(await launch(["-n", 2, "--restarts", 2], body, options))).toBe("false,true\n".repeat(2));
  });
});

const takesTwo = async () => {
  let comm = await init();
  if (!comm.isNewcomer) comm = await comm.grow({ ranks: 2 });
  const x = Float32Array.of(comm.rank + 1);
  comm.allReduce(x);
  console.log(`${comm.rank} ${comm.isNewcomer} ${comm.machine} ${comm.transports.host} ${x[0]}`);
};

needs("full", "--join", () => {
  const withBoth = (founders, newcomers, env?) => {
    const address = `127.0.0.1:${freePort()}`;
    return Promise.all([
      launch(["-n", 2, "--join", address], newcomers, { env }),
      launch(["-n", 1, "--rendezvous", address], founders),
    ]);
  };

  test("needs the job's secret, and grow() gives up at its deadline", async () => {
    const waits = async () => {
      using comm = await init({ timeout: 3000 });
      await assertRejects(comm.grow({ ranks: 1 }), "timeout", /3000 ms for 1 to join/);
      assert.equal(await comm.grow(), null);
    };
    const [strangers, job] = await withBoth(waits, () => assertRejects(init(), "unavailable", /secret differs/), {
      BUNCCL_SECRET: "another",
    });
    for (const result of [strangers, job]) expectSuccess(result);
  });

  test("with other options is a mismatch, after which the job goes on", async () => {
    const refuses = async () => {
      using comm = await init();
      await assertRejects(comm.grow({ ranks: 2 }), "mismatch", /transport: "shm"/);
      comm.barrier();
    };
    for (const result of await withBoth(refuses, () =>
      assertRejects(init({ transport: "shm" }), "mismatch", /transport/),
    ))
      expectSuccess(result);
  });

  needs("ucx", "from another machine", () =>
    needs("netns", "over a network", () => {
      test("brings its ranks to a job that had one machine", async () => {
        const script = scriptOf(takesTwo);
        const result = await onMachines(2, [
          [0, ...CLI, "run", "-n", 1, "--rendezvous", "host0:29400", script],
          [1, ...CLI, "run", "-n", 2, "--join", "host0:29400", script],
        ]);
        expect(sortedLines(expectSuccess(result))).toEqual([
          "0 false 0 shm+ucx 6",
          "1 true 1 shm+ucx 6",
          "2 true 1 shm+ucx 6",
        ]);
      });
    }),
  );
});

test("after a loss, init() joins the ranks that are left, each time", async () => {
  const result = await keepGoing(4, async ({ rank }) => {
    for (const victim of [1, 3]) {
      using comm = await init();
      if (rank === victim) killSelf();
      assertFails(() => comm.barrier(), "peer-lost", /Lost rank/);
    }
    for (let i = 0; i < 5; i++) {
      using comm = await init();
      assert.deepEqual(comm.allGatherValues(rank), [0, 2]);
    }
  });
  expectSuccess(result);
});

needs("ucx", "seeded jobs that kill, shrink, restart and grow", () => {
  full.test.each([1, 2, 3, 4, 5, 6])("end with the right results, seed %d", async (seed) => {
    expect(await tryGrowth(seed)).toBeUndefined();
  });
});

full.test("a collective is refused while grow() is pending, and the communicator goes on", async () => {
  const body = async ({ rank }) => {
    using comm = await init({ timeout: 3000 });
    const growing = comm.grow({ ranks: 1 });
    await Bun.sleep(300);
    assertFails(() => comm.barrier(), "usage", /still in grow/);
    await assertRejects(growing, "timeout", /still works/);
    assert.deepEqual(comm.allGatherValues(rank), [0, 1]);
  };
  expectSuccess(await launch(["-n", 2, "--restarts", 1], body));
});

full.test("init() gathers all survivors, even those that had no call with the lost rank", async () => {
  const body = async ({ rank }) => {
    using all = await init();
    using pair = all.split(rank % 2);
    all.barrier();
    if (rank === 2) killSelf();
    if (rank === 0) assertFails(() => pair.barrier(), "peer-lost", /Lost rank/);
    using left = await init();
    console.log(left.allGatherValues(rank).join());
  };
  expect(sortedLines((await launch(["-n", 4, "--keep-going"], body)).stdout)).toEqual(Array(3).fill("0,1,3"));
});
