// Each of our kernels alone, at every length, against one reference. So all give the same bits, whatever the size.
import { expect, setDefaultTimeout } from "bun:test";
import { full, has, onGpus } from "../support/needs";
import { passAlone, passJob } from "../support/processes";
import { BRIEF, FULL } from "../support/sweep";

setDefaultTimeout(240_000);

const VARIANTS = ["one shot", "two shots", "direct"];

onGpus("our kernels", (gpus, isReal) => {
  // The longest takes several rounds, and the lengths before it end within a word, a team and a slice.
  const settings = isReal ? FULL : { ...BRIEF, ops: ["avg"], lengths: [1, 45, 4099], long: [40_001] };

  full.test.each(VARIANTS.flatMap((variant) => (isReal ? [3, 5] : [3]).map((size) => [variant, size])))(
    "give a group the same bits by %s, with %d members",
    async (variant, size) => {
      const script = async ({ variant, size, settings }) => {
        useOnly(variant);
        using gpus = await DeviceGroup.open(Array(size).fill(0), { timeout: 60_000 });
        console.log(await sweepGroup(gpus, settings));
      };
      const data = { variant, size, settings: size === 3 ? settings : BRIEF };
      expect(Number(await passAlone(script, { data, env: gpus(1) }))).toBeGreaterThan(50);
    },
  );

  full.test.each([["direct", 1], ...(isReal && !has("two-gpus") ? [] : VARIANTS.map((variant) => [variant, 3]))])(
    "give a job the same bits by %s, on %d GPUs",
    async (variant, count) => {
      const script = async ({ variant, settings }) => {
        useOnly(variant);
        using comm = await init({ transport: "ipc", timeout: 60_000 });
        assert((await sweepCommunicator(comm, "gpu", settings)) > 50);
      };
      await passJob(3, script, { data: { variant, settings: isReal ? BRIEF : settings }, env: gpus(count) });
    },
  );

  full.test.each(isReal ? [2, 7, 32] : [2])(
    "keep a sender from overrunning a late receiver, with %d members",
    (size) => {
      const script = async ({ size }) => {
        using gpus = await DeviceGroup.open(Array(size).fill(0), { timeout: 60_000 });
        const [calls, length] = [30, 300];
        const xs = gpus.devices.map((device, rank) => upload(device, inputOf("int32", calls * length, rank)));
        const pad = gpus.devices.at(-1).alloc("int32", 1);
        gpus.broadcast(xs.map((x) => x.subarray(0, 1)));
        slowFill(pad.device)(pad, 0, 200);
        for (let i = 0; i < calls; i++) gpus.broadcast(xs.map((x) => x.subarray(i * length, (i + 1) * length)));
        for (const x of xs) assertSameBits(x.read(), inputOf("int32", calls * length, 0));
      };
      return passAlone(script, { data: { size }, env: gpus(1) });
    },
  );
});
