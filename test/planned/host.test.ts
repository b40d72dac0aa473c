// Planned collectives on host arrays, between real processes.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { MPIS, OPEN_MPI } from "../support/mpi";
import { full, needs } from "../support/needs";
import { LAUNCHERS, mpirun, NO_UCX, runOnMachines } from "../support/network";
import {
  CLI,
  expectFailure,
  expectSuccess,
  passJob,
  passMpi,
  ROOT,
  run,
  runJob,
  sortedLines,
} from "../support/processes";

setDefaultTimeout(120_000);

const sweep = (data) => sweepSubset(data);
const EVERY_TYPE = { lengths: [0, 1, 1000], long: [300_007] };
const SOME_TYPES = { dtypes: ["int8", "bfloat16", "float64"], ops: ["max", "avg"], lengths: [13], long: [300_007] };
const DGX = { topology: "dgx1-v100" };
const PLANS = { ...DGX, algorithm: "planned" };

full.describe("every collective, type and operator", () => {
  test.each([
    [4, PLANS, [0, 1], { helpers: [2, 3] }, EVERY_TYPE, "0,1,2,3"],
    [5, PLANS, [3, 0, 1], { helpers: [2] }, EVERY_TYPE, "0,1,2,3"],
    [8, DGX, [5, 0], { helpers: "rest" }, SOME_TYPES, "0,1,2,3,4,5,6,7"],
    [8, PLANS, [0, 1, 2, 3, 4, 5, 6, 7], {}, SOME_TYPES, "0,1,2,3,4,5,6,7"],
    [3, { algorithm: "planned" }, [0, 1, 2], {}, SOME_TYPES, "0,1,2"],
    [4, {}, [1, 0], { paths: "0-1,0-2-1,0-3-2-1", shares: [2, 1, 0.5] }, SOME_TYPES, "0,1,2,3"],
    [4, {}, [0, 1, 2], { paths: [[2, 3, 0, 1]] }, SOME_TYPES, "0,1,2,3"],
  ])("on %i ranks with %j, for %j with %j", async (size, options, members, subset, settings, senders) => {
    const data = { options, members, subset, settings, memory: "host" };
    expect(await passJob(size, sweep, { data })).toBe(`senders ${senders}\n`);
  });

  needs("mpi", "over MPI", () => {
    test.each(MPIS)("$name", async (mpi) => {
      const subset = { paths: mpi.ranks > 2 ? "0-1,0-2-1" : "0-1,1-0" };
      const data = { options: { transport: "mpi" }, members: [0, 1], subset, settings: SOME_TYPES, memory: "host" };
      expect((await passMpi(mpi, mpi.ranks, sweep, { data })).trim()).toBe(`senders ${[...Array(mpi.ranks).keys()]}`);
    });
  });
});

full.test("16-bit floats are rounded once, however deep the tree", async () => {
  await passJob(6, async () => {
    using comm = await init();
    using chain = comm.subset([0, 1, 2, 3, 4], { paths: "0-1-2-5-3-4,4-0-3-1-2" });
    if (!chain.isMember) return chain.serve();
    assertAccumulatesWide(5, 40_000, (inputOf) => {
      const x = inputOf(chain.rank);
      chain.allReduce(x, { dtype: "bfloat16" });
      return x;
    });
  });
});

full.test("each link carries what the plan says, and all ranks get the same bits, run after run", async () => {
  await passJob(5, async () => {
    using comm = await init({ topology: "dgx1-v100" });
    const [count, digests] = [1_000_003, new Set()];
    for (let run = 0; run < 2; run++) {
      using three = comm.subset([0, 1, 2], { helpers: "rest" });
      const x = inputOf("float32", count, comm.rank);
      const explained = three.isMember ? three.explain("allReduce", { bytes: 4 * count }) : three.serve();
      if (three.isMember) three.allReduce(x);
      three.close();
      const { schedule, helpers, transport } = comm.broadcastValue(explained);
      assert.deepEqual([helpers.includes(3), transport], [true, "shm"]);
      assert.deepEqual(
        trafficSince([], comm.allGatherValues(three.traffic()).flat()),
        plannedTraffic(schedule, count, 4),
      );
      for (const digest of comm.allGatherValues(Bun.hash(x)).slice(0, 3)) digests.add(digest);
    }
    assert.equal(digests.size, 1);
  });
});

