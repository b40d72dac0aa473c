// Traces of calls on host arrays, between real processes.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { Collectives } from "../../src/comm/rank/collectives";
import { startTrace } from "../../src/measure/trace";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { LAUNCHERS, onMachines } from "../support/network";
import { CLI, expectSuccess, run, scriptOf, sortedLines } from "../support/processes";
import { assertFails } from "../support/reference";
import { bytesOf, expectBarriersToMeet, isInside, newFile, readTrace, runTraced, runTracing } from "./support";

setDefaultTimeout(60_000);

describe("a job's trace", () => {
  test("has every rank's calls, transfers and spans on one clock", async () => {
    const result = await runTracing(
      async ({ file, rank }) => {
        using comm = await init();
        const x = new Float32Array(100).fill(1);
        comm.allReduce(x);
        await Bun.sleep(5 * rank);
        using trace = startTrace({ gpu: false });
        trace.span("step", () => comm.allReduce(x, { op: "max" }));
        for (let i = 0; i < 20; i++) comm.barrier();
        const [next, last] = [(rank + 1) % 3, (rank + 2) % 3];
        await Promise.all([
          comm.async.recv(new Int8Array(7), last),
          comm.async.broadcast(new Float64Array(50_000), { root: 2 }),
          comm.async.send(new Int8Array(7), next),
        ]);
        using ends = comm.split(rank === 1 ? null : 0, -rank);
        ends?.sendRecv(x, 1 - ends.rank, x.slice(), 1 - ends.rank);
        assert.equal(x[0], 3);
        console.log(JSON.stringify(trace.save(file, comm)));
      },
      { ranks: 3 },
    );
    const saved = sortedLines(expectSuccess(result)).map((line) => JSON.parse(line));
    const trace = readTrace(result.file);
    expect(saved).toEqual(Array(3).fill({ path: result.file, events: trace.events.length, dropped: 0 }));
    expect(result.stderr).toBe("");
    expectBarriersToMeet(trace, 3, 20);
    const direct = { on: "host", algorithm: "direct", transport: "shm", ranks: "0,1,2" };
    for (const rank of [0, 1, 2]) {
      const argsOf = (name) => trace.where({ rank, name }).map(({ args }) => args);
      expect(argsOf("allReduce")).toEqual([{ ...direct, call: 2, bytes: 400, dtype: "float32", op: "max" }]);
      expect(argsOf("broadcast")).toMatchObject([{ ...direct, bytes: 400_000, root: 2, async: true }]);
      expect(argsOf("send")[0]).toEqual({ ...direct, bytes: 7, dtype: "int8", peer: (rank + 1) % 3, async: true });
      const [[span], [call]] = ["step", "allReduce"].map((name) => trace.where({ rank, name }));
      expect([isInside(call, span), call.tid]).toEqual([true, span.tid]);
    }
    const swaps = trace.where({ name: "recv", args: { ranks: "2,0" } });
    expect(swaps.map(({ rank, args }) => `${rank} from ${args.peer}`).sort()).toEqual(["0 from 2", "2 from 0"]);
  });

  test("has the chunks of planned and composed calls, on helpers too", async () => {
    const result = await runTracing(
      async ({ file }) => {
        using comm = await init();
        using trace = startTrace({ gpu: false });
        const x = new Int32Array(300_000).fill(1);
        {
          using pair = comm.subset([0, 1], { paths: "0-1,0-2-1" });
          if (pair.isMember) pair.allReduce(x);
          else pair.serve();
          console.log(JSON.stringify(pair.traffic()));
        }
        const [a, b] = [new Float64Array(4096), new Float64Array(4096)];
        using sum = await comm.compose().reduce(a, b, { from: "all", to: 0 }).compile({ pipeline: 4 });
        sum.run();
        trace.save(file, comm);
      },
      { ranks: 3 },
    );
    const traffic = sortedLines(expectSuccess(result)).flatMap((line) => JSON.parse(line));
    const trace = readTrace(result.file);
    const stepsIn = (call, wanted) =>
      trace.where({ rank: call.rank, cat: "step", ...wanted }).filter((step) => isInside(step, call));
    const calls = trace.where({ name: "allReduce" }).sort((a, b) => a.rank - b.rank);
    const planned = { algorithm: "planned", transport: "shm", bytes: 1_200_000, dtype: "int32" };
    expect(calls.map(({ args }) => args)).toMatchObject([planned, planned, { ...planned, helper: true }]);
    expect(isInside(calls[2], trace.where({ name: "serve" })[0])).toBe(true);
    expect(traffic.length).toBeGreaterThan(3);
    for (const { from, to, bytes } of traffic) {
      expect(bytesOf(stepsIn(calls[from], { track: `steps (to rank ${to})` }))).toBe(bytes);
      expect(bytesOf(stepsIn(calls[to], { track: `steps (from rank ${from})` }))).toBe(bytes);
    }
    const [run] = trace.where({ rank: 0, name: "run" });
    expect(run.args).toMatchObject({ algorithm: "composed", transport: "shm", dtype: "float64", bytes: 32768 });
    expect(new Set(stepsIn(run, { name: "reduce" }).map(({ args }) => args.chunk))).toEqual(new Set([0, 1, 2, 3]));
  });

  test("drops what is past its limit, and fails on all ranks if it cannot be written", async () => {
    const result = await runTracing(
      async ({ file }) => {
        using comm = await init();
        using trace = startTrace({ gpu: false, limit: 10 });
        for (let i = 0; i < 25; i++) comm.barrier();
        assertFails(() => trace.save(`${file}/missing/x`, comm), "usage", /Cannot write .*missing.*ENOENT/);
        assert.deepEqual(trace.save(file, comm), { path: file, events: 20, dropped: 30 });
      },
      { ranks: 2 },
    );
    expectSuccess(result);
    expect(result.stderr.match(/dropped 30 events past its limit/g)).toHaveLength(1);
    expect(readTrace(result.file)).toMatchObject({ dropped: 30, ranks: [{ pastLimit: 15 }, { pastLimit: 15 }] });
  });

  needs("mpi", "under mpirun", () => {
    test("names MPI as the transport of calls and steps", async () => {
      const [mpi, file] = [MPIS[0], newFile()];
      const script = scriptOf(
        async ({ file }) => {
          using comm = await init({ transport: "mpi" });
          using trace = startTrace({ gpu: false });
          const x = new Int32Array(200_000);
          comm.allReduce(x);
          comm.sendRecv(x, 1 - comm.rank, x.slice(), 1 - comm.rank);
          using pair = comm.subset([0, 1], { paths: "0-1" });
          pair.broadcast(x);
          trace.save(file, comm);
        },
        { file },
      );
      expectSuccess(await run([...mpi.command(2), process.execPath, script], { env: mpi.env }));
      const moved = readTrace(file).where({ rank: 0, args: { transport: "mpi" } });
      expect(new Set(moved.map(({ cat, name }) => `${cat} ${name}`))).toEqual(
        new Set(["call allReduce", "call send", "call recv", "call broadcast", "step send"]),
      );
    });
  });
});

