// Exporting GPU memory and events to other processes.
import { expect, setDefaultTimeout, test } from "bun:test";
import { full, onGpus } from "../support/needs";
import { passAlone, passJob, runJob } from "../support/processes";

setDefaultTimeout(120_000);

onGpus("an export", (gpus) => {
  test("of a view opens at that view, and closing one leaves the others open", async () => {
    const script = async ({ rank }) => {
      using comm = await init();
      const { gpu } = comm;
      const whole = upload(
        gpu,
        Int32Array.from({ length: 4000 }, (_, i) => 1 + Math.floor(i / 1000)),
      );
      const views = [0, 1, 2, 3].map((i) => whole.subarray(1000 * i, 1000 * i + 1000));
      const tokens = comm.broadcastValue(
        rank === 0 &&
          [...views, whole.subarray(5, 5), gpu.wrap(views[3].address, "uint8", 2)].map((view) => view.export()),
      );
      // Rank 0 opens its own.
      const opened = tokens.map((token) => gpu.importArray(token));
      opened[1].close();
      assert.deepEqual(
        [0, 2, 3, 4, 5].map((i) => [opened[i].dtype, opened[i].length, opened[i].read()[0]]),
        [
          ["int32", 1000, 1],
          ["int32", 1000, 3],
          ["int32", 1000, 4],
          ["int32", 0, undefined],
          ["uint8", 2, 4],
        ],
      );
      assertFails(() => opened[1].read(), "usage", /closed/);
      comm.barrier();
      if (rank === 1) gpu.importArray(opened[2].subarray(1, 2).export()).write(Int32Array.of(77));
      comm.barrier();
      assert.equal(whole.read()[2001], rank === 0 ? 77 : 3);
    };
    await passJob(2, script, { env: gpus(1) });
  });

  full.test("is freed only once its importers close it or die, and is not reopened, alone on the GPU", async () => {
    const script = async ({ rank }) => {
      using comm = await init();
      const { gpu } = comm;
      const BYTES = 2 ** 30;
      const x = gpu.alloc("uint8", rank === 0 ? BYTES : 0);
      x.subarray(0, 1).fillBytes(9);
      const token = comm.broadcastValue(x.export());
      const view = rank > 0 && gpu.importArray(token);
      using stayers = comm.split(rank === 2 ? null : 0);
      const before = gpu.memory().free;
      const isFreed = () => {
        gpu.alloc("uint8", 0);
        return gpu.memory().free - before > 0.9 * BYTES;
      };
      x.close();
      comm.barrier();
      if (rank === 0) assertFails(() => gpu.importArray(token), "usage", /has closed what it exported/);
      else assert.equal(view.subarray(0, 1).read()[0], 9);
      if (rank === 1) view.close();
      comm.barrier();
      if (rank === 0) assert(!isFreed());
      comm.barrier();
      // It leaves with the memory still open.
      if (rank === 2) killSelf();
      process.on("SIGTERM", () => {});
      for (let tries = 0; rank === 0 && !isFreed(); tries++)
        await (tries < 300 ? Bun.sleep(10) : assert.fail("It was never freed."));
      stayers.barrier();
      console.log("freed");
    };
    const { stdout, stderr } = await runJob(3, script, { env: gpus(1) });
    expect([stdout, stderr]).toEqual([
      "freed\nfreed\n",
      expect.stringMatching(/^bunccl run: rank 2 was killed by SIGKILL(?!.*Error)/s),
    ]);
  });

  test("of an event orders work across processes", async () => {
    const script = async ({ rank }) => {
      using comm = await init();
      const { gpu } = comm;
      const [own, filled] = [gpu.alloc("int32", 1000), gpu.createEvent({ exportable: true })];
      const [memory, event] = comm.broadcastValue([own.export(), filled.export()]);
      const [x, ready] = [gpu.importArray(memory), gpu.importEvent(event)];
      if (rank === 0) {
        slowFill(gpu)(own, 42, 300);
        filled.record();
      }
      comm.barrier();
      const side = gpu.createStream();
      side.waitFor(ready);
      const copy = gpu.alloc("int32", 1000);
      copy.copyFrom(x, { stream: side });
      assert.deepEqual([copy.read()[999], ready.done], [42, true]);
    };
    await passJob(2, script, { env: gpus(1) });
  });

  test("that is damaged, of the wrong kind, or from a process that has ended is refused", async () => {
    const token = await passAlone(() => console.log(new Device(0).alloc("int8", 1).export().toHex()), { env: gpus(1) });
    const script = async ({ token }) => {
      using gpu = new Device(0);
      const good = gpu.alloc("int8", 1).export();
      assertFails(
        () => gpu.importArray(Uint8Array.fromHex(token.trim())),
        "unavailable",
        /which exported this, has ended/,
      );
      assertFails(() => gpu.importArray(good.with(60, good[60] ^ 1)), "usage", /damaged/);
      assertFails(() => gpu.importArray(good.subarray(1)), "usage", /got 87 bytes/);
      assertFails(() => gpu.importArray("text"), "usage", /got "text"/);
      assertFails(() => gpu.importEvent(good), "usage", /from something else/);
      assertFails(() => gpu.createEvent().export(), "usage", /exportable: true/);
      assertFails(() => gpu.createEvent({ exportable: true, timing: true }), "usage", /cannot keep time/);
    };
    await passAlone(script, { data: { token }, env: gpus(1) });
  });
});
