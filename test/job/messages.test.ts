// sendValue and recvValue, within a machine and between machines.
import { describe, expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { init, spawn } from "bunccl";
import { MPIS } from "../support/mpi";
import { full, needs } from "../support/needs";
import { AS_OWN_MACHINE, NO_UCX, runOnLoopback } from "../support/network";
import { expectSuccess, keepGoing, moduleOf, passAlone, passJob, run, runJob, scriptOf } from "../support/processes";
import { assertFails, assertRejects, assertSameBits, inputOf, randomSource } from "../support/reference";

setDefaultTimeout(120_000);

/** Each rank sends the next every kind of value before it receives any. */
async function values() {
  using comm = await init();
  const samples = (rank) => {
    const [shared, array, loop] = [{ rank }, Float64Array.of(rank, -0), { list: [] }];
    loop.list.push(loop, array, new Set([loop]));
    return [
      ...[undefined, null, rank, -0, Number.NaN, 10n ** 30n, "", "\ud800é😀", "é".repeat(8000), "x".repeat(100_000)],
      { id: rank, nested: { list: [1.5, "a", null, true] }, toJSON: 3 },
      [{ gap: undefined }, Object.assign(Array(3), { 1: rank }), Object.assign([1], { more: rank })],
      JSON.parse('{ "__proto__": { "a": 1 } }'),
      [shared, shared],
      [new Date(rank), /a/gi, new RangeError("far"), new Map([[shared, array]]), Object(rank)],
      [array, array, new Uint8Array(), new DataView(array.buffer, 1, 9), array.buffer, Float16Array.of(rank)],
      loop,
      inputOf("int16", 300_000, rank).subarray(7),
      Array.from({ length: 3000 }, (_, i) => Uint8Array.of(i, rank)),
      Object.defineProperty(Int8Array.of(rank), Symbol.toStringTag, { value: "Vector" }),
    ];
  };
  const [to, from] = [(comm.rank + 1) % comm.size, (comm.rank + comm.size - 1) % comm.size];
  for (const [tag, value] of samples(comm.rank).entries()) comm.sendValue(value, to, { tag });
  const got = samples(from).map((sample, tag) => {
    const message = comm.recvValue();
    assert.deepEqual(message, { value: structuredClone(sample), from, tag });
    return message.value;
  });
  assert(got[13][0] === got[13][1] && got[15][0] === got[15][1] && got[16].list[2].has(got[16]));
  assert.equal(got[17].buffer.byteLength, got[17].byteLength);

  // These are longer than a lane, and all ranks are sending at once.
  const long = (rank) => ({ rank, x: inputOf("float32", 2_500_001, rank) });
  comm.sendValue(long(comm.rank), to);
  assertSameBits(comm.recvValue({ from }).value.x, long(from).x);
}

/** Seeded sizes and tags from all ranks, which rank 0 takes by seeded choices. */
async function matching() {
  using comm = await init();
  const planOf = (rank) => {
    const random = randomSource(rank + 1);
    const below = (count) => Math.floor(random() * count);
    return Array.from({ length: 400 }, (_, i) => ({
      tag: [1, "1", "b"][below(3)],
      value: { i, bytes: below(4) ? below(300) : new Uint8Array(below(70_000)).fill(i + rank) },
    }));
  };
  if (comm.rank > 0) {
    for (const { tag, value } of planOf(comm.rank)) comm.sendValue(value, 0, { tag });
    return;
  }
  const left = Array.from({ length: comm.size }, (_, rank) => (rank > 0 ? planOf(rank) : []));
  for (let step = 0; left.flat().length > 0; step++) {
    const source = left.findLastIndex(({ length }) => length > 0);
    const wanted = [
      {},
      { from: source },
      { tag: left[source].at(-1).tag },
      { from: source, tag: left[source].at(-1).tag },
    ];
    const options = wanted[step % 4];
    const { value, from, tag } = step % 3 ? comm.recvValue(options) : await comm.async.recvValue(options);
    const first = left[from].findIndex((sent) => sent.tag === (options.tag ?? sent.tag));
    assert.deepEqual({ from, tag, value }, { from: options.from ?? from, ...left[from].splice(first, 1)[0] });
  }
}

/** The receiver does nothing until the sender has been held back. */
async function holdingBack({ rank }) {
  const { existsSync, writeFileSync } = await import("node:fs");
  const mark = `${import.meta.path}.held`;
  using comm = await init();
  const sent = [];
  if (rank === 0) {
    comm.sendValue(new Uint8Array(4 * 2 ** 20).fill(1), 1, { timeout: 5000 });
    const more = () => {
      for (;;) sent.push(comm.sendValue(new Uint8Array(100_000).fill(2), 1, { timeout: 100 }));
    };
    assertFails(more, "timeout", /for rank 1 in rank 0's sendValue\(to 1\)/);
    assert(sent.length < 10);
    const x = new Uint8Array(6e6).fill(3);
    const pending = comm.async.sendValue(x, 1, { tag: sent.length });
    x.fill(9);
    writeFileSync(mark, "");
    comm.barrier();
    return await pending;
  }
  while (!existsSync(mark)) Bun.sleepSync(5);
  const kinds = [];
  while (kinds.at(-1) !== 3) {
    const { value, tag } = comm.recvValue();
    if (value[0] === 3) assert.deepEqual(kinds, [1, ...Array(tag).fill(2)]);
    kinds.push(...new Set(value));
  }
  comm.barrier();
}

async function cancelling({ rank }) {
  using comm = await init();
  if (rank === 0) {
    const controller = new AbortController();
    const cancelled = comm.async.recvValue({ signal: controller.signal });
    const pair = Promise.all([comm.async.recvValue(), comm.async.recvValue()]);
    await Bun.sleep(150);
    controller.abort("enough");
    await assert.rejects(cancelled, (reason) => reason === "enough");
    assertFails(() => comm.recvValue({ tag: "x", timeout: 20 }), "timeout", /Waited 20 ms in .*any rank, tag "x"/);
    comm.sendValue("go", 1);
    assert.deepEqual(
      (await pair).map(({ value }) => value),
      [0, 1],
    );
    await assert.rejects(comm.async.recvValue({ signal: AbortSignal.abort() }), { name: "AbortError" });
    assert.equal(comm.recvValue().value, 2);
  } else {
    comm.recvValue();
    for (const value of [0, 1, 2]) comm.sendValue(value, 0);
  }
  assert.deepEqual(await comm.async.allGatherValues(rank + 5), [5, 6]);
  assert.equal(await comm.async.broadcastValue(`from ${rank}`, { root: 1 }), "from 1");
}

/** Rank 0 is busy while an answer comes, and while rank 1 takes the end of a long message and leaves. */
async function lookingLate({ rank }) {
  const { existsSync, writeFileSync } = await import("node:fs");
  const mark = (name) => writeFileSync(`${import.meta.path}.${name}`, "");
  const busyUntil = (name) => {
    while (!existsSync(`${import.meta.path}.${name}`)) Bun.sleepSync(1);
    Bun.sleepSync(200);
  };
  using comm = await init();
  using other = comm.split(0);
  if (rank === 1) {
    comm.sendValue(comm.recvValue().value + 1, 0);
    mark("answered");
    assert.equal(comm.recvValue().value.length, 5e6);
    comm.close();
    mark("left");
    other.recvValue();
    other.close();
    return mark("ended");
  }
  let answer: Promise<unknown>;
  do {
    answer = comm.async.recvValue({ timeout: 90 }).catch((error) => error);
    await Bun.sleep(3);
  } while (Bun.peek.status(answer) !== "pending");
  comm.sendValue(1, 1);
  busyUntil("answered");
  assert.equal((await answer).value, 2);
  let isSent = false;
  const sending = comm.async.sendValue(new Uint8Array(5e6), 1).finally(() => (isSent = true));
  while (!isSent && !existsSync(`${import.meta.path}.left`))
    await new Promise((done) => setImmediate(done, Bun.sleepSync(20)));
  await sending;
  other.sendValue(0, 1);
  busyUntil("ended");
  // MPI may take a few calls to pass on the news.
  assertFails(() => Array.from({ length: 100 }, () => other.sendValue(0, 1)), "peer-lost", /Lost rank 1/);
}

/** Rank 1 is killed in the middle of a message, rank 2 throws, and rank 3 ends well. */
async function losing({ rank }) {
  using comm = await init();
  if (rank > 0) comm.sendValue(`last of ${rank}`, 0);
  if (rank === 1) {
    comm.async.sendValue(new Uint8Array(5e7), 0);
    process.kill(process.pid, "SIGKILL");
  }
  assertFails(() => comm.barrier(), "peer-lost", /Lost rank/);
  if (rank === 2) throw new Error("a worker's own fault");
  if (rank === 3) return comm.sendValue(comm.recvValue({ from: 0 }).value + 1, 0);
  const events = [];
  while (events.length < 5) {
    try {
      events.push(comm.recvValue().value);
    } catch (error) {
      assert.equal(error.code, "peer-lost", error.message);
      if (error.ranks.length === 0) continue;
      assert(events.includes(`last of ${error.ranks}`));
      events.push(`lost ${error.ranks}`);
    }
  }
  assertFails(() => comm.recvValue({ from: 1 }), "peer-lost", /Lost rank 1/);
  assertFails(() => comm.sendValue(0, 2), "peer-lost", /Lost rank 2: it exited with an error/);
  comm.sendValue(41, 3);
  events.push(comm.recvValue().value);
  assertFails(() => comm.recvValue(), "peer-lost", /No rank is left/);
  console.log(events.sort().join());
}

/** Most are dropped at once, so that later ones get their memory. */
async function longValues() {
  using comm = await init();
  const base = inputOf("uint8", 10 << 20, 0);
  const arrayOf = (i) => base.subarray(i, i + [1 << 20, (9 << 20) + 5, (3 << 20) - 1][i % 3]);
  const before = process.memoryUsage.rss();
  const kept = [];
  for (let i = 0; i < 100; i++) {
    if (comm.rank === 0) comm.sendValue(arrayOf(i), 1);
    if (comm.rank === 0) continue;
    const { value } = comm.recvValue();
    assert.equal(value.buffer.byteLength, arrayOf(i).length);
    assert.equal(Buffer.compare(value, arrayOf(i)), 0);
    if (i % 20 === 1) kept[i] = i < 50 ? value : structuredClone(value, { transfer: [value.buffer] });
  }
  for (const i of Object.keys(kept)) assert.equal(Buffer.compare(kept[i], arrayOf(Number(i))), 0);
  kept.length = 0;
  Bun.gc(true);
  for (let tries = 0; process.memoryUsage.rss() > before + (48 << 20); await Bun.sleep(100)) assert(++tries < 100);
}

const LOSSES = "42,last of 1,last of 2,last of 3,lost 1,lost 2\n";
const apart = (size) => (size === 2 ? [1, 1] : [2, ...Array(size - 2).fill(1)]);
const CASES = {
  values: [values, 3],
  matching: [matching, 3],
  "holding back": [holdingBack, 2],
  cancelling: [cancelling, 2],
  "looking late": [lookingLate, 2],
};
const rows = Object.entries(CASES).map(([name, row]) => [name, ...row]);

describe("on one machine", () => {
  test("a rank sends itself every kind of value", () => passAlone(values));
  full.test.each(rows)("%s", (_, body, size) => passJob(size, body));

  full.test("long arrays that are kept stay whole, and the memory of the rest goes back", () => passJob(2, longValues));

  full.test("messages go on after losses, each of which is told once", async () => {
    expect(expectSuccess(await keepGoing(4, losing))).toBe(LOSSES);
  });
});

full.describe("between machines", () => {
  const onLoopback = (env) => {
    test.each(rows)("%s", async (_, body, size) => void expectSuccess(await runOnLoopback(apart(size), body, { env })));

    test("messages go on after losses, each of which is told once", async () => {
      expect((await runOnLoopback([1, 1, 2], losing, { env, flags: ["-k"] })).stdout).toBe(LOSSES);
    });
  };
  test("a loss that only one machine has heard of fails the job on none that has a survivor", async () => {
    const body = async ({ rank }) => {
      using comm = await init();
      if (rank === 1) process.exit(comm.recvValue().value + comm.recvValue().value);
      comm.sendValue(1, 1);
      if (rank === 2) return void comm.recvValue({ from: 0 });
      assertFails(() => comm.recvValue(), "peer-lost", /Lost rank 1/);
      comm.sendValue("stop", 2);
    };
    expect((await runOnLoopback([1, 2], body, { env: NO_UCX, flags: ["-k"] })).statuses).toEqual([0, 0]);
  });
  test("a rank that ends well waits until a slow rendezvous has its messages", async () => {
    const body = async ({ rank }) => {
      const { isRunning } = await import("../../test/support/processes");
      using comm = await init();
      const [[, launcher], [sender]] = comm.allGatherValues([process.pid, process.ppid]);
      if (rank === 1) {
        comm.recvValue();
        process.kill(launcher, "SIGSTOP");
        return comm.sendValue("last", 0);
      }
      comm.sendValue("go", 1);
      await untilStopped(launcher);
      await Bun.sleep(1500);
      // Anything that reached its closed socket would reset the connection, and drop what is still on its way.
      const hasWaited = isRunning(sender);
      process.kill(launcher, "SIGCONT");
      assert.deepEqual([hasWaited, comm.recvValue().value], [true, "last"]);
    };
    expectSuccess(await runOnLoopback([1, 1], body, { env: NO_UCX }));
  });
  describe("with no library", () => onLoopback(NO_UCX));
  needs("ucx", "with UCX", () => onLoopback({}));
  needs("mpi", "under mpirun", () =>
    describe.each(MPIS)("$name", (mpi) => {
      test.each(rows)("%s", async (_, body, size) => {
        const cmd = [...mpi.command(size), ...AS_OWN_MACHINE, process.execPath, scriptOf(body)];
        expectSuccess(await run(cmd, { env: mpi.env }));
      });
    }),
  );
});

full.test("threads exchange messages, and spawn can go on without a rank", async () => {
  const module = moduleOf((comm) => {
    if (comm.rank === 2) throw new Error("gone");
    if (comm.rank === 1) return comm.recvValue({ from: 0 }).value;
    comm.sendValue(assertFails(() => comm.recvValue(), "peer-lost", /Lost rank 2/).ranks, 1);
    return "done";
  });
  for (const threads of [true, false]) {
    expect(await spawn(module, { ranks: 3, threads, keepGoing: true })).toEqual(["done", [2], undefined]);
    await expect(spawn(module, { ranks: 3, threads })).rejects.toThrow("gone");
  }
});

full.test.each([true, false])("with threads %p, spawn tells of each rank that it goes on without", async (threads) => {
  const module = moduleOf((comm) => {
    if (comm.rank === 1) throw new Error("a bug of its own");
    if (comm.rank === 2) process.exit(0);
    if (comm.rank === 3) return comm.recvValue({ from: 0 }).value;
    comm.sendValue([1, 2].flatMap(() => assertFails(() => comm.recvValue(), "peer-lost", /Lost/).ranks).sort(), 3);
  });
  const body = async ({ module, threads }) => {
    const results = await spawn(module, { ranks: 4, threads, keepGoing: true });
    console.log(results[3].join());
  };
  const { stdout, stderr } = await run([process.execPath, scriptOf(body, { module, threads })]);
  expect(stdout).toBe("1,2\n");
  expect(stderr).toMatch(/Rank 1 has failed, and the others go on. It threw Error: a bug of its own\n +at /);
  expect(stderr).toMatch(/Rank 2 has failed.* before its function had returned/);
});

full.test("a job that goes on after a loss is told of --keep-going", async () => {
  const { status, stderr } = await runJob(3, async () => {
    using comm = await init();
    if (comm.rank === 2) process.kill(process.pid, "SIGKILL");
    if (comm.rank === 1) return comm.recvValue({ from: 0 });
    assertFails(() => comm.recvValue(), "peer-lost", /Lost rank 2/);
    comm.sendValue(0, 1);
  });
  expect([status, stderr]).toEqual([137, expect.stringMatching(/gone on without rank 2.*--keep-going\n$/)]);
});

test("a receive that fails names the tag of a message that it passed over", () =>
  passJob(2, async () => {
    using comm = await init();
    if (comm.rank === 1) comm.sendValue(Buffer.from("hi"), 0, { tag: "results" });
    comm.barrier();
    const hint = /Rank 1 has sent a message with the tag "results"/;
    if (comm.rank === 0) assertFails(() => comm.recvValue({ tag: "result", timeout: 20 }), "timeout", hint);
    comm.barrier();
    if (comm.rank === 1) return;
    for (const from of [1, undefined]) assertFails(() => comm.recvValue({ from, tag: "result" }), "peer-lost", hint);
    assert.equal(String(comm.recvValue().value), "hi");
  }));

full.test("long messages with other tags do not put off a receive's deadline", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    const waiting = comm.async.recvValue({ tag: "never", timeout: 100 }).catch((error) => error.code);
    for (let sent = 0; !comm.allGatherValues(Bun.peek.status(waiting)).every((each) => each !== "pending"); sent++) {
      assert(sent < 5000);
      comm.sendValue(new Uint8Array(2e6), 1 - rank);
      await comm.async.recvValue({ tag: 0 });
    }
    assert.equal(await waiting, "timeout");
  });
});

