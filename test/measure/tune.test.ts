import { expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { init } from "bunccl";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { full, needs, onNvidia } from "../support/needs";
import {
  CLI,
  expectFailure,
  expectSuccess,
  newFolder,
  passMpi,
  run,
  runAlone,
  runJob,
  runMpi,
  writeFile,
} from "../support/processes";

setDefaultTimeout(240_000);

const QUICK = ["--collectives", "all_reduce", "-e", "4K"];
const NO_MPI = { MPI_HOME: newFolder() };
const tune = (flags, env) => run([...CLI, "tune", ...flags], { env });

function filesIn(cache) {
  return readdirSync(join(cache, "tuning")).map((name) => {
    const path = join(cache, "tuning", name);
    const stored = JSON.parse(readFileSync(path, "utf8"));
    return { path, ...stored, rewrite: (changes) => writeFileSync(path, JSON.stringify({ ...stored, ...changes })) };
  });
}

/** Times in which each transport wins in turn, at 64 bytes, 4 KiB, 256 KiB and 16 MiB. */
const winning = (...names) => ({
  collectives: {
    all_reduce: names.map((transport, i) => ({
      bytes: 64 ** (i + 1),
      transport,
      microseconds: { [transport]: 5 + i },
    })),
  },
});

/** All-reduces three sizes, in a job or a group, and prints what carried each and what `explain` says. */
async function observe({ memory, members, transport, accumulate }) {
  const used = [];
  for (const [file, name, label] of [
    ["shm/collectives", "ShmTransport", "shm"],
    ["mpi/collectives", "MpiTransport", "mpi"],
    ["network/collectives", "NetworkTransport", "mpi"],
    ["nccl/collectives", "NcclTransport", "nccl"],
    ["staged/collectives", "StagedTransport", "staged"],
    ["ipc/direct", "DirectTransport", "ipc"],
    ["ipc/push", "PushTransport", "ipc"],
    ["ipc/group", "IpcGroupTransport", "ipc"],
  ]) {
    beforeCalls((await import(`../../src/transport/${file}`))[name], "start", () => used.push(label));
  }
  const options = { transport, accumulate };
  using on = members ? await DeviceGroup.open(members, options) : await init(options);
  const rows = [20, 1000, 70_000].map((length) => {
    const xs = members
      ? on.devices.map((gpu, rank) => arraysOf({ gpu }, "gpu").from(rank, length))
      : [arraysOf(on, memory).from(on.rank, length)];
    used.length = 0;
    on.allReduce(members ? xs : xs[0]);
    assertSameBits(xs[0].read?.() ?? xs[0], int32Sum(length, on.size));
    return { used: used[0], ...on.explain("allReduce", { bytes: 4 * length, ...(!members && { on: memory }) }) };
  });
  if (!on.rank) console.log(JSON.stringify(rows));
}

function expectChoice(result, names, reason, notes = /^$/) {
  const rows = JSON.parse(expectSuccess(result));
  expect(rows.map(({ used, transport }) => [used, transport])).toEqual(names.map((name) => [name, name]));
  expect(rows[1].reason).toMatch(reason);
  expect(result.stderr.match(/^bunccl:.*/gm)?.join("\n") ?? "").toMatch(notes);
}

test("with one way to go, it says so and stores nothing", async () => {
  const cache = newFolder();
  expect(expectSuccess(await tune(["--on", "host"], { ...NO_MPI, BUNCCL_CACHE: cache }))).toMatch(/nothing to choose/);
  expect(readdirSync(cache)).toEqual([]);
  using comm = await init();
  expect(comm.explain()).toMatchObject({ transport: "shm", reason: expect.stringMatching(/the only transport/) });
});

test.each([
  [["--collectives", "sum"], /one of: all_reduce/],
  [["--devices", "0"], /2 or more ranks/],
  [["--devices", "0,1", "--on", "host"], /--devices is for GPUs/],
  [["-e", "8"], /1K or more/],
])("%j is refused", async (flags, message) => {
  expectFailure(await tune(flags, NO_MPI), 1, message);
});

needs("mpi", "for host arrays", () => {
  full.test("all ranks keep to the stored choice, unless it is stale, damaged or overruled", async () => {
    const [mpi, env] = [MPIS[0], { BUNCCL_CACHE: newFolder() }];
    // Each rank gets a core, as by mpirun's default. Two that the scheduler leaves on one are slower over shm than over MPI.
    const launcher = mpi.command(2).map((word) => (word === "none" ? "core:overload-allowed" : word));
    const command = (flags) => [...launcher, ...CLI, "tune", "--on", "host", ...flags];
    const go = (data, more) => runMpi(mpi, 2, observe, { data: { memory: "host", ...data }, env: { ...env, ...more } });
    expect(expectSuccess(await run(command(QUICK), { env: { ...env, ...mpi.env } }))).toMatch(
      /all_reduce +shm from 4 B/,
    );
    expectSuccess(await run(command([...QUICK, "--collectives", "gather"]), { env: { ...env, ...mpi.env } }));
    // A shorter run keeps the larger sizes.
    expectSuccess(await run(command([...QUICK, "-e", "1K"]), { env: { ...env, ...mpi.env } }));
    const [file] = filesIn(env.BUNCCL_CACHE);
    expect(file).toMatchObject({ version: 1, key: { ranks: [2], versions: { mpi: expect.stringMatching(/MPI/) } } });
    expect(Object.keys(file.collectives)).toEqual(["all_reduce", "gather"]);
    expect(file.collectives.all_reduce.map(({ bytes }) => bytes)).toEqual(Array.from({ length: 11 }, (_, i) => 4 << i));

    // A winner among short messages says nothing about long ones, but one among long messages does.
    file.rewrite(winning("mpi", "mpi"));
    expectChoice(await go(), ["mpi", "mpi", "shm"], /Tuned/);
    file.rewrite(winning("shm", "shm", "shm", "mpi"));
    const huge = async () => {
      using comm = await init();
      if (comm.rank === 0) console.log(comm.explain("allReduce", { bytes: 2 ** 40 }).transport);
    };
    expect((await passMpi(mpi, 2, huge, { env })).trim()).toBe("mpi");

    file.rewrite(winning("shm", "mpi", "shm"));
    expectChoice(await go(), ["shm", "mpi", "shm"], /Tuned on this machine at 4 KiB, mpi took 6 µs/);
    expectChoice(await go({ transport: "shm" }), ["shm", "shm", "shm"], /transport was named/);
    // Only rank 0 has the file.
    const uneven = `async (data) => { if (data.rank) process.env.BUNCCL_CACHE += "/empty"; await (${observe})(data); }`;
    expectChoice(await runMpi(mpi, 2, uneven, { data: { memory: "host" }, env }), ["shm", "mpi", "shm"], /Tuned/);

    const disagreeing = async ({ rank }) => {
      using comm = await init();
      assertFails(() => comm.allReduce(new Int32Array(rank ? 1000 : 20)), "mismatch", /20 × int32.*1000 × int32/s);
    };
    await passMpi(mpi, 2, disagreeing, { env });

    file.rewrite({ ...winning("mpi"), key: { ...file.key, versions: { mpi: "an older one" } } });
    expectChoice(await go(), ["shm", "shm", "shm"], /shm is the default/, /^bunccl: .* is ignored.*It is stale[^\n]*$/);
    for (const text of ["", '{"version": 1, "key"', JSON.stringify({ ...file, version: 2 })]) {
      writeFileSync(file.path, text);
      expectChoice(
        await go(),
        ["shm", "shm", "shm"],
        /shm is the default/,
        /^bunccl: .* is ignored, and the defaults hold[^\n]*$/,
      );
    }

    const splitting = async () => {
      using comm = await init();
      for (let again = 0; again < 3; again++) comm.split(0).close();
    };
    expect((await runMpi(mpi, 2, splitting, { env })).stderr.match(/is ignored/g)).toHaveLength(1);

    const unwritable = { ...mpi.env, BUNCCL_CACHE: writeFile("a-file", "") };
    expect((await run(command(QUICK), { env: unwritable })).stderr).toMatch(/cannot be written. Set BUNCCL_CACHE/);
  });

  full.test("it starts mpirun by itself", async () => {
    const cache = newFolder();
    const env = { ...MPIS[0].env, BUNCCL_CACHE: cache, PATH: `${dirname(MPIS[0].launcher)}:${process.env.PATH}` };
    expect(expectSuccess(await tune(["--on", "host", ...QUICK], env))).toMatch(
      /2 processes under MPI: timing shm, mpi/,
    );
    expect(filesIn(cache)).toHaveLength(1);
  });
});

full.onGpus("tuning", (gpus, isReal) => {
  needs(isReal ? "nccl-ranks" : "double", "with NCCL", () => {
    test("times a group and a job, and each then keeps to its own choice", async () => {
      const env = { ...gpus(2), ...NO_MPI, BUNCCL_CACHE: newFolder() };
      const output = expectSuccess(await tune(QUICK, env));
      expect(output).toMatch(/in one process: timing (nccl, ipc|ipc, nccl)\n.*2 processes: timing \w+, \w+, staged\n/s);
      const members = /GPUs (\S+) in/.exec(output)[1].split(",").map(Number);
      const [ofJob, ofGroup] = filesIn(env.BUNCCL_CACHE).sort((a, b) => !a.key.ranks - !b.key.ranks);
      for (const { transport, microseconds } of [ofJob, ofGroup].flatMap(({ collectives }) => collectives.all_reduce))
        expect(microseconds[transport]).toBeLessThan(1.05 * Math.min(...Object.values(microseconds)));

      ofJob.rewrite(winning("staged", "ipc", "nccl"));
      ofGroup.rewrite(winning("ipc", "nccl", "ipc"));
      const data = { memory: "gpu" };
      expectChoice(await runJob(2, observe, { data, env }), ["staged", "ipc", "nccl"], /4 KiB, ipc took 6 µs/);
      const alone = await runAlone(observe, { data: { ...data, members }, env });
      expectChoice(alone, ["ipc", "nccl", "ipc"], /4 KiB, nccl took 6 µs/);
    });
  });
});

full.needs("double", "a tuned machine that has changed", () => {
  async function expectInGroupAndJob(members, { env, accumulate }, name, reason, notes?) {
    const data = { memory: "gpu", accumulate };
    const names = [name, name, name];
    expectChoice(await runAlone(observe, { data: { ...data, members }, env }), names, reason, notes);
    expectChoice(await runJob(2, observe, { data, env }), names, reason, notes);
  }

  onNvidia(test)("goes back to the defaults, and says why", async () => {
    const environment = (more) => doubleEnvironment({ DOUBLE_GPUS: "2", ...NO_MPI, BUNCCL_CACHE: cache, ...more });
    const cache = newFolder();
    expectSuccess(await tune(QUICK, environment()));
    for (const file of filesIn(cache)) file.rewrite(winning("ipc"));
    for (const [change, notes] of [
      [{ DOUBLE_NCCL: "22803" }, /It is stale.*"nccl":"2.28.3"/],
      [{ BUNCCL_LIBNVRTC: "/nowhere/libnvrtc.so" }, /ipc is not used, though it was timed to be faster/],
    ]) {
      const env = environment(change);
      await expectInGroupAndJob([0, 1], { env }, "nccl", /nccl is the default between distinct GPUs/, notes);
    }
  });

  test("keeps each way of accumulating to its own choice", async () => {
    for (const tuned of ["float32", "native"]) {
      const env = doubleEnvironment({ DOUBLE_GPUS: "2", ...NO_MPI, BUNCCL_CACHE: newFolder() });
      expectSuccess(await tune([...QUICK, "--accumulate", tuned], env));
      for (const file of filesIn(env.BUNCCL_CACHE)) file.rewrite(winning("ipc", "ipc", "ipc"));
      for (const accumulate of ["float32", "native"]) {
        const [name, reason] = accumulate === tuned ? ["ipc", /ipc took/] : ["nccl", /nccl is the default/];
        await expectInGroupAndJob([0, 1], { env, accumulate }, name, reason);
      }
    }
  });

  onNvidia(test)("does without an NCCL that had won, and now may not share a GPU", async () => {
    const env = doubleEnvironment({ DOUBLE_GPUS: "1", ...NO_MPI, BUNCCL_CACHE: newFolder() });
    expectSuccess(await tune(QUICK, env));
    for (const file of filesIn(env.BUNCCL_CACHE)) file.rewrite(winning("nccl"));
    env.NCCL_MULTI_RANK_GPU_ENABLE = "0";
    await expectInGroupAndJob([0, 0], { env }, "ipc", /ipc is the default/, /nccl is not used, though.*MULTI_RANK/);
    expect(expectSuccess(await tune(QUICK, env))).toContain("2 processes: timing ipc, staged\n");
  });
});
