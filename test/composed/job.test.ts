// Composed programs between real processes.
import { expect, setDefaultTimeout, test } from "bun:test";
import { MPIS, OPEN_MPI } from "../support/mpi";
import { full, needs, onGpus } from "../support/needs";
import { mpirun, runOnMachines } from "../support/network";
import { CLI, expectFailure, expectSuccess, passJob, passMpi, run, runJob, sortedLines } from "../support/processes";

setDefaultTimeout(240_000);

const everything = async ({ random, shape, init: options }) => {
  if (options?.transport === "nccl" || shape.transports?.includes("nccl"))
    process.env.NCCL_HOSTID = `host${process.pid}`;
  using comm = await init({ timeout: 100_000, ...options });
  await checkPrograms(comm, random);
  await checkStandard(comm, { shape, onGpu: random.onGpu });
};

full.test.each([
  [1, 10, {}],
  [4, 80, { hierarchy: [2, 2], stripes: 2, pipeline: 3 }],
  [6, 40, { ring: 3 }],
  [8, 40, { hierarchy: [2, 2, 2], stripes: 4, ring: 2 }],
])("on %i ranks, random programs and the standard collectives match the reference", async (size, seeds, shape) => {
  await passJob(size, everything, { data: { random: { seeds }, shape } });
});

test("what HiCCL gets wrong is right, and send buffers are untouched", async () => {
  await passJob(4, async ({ rank }) => {
    using comm = await init();
    const inputs = inputsOf("int32", 10_001, 4);
    const [send, middle, recv] = [
      inputs[rank].slice(),
      new Int32Array(40_004).fill(-1),
      new Int32Array(40_004).fill(-1),
    ];
    const gathering = comm
      .compose()
      .add("gather", send, middle)
      .fence()
      .multicast(middle, recv, { from: 0, to: "all" });
    using gather = await gathering.compile({ pipeline: 4 });
    gather.run();
    assertSameBits(recv, Int32Array.from(inputs.flatMap((input) => [...input])));
    assert.equal(gather.schedule.phases.length, 1);

    const sum = recv.subarray(0, 10_001);
    using ring = await comm.compose().add("all_reduce", send, sum).compile({ ring: 4, pipeline: 4 });
    ring.run();
    assertSameBits(sum, reduced("int32", "sum", inputs));
    assertSameBits(send, inputs[rank]);
  });
});

const lifeOfAProgram = async ({ rank, onGpu }) => {
  using comm = await init();
  const arrayOf = (data) => (onGpu ? upload(comm.gpu, data) : data.slice());
  const read = (array) => (onGpu ? array.read() : array);
  const inputs = inputsOf("int32", 30_000, 3);
  const [sum, poison] = [reduced("int32", "sum", inputs), new Int32Array(30_000).fill(-1)];
  const swapped = Int32Array.from(inputs.flatMap((input) => [...input.subarray(10_000 * rank, 10_000 * (rank + 1))]));
  for (const [name, isOne, expected] of [
    ["all_reduce", false, sum],
    ["all_reduce", true, sum],
    ["alltoall", false, swapped],
    ["alltoall", true, swapped],
  ]) {
    const input = arrayOf(poison);
    const output = isOne ? input : arrayOf(poison);
    const program = await comm.compose().add(name, input, output).compile({ input, output, ring: 3, pipeline: 5 });
    const [a, b, c] = [arrayOf(inputs[rank]), arrayOf(poison), arrayOf(inputs[rank])];
    const pending = program.async.run(a, b);
    // Ranks need not agree on whether they run in place.
    const d = rank === 1 ? arrayOf(poison) : c;
    program.run(c, d);
    await pending;
    assert.equal(program.validate(), (isOne ? 3 : 6) * 30_000);
    const { min, median, max, mean, steps } = program.measure({ warmups: 0, iterations: 3, steps: true });
    assert(
      min > 0 &&
        min <= median &&
        median <= max &&
        mean <= max &&
        steps.every((step) => step.min > 0) &&
        steps.length > 0,
    );
    for (const [array, holds] of [
      [a, inputs[rank]],
      [b, expected],
      [d, expected],
      [output, poison],
    ])
      assertSameBits(read(array), holds, name);
    assertFails(() => program.run(a, a.subarray(1)), "usage", /output has length 29999/);
    assert.equal(program.memory()[2].scratch > 0, name === "all_reduce" || isOne);
    program.close();
    assert.equal(program.memory()[2].scratch, 0);
    assertFails(() => program.run(), "usage", /after it, or its communicator, was closed/);
  }
};