full.test("asynchronous calls move while their rank waits in shrink()", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init({ timeout: 20_000 });
    using other = comm.split(0);
    const x = new Uint8Array(2e7).fill(rank);
    const pending = rank === 0 && Promise.all([comm.async.recvValue(), other.async.recv(x, 1)]);
    if (rank === 1) {
      await Bun.sleep(50);
      comm.sendValue(x, 0);
      other.send(x, 0);
    }
    comm.shrink().close();
    if (pending) assert.deepEqual([(await pending)[0].value.at(-1), x.at(-1)], [1, 1]);
  });
});

full.test("a standing receive for another tag does not let a sender run away", async () => {
  await passJob(2, async ({ rank }) => {
    using comm = await init();
    if (rank === 0) {
      let sent = 0;
      const flood = () => {
        for (; sent < 200; sent++) comm.sendValue(new Uint8Array(2 ** 20), 1, { timeout: sent < 64 ? 60_000 : 500 });
      };
      assertFails(flood, "timeout", /sendValue/);
      assert(sent >= 64 && sent <= 69, `${sent}`);
      comm.barrier();
      comm.barrier();
      return comm.sendValue("at last", 1, { tag: "stop" });
    }
    const standing = comm.async.recvValue({ tag: "stop" });
    await comm.async.barrier();
    assertFails(() => comm.recvValue({ from: 0, tag: 1 }), "usage", /for ever. Rank 0 is held back by 64 MiB/);
    for (let i = 0; i < 64; i++) comm.recvValue({ tag: 0 });
    comm.barrier();
    assert.equal((await standing).value, "at last");
  });
});

