import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { Device, DeviceGroup } from "bunccl";
import { ncclVersion } from "bunccl/nccl";
import { guardedArray, slowFill } from "../support/gpu";
import { full, has, needs } from "../support/needs";
import { passAlone } from "../support/processes";
import { assertFails, assertRejects, assertSameBits, DTYPES, inputsOf, OPS, reduced } from "../support/reference";
import { BRIEF, FULL, sweepGroup } from "../support/sweep";

setDefaultTimeout(120_000);

/** Distinct GPUs if there are enough that can run the transport, and otherwise one GPU repeated. */
function membersFor(size, transport) {
  using first = new Device(0);
  using last = new Device(Device.count() - 1);
  const distinct = size <= Device.count() && (transport === "nccl" || first.canAccessPeer(last));
  return Array.from({ length: size }, (_, rank) => (distinct ? rank : 0));
}

const open = (size, transport, options) =>
  DeviceGroup.open(membersFor(size, transport), { transport, timeout: 20_000, ...options });

/** Runs one collective between guards, and checks every member. `op` may be "broadcast". */
function check(gpus, dtype, op, length, seed) {
  // NCCL combines in its own order, and has its own view of NaN.
  const exact = gpus.transport === "nccl" && op !== "broadcast";
  const inputs = inputsOf(dtype, length, gpus.size, { seed, exact });
  const skewOf = [() => 0, () => 3, (rank) => rank + 1][seed % 3];
  const guarded = () => gpus.devices.map((device, rank) => guardedArray(device, dtype, length, skewOf(rank)));
  const [xs, outs] = [guarded(), seed % 2 ? guarded() : undefined];
  const views = xs.map(({ view }, rank) => view.write(inputs[rank]));
  const [out, root] = [outs?.map(({ view }) => view), seed % gpus.size];
  if (op === "broadcast") gpus.broadcast(views, { root, out });
  else gpus.allReduce(views, { op, out });

  const expected = op === "broadcast" ? inputs[root] : reduced(dtype, op, inputs);
  const what = `${op} of ${length} ${dtype}, case ${seed % 6}`;
  for (const result of outs ?? xs) assertSameBits(result.collect(), expected, what);
  if (outs) for (const [rank, x] of xs.entries()) assertSameBits(x.collect(), inputs[rank], `the input to ${what}`);
}

function sweep(transport, size, settings) {
  test(`every collective, type, operator and length on ${size} ranks`, async () => {
    using gpus = await open(size, transport);
    expect(await sweepGroup(gpus, settings)).toBeGreaterThan(100);
  });
}

function large(transport, sizes) {
  test.each(sizes)("long messages at every alignment on %i ranks", async (size) => {
    using gpus = await open(size, transport);
    for (let seed = 0; seed < 6; seed++) {
      const length = Math.floor(20e6 / size) + seed;
      check(gpus, ["float32", "bfloat16"][seed >> 2], "sum", length, seed);
      check(gpus, "float32", "broadcast", length, seed);
    }
  });
}

function ordering(transport) {
  test("16-bit floats accumulate in float32", async () => {
    using gpus = await open(Math.min(4, has("two-gpus") ? Device.count() : 4), transport);
    const xs = gpus.devices.map((device, rank) =>
      device.alloc("float16", 4).write(new Float16Array(4).fill(1).fill(2048, rank, rank + 1)),
    );
    gpus.allReduce(xs);
    expect(xs[0].read()[0]).toBe(Math.f16round(2047 + gpus.size));
  });

  test("calls come after earlier work, and before reads, on whichever streams they run", async () => {
    using gpus = await open(2, transport);
    const fills = gpus.devices.map(slowFill);
    const sides = gpus.devices.map((device) => device.createStream());
    const xs = gpus.devices.map((device) => device.alloc("int32", 5000));
    const ys = gpus.devices.map((device, rank) =>
      device.alloc("int32", 5000).write(new Int32Array(5000).fill(rank + 5)),
    );
    fills[0](xs[0], 1, 0);
    fills[1](xs[1], 2, 100, sides[1]);
    gpus.allReduce(xs);
    gpus.broadcast(ys, { root: 1, stream: sides });
    gpus.allReduce(xs, { stream: sides });
    xs[1].close();
    expect([xs[0].read()[4999], ys[0].read()[4999]]).toEqual([6, 6]);
  });

  test("thousands of calls in a row, from groups that take turns, are all right", async () => {
    using stack = new DisposableStack();
    const groups = [];
    for (let i = 0; i < 3; i++) groups.push(stack.use(await open(2, transport)));
    const arrays = groups.map((gpus) =>
      gpus.devices.map((device, rank) => device.alloc("uint32", 2e6).write(new Uint32Array(2e6).fill(rank + 1))),
    );
    const outs = groups.map((gpus) => gpus.devices.map((device) => device.alloc("uint32", 2e6)));
    for (const [i, gpus] of groups.entries()) gpus.allReduce(arrays[i], { op: "max", out: outs[i] });
    // While one rank of each group is held back, the others' kernels must not fill the GPU.
    for (const [i, gpus] of groups.entries()) slowFill(gpus.devices[1])(gpus.devices[1].alloc("int32", i), 0, 100);
    for (let call = 0; call < 3000; call++) {
      const [gpus, xs] = [groups[call % 3], arrays[call % 3]];
      if (call < 30) gpus.allReduce(xs);
      else if (call % 2)
        gpus.broadcast(
          xs.map((x) => x.subarray(0, call * call)),
          { root: call % 4 === 1 ? 0 : 1 },
        );
      else
        gpus.allReduce(
          xs.map((x) => x.subarray(0, call)),
          { op: "max" },
        );
    }
    for (const x of arrays.flat()) assertSameBits(x.read(), new Uint32Array(2e6).fill(3 * 2 ** 9));
  });
}