test("planned calls keep their place among transfers and asynchronous calls", async () => {
  await passJob(3, async () => {
    using comm = await init({ algorithm: "planned" });
    const inputs = inputsOf("int32", 200_000, 3);
    const [x, y, ghost] = [inputs[comm.rank].slice(), inputs[comm.rank].slice(), new Int32Array(200_000)];
    const [next, last] = [(comm.rank + 1) % 3, (comm.rank + 2) % 3];
    const pending = [comm.async.sendRecv(inputs[comm.rank], next, ghost, last), comm.async.allReduce(x)];
    comm.broadcast(y, { root: 2 });
    await Promise.all(pending);
    assertSameBits(x, reduced("int32", "sum", inputs));
    assertSameBits(y, inputs[2]);
    assertSameBits(ghost, inputs[last]);
  });
});

describe("the choice", () => {
  test("small messages go direct, and explain() says why", async () => {
    await passJob(4, async () => {
      using comm = await init({ topology: "dgx1-v100" });
      assert.match(comm.explain().reason, /Shared memory joins all these ranks equally/);
      using pair = comm.subset([0, 1], { helpers: [2, 3] });
      if (!pair.isMember) return pair.serve();
      pair.allReduce(new Float32Array(1024));
      assert.deepEqual(pair.traffic(), []);
      assert.match(pair.explain("all_reduce", { bytes: 4096 }).reason, /under 256 KiB go direct/);
      assert.equal(pair.explain("gather").algorithm, "direct");
      const { algorithm, trees, helpers, reason } = pair.explain("broadcast", { root: 1 });
      assert.deepEqual([algorithm, trees.length, trees[0].root, helpers], ["planned", 4, "gpu1", [2, 3]]);
      assert.match(reason, /4 trees.*100 GB\/s/);
      assertFails(() => pair.explain("scan"), "usage", /Unknown collective "scan"/);
      assertFails(() => pair.explain("broadcast", { bytes: -1 }), "usage", /bytes must be/);
    });
  });

  test.each([
    ["dgx-a100", /helpers cannot speed up broadcast/],
    [undefined, /No topology was given/],
  ])("helpers that cannot help on %s are left idle, with one note", async (topology, message) => {
    const body = async ({ topology }) => {
      using comm = await init({ topology });
      using pair = comm.subset([0, 1], { helpers: "rest" });
      const x = new Int32Array(1 << 20).fill(comm.rank);
      if (!pair.isMember) pair.serve();
      for (let i = 0; pair.isMember && i < 2; i++) pair.broadcast(x, { root: 1 });
      assert.deepEqual([pair.traffic(), x.at(-1)], [[], Math.max(1, comm.rank)]);
    };
    const result = await runJob(3, body, { data: { topology } });
    expectSuccess(result);
    expect(sortedLines(result.stderr)).toEqual([expect.stringMatching(message)]);
  });
});

