import { fn, Library } from "../../ffi";
import { assertGuardsIntact, GUARD, POISON } from "./reference";

const dtypeOf = (array) => array.constructor.name.replace(/^Big|Array$/g, "").toLowerCase();

/** A new GPU array with the elements of a host array. */
export const upload = (device, array, dtype = dtypeOf(array)) => device.alloc(dtype, array.length).write(array);

/** The same for each member of a DeviceGroup. */
export const uploadEach = (group, arrays, dtype?) =>
  group.devices.map((device, rank) => upload(device, arrays[rank], dtype));

/** A GPU array between poisoned guards, `skew` elements off alignment. */
export function guardedArray(device, dtype, length, skew) {
  const whole = device.alloc(dtype, length + 2 * GUARD + skew).fillBytes(POISON);
  return {
    view: whole.subarray(GUARD + skew, GUARD + skew + length),
    /** Checks the guards, frees the array, and returns the elements. */
    collect() {
      const host = whole.read();
      whole.close();
      assertGuardsIntact(host, length, skew);
      return host.subarray(GUARD + skew, GUARD + skew + length);
    },
  };
}

/** A kernel that idles for some milliseconds, and then fills an array. */
export function slowFill(device) {
  const source = `
    #include "ptx.cuh"
    __global__ void slow_fill(int* x, int count, int value, int milliseconds) {
      for (auto start = bunccl::now_ns(); threadIdx.x == 0 && bunccl::now_ns() - start < milliseconds * 1000000ULL;) {}
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = value;
    }`;
  // The double has a header of its own by this name.
  const headers = {
    "ptx.cuh": `namespace bunccl {
      __device__ inline unsigned long long now_ns() {
      #ifdef __AMDGCN__
        return wall_clock64() * 10; // It ticks at 100 MHz.
      #else
        unsigned long long time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
      #endif
      }
    }`,
  };
  const kernel = device.compile(source, "slow_fill", ["int32*", "int32", "int32", "int32"], { headers });
  return (x, value, milliseconds, stream) =>
    kernel.launch({ grid: 1, block: 256, stream }, x, x.length, value, milliseconds);
}

/** A kernel that adds a number to every element. */
export function adder(device) {
  const source =
    "__global__ void add(int* x, int count, int value) { for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] += value; }";
  const kernel = device.compile(source, "add", ["int32*", "int32", "int32"]);
  return (x, value, stream) => kernel.launch({ grid: 1, block: 64, stream }, x, x.length, value);
}

/** From now on, this thread's calls over ipc take one kind of kernel wherever that can work. */
export function useOnly(variant) {
  const { linked, shared, parted } = require("../../src/cuda/kernels/push").PUSH_LIMITS;
  const most = variant === "direct" ? -1 : 2 ** 30;
  for (const limits of [linked, shared])
    Object.assign(limits, { oneShot: most, twoShot: most, unsliced: variant === "two shots" ? 0 : 2 ** 30 });
  parted.oneShot = most;
}

/** On the double, a mask of the GPUs that this process has used. */
export function touchedGpus() {
  const functions = { doubleTouchedGpus: fn("int") };
  return new Library({
    name: "the double",
    places: { override: "BUNCCL_LIBCUDART" },
    functions,
  }).raw.doubleTouchedGpus();
}
