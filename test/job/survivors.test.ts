// What the survivors of a failure are told, and how they go on.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { doubleEnvironment } from "../support/double";
import { MPIS } from "../support/mpi";
import { needs, onGpus } from "../support/needs";
import { LAUNCHERS, onMachines } from "../support/network";
import {
  CLI,
  expectSuccess,
  newFolder,
  passAlone,
  passJob,
  passMpi,
  ROOT,
  run,
  runJob,
  scriptOf,
  sortedLines,
} from "../support/processes";

setDefaultTimeout(120_000);

const keepGoing = (size, body, { data, ...options } = {}) =>
  run([...CLI, "run", "-n", String(size), "--keep-going", scriptOf(body, data)], options);

/** Ranks of the job die one after another, each in the middle of calls, and the rest add up their own numbers. */
const outlive = async ({ rank, victims, transport, onGpu, isInShrink }) => {
  let comm = await init({ transport, timeout: 60_000 });
  const [length, left] = [onGpu ? 5000 : 300_000, [...Array(comm.size).keys()]];
  const [x, out] = [0, 1].map(() => (onGpu ? comm.gpu.alloc("int32", length) : new Int32Array(length)));
  const sumOf = () => {
    const own = new Int32Array(length).fill(2 ** rank);
    if (onGpu) x.write(own);
    else x.set(own);
    comm.allReduce(x, { out });
    assert.deepEqual(new Set(onGpu ? out.read() : out), new Set([left.reduce((sum, each) => sum + 2 ** each, 0)]));
  };
  for (const victim of victims) {
    sumOf();
    if (rank === victim) Bun.spawn(["sh", "-c", `sleep 0.05; kill -9 ${process.pid}`]);
    const forEver = () => {
      for (;;) sumOf();
    };
    assert.deepEqual(assertFails(forEver, "peer-lost", /Lost rank/).ranks, [left.indexOf(victim)]);
    // The GPU works without the communicator having been closed.
    if (onGpu) assert.equal(x.write(new Int32Array(length).fill(9)).read()[7], 9);
    left.splice(left.indexOf(victim), 1);
    if (isInShrink && rank === left[0]) Bun.spawn(["sh", "-c", `sleep 0.2; kill -9 ${process.pid}`]);
    if (isInShrink && rank === left[1]) await Bun.sleep(600);
    if (isInShrink) left.shift();
    using old = comm;
    comm = old.shrink();
    assertFails(() => old.barrier(), "peer-lost", /Lost rank/);
    assert.deepEqual(comm.allGatherValues(rank), left);
  }
  sumOf();
  console.log(`${rank} is ${comm.rank} of ${comm.size}`);
};

