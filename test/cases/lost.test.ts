// A rank that dies while closing, is stopped or disagrees, on every path.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { MPIS } from "../support/mpi";
import { apart, full, needs, onGpus } from "../support/needs";
import { passJob, passMpi, runJob, sortedLines } from "../support/processes";

setDefaultTimeout(120_000);

/** Rank 1 is killed inside `close()`, at a method that comes before or after it has told its peers. */
async function killedInClose({ rank, transport, memory, file, owner, method }) {
  const comm = await init({ transport });
  const { from, poisoned, read } = arraysOf(comm, memory);
  const [x, out] = [from(rank, 50_000), poisoned(50_000)];
  comm.allReduce(x, { out });
  assertSameBits(read(out), int32Sum(50_000, 3));
  comm.barrier();
  if (rank === 1) {
    (await import(`../../src/${file}`))[owner].prototype[method] = killSelf;
    return comm.close();
  }
  process.on("SIGTERM", () => {});
  const { ranks } = assertFails(() => comm.allReduce(x) ?? read(x), "peer-lost", /Lost rank 1/);
  assertFails(() => comm.barrier(), "peer-lost", /Lost rank 1/);
  comm.close();
  console.log(`${rank} lost ${ranks}`);
}

const MOMENTS = [
  ["before", { file: "job/control/shared-state.ts", owner: "SharedState", method: "markClosed" }],
  ["after", { file: "comm/rank/shared-device.ts", owner: "SharedDevice", method: "release" }],
];

/** Rank 1 stops itself, and is let go on once the others have given up and closed. */
async function stopped({ rank, transport, memory, timeout }) {
  using patient = await init({ transport });
  const pids = patient.allGatherValues(process.pid);
  const { from, poisoned, read } = arraysOf(patient, memory);
  using survivors = patient.split(rank === 1 ? null : 0);
  const x = from(rank, 50_000);
  // Whatever is slow the first time happens under the long deadline.
  patient.allReduce(x, { out: poisoned(x.length) });
  read(x);
  patient.barrier();
  const comm = await init({ transport, timeout, ...(memory === "gpu" && { device: patient.gpu }) });
  const call = () => {
    const out = poisoned(x.length);
    comm.allReduce(x, { out });
    read(out);
  };
  call();
  patient.barrier();
  if (rank === 1) process.kill(process.pid, "SIGSTOP");
  const { ranks } = assertFails(call, "timeout", /rank 1 in call \d+, allReduce/);
  assertFails(() => comm.barrier(), "timeout", /rank 1/);
  comm.close();
  survivors?.barrier();
  if (rank === 0) process.kill(pids[1], "SIGCONT");
  const out = poisoned(x.length);
  patient.allReduce(x, { out });
  assertSameBits(read(out), int32Sum(x.length, 3));
  console.log(`${rank} blames ${ranks}`);
}

