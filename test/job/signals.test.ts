// A script's signal listeners, while it makes blocking calls.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { MPIS } from "../support/mpi";
import { needs, onGpus } from "../support/needs";
import { CLI, newFolder, passAlone, run, runAlone, scriptOf, start } from "../support/processes";
import { readLines } from "../support/running";

setDefaultTimeout(120_000);

/** A rank that never returns to the event loop by itself. `listener` says how it saves, and `calls` what it is doing. */
async function blocks({ folder, listener, calls, memory }) {
  using comm = await init({ timeout: 60_000, ...(memory === "gpu" && { transport: "ipc" }) });
  const { rank } = comm;
  const path = `${folder}/${rank}`;
  const x = memory === "gpu" ? comm.gpu.alloc("int32", 2) : new Int32Array(2);
  let isStopping = false;
  const saveLater = async () => {
    await Bun.sleep(300 * rank);
    await Bun.write(path, "saved");
    process.exit(0);
  };
  const listeners = {
    saves() {
      writeFileSync(path, "saved");
      comm.close();
      process.exit(0);
    },
    awaits: saveLater,
    "starts work": () => void saveLater(),
    "sets a flag": () => (isStopping = true),
  };
  // Where only rank 0 listens, the other dies at once.
  if (rank === 0 || calls !== "loses its peer") process.once("SIGTERM", listeners[listener]);
  console.log(process.pid);
  if (calls === "waits") comm.recv(x, 1 - rank);
  do {
    comm.allReduce(x);
    if (memory === "gpu") comm.gpu.synchronize();
  } while (!comm.allGatherValues(isStopping).includes(true));
  writeFileSync(path, "saved");
}

async function terminate(launcher, data, env = {}) {
  const folder = newFolder();
  const job = start([...launcher, process.execPath, scriptOf(blocks, { folder, ...data })], { env, timeout: 50_000 });
  await readLines(job, 2);
  job.kill("SIGTERM");
  const [stderr, status] = await Promise.all([job.stderr.text(), job.exited]);
  const saved = readdirSync(folder).filter((rank) => readFileSync(join(folder, rank), "utf8") === "saved");
  return { saved: saved.sort(), status, stderr };
}

const RUN = [...CLI, "run", "-n", "2"];

needs("full", "after SIGTERM", () => {
  test.each([
    ["waits", "saves"],
    ["waits", "awaits"],
    ["loops", "saves"],
    ["loops", "awaits"],
    ["loops", "sets a flag"],
    ["loops", "starts work"],
  ])("a job that %s gets to save, with a listener that %s", async (calls, listener) => {
    const { saved, status, stderr } = await terminate(RUN, { calls, listener });
    expect({ saved, status }, stderr).toEqual({ saved: ["0", "1"], status: 0 });
  });

  test.each(["saves", "starts work"])(
    "a rank whose peer dies of it gets to save, with a listener that %s",
    async (listener) => {
      const { saved, status, stderr } = await terminate(RUN, { calls: "loses its peer", listener });
      expect({ saved, status }, stderr).toEqual({ saved: ["0"], status: 143 });
    },
  );

  needs("mpi", "under mpirun", () => {
    test.each(MPIS)("of $name, ranks get to save", async (mpi) => {
      const data = { calls: "waits", listener: "saves" };
      const { saved, stderr } = await terminate(mpi.command(2), data, { NO_COLOR: "1", ...mpi.env });
      expect(saved, stderr).toEqual(["0", "1"]);
    });
  });

  onGpus("on GPUs", (gpus) => {
    test("a job gets to save", async () => {
      const { saved, status, stderr } = await terminate(
        RUN,
        { calls: "loops", listener: "awaits", memory: "gpu" },
        gpus(2),
      );
      expect({ saved, status }, stderr).toEqual({ saved: ["0", "1"], status: 0 });
    });

    test("a DeviceGroup's loop hears of it", async () => {
      const body = async () => {
        using group = await DeviceGroup.open([0, 0], { transport: "ipc" });
        const arrays = group.devices.map((device) => device.alloc("int32", 2));
        let isStopping = false;
        process.on("SIGTERM", () => (isStopping = true));
        process.kill(process.pid, "SIGTERM");
        for (; !isStopping; group.synchronize()) group.allReduce(arrays);
        console.log("stopped");
      };
      expect(await passAlone(body, { env: gpus(1), timeout: 50_000 })).toBe("stopped\n");
    });
  });
});