describe("shrink()", () => {
  test("lets the survivors go on, twice, and the job end well", async () => {
    const result = await keepGoing(5, outlive, { data: { victims: [0, 3] } });
    expect(sortedLines(expectSuccess(result))).toEqual(["1 is 0 of 3", "2 is 1 of 3", "4 is 2 of 3"]);
    expect(result.stderr).toMatch(/rank 0 was killed by SIGKILL.*rank 3 was killed by SIGKILL/s);
  });

  test("outlasts a rank that dies in it", async () => {
    const result = await keepGoing(4, outlive, { data: { victims: [1], isInShrink: true } });
    expect(sortedLines(expectSuccess(result))).toEqual(["2 is 0 of 2", "3 is 1 of 2"]);
  });

  test("leaves out a rank that threw, names one that never calls it, and excuses no failure that nobody outlived", async () => {
    const body = async ({ rank }) => {
      using comm = await init({ timeout: 2000 });
      if (rank === 0) throw new Error("on purpose");
      assertFails(() => comm.barrier(), "peer-lost", /rank 0/);
      using rest = comm.shrink();
      if (rest.rank === 0) assert.deepEqual(assertFails(() => rest.shrink(), "timeout", /must call it/).ranks, [1]);
      else await Bun.sleep(3500);
      console.log(rest.size);
      if (rank === 2) process.exit(3);
    };
    expect(await keepGoing(3, body)).toMatchObject({ status: 3, stdout: "2\n2\n" });
  });

  test("wakes a rank that waits for its caller, and knows of no death", async () => {
    const result = await keepGoing(3, async ({ rank }) => {
      using comm = await init();
      using pair = comm.split(rank === 0 ? null : 0);
      comm.barrier();
      if (rank === 2) process.kill(process.pid, "SIGKILL");
      assertFails(() => (pair ? pair.barrier() : comm.recv(new Int8Array(1), 1)), "peer-lost", /Lost rank/);
      using rest = comm.shrink();
      console.log(String(rest.allGatherValues(rank)));
    });
    expect(expectSuccess(result)).toBe("0,1\n0,1\n");
  });

  needs("mpi", "under mpirun", () => {
    test("is refused, with the reason", async () => {
      await passMpi(MPIS[0], 2, async () => {
        using comm = await init();
        assertFails(() => comm.shrink(), "unavailable", /--keep-going/);
      });
    });
  });

  needs("netns", "across machines", () => {
    test("agrees on the survivors, and carries GPU buffers over NCCL", async () => {
      const script = scriptOf(outlive, { victims: [2, 0], onGpu: true });
      const commands = LAUNCHERS["bunccl run"]([2, 2], script).map((words) => words.toSpliced(-1, 0, "--keep-going"));
      const result = await onMachines(2, commands, { env: doubleEnvironment() });
      expect(sortedLines(expectSuccess(result))).toEqual(["1 is 0 of 2", "3 is 1 of 2"]);
    });

    test("does not split the job when a death in its last step reaches only some", async () => {
      const body = async ({ rank, root }) => {
        const { SharedFile } = await import(`${root}/src/host/shared-file.ts`);
        let comm = await init();
        comm.barrier();
        if (rank === 3) process.kill(process.pid, "SIGKILL");
        const { open } = SharedFile;
        SharedFile.open = (...args) => {
          SharedFile.open = open;
          if (rank === 0) Bun.sleepSync(1000);
          if (rank === 2) Bun.spawn(["sh", "-c", `sleep 0.3; kill -9 ${process.pid}`]);
          return SharedFile.open(...args);
        };
        while (comm.size > 2) {
          assertFails(() => comm.barrier(), "peer-lost", /Lost rank/);
          using failed = comm;
          comm = failed.shrink();
        }
        console.log(String(comm.allGatherValues(rank)));
      };
      const script = scriptOf(body, { root: ROOT });
      const commands = LAUNCHERS["bunccl run"]([1, 1, 2], script).map((words) => words.toSpliced(-1, 0, "-k"));
      expect((await onMachines(3, commands)).stdout).toBe("0,1\n0,1\n");
    });
  });
});

onGpus("the survivors", (gpus) => {
  test.each([
    ["ipc", 1],
    ["ipc", 3],
    ["nccl", 3],
  ])("shrink over %s on up to %i GPUs", async (transport, count) => {
    const result = await keepGoing(3, outlive, { env: gpus(count), data: { victims: [1], transport, onGpu: true } });
    expect(sortedLines(expectSuccess(result))).toEqual(["0 is 0 of 2", "2 is 1 of 2"]);
  });

  test.each(["ipc", "nccl"])("get a rejection for every unfinished call over %s", async (transport) => {
    const body = async ({ rank, transport, root }) => {
      const { slowFill } = await import(`${root}/test/support/gpu.ts`);
      using comm = await init({ transport });
      const [x, y] = [0, 1].map(() => comm.gpu.alloc("int32", 5000));
      comm.allReduce(x);
      x.read();
      if (rank === 1) slowFill(comm.gpu)(x, 1, 3000);
      comm.barrier();
      const calls = [comm.async.allReduce(x), comm.async.allReduce(y)];
      if (rank === 1) setTimeout(() => process.kill(process.pid, "SIGKILL"), 500);
      const codes = (await Promise.allSettled(calls)).map(({ reason }) => reason?.code);
      // A promise may never be looked at, so the first blocking wait says it again.
      assertFails(() => y.read(), "peer-lost", /Lost rank 1/);
      console.log(`${codes} ${y.fillBytes(0).read()[0]}`);
    };
    const { stdout } = await keepGoing(2, body, { env: gpus(2), data: { transport, root: ROOT } });
    expect(stdout).toBe("peer-lost,peer-lost 0\n");
  });

  test.each(["ncclCommInitRankConfig", "ncclAllReduce"])(
    "hear of a rank that dies before its first %s",
    async (name) => {
      const body = async ({ rank, name, root }) => {
        const { libnccl } = await import(`${root}/ffi/index.ts`);
        if (rank === 1)
          libnccl.raw = Object.create(libnccl.raw, { [name]: { value: () => process.kill(process.pid, "SIGKILL") } });
        using comm = await init({ transport: "nccl", timeout: 60_000 });
        const x = comm.gpu.alloc("int32", 1 << 20);
        const work = () => {
          comm.allReduce(x);
          x.read();
        };
        console.log(assertFails(work, "peer-lost", /Lost rank 1/).ranks[0], x.fillBytes(1).read()[0]);
      };
      const { stdout } = await keepGoing(3, body, {
        env: gpus(3),
        data: { name, root: ROOT },
      });
      expect(Bun.stripANSI(stdout)).toBe("1 16843009\n".repeat(2));
    },
  );
});