describe("one process's trace", () => {
  test("has spans that return, throw and wait, and never replaces a file", async () => {
    const file = newFile();
    writeFileSync(file, "precious");
    using trace = startTrace({ gpu: false });
    const name = 'a "name"\nof ☃';
    expect(trace.span(name, () => 5, { bytes: 8, transport: "nccl" })).toBe(5);
    expect(() => trace.span("throws", () => assert.fail("no"))).toThrow("no");
    await expect(trace.span("rejects", async () => assert.fail("later"))).rejects.toThrow("later");
    const first = trace.span("waits", () => Bun.sleep(10));
    await Promise.all([first, trace.span("overlaps", () => first.then(() => Bun.sleep(1)))]);
    trace.span("never ends", () => new Promise(() => {}));
    expect([trace.save(file).path, trace.save(file).path]).toEqual([`${file}.0`, `${file}.1`]);
    expect(trace.span("too late", () => 6)).toBe(6);
    expect(readFileSync(file, "utf8")).toBe("precious");

    const { events } = readTrace(`${file}.1`);
    expect(events.map((event) => [event.name, event.args])).toEqual([
      [name, { bytes: 8, transport: "nccl" }],
      ["throws", { error: "no" }],
      ["rejects", { error: "later" }],
      ["waits", {}],
      ["overlaps", {}],
      ["never ends", { unfinished: true }],
    ]);
    expect(events[3].dur).toBeGreaterThan(9000);
  });

  test("leaves nothing of itself in the code once it has ended", () => {
    const { start } = Collectives.prototype;
    const trace = startTrace({ gpu: false });
    expect(Collectives.prototype.start).not.toBe(start);
    trace.close();
    expect(Collectives.prototype.start).toBe(start);
  });

  test("refuses bad arguments", () => {
    assertFails(() => startTrace({ limit: 0 }), "usage", /limit must be a whole number from 1/);
    assertFails(() => startTrace({ bufferScale: 1.5 }), "usage", /bufferScale must be a whole number/);
    assertFails(() => startTrace({ gpu: "no" }), "usage", /true or false/);
    assertFails(() => startTrace({ limits: 5 }), "usage", /Unknown option "limits"/);
    using trace = startTrace({ gpu: false });
    assertFails(() => startTrace(), "usage", /already being traced/);
    assertFails(() => trace.span(() => {}), "usage", /a name and a function/);
    assertFails(() => trace.save(newFile(), {}), "usage", /takes a Communicator/);
    assertFails(() => trace.save(""), "usage", /needs a file's name/);
  });
});

describe("bunccl run --trace", () => {
  test("traces a script that knows nothing of it, and not that script's children", async () => {
    const body = async () => {
      if (process.argv.includes("child")) return startTrace({ gpu: false }).close();
      using comm = await init();
      for (let i = 0; i < 5; i++) comm.barrier();
      assert(Bun.spawnSync([process.execPath, ...process.execArgv, Bun.main, "child"]).success);
    };
    const result = await runTraced(2, body, { flags: ["--trace-limit", "4"] });
    expectSuccess(result);
    expect(result.stderr).toContain(`Wrote a trace of 8 events to ${result.file}.`);
    const trace = readTrace(result.file);
    expect([trace.where({ name: "init" }).length, trace.dropped]).toEqual([2, 4]);
    expectBarriersToMeet(trace, 2, 3);
  });

  test("keeps the calls of a rank that was killed, and shows where the others were", async () => {
    const { file, status } = await runTraced(3, async ({ rank }) => {
      using comm = await init();
      const x = new Int32Array(4);
      comm.allReduce(x);
      if (rank === 2) comm.async.recv(x, 0);
      comm.barrier();
      if (rank === 2) killSelf();
      comm.allGatherValues(0);
    });
    expect(status).toBe(137);
    const trace = readTrace(file);
    expect(trace.where({ name: "allReduce" })).toHaveLength(3);
    expect(trace.where({ rank: 2, name: "recv" })).toMatchObject([{ args: { unfinished: true } }]);
    const failed = trace.events.filter(({ args }) => /rank 2/.test(args.error));
    expect(failed.map(({ rank }) => rank).sort()).toEqual([0, 1]);
  });

  test("refuses a file that it cannot write, before the job starts", async () => {
    const result = await runTraced(1, () => console.log("ran"), { file: `${newFile()}/x` });
    expect(result).toMatchObject({ status: 1, stdout: "", stderr: expect.stringContaining("Cannot write") });
    const { stderr } = await run([...CLI, "run", "-n", "1", "--trace-limit", "5", import.meta.path]);
    expect(stderr).toContain("need --trace too");
  });
});

full.needs("timens", "machines whose clocks are 1,000 s apart", () => {
  const body = async ({ file }) => {
    using comm = await init();
    using trace = file && startTrace({ gpu: false });
    for (let i = 0; i < 10; i++) comm.barrier();
    trace?.save(file, comm);
  };

  test.each(["save", "--trace"])("are aligned by %s", async (way) => {
    const file = newFile();
    const script = scriptOf(body, way === "save" ? { file } : {});
    const commands = LAUNCHERS["bunccl run"]([1, 2], script).map(([node, ...words]) => [
      node,
      ...["unshare", "--time", "--monotonic", 1000 * node, "--fork"],
      ...(way === "save" ? words : words.toSpliced(-1, 0, "--trace", file)),
    ]);
    expectSuccess(await onMachines(2, commands));
    const trace = readTrace(file);
    expect(trace.ranks.map(({ rank, host }) => `${rank} ${host}`)).toEqual(["0 host0", "1 host1", "2 host1"]);
    const error = trace.ranks[1].clockErrorMicroseconds;
    expect(error).toBeWithin(0.001, 50_000);
    expectBarriersToMeet(trace, 3, 10, error + 0.01);
    expect(existsSync(`${file}.0`)).toBe(false);
  });
});
