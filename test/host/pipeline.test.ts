// The algorithms between machines, with one thread playing all ranks over a network whose sends wait for their receives.
import { expect, setDefaultTimeout, test } from "bun:test";
import * as fc from "fast-check";
import { libc } from "../../ffi/libc";
import { Binder, Request } from "../../src/comm/rank/request";
import { Call, COLLECTIVE } from "../../src/core/call";
import { elementType } from "../../src/core/element";
import { wireOver } from "../../src/core/network";
import { KiB, MiB } from "../../src/core/size";
import { mapPrivate, unmap } from "../../src/host/memory";
import { partnerOf } from "../../src/job/control/machine-steps";
import { SharedState } from "../../src/job/control/shared-state";
import { StepRing } from "../../src/job/control/step-ring";
import { Backlog } from "../../src/transport/network/backlog";
import { Moves } from "../../src/transport/network/moves";
import { Pipeline } from "../../src/transport/network/pipeline";
import { Plan } from "../../src/transport/network/plan";
import { ShmContext } from "../../src/transport/shm/common";
import { bindCase } from "../support/binding";
import { full } from "../support/needs";
import { ARRAYS, DTYPES, GUARD, OPS, randomSource } from "../support/reference";
import { guardedOnHost, SHAPES } from "../support/sweep";

setDefaultTimeout(120_000);

function networks(size) {
  const waiting = new Map();
  const post = (key, message) => {
    const queue = waiting.getOrInsert(key, []);
    if (queue[0]?.sends !== !message.sends) {
      queue.push(message);
      return message;
    }
    const [from, to] = message.sends ? [message, queue.shift()] : [queue.shift(), message];
    expect(to.bytes).toBe(from.bytes);
    libc.raw.memcpy(to.address, from.address, from.bytes);
    from.isDone = to.isDone = true;
    return message;
  };
  return Array.from({ length: size }, (_, rank) => ({
    send: (address, bytes, to) => post(`${rank} ${to}`, { address, bytes, sends: true, isDone: false }),
    receive: (address, bytes, from) => post(`${from} ${rank}`, { address, bytes, sends: false, isDone: false }),
    poll() {},
    eagerBytes: 5000,
  }));
}

function* play(rank, size, pipeline, machines, program) {
  const [binder, request] = [new Binder(rank, true), new Request(size)];
  for (const { name, dtype, op, seed, bytes } of program) {
    const length = Math.ceil(
      bytes / elementType(dtype).bytes / (/^(allReduce|reduce|broadcast)$/.test(name) ? 1 : size),
    );
    const allocate = (_, length, skew) => guardedOnHost(new ARRAYS[dtype](length + 2 * GUARD + skew), length, skew);
    const check = bindCase(binder, request, { name, dtype, op, length, seed, exact: true }, rank, allocate);
    const { call, buffers } = request;
    if (call.count === 0) continue;
    for (pipeline.start(new Moves(new Plan(call, machines), rank, pipeline.wire), buffers, 0); !pipeline.advance(); )
      yield;
    check();
  }
}

const step = fc.record({
  name: fc.constantFrom(...Object.keys(SHAPES).filter((name) => name !== "sendRecv" && name !== "scan")),
  dtype: fc.constantFrom(...DTYPES),
  op: fc.constantFrom(...OPS),
  seed: fc.nat(1e6),
  bytes: fc.oneof(...[200, 50_000, 300_000].map((max) => fc.integer({ min: max / 50, max }))),
});

function playAll(machineOf, program, seed) {
  // With more room, a stage gets more ticks.
  const workBytes = [256 * KiB, 5 * MiB][seed % 2];
  const [size, inboxBytes, ringBytes] = [machineOf.length, 64 * KiB, StepRing.partBytes(256)];
  const ranks = [...Map.groupBy(machineOf.keys(), (rank) => machineOf[rank]).values()];
  const partBytes = ringBytes + inboxBytes + workBytes;
  const [address, all] = [mapPrivate(size * partBytes), networks(size)];
  const running = machineOf.map((_, rank) => {
    const own = ranks.findIndex((machine) => machine.includes(rank));
    const at = (offset) => ranks[own].map((local) => address + local * partBytes + offset);
    const shared = new SharedState({ address, bytes: size * partBytes, parts: at(0) }, ranks[own].indexOf(rank));
    const machines = {
      ranks,
      own,
      inboxes: at(ringBytes),
      workAreas: at(ringBytes + inboxBytes),
      inboxBytes,
      workBytes,
    };
    return play(
      rank,
      size,
      new Pipeline(wireOver(all[rank]), new ShmContext(new StepRing(shared, 256)), new Backlog(size)),
      machines,
      program,
    );
  });
  for (let turns = 0, random = randomSource(seed); running.length > 0; turns++) {
    if (turns === 1e6) throw new Error("The ranks are deadlocked.");
    const i = Math.floor(random() * running.length);
    if (running[i].next().done) running.splice(i, 1);
  }
  unmap(address, size * partBytes);
}

