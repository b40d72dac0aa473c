// Counters are put just short of their end, and used across it. The step ring's steps are in host/interleaving.test.ts.
import { expect, setDefaultTimeout, test } from "bun:test";
import assert from "node:assert/strict";
import { stableAddressOf } from "../../ffi/struct";
import { Segment } from "../../src/host/segment";
import { SharedFile } from "../../src/host/shared-file";
import { SharedState } from "../../src/job/control/shared-state";
import { StepRing } from "../../src/job/control/step-ring";
import { BACK_SHAPE, Channel, forwardShape } from "../../src/transport/shm/channel";
import { PAYLOAD_BYTES, ShmContext } from "../../src/transport/shm/common";
import { ShmLayout } from "../../src/transport/shm/layout";
import { Pipe } from "../../src/transport/shm/pipe";
import { has, onGpus } from "../support/needs";
import { passAlone, passJob, writeFile } from "../support/processes";
import { assertSameBits, inputOf, POISON, randomSource } from "../support/reference";

setDefaultTimeout(120_000);

/** A 32-bit count turns negative at the first, and comes back to 0 at the second. */
const ENDS = [2 ** 31, 2 ** 32];

test.each(ENDS.flatMap((end) => [BACK_SHAPE, forwardShape(2), forwardShape(100)].map((shape) => [shape, end])))(
  "pipes through a channel of %j keep their order and bytes across message %d",
  (shape, end) => {
    const partBytes = Segment.partBytes(new ShmLayout(2).partBytes);
    using file = SharedFile.create(2 * partBytes);
    using stack = new DisposableStack();
    const [sender, receiver] = [0, 1].map((rank) => {
      const segment = stack.adopt(new Segment(file, rank, 2, partBytes), (each) => each.unmap());
      const shared = new SharedState(segment, rank);
      const channel = new Channel(shared, 1, new ShmLayout(2).forwardFrom(0), shape, 1 - rank);
      const shm = new ShmContext(new StepRing(shared, PAYLOAD_BYTES));
      return {
        channel,
        pipe: new Pipe(shm, channel, rank === 0, (code) => new Error(`Message ${code} came instead.`)),
      };
    });
    // The sender learns how far the receiver is, so the ends go there in leaps that it can tell from a lag.
    for (let left = 3; left >= 0; left--) {
      const position = (end - 50 - (left * end) / 4) | 0;
      sender.channel.position = position;
      receiver.channel.position = (position - 1) | 0;
      receiver.channel.release();
      expect(sender.channel.hasRoom()).toBe(true);
    }
    // No slot may still hold the zeros that it began with, which would pass for the stamp of message 2^32.
    const random = randomSource(shape.slots);
    const lengths = Array.from({ length: 200 }, (_, i) => (i < 20 ? 1 : [0, 5, 112, 113, 5000, 70_001][i % 6]));
    const sent = lengths.map((length, seed) => inputOf("uint8", length + 1, 0, { seed }));
    const got = lengths.map((length) => new Uint8Array(length + 1).fill(POISON));
    function* play({ pipe }, arrays) {
      for (const [i, array] of arrays.entries()) {
        const operation = pipe.start(i, lengths[i], stableAddressOf(array), lengths[i]);
        do yield;
        while (!operation.advance());
      }
    }
    const running = [play(sender, sent), play(receiver, got)];
    for (let turns = 0, isOver = false; !isOver; turns++) {
      assert(turns < 1e6, "The ends are deadlocked.");
      const side = random() < 0.5 ? 0 : 1;
      for (let moves = random() < 0.2 ? 40 : 1; moves > 0; moves--) isOver = running[side].next().done && side === 1;
    }
    for (const [i, array] of got.entries()) assertSameBits(array, sent[i].with(-1, POISON), `message ${i}`);
    expect((receiver.channel.position - end) | 0).toBeGreaterThan(100);
  },
);

/** Ranks of one process, or each rank of a job, with the count of their kernels' barriers set just before `end`. */
async function acrossEpochs({ rank, end, isJob }) {
  const { DeviceArray } = await import("../../src/cuda/array");
  useOnly("direct");
  const { ABORTED_OFFSET, SIGNAL_BYTES } = await import("../../src/cuda/kernels/direct");
  const [polled, signals] = [DeviceArray.polled, []];
  DeviceArray.polled = (device, bytes) => {
    const array = polled(device, bytes);
    if (bytes === SIGNAL_BYTES) signals.push(array.subarray(0, ABORTED_OFFSET));
    return array;
  };
  const options = { transport: "ipc", algorithm: "direct", timeout: 20_000 };
  using ranks = isJob ? await init(options) : await DeviceGroup.open([0, 0], options);
  const devices = isJob ? [ranks.gpu] : ranks.devices;
  const fills = devices.map(slowFill);
  const sum = (seed) => {
    const xs = devices.map((device) => device.alloc("int32", 5000).fillBytes(POISON));
    const outs = devices.map((device) => device.alloc("int32", 5000).fillBytes(POISON));
    // One rank's input comes late, so a barrier that let the other through would give a wrong sum.
    for (const [i, x] of xs.entries()) {
      const r = isJob ? rank : i;
      fills[i](x, (seed + 1) * (r === 0 ? 1 : 1000), r === (seed >> 1) % 2 ? 10 : 0);
    }
    ranks.allReduce(isJob ? xs[0] : xs, { out: isJob ? outs[0] : outs });
    for (const out of outs) assertSameBits(out.read(), new Int32Array(5000).fill(1001 * (seed + 1)), `call ${seed}`);
  };
  sum(0);
  assert.equal(signals.length, devices.length);
  if (isJob) ranks.barrier();
  for (const each of signals) each.write(new Uint8Array(new Uint32Array(ABORTED_OFFSET / 4).fill(end - 6).buffer));
  for (const each of signals) each.read();
  if (isJob) ranks.barrier();
  for (let seed = 1; seed <= 6; seed++) sum(seed);
  for (const each of signals) assert(new Uint32Array(each.read().buffer).includes((end + 6) >>> 0));
}

