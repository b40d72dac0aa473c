import { assertGuardsIntact, GUARD, POISON } from "./reference";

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
    __device__ long long now() { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; }
    __global__ void slow_fill(int* x, int count, int value, int milliseconds) {
      for (long long start = now(); now() - start < milliseconds * 1000000LL;) {}
      for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = value;
    }`;
  const kernel = device.compile(source, "slow_fill", ["int32*", "int32", "int32", "int32"]);
  return (x, value, milliseconds, stream) =>
    kernel.launch({ grid: 1, block: 256, stream }, x, x.length, value, milliseconds);
}