test("bad input is refused by its cause, and nothing is sent", async () => {
  using comm = await init();
  const gone = new Uint8Array(4);
  gone.buffer.transfer();
  for (const [value, part] of [
    [{ a: [1, { "on done": () => {} }] }, 'value.a[1]["on done"] is a function'],
    [{ x: new Int8Array(1), m: new Map([["k", Symbol("s")]]) }, 'value.m.get("k") is Symbol(s)'],
    [{ pending: Promise.resolve() }, "value.pending is an instance of Promise"],
    [{ gone }, "value.gone has a detached buffer"],
    [[gone.buffer], "value[0] has a detached buffer"],
    [{ state: new Proxy({ id: 1n }, {}) }, "value.state is a Proxy"],
  ]) {
    expect(() => comm.sendValue(value, 0)).toThrow(part);
    expect(() => comm.broadcastValue(value)).toThrow(part);
  }
  assertFails(() => comm.sendValue(1, 1), "usage", /to 1 is out of range/);
  assertFails(() => comm.sendValue(1, 0, { tag: {} }), "usage", /A tag is a finite number or a string/);
  assertFails(() => comm.recvValue({ signal: AbortSignal.abort() }), "usage", /Unknown option "signal"/);
  await assertRejects(comm.async.recvValue({ signal: 1 }), "usage", /signal must be an AbortSignal/);
  await assertRejects(comm.async.sendValue(1, 0, { timeout: 0 }), "usage", /timeout must be above 0/);
  assertFails(() => comm.group(() => comm.sendValue(1, 0)), "usage", /inside group/);
  comm.sendValue(1, null);
  assertFails(() => comm.recvValue(), "usage", /would wait for ever. Only this rank/);
  const pending = comm.async.recvValue();
  comm.close();
  await assertRejects(pending, "usage", /closed before this call had finished/);
  assertFails(() => comm.sendValue(1, 0), "usage", /is closed/);
});