describe("a rank that wakes in the last step of an opening, after its peers gave up", () => {
  const wakesLate = async ({ rank, root, how }) => {
    const { SharedFile } = await import(`${root}/src/host/shared-file.ts`);
    using patient = await init();
    using parent = await init({ timeout: 2000 });
    const { commit } = SharedFile.prototype;
    // Memory is committed between the last two steps.
    SharedFile.prototype.commit = function (...args) {
      if (rank === 1) Bun.sleepSync(5000);
      return commit.apply(this, args);
    };
    const opening = how === "init" ? init({ timeout: 2000 }) : Promise.try(() => parent.split(rank));
    const { code, ranks } = await opening.catch((error) => error);
    assert.deepEqual([code, ranks], ["timeout", [1]]);
    patient.barrier();
  };

  test.each(["init", "split"])("gets their timeout from %s", async (how) => {
    await passJob(3, wakesLate, { data: { root: ROOT, how } });
  });

  needs("netns", "on another machine", () => {
    test("gets it too", async () => {
      const script = scriptOf(wakesLate, { root: ROOT, how: "split" });
      expectSuccess(await onMachines(2, LAUNCHERS["bunccl run"]([1, 1], script)));
    });
  });

  needs("mpi", "under mpirun", () => {
    test("stays out of MPI's split", async () => {
      await passMpi(MPIS[0], 2, wakesLate, { data: { root: ROOT, how: "split" } });
    });
  });
});

needs("double", "a rank that is stopped during NCCL's work", () => {
  test("is named, with the call", async () => {
    const body = async ({ rank, root }) => {
      const { slowFill } = await import(`${root}/test/support/gpu.ts`);
      using comm = await init({ transport: "nccl", timeout: 4000 });
      const x = comm.gpu.alloc("int32", 5000);
      comm.allReduce(x);
      x.read();
      comm.barrier();
      if (rank === 1) slowFill(comm.gpu)(x, 1, 2000);
      comm.allReduce(x);
      if (rank === 1) process.kill(process.pid, "SIGSTOP");
      console.log(String(assertFails(() => x.read(), "timeout", /on the GPU, up to call 3 .*allReduce/).ranks));
      process.exitCode = 1;
    };
    expect((await runJob(3, body, { env: doubleEnvironment(), data: { root: ROOT } })).stdout).toBe("1\n1\n");
  });
});