/**
 * The same for the rounds of the push kernel. Every line of each inbox is also given the flag that it would have if it had
 * last been written 2^32 rounds before one of those to come.
 */
async function acrossRounds({ rank, end, isJob }) {
  const { DeviceArray } = await import("../../src/cuda/array");
  const { laneBytes } = await import("../../src/cuda/kernels/push");
  const [polled, lanes] = [DeviceArray.polled, []];
  DeviceArray.polled = (device, bytes) => {
    const array = polled(device, bytes);
    if (bytes % laneBytes(2) === 0) lanes.push(array.subarray(0, laneBytes(2)));
    return array;
  };
  const options = { transport: "ipc", timeout: 20_000 };
  using ranks = isJob ? await init(options) : await DeviceGroup.open([0, 0], options);
  const devices = isJob ? [ranks.gpu] : ranks.devices;
  const fills = devices.map(slowFill);
  const sum = (seed, length) => {
    const [xs, outs] = [0, 1].map(() => devices.map((device) => device.alloc("int32", length).fillBytes(POISON)));
    for (const [i, x] of xs.entries()) {
      const r = isJob ? rank : i;
      fills[i](x, (seed + 1) * (r === 0 ? 1 : 1000), r === seed % 2 ? 10 : 0);
    }
    ranks.allReduce(isJob ? xs[0] : xs, { out: isJob ? outs[0] : outs });
    for (const out of outs) assertSameBits(out.read(), new Int32Array(length).fill(1001 * (seed + 1)), `call ${seed}`);
  };
  sum(0, 1);
  assert.equal(lanes.length, devices.length);
  if (isJob) ranks.barrier();
  for (const lane of lanes) {
    // A lane starts with its round, whether it has given up, and its peers' rounds. A line's flags are its odd words.
    const words = new Uint32Array(laneBytes(2) / 4)
      .fill(end + 2)
      .fill(end - 6, 0, 34)
      .fill(0, 1, 2);
    lane.write(new Uint8Array(words.buffer));
  }
  if (isJob) ranks.barrier();
  // Only short calls come before the wrap, so the long ones after it read lines that no peer has written since.
  for (let seed = 1; seed <= 12; seed++) sum(seed, seed <= 6 ? 1 : 500);
  for (const lane of lanes) assert.equal(new Uint32Array(lane.read().buffer)[0], (end + 6) >>> 0);
}

/** Starts a process's count of exports six short of its end. */
const LATE_GENERATIONS = String.raw`Bun.plugin({
  setup: (build) => build.onLoad({ filter: /cuda\/ipc\/export\.ts$/ }, ({ path }) => ({
    contents: require("node:fs").readFileSync(path, "utf8").replace("generations = 0", "generations = 2 ** 31 - 7"),
    loader: "ts",
  })),
});`;

onGpus("counters that wrap", (gpus, isReal) => {
  test.each(ENDS)("the kernels of a group meet across barrier %d", (end) =>
    passAlone(acrossEpochs, { data: { end }, env: gpus(1) }),
  );

  test.each(ENDS)("the flags of a group hold across round %d", (end) =>
    passAlone(acrossRounds, { data: { end }, env: gpus(1) }),
  );

  test.each(ENDS)("the flags of a job hold across round %d", (end) =>
    passJob(2, acrossRounds, { data: { end, isJob: true }, env: gpus(end === 2 ** 31 ? 1 : 2) }),
  );

  // Processes that share a GPU meet at flags, which are lowered again and count nothing.
  test.skipIf(isReal && !has("two-gpus")).each(ENDS)("the kernels of a job meet across barrier %d", (end) =>
    passJob(2, acrossEpochs, { data: { end, isJob: true }, env: gpus(2) }),
  );

  test("exports stay apart as their generations, and the count of those retired, wrap", async () => {
    const script = async ({ rank }) => {
      const { readSync, writeSync } = await import("node:fs");
      useOnly("direct");
      using host = await init();
      using comm = await init({ transport: "ipc" });
      using other = new Device(0);
      const { from, poisoned } = arraysOf(comm, "gpu");
      const { fd } = poisoned(1).allocation.export().reference;
      const [retirements, at] = [Int32Array.of(2 ** 31 - 5), 0];
      writeSync(fd, retirements, 0, 4, at);
      const [generations, tokens] = [[], []];
      for (let seed = 0; seed < 10; seed++) {
        using x = from(rank, 1000, seed);
        using out = poisoned(1000);
        comm.allReduce(x, { out });
        assertSameBits(out.read(), int32Sum(1000, 2, seed));
        generations.push(x.allocation.export().reference.generation, out.allocation.export().reference.generation);
        tokens.push(x.export());
      }
      assert(generations.includes(2 ** 31 - 1) && generations.includes(1), `${generations}`);
      readSync(fd, retirements, 0, 4, at);
      assert.equal(retirements[0], (2 ** 31 + 15) | 0);
      comm.close();
      for (const token of host.allGatherValues(tokens)[1 - rank])
        assertFails(() => other.importArray(token), "usage", /has closed what it exported/);
      host.barrier();
    };
    const BUN_OPTIONS = `--preload=${writeFile("late.ts", LATE_GENERATIONS)}`;
    await passJob(2, script, { env: { ...gpus(1), BUN_OPTIONS } });
  });
});
