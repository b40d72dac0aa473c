// What `auto` does the first time that distinct GPUs work together. The double's NCCL is slowed, so that ours can win.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { doubleEnvironment } from "../support/double";
import { full, needs } from "../support/needs";
import { cacheWithKernels, expectSuccess, passAlone, runAlone, runJob } from "../support/processes";

setDefaultTimeout(240_000);

/** Sums and gathers, and prints the way of two calls and whether the trial ran. */
async function firstCalls({ isGroup, effort, first, transport, compiling }) {
  const { EFFORT } = await import("../../src/comm/select/first-use");
  const { Trial } = await import("../../src/comm/select/trial");
  const { PushKernels } = await import("../../src/cuda/kernels/push");
  Object.assign(EFFORT, effort);
  beforeCalls(PushKernels, "modulesFor", () => {
    Bun.sleepSync(compiling ?? 0);
    compiling = 0;
  });
  let isTried = false;
  beforeCalls(Trial, "run", () => (isTried = true));
  using on = isGroup ? await DeviceGroup.open([0, 1, 2], { transport }) : await init({ transport });
  const ranks = isGroup ? on.devices.map((gpu, rank) => [{ gpu }, rank]) : [[on, on.rank]];
  for (const length of [1000, 9000]) {
    const xs = ranks.map(([owner, rank]) => arraysOf(owner, "gpu").from(rank, length));
    const pending = (first ? on.async : on).allReduce(isGroup ? xs : xs[0]);
    for (let i = 0; first === "busy" && on.rank === 1 && i < 40; i++) await Bun.sleep(1).then(() => Bun.sleepSync(150));
    await pending;
    for (const x of xs) assertSameBits(x.read(), int32Sum(length, 3));
    first = undefined;
  }
  const ways = ["allReduce", "gather"].map(
    (name) => on.explain(name, { bytes: 4096, ...(!isGroup && { on: "gpu" }) }).transport,
  );
  if (!on.rank) console.log(JSON.stringify({ ways, isTried }));
  // A kernel that never ends would keep the double from closing.
  if (process.env.DOUBLE_BAD_KERNEL?.includes("stuck")) killSelf();
}

const PATIENT = {
  milliseconds: 200_000,
  compiling: 200_000,
  timeout: 20_000,
  rounds: 120,
  turns: 1,
  sizes: [4096, 32_768],
};

function filesIn(cache) {
  const folder = join(cache, "tuning");
  return existsSync(folder) ? readdirSync(folder).map((name) => join(folder, name)) : [];
}

