// Planned collectives on GPU buffers: rehearsals on one GPU, and jobs.
import { expect, setDefaultTimeout, test } from "bun:test";
import { MPIS } from "../support/mpi";
import { full, has, needs, onGpus } from "../support/needs";
import { PLANNED } from "../support/planned";
import { passAlone, passJob, passMpi, runJob, sortedLines } from "../support/processes";
import { OPS } from "../support/reference";

setDefaultTimeout(240_000);

const sweep = (data) => sweepSubset(data);
/** The double compiles a kernel for each type and operator. */
const BRIEF = {
  names: PLANNED,
  exact: true,
  dtypes: ["int8", "bfloat16", "float8e4m3"],
  ops: ["avg"],
  lengths: [0, 5],
  long: [150_001],
};
const FULL = { names: PLANNED, exact: true, lengths: [0, 1, 1000], long: [3_000_017] };
const PAIRS = [...Array(64).keys()].map((i) => [i >> 3, i % 8]).filter(([a, b]) => a < b);
const LARGER = [
  [0, 1, 2],
  [0, 1, 4, 5],
  [6, 2, 7, 3],
  [0, 1, 2, 3, 4],
  [0, 1, 2, 3, 4, 5, 6, 7],
];

onGpus("a rehearsal", (gpus, isReal) => {
  const options = (data) => ({ env: gpus(1), data, timeout: 200_000 });

  test("gives the right result for every operator, and puts the plan's bytes on each link", async () => {
    const script = async ({ sets, ops, count }) => {
      for (const members of sets) {
        using group = await DeviceGroup.open(members, {
          topology: "dgx1-v100",
          helpers: "rest",
          rehearse: true,
          timeout: 60_000,
        });
        const inputs = inputsOf("int32", count, group.size, { seed: members[1] });
        const xs = group.devices.map((device) => device.alloc("int32", count));
        const root = group.size - 1;
        for (const op of [...ops, undefined]) {
          for (const [rank, x] of xs.entries()) x.write(inputs[rank]);
          const before = group.traffic();
          if (op) group.allReduce(xs, { op });
          else group.broadcast(xs, { root });
          const expected = op ? reduced("int32", op, inputs) : inputs[root];
          for (const x of xs) assertSameBits(x.read(), expected, `${op} among ${members}`);
          const { schedule, trees } = group.explain(op ? "allReduce" : "broadcast", { bytes: 4 * count, root });
          assert(trees.length > 1);
          assert.deepEqual(trafficSince(before, group.traffic()), plannedTraffic(schedule, count, 4));
        }
      }
    };
    const sets = isReal ? [...PAIRS, ...LARGER] : [[0, 5], LARGER[2]];
    await passAlone(script, options({ sets, ops: isReal ? OPS : ["avg"], count: isReal ? 2_100_003 : 1_100_003 }));
  });

  full.test.each([
    [[0, 1], { helpers: [2, 3] }],
    [[3, 0, 1], { helpers: [2, 4] }],
    [[1, 0], { paths: "0-1,0-2-1,0-3-2-1", shares: [2, 1, 1] }],
    [[0, 1, 2], { helpers: [3], transport: "nccl" }],
  ])("runs the sweep for %j with %j", async (members, more) => {
    if (more.transport && !has(isReal ? "nccl-ranks" : "nvidia")) {
      const refused = () => assertRejects(DeviceGroup.open([0, 0], { transport: "nccl" }), "unavailable", /shared GPU/);
      return void (await passAlone(refused, options()));
    }
    const script = async ({ members, more, settings }) => {
      using group = await DeviceGroup.open(members, {
        topology: "dgx1-v100",
        rehearse: true,
        timeout: 60_000,
        ...more,
      });
      assert((await sweepGroup(group, settings)) > 10);
      assert(group.traffic().some(({ from }) => from === 3 || from === 2));
    };
    await passAlone(
      script,
      options({
        members,
        more,
        settings: isReal && members[0] === 3 ? FULL : { ...BRIEF, long: [isReal ? 3_000_017 : 300_001] },
      }),
    );
  });

  full.test("rounds 16-bit floats once, keeps order with the caller's work, and captures the direct path", async () => {
    await passAlone(async () => {
      const members = [0, 1, 2, 3, 4];
      using group = await DeviceGroup.open(members, {
        topology: "dgx1-v100",
        rehearse: true,
        paths: "0-1-2-5-3-4,4-0-3-1-2",
      });
      assertAccumulatesWide(5, 40_000, (inputOf) => {
        const xs = group.devices.map((device, rank) => upload(device, inputOf(rank), "bfloat16"));
        group.allReduce(xs);
        return xs[3].read();
      });
      const xs = group.devices.map((device) => device.alloc("int32", 5000));
      const [stream, add] = [group.devices.map((device) => device.createStream()), adder(group.devices[1])];
      slowFill(group.devices[4])(xs[4], 7, 100, stream[4]);
      group.broadcast(xs, { root: 4, stream });
      add(xs[1], 1);
      using graph = group.capture(() => group.allReduce(xs));
      graph.launch();
      assertAll(xs[0].read(), 36);
    }, options());
  });

  test("runs round after round without waiting, at any size", async () => {
    const script = async ({ rounds, longest }) => {
      using group = await DeviceGroup.open([0, 1], {
        topology: "dgx1-v100",
        helpers: "rest",
        rehearse: true,
        timeout: 30_000,
      });
      const wholes = group.devices.map((device, rank) => upload(device, new Int32Array(longest).fill(rank + 1)));
      const add = adder(group.devices[1]);
      for (let round = 0; round < rounds; round++) {
        const xs = wholes.map((whole) => whole.subarray(0, longest >> (round % 7)));
        add(xs[1].subarray(0, 1), 1);
        if (round % 2) group.allReduce(xs, { op: "max" });
        else group.broadcast(xs, { root: 1 });
      }
      for (const x of wholes.map((whole) => whole.read()))
        assert(x.every((value, i) => value === (i ? 2 : 2 + rounds)));
    };
    await passAlone(script, options(isReal ? { rounds: 2000, longest: 1 << 22 } : { rounds: 30, longest: 1 << 19 }));
  });

  full.test("names a member that is late, and leaves the GPU usable", async () => {
    await passAlone(async () => {
      const group = await DeviceGroup.open([0, 1], {
        topology: "dgx1-v100",
        rehearse: true,
        paths: "0-2-3-1",
        timeout: 3000,
      });
      const xs = group.devices.map((device) => device.alloc("int32", 5000));
      const fill = slowFill(group.devices[0]);
      group.broadcast(xs);
      fill(xs[0], 7, 7000);
      group.broadcast(xs);
      assert.deepEqual(assertFails(() => xs[1].read(), "timeout", /rank 0/).ranks, [0]);
      assertFails(() => group.broadcast(xs), "timeout", /rank 0/);
      group.close();
      using again = await DeviceGroup.open([0, 0], { algorithm: "planned" });
      const ys = again.devices.map((device, rank) => upload(device, Int32Array.of(rank + 1)));
      again.allReduce(ys);
      assert.deepEqual([ys[0].read()[0], again.traffic().length], [3, 2]);
    }, options());
  });
});