test("a standard collective is one step of its epoch, and writes only its results, in either form", async () => {
  await passJob(4, async () => {
    using comm = await init();
    for (const form of ["whole", "blocks"]) {
      const [x, y, z] = [0, 1, 2].map(() => new Int32Array(8).fill(comm.rank + 1));
      const draft = comm.compose().add("all_reduce", x, x, { form }).multicast(x, y, { from: 2, to: "all" });
      using program = await draft.add("reduce", z, z, { form, root: 1 }).compile({ hierarchy: [2, 2], pipeline: 2 });
      program.run();
      assert.deepEqual(
        [x, y, z].map((each) => [...new Set(each)]),
        [[10], [3], [comm.rank === 1 ? 10 : comm.rank + 1]],
      );
    }
  });
});

full.test("a timeout in a ring names the rank that stopped, and not those that wait for it", async () => {
  await passJob(4, async () => {
    using comm = await init({ timeout: 2000 });
    const x = new Int32Array(1 << 22);
    using program = await comm.compose().add("broadcast", x, x).compile({ ring: 4, pipeline: 1024 });
    if (comm.rank !== 1)
      assert.deepEqual(assertFails(() => [1, 2].map(() => program.run()), "timeout", /rank 1 /).ranks, [1]);
    else await Promise.allSettled([program.async.run(), Bun.sleep(0).then(() => Bun.sleepSync(3000))]);
  });
});

test("a program runs on other buffers, validates, measures and closes", async () => {
  await passJob(3, lifeOfAProgram);
});

full.test("closing a program gives its scratch back", async () => {
  await passJob(2, async () => {
    using comm = await init();
    const x = new Int8Array(2 ** 27).fill(1);
    const program = await comm.compose().add("all_reduce", x, x).compile({ pipeline: 1 });
    program.run();
    const before = process.memoryUsage.rss();
    program.close();
    assert(before - process.memoryUsage.rss() > 2 ** 25);
  });
});

test("validate() finds a transport that corrupts data", async () => {
  const body = async ({ rank }) => {
    const { HostP2pChannel } = await import("../../src/transport/schedule/channels");
    const { move } = HostP2pChannel.prototype;
    HostP2pChannel.prototype.move = function (address, bytes) {
      return move.call(this, address + (rank === 0 && this.peer === 2 ? 4 : 0), bytes);
    };
    using comm = await init();
    const [x, y] = [new Float32Array(101), new Float32Array(100)];
    using program = await comm
      .compose()
      .multicast(x.subarray(0, 100), y, { from: 0, to: "all" })
      .compile({ input: x, output: y, ring: 1 });
    assert.deepEqual(assertFails(() => program.validate(), "mismatch", /wrong elements on rank 2/).ranks, [2]);
  };
  await passJob(3, body);
});