needs("full", "a listener", () => {
  test.each(["plain", "async"])("that is %s, and only sets a flag, lets the script take its time", async (kind) => {
    const body = async ({ kind }) => {
      using comm = await init();
      let isStopping = false;
      process.on("SIGTERM", kind === "plain" ? () => (isStopping = true) : async () => (isStopping = true));
      process.kill(process.pid, "SIGTERM");
      while (!comm.allGatherValues(isStopping).includes(true));
      const now = performance.now.bind(performance);
      performance.now = () => now() + 3_600_000;
      console.log(...comm.allGatherValues("saved"));
    };
    expect(await runAlone(body, { data: { kind } })).toEqual({
      stdout: "saved\n",
      stderr: "",
      status: 0,
    });
  });

  test("runs once, is refused calls, and leaves the call that it interrupted right", async () => {
    const script = scriptOf(async ({ rank }) => {
      let heard = 0;
      const [x, other] = [Int32Array.of(rank + 1), Int32Array.of(100)];
      using comm = await init({ timeout: 60_000 });
      const pids = comm.allGatherValues(process.pid);
      process.on("SIGUSR1", () => {
        heard++;
        if (rank === 1) return;
        for (const call of [() => comm.allReduce(other), () => comm.barrier(), () => comm.send(other, 1)])
          assert.throws(call, { code: "usage", message: /set a flag/ });
        process.kill(pids[1], "SIGUSR1");
      });
      comm.barrier();
      if (rank === 0) process.kill(process.pid, "SIGUSR1");
      else while (heard === 0) await Bun.sleep(5);
      comm.allReduce(x);
      await Bun.sleep(50);
      console.log(heard, x[0], other[0]);
    });
    expect(await run([...RUN, script])).toEqual({ stdout: "1 3 100\n".repeat(2), stderr: "", status: 0 });
  });

  test("runs while shrink() waits for a survivor", async () => {
    const script = scriptOf(async ({ rank }) => {
      using comm = await init({ timeout: 30_000 });
      let hasHeard = false;
      process.on("SIGUSR1", () => {
        hasHeard = true;
        if (rank === 0) process.kill(pids[1], "SIGUSR1");
      });
      const pids = comm.allGatherValues(process.pid);
      if (rank === 0) process.kill(process.pid, "SIGUSR1");
      else while (!hasHeard) await Bun.sleep(5);
      using next = comm.shrink();
      console.log(next.allGatherValues(rank).join());
    });
    expect(await run([...RUN, script])).toEqual({ stdout: "0,1\n0,1\n", stderr: "", status: 0 });
  });

  test("that detaches the waiting call's buffer fails the call", async () => {
    const script = scriptOf(async ({ rank }) => {
      using comm = await init({ timeout: 60_000 });
      const x = new Int32Array(1000);
      process.on("SIGUSR1", () => x.buffer.transfer());
      if (rank === 0) process.kill(process.pid, "SIGUSR1");
      assert.throws(() => comm.recv(x, 1 - rank), { code: "usage", message: /detached/ });
    });
    expect(await run([...RUN, script])).toEqual({ stdout: "", stderr: "", status: 0 });
  });

  describe("that the event loop reaches in time", () => {
    test("runs there, and may make calls", async () => {
      const body = async () => {
        using comm = await init();
        const heard = new Promise((resolve) => process.once("SIGTERM", () => resolve(comm.allGatherValues("between"))));
        process.kill(process.pid, "SIGTERM");
        comm.barrier();
        console.log(...(await Promise.all([heard, Bun.sleep(50)]))[0]);
      };
      expect(await passAlone(body)).toBe("between\n");
    });

    test.each(["off", "once"])("leaves the signal deadly once it has gone, by %s", async (way) => {
      const script = scriptOf(
        async ({ way }) => {
          using _comm = await init();
          const listener = () => {};
          process[way === "off" ? "on" : "once"]("SIGTERM", listener);
          if (way === "once") process.kill(process.pid, "SIGTERM");
          do await Bun.sleep(1);
          while (way === "once" && process.listenerCount("SIGTERM") > 0);
          if (way === "off") process.off("SIGTERM", listener);
          process.kill(process.pid, "SIGTERM");
          Bun.sleepSync(30_000);
        },
        { way },
      );
      expect((await run([process.execPath, script])).status).toBe(143);
    });
  });
});
