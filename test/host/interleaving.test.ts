// Operations never block, so one thread can play all the ranks, in any order that a seed picks.
import { expect, setDefaultTimeout, test } from "bun:test";
import * as fc from "fast-check";
import { stableAddressOf } from "../../ffi/struct";
import { Call, COLLECTIVE } from "../../src/core/call";
import { elementType } from "../../src/core/element";
import { Procedure } from "../../src/core/operation";
import { operatorId } from "../../src/core/operator";
import { MiB } from "../../src/core/size";
import { Segment } from "../../src/host/segment";
import { SharedFile } from "../../src/host/shared-file";
import { MAX_RANKS } from "../../src/job/roster";
import { ShmTransport } from "../../src/transport/shm/transport";
import {
  ARRAYS,
  assertGuardsIntact,
  assertSameBits,
  DTYPES,
  GUARD,
  guardedView,
  inputsOf,
  OPS,
  randomSource,
  reduced,
} from "../support/reference";

setDefaultTimeout(120_000);

const step = fc.record({
  collective: fc.constantFrom("allReduce", "broadcast"),
  dtype: fc.constantFrom(...DTYPES),
  op: fc.constantFrom(...OPS),
  root: fc.nat(5),
  bytes: fc.oneof(fc.nat(130), fc.integer({ min: 8100, max: 8300 }), fc.nat(70_000), fc.nat(1_500_000)),
  inPlace: fc.boolean(),
  /** For each rank: its own array, or a view of the first or second `alloc`. */
  homes: fc.oneof(fc.constantFrom([0], [1]), fc.array(fc.nat(2), { minLength: 6, maxLength: 6 })),
  repeats: fc.constantFrom(1, 1, 1, 40),
});

function* finish(operation) {
  while (!operation.advance()) yield;
  yield;
}

function* play(shm, program) {
  const { rank, size } = shm.board;
  for (const [seed, { collective, dtype, op, root, bytes, inPlace, homes, repeats }] of program.entries()) {
    const type = elementType(dtype);
    const length = Math.floor(bytes / type.bytes);
    const skew = (rank * seed) % 5;
    const room = length + 2 * GUARD + 5;
    const pool = [new ARRAYS[dtype](room), new ARRAYS[dtype](room)];
    while (pool.length < 6 && homes.some(Boolean)) {
      const call = new Call().set(COLLECTIVE.alloc, type, room);
      shm.board.begin(call);
      const allocation = new Procedure(shm.alloc(call));
      yield* finish(allocation);
      pool.push(allocation.result);
    }
    const wholes = pool.slice(2 * homes[rank % homes.length]);

    for (let repeat = 0; repeat < (bytes < 1000 ? repeats : 1); repeat++) {
      const inputs = inputsOf(dtype, length, size, { seed: seed + repeat });
      const input = guardedView(wholes[0], length, skew);
      const output = inPlace ? input : guardedView(wholes[1], length, skew);
      input.set(inputs[rank]);
      const call = new Call();
      if (collective === "allReduce") call.set(COLLECTIVE.allReduce, type, length, operatorId(op));
      else call.set(COLLECTIVE.broadcast, type, length, 0, root % size);
      shm.board.begin(call);
      const addresses = { inputAddress: stableAddressOf(input), outputAddress: stableAddressOf(output) };
      yield* finish(shm.start(call, { input, output, ...addresses }));

      assertSameBits(output, collective === "allReduce" ? reduced(dtype, op, inputs) : inputs[root % size], collective);
      if (!inPlace) assertSameBits(input, inputs[rank], "the input");
      for (const whole of wholes.slice(0, inPlace ? 1 : 2)) assertGuardsIntact(whole, length, skew);
      // A rank that has returned may do as it likes with its arrays.
      for (const whole of wholes.slice(0, 2)) guardedView(whole, 0, 0);
    }
  }
}

test("any program gives the reference's bits under any interleaving, also as step numbers wrap", async () => {
  const lastStep = fc.constantFrom(0, 2 ** 31 - 10, -40);
  const program = fc.array(step, { minLength: 1, maxLength: 8 });
  await fc.assert(
    fc.property(fc.integer({ min: 1, max: 6 }), program, lastStep, fc.nat(), (size, program, lastStep, seed) => {
      const partBytes = Segment.partBytes(ShmTransport.partBytes(size));
      using file = SharedFile.create(size * partBytes);
      const ranks = Array.from(
        { length: size },
        (_, r) => new ShmTransport(new Segment(file, r, size, partBytes), r, lastStep),
      );
      const running = ranks.map((shm) => play(shm, program));
      const random = randomSource(seed);
      for (let turns = 0; running.length > 0; turns++) {
        if (turns === 1e6) throw new Error("The ranks are deadlocked.");
        // Long turns let a root run as far ahead as it may.
        const i = Math.floor(random() * running.length);
        let done = false;
        for (let moves = random() < 0.2 ? 50 : 1; moves > 0 && !done; moves--) done = running[i].next().done;
        if (done) running.splice(i, 1);
      }
      for (const shm of ranks) shm.close();
    }),
    { seed: 2, numRuns: 120 },
  );
});

test("staging is at most 8 MiB a rank, for any number of ranks", () => {
  const sizes = Array.from({ length: MAX_RANKS }, (_, i) => Segment.partBytes(ShmTransport.partBytes(i + 1)));
  expect(Math.max(...sizes)).toBeLessThanOrEqual(8 * MiB);
});
