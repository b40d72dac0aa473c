// Every traffic pattern over every transport, through bunccl/measure.
import { describe, expect, setDefaultTimeout, spyOn, test } from "bun:test";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { BuncclError, init } from "bunccl";
import { communicatorSubject, countFor, loadResults, measure, saveResults, statisticsOf } from "bunccl/measure";
import { newArray } from "../../src/core/size";
import { PERIOD, TestData } from "../../src/measure/timing/data";
import { CASE_OPS, decode, encode, storageOf } from "../../src/measure/timing/elements";
import { timing } from "../../src/measure/timing/measure";
import { PATTERNS, sizeOf } from "../../src/measure/timing/patterns";
import { gridOf, sidesOf } from "../../src/measure/timing/routes";
import { NoRoomError } from "../../src/measure/timing/stopwatch";
import { MPIS, OPEN_MPI } from "../support/mpi";
import { eachSharing, full, needs, ON_LOOPBACK } from "../support/needs";
import { mpirun, runOnMachines } from "../support/network";
import { expectSuccess, newFolder, passAlone, passJob, passMpi } from "../support/processes";
import { assertFails } from "../support/reference";

setDefaultTimeout(180_000);

const worldOf = (size) => ({ size, machines: [[...Array(size).keys()]] });

describe("patterns", () => {
  test.each([1, 2, 6, 8])("of %i ranks have both ends of each message, in the same round and order", (size) => {
    for (const [pattern, { role, objection }] of Object.entries(PATTERNS)) {
      for (const aggregates of [false, true]) {
        const [testCase, world] = [
          { pattern, dtype: "int8", count: 48 },
          { ...worldOf(size), aggregates },
        ];
        if (objection?.(testCase, world)) continue;
        const roles = world.machines[0].map((rank) => role(testCase, rank, world));
        for (const [rank, { rounds = [] }] of roles.entries()) {
          for (const [round, moves] of rounds.entries()) {
            const between = (all, from, to) => all.filter((move) => move.from === from && move.to === to);
            for (const { from, to } of moves)
              expect(between(roles[from + to - rank].rounds[round], from, to)).toEqual(between(moves, from, to));
          }
        }
      }
    }
  });

  test("have nccl-tests' counts and factors", () => {
    const facts = (pattern, bytes = 1000) => {
      const testCase = { pattern, dtype: "float32", count: countFor(pattern, "float32", bytes, 4) };
      const { algorithmFactor, busFactor } = PATTERNS[pattern];
      return [
        testCase.count,
        sizeOf(testCase, 4),
        ...[algorithmFactor, busFactor].map((f) => f?.(testCase, worldOf(4)) ?? 1),
      ];
    };
    expect(facts("all_reduce")).toEqual([250, 1000, 1, 1.5]);
    for (const pattern of ["broadcast", "reduce", "sendrecv", "pingpong"])
      expect(facts(pattern)).toEqual([250, 1000, 1, 1]);
    for (const pattern of ["all_gather", "reduce_scatter", "alltoall", "gather", "scatter"])
      expect([facts(pattern), facts(pattern, 63)[1]]).toEqual([[60, 960, 1, 0.75], 0]);
    expect(facts("hypercube")).toEqual([60, 960, 0.75, 1]);
    expect(["incast", "one_to_many", "multi_pingpong", "halo"].map((pattern) => facts(pattern)[3])).toEqual([
      3, 3, 2, 2,
    ]);
  });

  test("place ranks as Blink-GPU does", () => {
    expect([1, 4, 6, 8, 12, 64].map(gridOf)).toEqual([
      [1, 1, 1],
      [2, 2, 1],
      [6, 1, 1],
      [2, 2, 2],
      [6, 2, 1],
      [4, 4, 4],
    ]);
    expect(sidesOf([[0, 1, 2, 3, 4]])).toEqual([
      [0, 1],
      [2, 3],
    ]);
    expect(
      sidesOf([
        [0, 3, 6],
        [1, 4],
        [2, 5],
      ]),
    ).toEqual([
      [0, 3],
      [2, 5],
    ]);
  });
});