full.needs("cuda", "a DeviceGroup over ipc", () => {
  sweep("ipc", 3, FULL);
  for (const size of [1, 2, 8]) sweep("ipc", size, BRIEF);
  large("ipc", [1, 2, 4, 5, 8, 16, 32]);
  ordering("ipc");

  test("a message of over 2^32 bytes", async () => {
    using gpus = await open(2, "ipc");
    const xs = gpus.devices.map((device) => device.alloc("uint8", 2 ** 32 + 21));
    const marks = inputsOf("uint8", 100, 2);
    for (const [rank, x] of xs.entries()) x.subarray(-100).write(marks[rank]);
    gpus.allReduce(xs);
    for (const x of xs) assertSameBits(x.subarray(-100).read(), reduced("uint8", "sum", marks));
  });

  test("needs under 64 MiB a rank, whatever the message, and gives it back, alone on the GPU", async () => {
    using observer = new Device(0);
    const xs = [0, 1].map(() => observer.alloc("float32", 2 ** 27));
    const before = observer.memory().free;
    for (let i = 0; i < 40; i++) {
      using gpus = await DeviceGroup.open([0, 0]);
      gpus.allReduce(xs);
      gpus.synchronize();
      expect(before - observer.memory().free).toBeLessThan(2 * 64 * 2 ** 20);
    }
    expect(before - observer.memory().free).toBeLessThan(16 * 2 ** 20);
  });

  test("ranks that share one hardware queue still meet", async () => {
    await passAlone(
      async () => {
        using gpus = await DeviceGroup.open([0, 0, 0, 0], { timeout: 5000 });
        const inputs = inputsOf("int32", 100_000, 4);
        const xs = gpus.devices.map((device, rank) => device.alloc("int32", 100_000).write(inputs[rank]));
        const ys = gpus.devices.map((device) => device.alloc("int32", 100_000));
        for (let i = 0; i < 100; i++) {
          for (const [rank, y] of ys.entries()) y.copyFrom(xs[rank]);
          gpus.allReduce(ys);
          gpus.broadcast(ys);
        }
        assertSameBits(ys[3].read(), reduced("int32", "sum", inputs));
      },
      { env: { CUDA_DEVICE_MAX_CONNECTIONS: "1" } },
    );
  });

  test.each([500, 4000])("a rank held up for %i ms past the deadline is named, and the GPU goes on", async (delay) => {
    const gpus = await DeviceGroup.open([0, 0, 0], { timeout: 100 });
    const xs = gpus.devices.map((device) => device.alloc("int32", 1e6));
    const fill = slowFill(gpus.devices[1]);
    gpus.allReduce(xs);
    fill(xs[1], 1, delay);
    gpus.allReduce(xs);
    expect(assertFails(() => xs[0].read(), "timeout", /100 ms for rank 1/).ranks).toEqual([1]);
    assertFails(() => xs[1].read(), "timeout", /rank 1/);
    assertFails(() => gpus.broadcast(xs), "timeout", /rank 1/);
    gpus.close();

    using next = await DeviceGroup.open([0, 0]);
    check(next, "float32", "sum", 1000, 0);
  });

  test("refuses misuse, and goes on", async () => {
    await assertRejects(DeviceGroup.open([0, 99]), "usage", /There is no GPU 99/);
    await assertRejects(DeviceGroup.open(Array(33).fill(0)), "unavailable", /up to 32 ranks/);
    const gpus = await DeviceGroup.open([0, 0]);
    expect(gpus.transport).toBe("ipc");
    const make = (dtype, length) => gpus.devices.map((device) => device.alloc(dtype, length));
    const xs = make("float32", 8);
    const freed = make("float32", 8);
    freed[1].close();
    using outsider = new Device(0);
    const flat = outsider.alloc("float32", 16);
    // Two wraps of the same memory pass where their views are apart, and only there.
    const wraps = gpus.devices.map((device) => device.wrap(flat.address, "float32", 16));
    gpus.allReduce([wraps[0].subarray(0, 8), wraps[1].subarray(8)]);
    for (const [action, message] of [
      [() => gpus.allReduce(wraps), /parts of one allocation/],
      [() => gpus.allReduce(xs[0]), /one entry for each of the 2 members/],
      [() => gpus.allReduce([xs[0]]), /2 members, but got 1/],
      [() => gpus.allReduce([xs[0], new Float32Array(8)]), /Member 1's array must be a DeviceArray/],
      [() => gpus.allReduce([xs[1], xs[0]]), /Member 0's array is on member 1's device/],
      [() => gpus.allReduce([flat.subarray(0, 8), flat.subarray(8)]), /parts of one allocation/],
      [() => gpus.allReduce([xs[0], make("float32", 9)[1]]), /length 9, but it must have 8/],
      [() => gpus.allReduce([xs[0], make("int32", 8)[1]]), /holds int32/],
      [() => gpus.allReduce(freed), /closed/],
      [() => gpus.allReduce(xs, { op: "mean" }), /Unknown operator/],
      [() => gpus.allReduce(xs, { out: make("float32", 7) }), /Member 0's out has length 7/],
      [
        () =>
          gpus.allReduce(
            xs.map((x) => x.subarray(0, 4)),
            { out: xs.map((x) => x.subarray(2, 6)) },
          ),
        /overlaps/,
      ],
      [() => gpus.allReduce(xs, { stream: [gpus.devices[0].stream, gpus.devices[0].stream] }), /another Device/],
      [() => gpus.broadcast(xs, { root: 2 }), /root 2 is out of range/],
    ]) {
      assertFails(action, "usage", message);
    }
    check(gpus, "float32", "sum", 10, 0);
    gpus.close();
    gpus.close();
    for (const action of [() => gpus.allReduce(xs), () => gpus.synchronize(), () => xs[0].read()]) {
      assertFails(action, "usage", /closed/);
    }
  });
});

needs("nccl", "a DeviceGroup of one over nccl", () => {
  test("takes every type and operator", async () => {
    using gpus = await DeviceGroup.open([0]);
    expect(gpus.transport).toBe("nccl");
    for (const [i, dtype] of DTYPES.entries()) for (const op of [...OPS, "broadcast"]) check(gpus, dtype, op, 1001, i);
  });

  test("cannot grow on one GPU before NCCL 2.30, and names the ranks", async () => {
    const opening = DeviceGroup.open([0, 0], { transport: "nccl" });
    if (ncclVersion().code < 23000) await assertRejects(opening, "unavailable", /ranks 0, 1 on a shared GPU.*ipc/);
    else expect(await opening.then((gpus) => [gpus.size, gpus.close()])).toEqual([2, undefined]);
  });
});

full.needs("nccl-ranks", "a DeviceGroup over nccl", () => {
  // NCCL averages by scaling each input first, which is exact only for a power of two.
  sweep("nccl", has("two-gpus") ? 2 : 4, FULL);
  for (const size of has("two-gpus") ? [] : [2, 3]) sweep("nccl", size, { ...BRIEF, ops: ["sum", "max"] });
  large("nccl", has("two-gpus") ? [2] : [2, 3, 8]);
  ordering("nccl");

  test("16-bit types go through a fixed amount of scratch, alone on the GPU", async () => {
    using gpus = await open(2, "nccl");
    // NCCL allocates for each kind of call when it first sees one, and a whole round makes every kind.
    check(gpus, "int16", "avg", 17_000_003, 0);
    const before = gpus.devices[0].memory().free;
    check(gpus, "int16", "avg", 100_000_003, 1);
    expect(before - gpus.devices[0].memory().free).toBeLessThan(64 * 2 ** 20);
  });
});

describe("DeviceGroup.open", () => {
  test("checks its arguments before it touches a GPU", async () => {
    await assertRejects(DeviceGroup.open([]), "usage", /at least one GPU/);
    await assertRejects(DeviceGroup.open(2), "usage", /array of GPU numbers/);
    await assertRejects(DeviceGroup.open([0, 1.5]), "usage", /\[1\] must be a whole number/);
    await assertRejects(DeviceGroup.open([0], { transport: "shm" }), "usage", /auto, nccl, ipc/);
  });
});