test("any program gives the reference's results on any layout, under any interleaving", () => {
  const scattered = fc.array(fc.nat(5), { minLength: 2, maxLength: 9 }).filter((all) => new Set(all).size > 1);
  const even = fc
    .tuple(fc.integer({ min: 2, max: 5 }), fc.integer({ min: 1, max: 3 }))
    .map(([machines, each]) => Array.from({ length: machines * each }, (_, rank) => rank % machines));
  const program = fc.array(step, { minLength: 1, maxLength: 4 });
  const numRuns = process.env.BUNCCL_TEST_FULL ? 120 : 15;
  fc.assert(fc.property(fc.oneof(scattered, even), program, fc.nat(), playAll), { seed: 3, numRuns });
});

full.test("a long broadcast or reduce goes along a chain", () => {
  const program = ["broadcast", "reduce"].map((name) => ({ name, dtype: "int32", op: "sum", seed: 5, bytes: MiB }));
  playAll([0, 1, 2, 3, 1], program, 1);
});

full.test("a long all-gather or reduce-scatter goes round a ring", () => {
  const names = Object.keys(SHAPES).filter((name) => /^(allGather|reduceScatter)/.test(name));
  const program = names.map((name) => ({ name, dtype: "int32", op: "sum", seed: 5, bytes: 4 * MiB + 52 }));
  for (const layout of [
    [0, 1, 2],
    [0, 1, 2, 3, 1, 0, 3, 2, 1],
  ])
    playAll(layout, program, 1);
});

test.each([2, 3, 14, 64])(
  "on %d machines a short call takes log M stages, and a long one sends no more than it must",
  (count) => {
    const ranks = Array.from({ length: count }, (_, rank) => [rank]);
    const worst = (collective, bytes, measure) =>
      Math.max(
        ...ranks.map(([own]) => {
          const call = new Call(count).set(COLLECTIVE[collective], elementType("int8"), bytes);
          const plan = new Plan(call, { ranks, own, inboxes: [], workAreas: [], inboxBytes: 0, workBytes: 5 * MiB });
          return measure(
            plan.columnAt(0).stages.flatMap(({ messages }) => messages.filter(({ sends }) => sends)),
            plan,
          );
        }),
      );
    const copies = (sends, { width }) => sends.reduce((sum, { bytes }) => sum + bytes, 0) / width;
    for (const collective of ["allReduce", "broadcast", "reduce", "allGather", "reduceScatter"])
      expect(worst(collective, 8, ({ length }) => length)).toBeLessThanOrEqual(Math.ceil(Math.log2(count)));
    expect(worst("allReduce", 64 * MiB, copies)).toBeCloseTo((2 * (count - 1)) / count, 2);
    expect(["broadcast", "reduce", "allGather"].map((name) => worst(name, 64 * MiB, copies))).toEqual([
      1,
      1,
      count - 1,
    ]);
  },
);

full.test.each([[[0, 1]], [[0, 1, 2, 3]], [[0, 1, 1, 0, 2]]])("a stage of several ticks is right on %j", (layout) => {
  const names = Object.keys(SHAPES).filter((name) => name !== "sendRecv" && name !== "scan");
  const program = names.map((name) => ({ name, dtype: "int32", op: "sum", seed: 5, bytes: 2 * MiB + 52 }));
  playAll(layout, program, 1);
});

test("machines that swap in pairs have all heard from all after log M rounds", () => {
  for (let count = 2; count <= 300; count += 2) {
    let heard = Array.from({ length: count }, (_, machine) => 1n << BigInt(machine));
    for (let distance = 1; distance < count; distance *= 2) {
      const partners = heard.map((_, machine) => partnerOf(machine, count, distance));
      expect(partners.map((partner) => partners[partner])).toEqual([...heard.keys()]);
      heard = partners.map((partner, machine) => heard[machine] | heard[partner]);
    }
    expect(new Set(heard)).toEqual(new Set([2n ** BigInt(count) - 1n]));
  }
});

test("long sends to a peer confirm after each 8 MiB, and short ones never", () => {
  const backlog = new Backlog(3);
  const sends = Array.from({ length: 16 }, () => [1, 2].map((to) => backlog.isDue(to, MiB)));
  expect(sends.flatMap((both, i) => (both.every(Boolean) ? [i] : []))).toEqual([7, 15]);
  expect(Array.from({ length: 1000 }, () => backlog.isDue(1, 32 * KiB))).not.toContain(true);
});