full.test("what does not fit is refused at compile on every rank, and the communicator still works", async () => {
  await passJob(4, async ({ rank }) => {
    using comm = await init();
    const [x, y] = [new Float32Array(100), new Float32Array(100)];
    const copy = (to = "all") => comm.compose().multicast(x, y, { from: 0, to });
    for (const [compile, code, message] of [
      [() => copy().compile({ hierarchy: [2, 3] }), "usage", /2×3 is for 6 ranks/],
      [() => copy().compile({ stripes: 3 }), "usage", /stripes is 3/],
      [() => copy().compile({ ring: 3 }), "usage", /ring is 3/],
      [() => copy().compile({ pipeline: rank === 2 ? 0 : 1 }), "usage", /Rank 2: compile\(\): pipeline must be/],
      [() => copy().compile({ pipeline: rank === 2 ? 2 : 1 }), "mismatch", /rank 2 called compile\(\{"pipeline":2\}/],
      [() => copy().multicast(x, y, { from: 1, to: 3 }).compile(), "usage", /Overlapping writes.*on rank 3/],
      [
        () => copy(rank === 3 ? 1 : 2).compile(),
        "mismatch",
        /rank 3 called compile\(\) of a different program, whose call 1.*on rank 1/,
      ],
      [() => (rank ? copy() : copy().fence().multicast(y, x, { from: 1, to: 0 })).compile(), "mismatch", /ends sooner/],
      [() => copy().compile({ transports: ["ipc"] }), "usage", /ipc transport is for GPU buffers/],
      [() => copy().compile({ transports: ["mpi"] }), "unavailable", /no MPI. Start it with mpirun/],
      [
        () => comm.compose().multicast(x, new Int32Array(100), { from: 0, to: 1 }).compile(),
        "usage",
        /one element type/,
      ],
      [() => copy().compile({ input: x.subarray(0, 50), output: y }), "usage", /partly outside its input/],
    ])
      await assertRejects(compile(), code, message);
    using first = await copy().compile();
    using second = await copy().compile();
    assertFails(() => first.run(x, y), "usage", /compile\(\{ input, output \}\)/);
    assertFails(() => (rank ? first : second).run(), "mismatch", /run\(\) of the program that call/);
  });
});

full.test("a rank that dies in a program is named", async () => {
  const body = async ({ rank }) => {
    using comm = await init();
    const x = new Int8Array(1 << 24);
    using program = await comm.compose().add("all_reduce", x, x).compile({ ring: 3 });
    if (rank === 1) killSelfIn(0.3);
    process.on("SIGTERM", () => {});
    const work = () => {
      for (;;) program.run();
    };
    console.log(`blames ${assertFails(work, "peer-lost", /Lost rank 1/).ranks}`);
  };
  expect(sortedLines((await runJob(3, body)).stdout)).toEqual(["blames 1", "blames 1"]);
});

full.needs("mpi", "under mpirun", () => {
  test.each(MPIS)("$name carries one level, and shared memory the others", async (mpi) => {
    const size = mpi.ranks > 2 ? 4 : 2;
    const data = {
      random: { seeds: 12, transports: ["mpi", "shm", "mpi"] },
      shape: { hierarchy: [2, size / 2], transports: ["mpi", "shm"] },
    };
    await passMpi(mpi, size, everything, { data });
  });
});

full.needs("netns", "across machines", () => {
  needs("openmpi", "under Open MPI", () => {
    test("the hierarchy follows the machines, and a transport that cannot leave one is refused", async () => {
      const body = async () => {
        using comm = await init();
        await checkStandard(comm, { shape: {}, length: 100_000 });
        const program = comm.compose().add("broadcast", new Int8Array(1 << 24), new Int8Array(1 << 24));
        for (const transport of ["ipc", "shm"])
          await assertRejects(
            program.compile({ transports: [transport, "shm"] }),
            "usage",
            /only within one machine.*ranks 0 and 2/,
          );
        using compiled = await program.compile();
        assert.deepEqual([compiled.shape.hierarchy, compiled.shape.stripes], [[2, 2], 2]);
      };
      expectSuccess(await runOnMachines(mpirun(OPEN_MPI), [2, 2], body));
    });
  });
});

onGpus("composed programs", (gpus) => {
  const random = (seeds, transports) => ({ seeds, transports, onGpu: true, ops: ["sum", "avg"], dtypes: ["int32"] });

  full.test.each([
    [["ipc", "ipc", "ipc"], 12],
    [["staged", "ipc", "shm"], 6],
    [["nccl", "nccl", "nccl"], 4],
    [["nccl", "ipc", "ipc"], 2],
  ])("match the reference over %j", async (transports, seeds) => {
    const data = {
      random: random(seeds, transports),
      shape: { hierarchy: [2, 2, 1], transports, stripes: 2, pipeline: 2 },
    };
    await passJob(4, everything, { env: gpus(4), data, timeout: 200_000 });
  });

  full.test("run on other buffers, validate, measure and close", async () => {
    await passJob(3, lifeOfAProgram, { env: gpus(3), data: { onGpu: true } });
  });

  test("may be empty", async () => {
    const body = async () => {
      using comm = await init();
      const x = comm.gpu.alloc("int8", 0);
      using program = await comm
        .compose()
        .add("all_reduce", x, x)
        .compile({ transports: ["ipc"] });
      program.run({ stream: comm.gpu.stream });
    };
    await passJob(2, body, { env: gpus(2) });
  });

  full.test("are timed by bunccl bench", async () => {
    const flags =
      "all_reduce --on gpu --hierarchy 2x2 --stripes 2 --ring 2 --pipeline 3 -b 1M -e 1M -n 2 -d int32".split(" ");
    expect(expectSuccess(await run([...CLI, "bench", ...flags], { env: gpus(2) }))).toMatch(
      /composed. hierarchy: 2,2 .*device +0.* 0 OK/s,
    );
  });
});

full.test("bunccl bench times a composed collective on the host", async () => {
  const bench = (flags) => run([...CLI, "bench", ...`broadcast --on host -b 8 -e 1M -f 64 -n 2 ${flags}`.split(" ")]);
  expect(expectSuccess(await bench("--hierarchy 2,2 --ring 2 --form blocks -r all"))).toMatch(
    /nRanks 4.*form: blocks.* 0 OK/s,
  );
  expectFailure(await bench("--hierarchy 2x2 --stripes 3"), 6, /stripes is 3/);
});