describe("the flight recorder", () => {
  const reportOf = async (size, body, env = {}) => {
    const cache = newFolder();
    const { stderr } = await runJob(size, body, { env: { BUNCCL_CACHE: cache, ...env } });
    const [name, ...more] = readdirSync(join(cache, "reports"));
    const path = join(cache, "reports", name);
    expect([more, statSync(path).mode & 0o077, statSync(join(cache, "reports")).mode & 0o077]).toEqual([[], 0, 0]);
    expect(stderr).toContain(path);
    return { stderr, file: readFileSync(path, "utf8") };
  };

  test("shows where a dead rank was, after the launcher has named it, and before the survivors' errors", async () => {
    const { stderr, file } = await reportOf(3, async ({ rank }) => {
      using comm = await init();
      for (let i = 1; i <= 20; i++) comm.allReduce(new Int8Array(i));
      if (rank < 2) comm[rank ? "recv" : "send"](new Float32Array(5), 1 - rank);
      if (rank === 1) process.kill(process.pid, "SIGKILL");
      comm.barrier();
    });
    expect(stderr).toStartWith("bunccl run: rank 1 was killed by SIGKILL");
    expect(stderr).toMatch(/rank 1: recv\(5 × float32, from 0\) of communicator \d+; it (died|was killed)/);
    expect(file).toMatch(/Rank 1, oldest first:\n {2}call 6 .*allReduce\(6 × int8, op sum\)\n(.*\n){14} {2}recv/);
  });

  test("is read by the launcher if no rank notices a death", async () => {
    const { stderr } = await reportOf(2, async ({ rank }) => {
      using comm = await init();
      comm.barrier();
      if (rank === 1) process.kill(process.pid, "SIGTERM");
      await Bun.sleep(1000);
    });
    expect(stderr).toMatch(/rank 1: call 1 .*barrier\(\); it was killed by SIGTERM/);
  });

  test("shows a mismatch", async () => {
    const { stderr } = await reportOf(3, async ({ rank }) =>
      (await init()).allReduce(new Int8Array(rank === 2 ? 3 : 4)),
    );
    expect(stderr).toMatch(/rank 2: call 1 of communicator 1, allReduce\(3 × int8/);
    expect(stderr).toMatch(/ranks? [01, ]+: call 1 .*\(4 × int8/);
  });

  test("shows a timeout, which one rank has announced while it waited", async () => {
    const body = async ({ rank }) => {
      (await init({ timeout: 60_000 })).close();
      using comm = await init();
      comm.barrier();
      if (rank === 0) await Bun.sleep(3500);
      else comm.broadcast(new Int8Array(2));
    };
    const { stderr } = await reportOf(3, body, { BUNCCL_TIMEOUT: "2500" });
    expect(stderr.match(/Rank \d has been waiting .*/g)).toEqual([
      expect.stringMatching(/^Rank [12] .* s for rank 0 in call 2, broadcast.*2.5 s/),
    ]);
    expect(stderr).toMatch(/rank 0: call 1 .*barrier/);
  });
});

test("the launcher prints the error of a rank that threw before those that follow from it", async () => {
  const { stderr } = await runJob(3, async ({ rank }) => {
    const comm = await init();
    if (rank < 2) return comm.barrier();
    comm.close();
    await Bun.sleep(300);
    throw new Error(["the", "cause"].join(" "));
  });
  expect(stderr).toMatch(
    /^(?:(?!Lost rank 2).)*error: the cause.*bunccl run: rank 2 exited with status 1.*Lost rank 2/s,
  );
});

needs("double", "peer access that is advertised but broken", () => {
  const inGroup = async ({ transport }) => {
    for (let again = 0; again < 2; again++) {
      using group = await DeviceGroup.open([0, 1, 2], { transport, timeout: 30_000 });
      const xs = group.devices.map((device, rank) => device.alloc("int32", 9).write(new Int32Array(9).fill(rank + 1)));
      group.allReduce(xs);
      console.log(group.transport, process.env.NCCL_P2P_DISABLE, String(xs[2].read()[8]));
    }
  };
  const inJob = async ({ rank }) => {
    for (let again = 0; again < 2; again++) {
      using comm = await init({ timeout: 30_000 });
      const x = comm.gpu.alloc("int32", 9).write(new Int32Array(9).fill(rank + 1));
      comm.allReduce(x);
      console.log(comm.transports.gpu, process.env.NCCL_P2P_DISABLE, String(x.read()[8]));
    }
  };

  test.each(["DOUBLE_DEAD_LINK", "DOUBLE_HUNG_LINK"])("as with %s is avoided, and said once", async (fault) => {
    const env = doubleEnvironment({ [fault]: "2-1" });
    const [group, job] = await Promise.all([
      run([process.execPath, scriptOf(inGroup)], { env }),
      runJob(3, inJob, { env }),
    ]);
    expect([expectSuccess(group), expectSuccess(job)]).toEqual([2, 6].map((lines) => "nccl 1 6\n".repeat(lines)));
    expect(group.stderr).toMatch(
      /^(.* is stuck.*\n)?bunccl: Peer access is advertised, but a copy failed from GPU 2 to GPU 1\.[^\n]*\n$/,
    );
    expect(job.stderr.replace(/.* is stuck.*\n/, "")).toMatch(
      /^bunccl: [^\n]* from rank 2's GPU to rank 1's\.[^\n]*\n$/,
    );
  });

  test.each([
    ["without NCCL", { DOUBLE_NCCL: "21000" }],
    ["that NCCL has started with", {}],
  ])("%s is kept from transfers too", async (_, more) => {
    const body = async ({ rank }) => {
      using comm = await init();
      const x = comm.gpu.alloc("int32", 1 << 16).write(new Int32Array(1 << 16).fill(rank + 1));
      if (rank > 0) comm.recv(x, rank - 1);
      if (rank < 2) comm.send(x, rank + 1);
      comm.allReduce(x);
      console.log(`${x.read()[5]} ${comm.transports.gpu}`);
    };
    const result = await runJob(3, body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "1-2", ...more }) });
    expect(expectSuccess(result)).toBe("3 staged\n".repeat(3));
    expect(result.stderr).toMatch(/^[^\n]* from rank 1's GPU to rank 2's\.[^\n]*\n$/);
  });

  test("is kept from a group's copies", async () => {
    const body = async () => {
      using group = await DeviceGroup.open([0, 1]);
      const [xs, outs] = [1, 7].map((n) =>
        group.devices.map((gpu, i) => gpu.alloc("int8", 1).write(Int8Array.of(n + i))),
      );
      group.sendRecv(xs, [1, 0], outs, [1, 0]);
      console.log(String(outs.map((out) => out.read())));
    };
    const env = doubleEnvironment({ DOUBLE_DEAD_LINK: "0-1" });
    expect(expectSuccess(await run([process.execPath, scriptOf(body)], { env }))).toBe("2,1\n");
  });

  test("is refused to a group whose NCCL has already started, unless that was told to avoid it", async () => {
    const body = async () => {
      for (const members of ["01", "023", "10"]) {
        try {
          using group = await DeviceGroup.open([...members].map(Number));
          console.log(group.transport);
        } catch ({ code, ranks, message }) {
          console.log(`${code} ${ranks} ${/NCCL_P2P_DISABLE=1/.test(message)}`);
        }
      }
    };
    const outputWith = async (more) =>
      passAlone(body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "2-3", ...more }) });
    expect(await outputWith({})).toBe("nccl\nunavailable 1,2 true\nnccl\n");
    expect(await outputWith({ NCCL_P2P_DISABLE: "1" })).toBe("nccl\n".repeat(3));
  });

  test("is refused to a plan over NCCL whose helper has it", async () => {
    const body = async () => {
      using group = await DeviceGroup.open([1, 3], { transport: "nccl", helpers: [2], paths: "1-2-3" });
      const xs = group.devices.map((gpu) => gpu.alloc("int32", 1 << 18));
      assertFails(() => group.broadcast(xs), "unavailable", /NCCL_P2P_DISABLE=1/);
    };
    await passAlone(body, { env: doubleEnvironment({ DOUBLE_DEAD_LINK: "2-3" }) });
  });

  test("is staged around without NCCL, and refused for ipc", async () => {
    const env = doubleEnvironment({ DOUBLE_DEAD_LINK: "0-2", DOUBLE_NCCL: "21000" });
    expect(expectSuccess(await runJob(3, inJob, { env }))).toBe("staged 1 6\n".repeat(6));
    const { stderr } = await run([process.execPath, scriptOf(inGroup, { transport: "ipc" })], { env });
    expect(stderr).toMatch(/GPU 0 has no peer access to GPU 2/);
  });
});