describe("test data", () => {
  const round = (type, value) => decode(type, newArray(storageOf(type), 1).fill(encode(type, value))[0]);

  test("has fp8 as its specification does", () => {
    expect([0x38, 0x01, 0x7e, 0xc4].map((bits) => decode("f8e4m3", bits))).toEqual([1, 2 ** -9, 448, -3]);
    expect([0x3c, 0x01, 0x7b, 0xc2].map((bits) => decode("f8e5m2", bits))).toEqual([1, 2 ** -16, 57344, -3]);
  });

  full.test.each(["f8e5m2", "f8e4m3", "bfloat16", "float16", "float32"])(
    "of %s survives rounding at every step, but not a lost rank",
    (dtype) => {
      for (const size of [2, 7, 24]) {
        for (const op of CASE_OPS) {
          const data = TestData.of({ pattern: "all_reduce", dtype, op, count: 0 }, size);
          const inputs = Array.from({ length: size }, (_, rank) => {
            const array = newArray(storageOf(dtype), PERIOD);
            data.fill(array, rank);
            const factor = { avg: round(dtype, 1 / size), mulsum: 1 + (rank % 2) }[op] ?? 1;
            return Array.from(array.subarray(0, 500), (stored) => round(dtype, factor * decode(dtype, stored)));
          });
          const step = { prod: (a, b) => a * b, min: Math.min, max: Math.max }[op] ?? ((a, b) => a + b);
          const fold = (some) =>
            newArray(storageOf(dtype), 500).map((_, i) =>
              encode(
                dtype,
                some.map((input) => input[i]).reduce((a, b) => round(dtype, step(a, b))),
              ),
            );
          expect([op, size, data.countWrong(fold(inputs.toReversed()))]).toEqual([op, size, 0]);
          if (size < 24 || !/min|max/.test(op)) expect(data.countWrong(fold(inputs.slice(1)))).toBeGreaterThan(0);
        }
      }
    },
  );
});

/** A communicator's subject, with some of its backend's methods replaced. */
function subjectWith(comm, methods) {
  const { backend, timingGroup } = communicatorSubject(comm);
  return { backend: { ...backend, ...methods }, timingGroup };
}

test("a wrong element is counted, in each half", async () => {
  using comm = await init();
  const bind =
    (_, [{ input, output }]) =>
    () => {
      output.set(input);
      output.fill(99, -3);
    };
  const row = measure(subjectWith(comm, { bind }), { pattern: "broadcast", dtype: "float32", count: 10_000 });
  expect([row.outOfPlace.wrong, row.inPlace.wrong]).toEqual([3, 3]);
});

test("samples outlast a stall and the clock, but a given number of iterations is exact", async () => {
  using comm = await init();
  let [now, calls] = [0, 0];
  const clock = spyOn(Bun, "nanoseconds").mockImplementation(() => (now += 500));
  using _restore = { [Symbol.dispose]: () => clock.mockRestore() };
  const bind = () => () => {
    now += ++calls === 9 || calls === 5000 ? 6e7 : 1000;
  };
  const timed = (effort) => {
    calls = 0;
    return timing(subjectWith(comm, { bind }), { pattern: "broadcast", dtype: "int8", count: 1 }, effort, false);
  };
  expect(timed({}).microseconds).toBeCloseTo(1, 2);
  expect([timed({ iterations: 3, warmups: 2, checks: 0 }).spread, calls]).toEqual([undefined, 5]);
});

test("what a transport kept of the call before does not pass a check", async () => {
  using comm = await init();
  const bind = (_, [{ input, output }]) => {
    let staged = input.slice();
    return () => {
      output.set(staged);
      staged = input.slice();
    };
  };
  const testCase = { pattern: "sendrecv", dtype: "int32", count: 100 };
  expect(measure(subjectWith(comm, { bind }), testCase, { checks: 2 }).outOfPlace.wrong).toBe(200);
});

test("only a failure to allocate counts as buffers that do not fit", async () => {
  using comm = await init();
  const lacksRoom = (method) => {
    const fail = () => {
      throw new BuncclError("unavailable", "It is missing.");
    };
    try {
      measure(subjectWith(comm, { [method]: fail }), { pattern: "broadcast", dtype: "int8", count: 1 });
    } catch (error) {
      return error instanceof NoRoomError;
    }
  };
  expect(["allocate", "bind"].map(lacksRoom)).toEqual([true, false]);
});

test("a script measures, with samples, and saves what the report reads", async () => {
  using comm = await init();
  const subject = communicatorSubject(comm);
  const row = measure(subject, { pattern: "all_gather", dtype: "int8", count: 64 }, { iterations: 7, samples: true });
  expect(row.outOfPlace.samples).toHaveLength(7);
  const path = join(newFolder(), "r.json");
  expect([0, 1].map(() => saveResults(path, subject, [row]))).toEqual([path, `${path}.0`]);
  expect(JSON.parse(readFileSync(path, "utf8")).results[0]).toMatchObject({ size: 64, algorithm: "direct over shm" });
  expect((await loadResults(path))[0].rows).toHaveLength(1);
  expect(statisticsOf([1000, 4, 1, 3, 2], 1)).toMatchObject({ min_us: 1, p50_us: 2, p99_us: 4, avg_us: 2.5 });
  assertFails(() => measure(subject, { pattern: "pingpong", dtype: "int8", count: 1 }), "unavailable", /two ranks/);
  assertFails(() => measure(subject, { pattern: "ring", dtype: "int8", count: 1 }), "usage", /not one of/);
  assertFails(
    () => measure(subject, { pattern: "reduce", dtype: "int8", count: 1 }, { iterations: 0 }),
    "usage",
    /iterations/,
  );
});