needs("double", "the first use of some GPUs", () => {
  describe.each([true, false])("in a group: %p", (isGroup) => {
    async function observe(cache, settings = {}, data = {}) {
      const env = doubleEnvironment({
        BUNCCL_AUTOTUNE: "",
        BUNCCL_CACHE: cache,
        DOUBLE_GPUS: "3",
        DOUBLE_NCCL_MS: "60",
        ...settings,
      });
      const options = { env, data: { isGroup, effort: PATIENT, ...data } };
      const result = await (isGroup ? runAlone(firstCalls, options) : runJob(3, firstCalls, options));
      const stdout = settings.DOUBLE_BAD_KERNEL?.includes("stuck") ? result.stdout : expectSuccess(result);
      return { ...JSON.parse(stdout), notes: result.stderr.match(/^bunccl: .*/gm) ?? [] };
    }

    full.test("gives our kernels the sizes where they are faster, and measures nothing the next time", async () => {
      const cache = cacheWithKernels();
      expect(await observe(cache)).toEqual({ ways: ["ipc", "ipc"], isTried: true, notes: [] });
      expect(await observe(cache, { DOUBLE_NCCL_MS: "0" })).toEqual({
        ways: ["ipc", "ipc"],
        isTried: false,
        notes: [],
      });
      const [file] = filesIn(cache);
      expect(Object.keys(JSON.parse(readFileSync(file, "utf8")).collectives)).toHaveLength(8);

      writeFileSync(file, "{");
      const again = await observe(cache, { DOUBLE_NCCL_MS: "0", DOUBLE_BAD_KERNEL: "push slow 110" });
      expect(again).toEqual({
        ways: ["nccl", "nccl"],
        isTried: true,
        notes: [expect.stringMatching(/is ignored, and the transports are timed again/)],
      });
      expect(await observe(cache)).toEqual({ ways: ["nccl", "nccl"], isTried: false, notes: [] });
    });

    full.test.each([
      ["push wrong 100", /gave a wrong result/, {}],
      ["direct wrong 1", /gave a wrong result/, {}],
      ["push lost 50", /did not finish/, { timeout: 1500 }],
      ["direct lost 0", /did not finish/, { timeout: 1500 }],
      ["push stuck 50", /did not finish/, { timeout: 1500 }],
      ["push slow 0", /too slow to be tested in time/, { milliseconds: 1 }],
    ])("keeps to NCCL for good, with one note, if a kernel is %p", async (DOUBLE_BAD_KERNEL, reason, effort) => {
      const cache = cacheWithKernels();
      const found = await observe(
        cache,
        { DOUBLE_BAD_KERNEL, DOUBLE_NCCL_MS: "0" },
        { effort: { ...PATIENT, ...effort } },
      );
      expect(found).toEqual({ ways: ["nccl", "nccl"], isTried: true, notes: [expect.stringMatching(reason)] });
      expect(await observe(cache)).toEqual({ ways: ["nccl", "nccl"], isTried: false, notes: [] });
    });

    full.test("stores nothing if compiling took the time", async () => {
      const cache = cacheWithKernels();
      const found = await observe(
        cache,
        {},
        { effort: { ...PATIENT, milliseconds: 1, compiling: 2000 }, compiling: 2100 },
      );
      expect(found).toEqual({ ways: ["nccl", "nccl"], isTried: true, notes: [expect.stringMatching(/tries again/)] });
      expect(filesIn(cache)).toEqual([]);
    });

    test.each([
      ["is switched off", { BUNCCL_AUTOTUNE: "0" }, {}],
      ["has a transport named", {}, { transport: "nccl" }],
      ["lacks peer access", { DOUBLE_NO_PEERS: "0-2" }, {}],
    ])("tries nothing if it %s", async (_, settings, data) => {
      const cache = cacheWithKernels();
      expect(await observe(cache, { ...settings, DOUBLE_NCCL_MS: "0" }, data)).toEqual({
        ways: ["nccl", "nccl"],
        isTried: false,
        notes: [],
      });
      expect(filesIn(cache)).toEqual([]);
    });

    full.test("keeps to NCCL, and stores nothing, if a GPU has no room for the trial", async () => {
      const cache = cacheWithKernels();
      const found = await observe(cache, { DOUBLE_MEMORY_MIB: "20", DOUBLE_NCCL_MS: "0" }, { effort: {} });
      expect(found).toEqual({
        ways: ["nccl", "nccl"],
        isTried: false,
        notes: [expect.stringMatching(/could not be tried.*free/)],
      });
      expect(filesIn(cache)).toEqual([]);
    });

    if (isGroup) return;
    full.test("can be awaited, and learns nothing from a rank that is busy meanwhile", async () => {
      const cache = cacheWithKernels();
      expect(await observe(cache, {}, { first: "busy" })).toMatchObject({ ways: ["nccl", "nccl"], notes: [] });
      expect(filesIn(cache)).toEqual([]);
    });
  });
});

full.needs("nccl-ranks", "the trial on a real GPU", () => {
  test.each([2, 5])(
    "finds our kernels right in every round, and times every collective, with %d members",
    async (size) => {
      const script = async ({ size }) => {
        const { EFFORT, measureOnFirstUse } = await import("../../src/comm/select/first-use");
        const { GroupDispatch } = await import("../../src/comm/group/dispatch");
        const { onGroupGpus } = await import("../../src/comm/select/tuning-key");
        const { runNow } = await import("../../src/core/operation");
        // Other tests share the GPU.
        Object.assign(EFFORT, { milliseconds: 90_000, timeout: 20_000, turns: 1, rounds: 400 });
        using gpus = await DeviceGroup.open(Array(size).fill(0));
        using ranks = new GroupDispatch(gpus.devices, { transport: "nccl", accumulate: "float32", timeout: 100_000 });
        const timings = runNow(measureOnFirstUse(ranks, ranks.selector.default, onGroupGpus(gpus.devices, "float32")));
        assert.deepEqual(
          Object.values(timings).map(({ length }) => length),
          Array(8).fill(5),
        );
      };
      await passAlone(script, { data: { size }, env: { BUNCCL_CACHE: cacheWithKernels() } });
    },
  );
});
