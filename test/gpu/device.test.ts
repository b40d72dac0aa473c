import { expect, setDefaultTimeout, test } from "bun:test";
import { Device } from "bunccl/cuda";
import { guardedArray, slowFill } from "../support/gpu";
import { needs } from "../support/needs";
import { passAlone } from "../support/processes";
import { assertFails, assertSameBits, DTYPES, inputOf } from "../support/reference";

setDefaultTimeout(120_000);

needs("cuda", "a Device", () => {
  test("describes its GPU", () => {
    using gpu = new Device(0);
    expect(gpu.name).toMatch(/\w/);
    expect(gpu.uuid).toMatch(
      gpu.vendor === "hip" ? /^GPU-[0-9a-f:.]{12,}$/ : /^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/,
    );
    expect(gpu.pciBusId).toMatch(/^\w{4}:\w\w:\w\w\.\d$/);
    expect(gpu.architecture).toBeGreaterThanOrEqual(50);
    expect(gpu.canAccessPeer(gpu)).toBe(true);
    gpu.enablePeerAccess(gpu);
  });

  test("round-trips every type, through views, without touching their neighbours", () => {
    using gpu = new Device(0);
    for (const [skew, dtype] of DTYPES.entries()) {
      for (const length of [0, 1, 70_001]) {
        const { view, collect } = guardedArray(gpu, dtype, length, skew);
        const data = inputOf(dtype, length, skew);
        view.write(data);
        assertSameBits(view.subarray(-5).read(), data.subarray(-5));
        assertSameBits(view.subarray(3, 9).subarray(1).read(), data.subarray(3, 9).subarray(1));
        assertSameBits(collect(), data);
      }
    }
    expect(gpu.alloc("int32", 3).read()).toEqual(new Int32Array(3));
  });

  test("orders uses of an array across streams, and frees it only after them", () => {
    using gpu = new Device(0);
    const fill = slowFill(gpu);
    const [a, b] = [gpu.createStream(), gpu.createStream()];
    const [x, y] = [gpu.alloc("int32", 1000), gpu.alloc("int32", 1000)];
    const pinned = gpu.allocPinned("int32", 1000);
    fill(x, 7, 50, a);
    y.copyFrom(x, { stream: b });
    x.close();
    fill(y.subarray(1), 8, 50, a);
    y.copyTo(pinned);
    pinned.synchronize();
    expect([pinned.array[0], pinned.array[999]]).toEqual([7, 8]);
    fill(y, 9, 50, b);
    b.close();
    expect(y.read()[0]).toBe(9);

    y.copyFrom(pinned);
    pinned.close();
    Bun.gc(true);
    expect(y.read()).toEqual(pinned.array);
  });

  test("times work with events, and lets a stream wait for one", () => {
    using gpu = new Device(0);
    const [fill, x, side] = [slowFill(gpu), gpu.alloc("int32", 1), gpu.createStream()];
    const start = gpu.createEvent().record();
    fill(x, 1, 200);
    const end = gpu.createEvent().record();
    side.waitFor(end);
    side.synchronize();
    expect([end.done, gpu.stream.idle]).toEqual([true, true]);
    expect(end.since(start)).toBeGreaterThan(190);
    assertFails(() => end.since(gpu.createEvent()), "usage", /recorded/);
  });

  test("wraps foreign memory without owning it", () => {
    using owner = new Device(0);
    using gpu = new Device(0);
    const foreign = owner.alloc("uint8", 4096).write(new Uint8Array(4096).fill(1));
    gpu
      .wrap(foreign.address + 8, "uint16", 2)
      .write(Uint16Array.of(0x0302, 0x0504))
      .close();
    expect([...foreign.read().subarray(7, 13)]).toEqual([1, 2, 3, 4, 5, 1]);
    assertFails(() => gpu.wrap(foreign.address, "uint8", 2 ** 34), "usage", /bytes of its allocation left/);
    assertFails(() => gpu.wrap(foreign.address + 1, "float32", 1), "usage", /multiple of 4/);
    assertFails(() => gpu.wrap(4096, "uint8", 1), "usage", /not in GPU memory/);
  });

  test("runs templates, scalars of every width, 3D grids and large shared memory", () => {
    using gpu = new Device(0);
    const source = `
      template <class T> __global__ void mix(T* out, const void* none, signed char a, unsigned short b, long long c, float d, double e) {
        extern __shared__ double scratch[];
        scratch[7000] = e + a + b + c + d * SCALE + (none ? 1 : 0);
        out[blockIdx.z * gridDim.y + blockIdx.y] = scratch[7000] + blockIdx.z;
      }`;
    const parameters = ["float64*", "void*", "int8", "uint16", "int64", "float32", "float64"];
    using mix = gpu.compile(source, "mix<double>", parameters, { flags: ["-DSCALE=2"] });
    const out = gpu.alloc("float64", 6);
    mix.launch({ grid: [1, 2, 3], block: 1, sharedBytes: 60_000 }, out, null, -5, 65535, -(2n ** 40n), 0.25, 0.125);
    mix.launch({ grid: 0, block: 1 }, out, null, 0, 0, 0, 0, 0);
    expect([...out.read()]).toEqual([0, 0, 1, 1, 2, 2].map((z) => 65530.625 - 2 ** 40 + z));
  });

  test("refuses misuse, and goes on", () => {
    const gpu = new Device(0);
    const x = gpu.alloc("float32", 8);
    const source = "__global__ void k(float* x, int n) { *x = n; }";
    const kernel = gpu.compile(source, "k", ["float32*", "int32"]);
    const one = { grid: 1, block: 1 };
    using other = new Device(0);
    for (const [action, message] of [
      [() => new Device(99), /There is no GPU 99/],
      [() => new Device(-1), /not a GPU's number/],
      [() => gpu.alloc("float8", 1), /Unknown element type/],
      [() => gpu.alloc("int8", 1.5), /whole number/],
      [() => x.write(new Float32Array(9)), /length 9, but it must have 8/],
      [() => x.write(new Int32Array(8)), /belongs in a Float32Array/],
      [() => x.read([]), /typed array/],
      [() => x.subarray(0.5), /whole numbers/],
      [() => x.subarray(0, 4).copyTo(x.subarray(2, 6)), /overlap/],
      [() => x.copyTo(new Float32Array(8)), /use write or read/],
      [() => gpu.compile(source, "k", ["float32*", "int64"]), /(take \[8, 4\] bytes, but|differ:) \[8, 8\]/],
      [() => gpu.compile("nonsense", "k", []), /compiler's log/],
      [() => kernel.launch(one, x), /takes 2 arguments/],
      [() => kernel.launch(one, gpu.alloc("int32", 1), 1), /array of float32/],
      [() => kernel.launch(one, x, 2 ** 31), /fits int32/],
      [() => kernel.launch({ grid: 1.5, block: 1 }, x, 1), /grid takes whole numbers/],
      [() => kernel.launch({ grid: 1, block: 2000 }, x, 1), /1,024 threads/],
      [() => kernel.launch({ ...one, stream: other.stream }, x, 1), /another Device/],
    ]) {
      assertFails(action, "usage", message);
    }
    assertFails(
      () => gpu.alloc("float64", 2 ** 40),
      "unavailable",
      /out of memory.*Asked for 8 TiB; GPU 0 has .* free/,
    );
    kernel.launch(one, x, 3);
    expect(x.read()[0]).toBe(3);

    const view = x.subarray(1);
    x.close();
    x.close();
    assertFails(() => view.read(), "usage", /after it was closed/);
    assertFails(() => kernel.launch(one, x, 1), "usage", /after it was closed/);
    const y = gpu.alloc("float32", 1);
    gpu.close();
    gpu.close();
    for (const action of [
      () => y.read(),
      () => gpu.alloc("int8", 1),
      () => gpu.stream,
      () => kernel.launch(one, y, 1),
    ]) {
      assertFails(action, "usage", /closed/);
    }
  });

  test("handles an array past 4 GiB in parts", () => {
    using gpu = new Device(0);
    const x = gpu.alloc("uint8", 5 * 2 ** 30);
    assertFails(() => x.read(), "usage", /ends at 4 GiB/);
    x.subarray(-2).write(Uint8Array.of(1, 2));
    expect([...x.subarray(-3).read(), ...x.subarray(2 ** 30 - 2, 2 ** 30).read()]).toEqual([0, 1, 2, 0, 0]);
  });

  test("gives all its memory back when closed, alone on the GPU", () => {
    using observer = new Device(0);
    const before = observer.memory().free;
    for (let i = 0; i < 20; i++) {
      using gpu = new Device(0);
      gpu.alloc("uint8", 2 ** 28);
    }
    expect(before - observer.memory().free).toBeLessThan(2 ** 28);
  });

  test("reports a kernel's fault once, and still closes", async () => {
    await passAlone(async () => {
      using gpu = new Device(0);
      const x = gpu.alloc("int32", 1);
      gpu.compile("__global__ void k(int* x) { *x = 1; }", "k", ["int32*"]).launch({ grid: 1, block: 1 }, null);
      assertFails(() => x.read(), "native", /illegal memory access.*(compute-sanitizer|rocgdb)/);
    });
  });
});

needs("two-gpus", "two GPUs", () => {
  test("copy to each other, and share memory with kernels once peer access is on", () => {
    using a = new Device(0);
    using b = new Device(1);
    const [x, y] = [a.alloc("int32", 4), b.alloc("int32", 4)];
    if (a.canAccessPeer(b)) a.enablePeerAccess(b);
    slowFill(a.canAccessPeer(b) ? a : b)(y, 5, 10);
    x.copyFrom(y);
    expect([...x.read()]).toEqual([5, 5, 5, 5]);
  });
});