describe("failures", () => {
  full.test.each([
    ["before a call", false],
    ["during a call", true],
  ])("a helper that dies %s is named on every rank", async (_, isDuring) => {
    const body = async ({ isDuring }) => {
      using comm = await init({ topology: "dgx1-v100" });
      using pair = comm.subset([3, 0], { helpers: [2, 1] });
      if (comm.rank === 1 && !isDuring) process.exit(0);
      if (comm.rank === 1) killSelfIn(1);
      const x = new Float32Array(1 << 22);
      const work = () => {
        while (pair.isMember) pair.allReduce(x);
        pair.serve();
      };
      process.on("SIGTERM", () => {});
      const { ranks } = assertFails(work, "peer-lost", /Lost rank 1: it was a helper, and/);
      assertFails(work, "peer-lost", /Lost rank 1/);
      console.log(`rank ${comm.rank} blames ${ranks}`);
    };
    const { stdout } = await runJob(4, body, { data: { isDuring } });
    expect(sortedLines(stdout)).toEqual([0, 2, 3].map((rank) => `rank ${rank} blames 1`));
  });

  test("a member that leaves is named by its rank in the parent, which no helper has", async () => {
    await passJob(3, async () => {
      using comm = await init();
      using pair = comm.subset([2, 1], { paths: "2-0-1" });
      if (comm.rank === 1)
        assert.deepEqual(assertFails(() => pair.allReduce(new Int8Array(9)), "peer-lost", /rank 2/).ranks, [2]);
    });
  });

  full.test("helpers outwait the deadline, and one that never serves is named", async () => {
    await passJob(4, async () => {
      using comm = await init({ timeout: 20_000 });
      using quick = await init({ timeout: 1500 });
      const x = new Int32Array(1000).fill(comm.rank + 1);
      {
        using pair = quick.subset([0, 1], { paths: "0-2-1,0-3-1" });
        if (!pair.isMember) pair.serve();
        if (pair.isMember) await Bun.sleep(2000);
        if (pair.isMember) pair.allReduce(x);
        assert.equal(x[999], Math.max(3, comm.rank + 1));
      }
      comm.barrier();
      using pair = quick.subset([0, 1], { paths: "0-2-3-1" });
      if (comm.rank !== 3) {
        const work = () => (pair.isMember ? pair.broadcast(x) : pair.serve());
        assert.deepEqual(assertFails(work, "timeout", /for rank 3 .*must be in serve/).ranks, [3]);
      }
      comm.barrier();
    });
  });

  full.test("a member that waits for a member that waits for a helper names the helper", async () => {
    await passJob(3, async () => {
      using comm = await init({ timeout: 20_000 });
      using quick = await init({ timeout: 3000 });
      using pair = quick.subset([0, 1], { paths: "0-2-1" });
      if (pair.isMember) {
        // This deadline comes before that of the broadcast.
        const received = pair.rank === 1 && pair.async.recv(new Int32Array(1), 0).catch((error) => error);
        await Bun.sleep(1000);
        const { ranks, message } = assertFails(() => pair.broadcast(new Int32Array(1000)), "timeout", /recv\(/);
        assert.deepEqual(ranks, [2], message);
        await received;
      }
      // A helper that waited in a call would be one more link of a circle.
      await Bun.sleep(pair.isMember ? 0 : 4000);
      comm.barrier();
    });
  });

  test("members that disagree get a mismatch, also if only one would plan, and so do their helpers", async () => {
    await passJob(4, async () => {
      using comm = await init({ topology: "dgx1-v100" });
      using pair = comm.subset([0, 1], { helpers: [2, 3] });
      const work = () => (pair.isMember ? pair.allReduce(new Float32Array(comm.rank ? 1 << 22 : 8)) : pair.serve());
      assertFails(work, "mismatch", /rank 0 called allReduce\(8 ×/);
      comm.barrier();
    });
  });

  test("bad arguments are named, and the communicator still works", async () => {
    await passJob(3, async ({ rank }) => {
      await assertRejects(init({ topology: "dgx9" }), "usage", /neither a file nor a preset/);
      const tiny = { version: 1, nodes: [{ id: "gpu0", kind: "gpu" }], links: [] };
      await assertRejects(init({ topology: tiny }), "usage", /3 ranks, but its topology only 1 GPUs/);
      await assertRejects(init({ topology: rank ? "dgx1-v100" : "dgx-a100" }), "mismatch", /topology: 8 GPUs/);
      using comm = await init();
      for (const [members, options, message] of [
        [[], {}, /at least one rank/],
        [[0, 3], {}, /member 3 is out of range/],
        [[0, 0], {}, /Rank 0 is listed twice/],
        [[0, 1], { helpers: [7] }, /helper 7 is out of range/],
        [[0, 1], { helpers: [1] }, /Rank 1 is both a member and a helper/],
        [[0, 1], { helpers: "idle" }, /array of ranks, or "rest"/],
        [[0, 1], { helper: [2] }, /no option "helper"/],
        [[0, 1], { algorithm: "planned" }, /needs paths, or .*topology/],
        [[0, 1], { shares: [1] }, /needs paths/],
        [[0, 1], { paths: "0>1" }, /"0>1" is not a path/],
        [[0, 1], { paths: "0-1,0-2-1", shares: [1] }, /2 paths, but 1 shares/],
        [[0, 1], { paths: "0-1", shares: [0] }, /must be above 0/],
        [[0, 1], { paths: "0-1-2" }, /ends at rank 2/],
        [[0, 1], { paths: "0-2-0-1" }, /rank 0 twice/],
        [[0, 1], { paths: "0-2-1", helpers: [] }, /rank 2, which is neither/],
        [[0, 1, 2], { paths: "0-1" }, /leaves out rank 2/],
      ])
        assertFails(() => comm.subset(members, options), "usage", message);
      assertFails(() => comm.subset(rank ? [0, 1] : [1, 0]), "mismatch", /rank 0 called subset\(\[1,0\]/);
      using pair = comm.subset([2, 0]);
      if (pair.isMember) assert.deepEqual(pair.allGatherValues(rank), [2, 0]);
      assertFails(() => (pair.isMember ? pair.serve() : pair.barrier()), "usage", /isMember/);
    });
  });
});

full.needs("netns", "across machines", () => {
  const data = { options: DGX, members: [0, 2], subset: { helpers: "rest" }, settings: SOME_TYPES, memory: "host" };

  needs("openmpi", "under Open MPI", () => {
    test("shared memory and MPI carry one schedule together", async () => {
      const result = await runOnMachines(mpirun(OPEN_MPI), [2, 2], sweep, { data });
      expect(expectSuccess(result).trim()).toBe("senders 0,1,2,3");
    });
  });

  test("without MPI or UCX, members on one machine go direct", async () => {
    const result = await runOnMachines(LAUNCHERS["bunccl run"], [3, 1], sweep, { data, env: NO_UCX });
    expect(expectSuccess(result).trim()).toBe("senders");
  });

  needs("openmpi-4", "under Open MPI 4", () => {
    test("the scale model runs a job over a mesh, switches and NICs", async () => {
      for (const [topology, ranks, members, helpers] of [
        ["dgx1-v100", 4, "0,1", "2,3"],
        ["2xa100-mesh", 6, "0,5", "rest"],
      ]) {
        const model = [process.execPath, join(ROOT, "bench/studies/scale-model.ts"), "--ranks", `${ranks}`, topology];
        const flags = `--topology ${topology} --members ${members} --helpers ${helpers} -b 2M -e 2M -n 1`.split(" ");
        const output = expectSuccess(await run([...model, ...CLI, "bench", "all_reduce", ...flags]));
        expect(output).toMatch(/at 2 MiB: \d+ trees through GPU.*Out of bounds values : 0 OK/s);
      }
    });
  });
});

full.test("bunccl bench runs Blink+'s experiments, and names bad flags", async () => {
  const bench = (flags) =>
    run([...CLI, "bench", "broadcast", "--on", "host", "-b", "1M", "-e", "1M", "-n", "2", ...flags.split(" ")]);
  expect(expectSuccess(await bench("--paths 0-3,0-1-3 --shares 2,1"))).toMatch(/through GPU 1 .* by hand.* 0 OK/s);
  expect(expectSuccess(await bench("--topology dgx1-v100 --members 1,3 --helpers 0,2 -r 3"))).toMatch(
    /none +1 .* 0 OK/s,
  );
  for (const [flags, message] of [
    ["--paths 0-1,0-2-1 --shares 1", /2 paths, but 1 shares/],
    ["--topology dgx1-v100 --members 0,9", /no GPU 9 in this topology/],
    ["--topology dgx1-v100 --members 0,1 -r 2", /GPU 2, which is not a member/],
    ["--helpers rest", /needs --members/],
    ["--rehearse", /--rehearse is for GPUs/],
  ])
    expectFailure(await bench(flags), 6, message);
});