async function disagreeing({ rank, transport, memory }) {
  using parent = await init({ transport });
  const { poisoned, read } = arraysOf(parent, memory);
  const floats = (length) => (memory === "gpu" ? parent.gpu.alloc("float32", length) : new Float32Array(length));
  const pick = (...choices) => choices[rank];
  for (const [x, name, options, message] of [
    [floats(pick(100, 200)), "allReduce", {}, /allReduce\(100 × float32.*allReduce\(200 × float32/s],
    [floats(pick(409_600, 409_598)), "allReduce", {}, /409600 × float32.*409598 × float32/s],
    [pick(floats, poisoned)(100), "allReduce", {}, /100 × float32.*100 × int32/s],
    [floats(100), "reduce", { root: rank }, /root 0.*root 1/s],
    [floats(100), pick("broadcast", "allReduce"), {}, /broadcast\(.*allReduce\(/s],
    [floats(pick(0, 1)), "allReduce", {}, /\(0 × float32.*\(1 × float32/s],
  ]) {
    using comm = parent.split(0);
    // The first GPU call sets the path up, so the one that disagrees is the second.
    comm.allReduce(floats(1));
    const call = () => {
      comm[name](x, options);
      // A root that only sends may hear of it one call late.
      if (name === "broadcast") comm.barrier();
      read(x);
    };
    assert.match(assertFails(call, "mismatch", message).message, /call \d+/);
  }
}

function testsOver(transport, memory, { env, timeout }) {
  const options = (data) => ({ data: { transport, memory, timeout, ...data }, env: env() });

  test.each(MOMENTS)("a rank killed in close, %s it has said so, is named", async (_, moment) => {
    const { status, stdout, stderr } = await runJob(3, apart(killedInClose), options(moment));
    expect(sortedLines(stdout), stderr).toEqual(["0 lost 1", "2 lost 1"]);
    expect(stderr).toContain("rank 1 was killed by SIGKILL");
    expect(status).toBe(137);
  });

  full.test("a stopped rank is named at the deadline, and hears of it when it goes on", async () => {
    const output = await passJob(3, apart(stopped), options());
    expect(sortedLines(output)).toEqual(["0 blames 1", "1 blames 1", "2 blames 1"]);
  });

  test("ranks that disagree are both told what each passed", () => passJob(2, apart(disagreeing), options()));
}

describe("on the host", () => {
  testsOver("shm", "host", { env: () => ({}), timeout: 1000 });

  full.test("a rank that stays stopped fails the job, and does not outlive it", async () => {
    const { status, stdout, stderr } = await runJob(3, async ({ rank }) => {
      (await init()).close();
      using comm = await init({ timeout: 1000 });
      if (rank === 1) await Bun.write(Bun.stdout, `${process.pid}\n`);
      if (rank === 1) process.kill(process.pid, "SIGSTOP");
      comm.allReduce(Int32Array.of(rank));
    });
    expect(stderr).toMatch(/1000 ms for rank 1 in call 1, allReduce/);
    expect(status).not.toBe(0);
    expect(() => process.kill(Number(stdout), 0)).toThrow(/ESRCH/);
  });

  full.test("an asynchronous call that never finishes times out, and timers run meanwhile", async () => {
    await passJob(2, async ({ rank }) => {
      using patient = await init();
      using comm = await init({ timeout: 1000 });
      let beats = 0;
      const timer = setInterval(() => beats++, 1);
      if (rank === 0) await assertRejects(comm.async.allReduce(new Int32Array(9)), "timeout", /rank 1.*allReduce/);
      clearInterval(timer);
      assert(rank === 1 || beats > 3, `${beats} beats`);
      patient.barrier();
    });
  });
});

needs("mpi", "over mpi", () => {
  test.each(MPIS)("of $name, ranks that disagree are both told what each passed", (mpi) =>
    passMpi(mpi, 2, disagreeing, { data: { transport: "mpi", memory: "host" } }),
  );
});

onGpus("a lost rank", (gpus, isReal) => {
  const timeout = isReal ? 8000 : 1000;
  describe.each(["ipc", "nccl", "staged"])("over %s", (transport) => {
    testsOver(transport, "gpu", { env: () => gpus(3), timeout });
  });

  full.test.each(["ipc", "nccl"])("over %s, held-up work times out, and timers run", async (transport) => {
    const script = async ({ rank, transport, timeout }) => {
      using patient = await init({ transport });
      const [x, fill] = [patient.gpu.alloc("int32", 1000), slowFill(patient.gpu)];
      patient.allReduce(x);
      x.read();
      patient.barrier();
      using comm = await init({ transport, timeout, device: patient.gpu });
      await comm.async.allReduce(x);
      if (rank === 1) fill(x, 1, 3 * timeout);
      let beats = 0;
      const timer = setInterval(() => beats++, 1);
      await assertRejects(comm.async.allReduce(x), "timeout", /rank/);
      clearInterval(timer);
      assert(beats > 3, `${beats} beats`);
    };
    await passJob(2, apart(script), { data: { transport, timeout }, env: gpus(2) });
  });
});