/** Prints the patterns that were objected to. */
const overTransport = async ({ transport, memory, own, composed, settings }) => {
  using comm = await init({ transport: transport === "aggregated" ? "auto" : transport, timeout: 60_000 });
  const open = {
    aggregated: () => kit.aggregatedSubject(comm, memory),
    mpi: () => kit.mpiSubject(comm, memory),
    nccl: () => kit.ncclSubject([comm.gpu], { comm }),
  };
  using subject = (!own && open[transport]?.()) || kit.communicatorSubject(comm, memory, composed);
  const left = sweepPatterns(subject, settings);
  if (comm.rank === 0) console.log(transport === "aggregated" || composed ? left.length : left.join());
};

full.test.each([
  [4, { transport: "shm", memory: "host" }, ""],
  [
    3,
    { transport: "shm", memory: "shared", settings: { effort: { unalign: 1, calls: 2, blocking: "barrier" } } },
    "hypercube",
  ],
  [5, { transport: "aggregated", memory: "host" }, "15"],
  [4, { transport: "shm", memory: "host", composed: { hierarchy: [2, 2] } }, "8"],
])("%i ranks run %j", async (size, data, left) => {
  expect((await passJob(size, overTransport, { data })).trim()).toBe(left);
});

full.needs("mpi", "MPI's own calls", () => {
  test.each(MPIS)("run every pattern under $name", async (mpi) => {
    const data = { transport: "mpi", memory: "host" };
    const kinds = [{ dtype: "float64" }, { dtype: "bfloat16", op: "avg" }];
    for (const settings of [{}, { counts: [9001], kinds, only: ["reduce", "reduce_scatter"] }])
      expect((await passMpi(mpi, mpi.ranks, overTransport, { data: { ...data, settings } })).trim()).toBe(
        mpi.ranks === 3 ? (settings.only ? "" : "hypercube") : "",
      );
  });
});

full.needs("netns", "two machines", () => {
  needs("openmpi", "under Open MPI", () => {
    test("pair their ranks, and aggregate through their leaders", async () => {
      const data = { transport: "aggregated", memory: "host" };
      expect(expectSuccess(await runOnMachines(mpirun(OPEN_MPI), [3, 2], overTransport, { data })).trim()).toBe("15");
    });
  });
});

full.onGpus("every pattern", (gpus, isReal) => {
  const settings = { counts: isReal ? [0, 5, 300_001] : [0, 20_001] };

  eachSharing(isReal, ["ipc", "nccl"])("runs over %s in one process", async (transport) => {
    const body = async ({ transport, settings, ordinals }) => {
      using group = await DeviceGroup.open(ordinals, { transport: "ipc", timeout: 30_000 });
      using subject =
        transport === "ipc" ? kit.groupSubject(group) : kit.ncclSubject(group.devices, { timeout: 30_000 });
      assert.deepEqual(sweepPatterns(subject, settings), []);
      sweepPatterns(subject, { ...settings, counts: [999], effort: { graphLaunches: 2 } });
      sweepPatterns(subject, { ...settings, counts: [999], effort: { calls: 2, unalign: 1 } });
    };
    await passAlone(body, {
      env: gpus(4),
      data: { transport, settings, ordinals: isReal ? [0, 0, 0, 0] : [0, 1, 2, 3] },
    });
  });

  eachSharing(isReal, [
    ["ipc", 4, ""],
    ["staged", 4, ""],
    ["aggregated", 4, "15"],
    ["nccl", 2, ""],
  ])("runs over %s between processes", async (transport, size, left) => {
    const data = { transport, memory: "gpu", settings };
    expect((await passJob(size, overTransport, { env: gpus(4), data })).trim()).toBe(left);
  });
});

full.needs("cuda-mpi", "every pattern, on a real GPU", () => {
  test("runs over CUDA-aware MPI", async () => {
    const env = { OMPI_MCA_opal_cuda_support: "1", OMPI_MCA_btl: "self,sm,smcuda" };
    const data = { transport: "mpi", memory: "gpu" };
    const mpi = MPIS.find(({ takesGpus }) => takesGpus());
    expect((await passMpi(mpi, 2, overTransport, { env, data })).trim()).toBe("");
  });
});

full.needs("nccl-ranks", "NCCL's own types and operator, on a real GPU", () => {
  test("reduce rightly", async () => {
    const body = async () => {
      const ordinals = [0, 1, 2].map((rank) => rank % Device.count());
      using subject = kit.ncclSubject(
        ordinals.map((ordinal) => new Device(ordinal)),
        { timeout: 30_000 },
      );
      const kinds = ["f8e4m3", "f8e5m2", "bfloat16", "float16", "float64", "int8", "uint64"]
        .flatMap((dtype) => ["sum", "prod", "min", "avg", "mulsum"].map((op) => ({ dtype, op })))
        .filter((kind) => !kit.objectionTo(subject, { pattern: "reduce", count: 0, ...kind }));
      sweepPatterns(subject, { counts: [10_007], kinds, only: ["all_reduce", "reduce", "reduce_scatter"] });
      console.log(kinds.length);
    };
    expect(await passAlone(body, { env: ON_LOOPBACK })).toMatch(/^(35|25)$/m);
  });
});
