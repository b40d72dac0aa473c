// How `auto` chooses paths and helpers, on the double of a machine with several GPUs.
import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Planner } from "bunccl/plan";
import { PlanCatalog } from "../../src/comm/select/plan-catalog";
import { select } from "../../src/comm/select/policy";
import { doubleEnvironment, nvmlStub } from "../support/double";
import { full, onNvidia } from "../support/needs";
import { expectSuccess, newFolder, passAlone, passJob, runAlone, sortedLines } from "../support/processes";

setDefaultTimeout(240_000);

full.needs("double", "a machine of several GPUs", () => {
  const onDouble = (settings, data) => ({ env: doubleEnvironment(settings), data });

  /** Runs a large all-reduce, and prints what it ran on and which GPUs were touched. */
  const report = async ({ members, options }) => {
    using group = await DeviceGroup.open(members, options);
    const inputs = inputsOf("int32", 1 << 18, group.size);
    const xs = uploadEach(group, inputs);
    group.allReduce(xs);
    assertSameBits(xs[1].read(), reduced("int32", "sum", inputs));
    const touched = touchedGpus();
    const { algorithm, reason, helpers } = group.explain("allReduce", { bytes: 1 << 20 });
    console.log(JSON.stringify({ algorithm, reason, helpers, touched, links: group.traffic().length }));
  };
  const open = async (members, options, settings) => {
    const result = await runAlone(report, onDouble(settings, { members, options }));
    return { ...JSON.parse(expectSuccess(result)), notes: result.stderr };
  };

  test("times the paths when it first opens, and keeps to what it stored", async () => {
    const cache = newFolder();
    const again = () => open([0, 1], { topology: "dgx1-v100", helpers: [2] }, { BUNCCL_CACHE: cache });
    const first = await again();
    expect(first.reason).toMatch(/Timed on this machine at/);
    const file = join(cache, "tuning", ...readdirSync(join(cache, "tuning")));
    const stored = JSON.parse(readFileSync(file, "utf8"));
    expect(stored).toMatchObject({ version: 1, key: { members: [0, 1], helpers: [2] } });
    expect(await again()).toMatchObject({ reason: first.reason, notes: "" });

    const choose = (planned) =>
      JSON.stringify({ ...stored, collectives: { all_reduce: [{ bytes: 1 << 18, direct: 9, planned }] } }, null, 1);
    writeFileSync(file, `\ufeff${choose({ trees: 2, depth: 1, microseconds: 5 }).replaceAll("\n", "\r\n")}`);
    expect(await again()).toMatchObject({
      algorithm: "planned",
      helpers: [2],
      touched: 7,
      reason: expect.stringMatching(/took 5 µs/),
    });
    writeFileSync(file, choose(undefined));
    expect(await again()).toMatchObject({ algorithm: "direct", touched: 3, links: 0 });
    writeFileSync(file, choose(undefined).slice(0, 50));
    expect((await again()).notes).toMatch(/is ignored, and the paths are timed again.*cut off/);
    expect(JSON.parse(readFileSync(file, "utf8")).collectives.broadcast[0].direct).toBeGreaterThan(0);
  });

  test("gives another root a plan as fast as the one that was timed", async () => {
    const catalog = new PlanCatalog({
      members: [0, 1, 4, 5],
      helpers: [2, 3],
      planner: await Planner.open("dgx1-v100"),
    });
    const { trees, depth, rate } = catalog.plansFor("broadcast", 0).candidates.find((each) => each.rate === 75);
    const planned = { trees: trees.length, depth, microseconds: 70 };
    const tuning = { broadcast: [{ bytes: 1 << 18, direct: 100, planned }] };
    for (const root of [1, 2, 3]) {
      const { plan, reason } = select(catalog, tuning, { collective: "broadcast", root, bytes: 1 << 30 });
      expect(
        catalog.plansFor("broadcast", root).candidates.find((each) => each.schedule === plan.schedule).rate,
      ).toBeGreaterThanOrEqual(rate);
      expect(reason).toContain("from the first member");
    }
  });

  test("a job times the paths at its first large call, and all ranks agree", async () => {
    const body = async () => {
      using comm = await init({ topology: "dgx1-v100", timeout: 60_000 });
      using pair = comm.subset([0, 1], { helpers: [2] });
      if (!pair.isMember) return pair.serve();
      assert.match(pair.explain("broadcast", { on: "gpu" }).reason, /first large call/);
      const inputs = inputsOf("float32", 1 << 17, 2);
      const x = upload(pair.gpu, inputs[pair.rank]);
      pair.allReduce(x);
      assertSameBits(x.read(), reduced("float32", "sum", inputs));
      console.log(pair.explain("broadcast", { on: "gpu" }).reason);
    };
    const options = onDouble({ BUNCCL_CACHE: newFolder() });
    const lines = sortedLines((await passJob(3, body, options)) + (await passJob(3, body, options)));
    expect(lines).toEqual(Array(4).fill(lines[0]));
    expect(lines[0]).toMatch(/Timed on this machine/);
  });

  test("leaves helpers untouched where they cannot help", async () => {
    expect(await open([0, 1], { topology: "dgx-a100", helpers: [2, 3] })).toMatchObject({
      algorithm: "direct",
      touched: 3,
      notes: expect.stringMatching(/^bunccl: The helpers cannot speed up all_reduce[^\n]*\n$/),
    });
  });

  onNvidia(test)("goes direct, with a note, where the plans that auto would try cannot run", async () => {
    const topology = "dgx1-v100";
    const cut = { DOUBLE_GPUS: "6", DOUBLE_NO_PEERS: "0-1,0-2,0-4,0-5,1-3,2-3,3-4,3-5" };
    expect(await open([0, 5], { topology, helpers: "rest" }, cut)).toMatchObject({ algorithm: "direct" });
    const noCompiler = await open([0, 1], { topology, helpers: [2] }, { BUNCCL_LIBNVRTC: "/nonexistent" });
    expect(noCompiler).toMatchObject({ algorithm: "direct", notes: expect.stringMatching(/plans need NVRTC/) });
    const full = await open(
      [0, 1],
      { topology, helpers: [2] },
      { DOUBLE_MEMORY_MIB: "140", BUNCCL_CACHE: newFolder() },
    );
    expect(full).toMatchObject({ algorithm: "direct", notes: expect.stringMatching(/too full/) });
  });

  test("a subset goes direct if a helper's GPU is full, and names one that has none by the parent's rank", async () => {
    const body = async ({ rank, isHidden }) => {
      if (isHidden && rank === 0) process.env.CUDA_VISIBLE_DEVICES = "";
      using comm = await init({ topology: "dgx1-v100", timeout: 60_000 });
      using pair = comm.subset([1, 2], { helpers: [0] });
      if (!pair.isMember && !isHidden) comm.gpu.alloc("uint8", 120 << 20);
      if (!pair.isMember) return pair.serve();
      const x = upload(pair.gpu, new Int32Array(1 << 17).fill(rank));
      if (isHidden) return assert.deepEqual(assertFails(() => pair.allReduce(x), "unavailable", /^Rank 0:/).ranks, [0]);
      pair.allReduce(x);
      assertAll(x.read(), 3);
      assert.match(pair.explain("broadcast", { on: "gpu" }).reason, /too full/);
    };
    for (const isHidden of [false, true])
      await passJob(3, body, onDouble({ DOUBLE_MEMORY_MIB: "128", BUNCCL_CACHE: newFolder() }, { isHidden }));
  });

  test("relays between members that have no peer access", async () => {
    const options = { paths: "0-1-3,0-2-3", transport: "ipc" };
    expect(await open([0, 3], options, { DOUBLE_NO_PEERS: "0-3,1-2" })).toMatchObject({ touched: 15, links: 8 });
  });

  onNvidia(test)("finds idle helpers, and this machine's links", async () => {
    const options = { helpers: "idle", algorithm: "planned" };
    const nvml = nvmlStub("double");
    expect(await open([1, 2], options, nvml)).toMatchObject({ helpers: [0], touched: 7 });
    const renumbered = await open([0, 2], options, { ...nvml, CUDA_VISIBLE_DEVICES: "1,2,0" });
    expect(renumbered).toMatchObject({ helpers: [2], touched: 7 });
    for (const [members, busy, touched] of [
      [[0, 1], "2", 3],
      [[1, 2], "0", 6],
    ]) {
      const notes = expect.stringMatching(/No other GPU is idle/);
      expect(await open(members, options, { ...nvml, STUB_BUSY: busy })).toMatchObject({ helpers: [], touched, notes });
    }
  });

  test("names a helper that is hidden, unknown or out of reach", async () => {
    const script = async () => {
      const topology = "dgx1-v100";
      for (const [members, options, code, message] of [
        [[0, 1], { topology, helpers: [4] }, "usage", /no GPU 4 to be a helper.*CUDA_VISIBLE_DEVICES is "0,1,2,3"/],
        [[0, 1], { topology, helpers: [2, 3] }, "unavailable", /helper GPU 3 has no peer access to GPU 1/],
        [[0, 1], { paths: "0-3-1" }, "unavailable", /GPU 3 has no peer access to GPU 1/],
        [[0, 1], { topology, helpers: [1] }, "usage", /GPU 1 is both a member and a helper/],
        [[0, 1], { topology, helpers: [8], rehearse: true }, "usage", /no GPU 8 in this topology/],
        [[0, 1], { helpers: "all" }, "usage", /"idle" or "rest"/],
        [[0, 1], { rehearse: true }, "usage", /rehearse needs a topology/],
        [[0, 1], { topology, rehearse: true, algorithm: "direct" }, "usage", /cannot go with/],
        [[0, 0], { helpers: [1] }, "usage", /use rehearse/],
      ])
        await assertRejects(DeviceGroup.open(members, options), code, message);
    };
    await passAlone(script, onDouble({ DOUBLE_GPUS: "8", CUDA_VISIBLE_DEVICES: "0,1,2,3", DOUBLE_NO_PEERS: "1-3" }));
  });
});
