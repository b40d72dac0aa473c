// Operations never block, so one thread can play all the ranks, in any order that a seed picks.
import { expect, setDefaultTimeout, test } from "bun:test";
import * as fc from "fast-check";
import { Binder, Request } from "../../src/comm/rank/request";
import { Call, COLLECTIVE } from "../../src/core/call";
import { elementType } from "../../src/core/element";
import { FINISHED } from "../../src/core/operation";
import { MiB } from "../../src/core/size";
import { Segment } from "../../src/host/segment";
import { SharedFile } from "../../src/host/shared-file";
import { ControlPlane } from "../../src/job/control/control-plane";
import { Members } from "../../src/job/control/members";
import { SharedState } from "../../src/job/control/shared-state";
import { StepRing } from "../../src/job/control/step-ring";
import { FlightRecorder, RECORDER_BYTES } from "../../src/job/health/flight-recorder";
import { MAX_RANKS } from "../../src/job/health/rank-table";
import { ShmTransport } from "../../src/transport/shm/collectives";
import { PAYLOAD_BYTES } from "../../src/transport/shm/common";
import { ShmLayout } from "../../src/transport/shm/layout";
import { DECLINED, DONE, TOO_LONG } from "../../src/transport/transport";
import { bindCase } from "../support/binding";
import { full } from "../support/needs";
import { ARRAYS, DTYPES, GUARD, guardedView, OPS, randomSource } from "../support/reference";
import { guardedOnHost, SHAPES } from "../support/sweep";

setDefaultTimeout(120_000);

const step = fc.record({
  name: fc.constantFrom(...Object.keys(SHAPES).filter((name) => name !== "sendRecv")),
  dtype: fc.constantFrom(...DTYPES),
  op: fc.constantFrom(...OPS),
  seed: fc.nat(1e6),
  bytes: fc.oneof(fc.nat(130), fc.integer({ min: 8100, max: 8300 }), fc.nat(70_000), fc.nat(600_000)),
  /** For each rank: its own array, or a view of the first or second `alloc`. */
  homes: fc.oneof(fc.constantFrom([0], [1]), fc.array(fc.nat(2), { minLength: 6, maxLength: 6 })),
  repeats: fc.constantFrom(1, 1, 1, 150),
  isPaced: fc.boolean(),
});

function* play(control, shm, program) {
  const { rank, size } = control.members;
  const [binder, request] = [new Binder(rank, true), new Request(size)];
  const fast = shm.openFastPath(control);
  for (const { name, dtype, op, seed, bytes, homes, repeats, isPaced } of program) {
    const type = elementType(dtype);
    const length = Math.floor(bytes / type.bytes);
    const room = length * size + 2 * GUARD + 8;
    const pool = [new ARRAYS[dtype](room), new ARRAYS[dtype](room)];
    while (pool.length < 6 && homes.some(Boolean)) {
      control.begin(request.call.set(COLLECTIVE.alloc, type, room));
      pool.push(yield* shm.alloc(control, request.call));
    }
    const wholes = pool.slice(2 * homes[rank % homes.length]);
    const allocate = (_, length, skew, which) =>
      guardedOnHost(wholes[which].subarray(0, length + 2 * GUARD + skew), length, skew);

    for (let repeat = 0; repeat < (bytes < 1000 ? repeats : 1); repeat++) {
      const check = bindCase(binder, request, { name, dtype, op, length, seed }, rank, allocate);
      const { call, buffers } = request;

      // Ranks take the fast path or not, each by itself.
      const tries = fast && call.flags === 0 && (seed + repeat + rank) % 3 > 0;
      const [input, output] = [buffers.input ?? buffers.output, buffers.output ?? buffers.input];
      if (tries) fast.prepare(new Call(size).set(call.collective, type, 1, call.op, call.root), isPaced);
      const args = tries && [fast.state, input, output, input.length, output.length];
      let outcome = tries ? fast.run(...args) : DECLINED;
      if (outcome === TOO_LONG) outcome = fast.runFor(input, output)(...args);
      if (outcome === DECLINED) control.begin(call);
      const operation =
        outcome === DECLINED ? shm.start(call, buffers) : outcome === DONE ? FINISHED : fast.resume(call, buffers);
      for (let done = false; !done; yield) {
        control.ring.shared.isPaced = isPaced;
        done = operation.advance();
        control.ring.shared.isPaced = false;
        if (!done) continue;
        check();
        // A rank that has returned may do as it likes with its arrays.
        for (const whole of wholes.slice(0, 2)) guardedView(whole, 0, 0);
      }
    }
  }
}

full.test("any program gives the reference's bits under any interleaving, also as step numbers wrap", async () => {
  const lastStep = fc.constantFrom(0, 2 ** 31 - 10, -140);
  const program = fc.array(step, { minLength: 1, maxLength: 8 });
  await fc.assert(
    fc.property(fc.integer({ min: 1, max: 6 }), program, lastStep, fc.nat(), (size, program, lastStep, seed) => {
      const layout = new ShmLayout(size);
      const partBytes = Segment.partBytes(layout.partBytes);
      using file = SharedFile.create(size * partBytes);
      const segments = Array.from({ length: size }, (_, rank) => new Segment(file, rank, size, partBytes));
      const running = segments.map((segment, rank) => {
        const members = new Members([...segments.keys()], rank, () => 0);
        const ring = new StepRing(new SharedState(segment, rank), PAYLOAD_BYTES, lastStep);
        const recorder = new FlightRecorder(new Float64Array(RECORDER_BYTES / 8));
        return play(
          new ControlPlane(members, ring, { recorder, labelOf: () => 1 }),
          new ShmTransport(ring, layout),
          program,
        );
      });
      const random = randomSource(seed);
      for (let turns = 0; running.length > 0; turns++) {
        if (turns === 1e6) throw new Error("The ranks are deadlocked.");
        // Long turns let a root run as far ahead as it may.
        const i = Math.floor(random() * running.length);
        let done = false;
        for (let moves = random() < 0.2 ? 200 : 1; moves > 0 && !done; moves--) done = running[i].next().done;
        if (done) running.splice(i, 1);
      }
      for (const segment of segments) segment.unmap();
    }),
    { seed: 2, numRuns: 150 },
  );
});

test("staging is at most 8 MiB a rank, for any number of ranks", () => {
  const sizes = Array.from({ length: MAX_RANKS }, (_, i) =>
    [false, true].map((spans) => Segment.partBytes(new ShmLayout(i + 1, spans).partBytes)),
  );
  expect(Math.max(...sizes.flat())).toBeLessThanOrEqual(8 * MiB);
});