full.onGpus("a subset with GPU buffers", (gpus, isReal) => {
  const data = (transport, memory = "gpu") => ({
    options: { transport },
    members: [0, 1, 2],
    subset: { paths: "0-1-2,2-3-0-1" },
    settings: { ...BRIEF, long: [isReal ? 1_500_007 : 400_001] },
    memory,
  });

  test.each([
    ["ipc", "gpu"],
    ["ipc", "wrapped"],
    ["staged", "gpu"],
    ["nccl", "gpu"],
  ])("runs the sweep over %s on %s memory", async (transport, memory) => {
    // Ranks that NCCL takes for separate machines may share a GPU in any version.
    const body = (data) => {
      process.env.NCCL_HOSTID = `host${data.rank}`;
      return sweepSubset(data);
    };
    const settings = data(transport, memory);
    if (isReal && transport === "nccl")
      settings.settings = { ...BRIEF, dtypes: ["bfloat16"], lengths: [5], long: [400_001] };
    expect(await passJob(4, body, { env: gpus(4), data: settings, timeout: 200_000 })).toBe("senders 0,1,2,3\n");
  });

  needs(isReal ? "cuda-mpi" : "openmpi", "under mpirun", () => {
    test("runs the sweep over mpi", async () => {
      const mpi = MPIS.find(({ abi, takesGpus }) => (isReal ? takesGpus() : abi === "openmpi"));
      const settings = { ...data("mpi"), members: [0, 1], subset: { paths: "0-1,0-2-1" } };
      const env = { ...gpus(3), ...(isReal && { OMPI_MCA_opal_cuda_support: "1", OMPI_MCA_btl: "self,sm,smcuda" }) };
      expect(await passMpi(mpi, 3, sweep, { env, data: settings })).toContain("senders 0,1,2");
    });
  });

  test("reports a helper that dies", async () => {
    const body = async () => {
      using comm = await init({ timeout: 60_000 });
      using pair = comm.subset([0, 1], { paths: "0-1,0-2-1" });
      const pids = comm.allGatherValues(process.pid);
      if (!pair.isMember) return pair.serve();
      process.on("SIGTERM", () => {});
      const x = pair.gpu.alloc("int8", 1 << 20);
      const work = () => {
        // Rank 0 may still be in this call when the helper dies.
        pair.broadcast(x);
        if (pair.rank === 1) process.kill(pids[2], "SIGKILL");
        for (;;) pair.broadcast(x);
      };
      console.log(`blames ${assertFails(work, "peer-lost", /was a helper/).ranks}`);
    };
    expect(sortedLines((await runJob(3, body, { env: gpus(3) })).stdout)).toEqual(["blames 2", "blames 2"]);
  });
});
