// The buffers of one step, and what a script may do to them besides calls.
import { guardedArray } from "../support/gpu";
import { ARRAYS, bytesOf, GUARD } from "../support/reference";
import { guardedOnHost } from "../support/sweep";

const REFILL = 0x6b;
/** Room in a pool for a buffer's guards, skew and alignment. */
export const MARGIN_BYTES = 8 * (2 * GUARD + 16);

export class StepBuffers {
  /** Each has the `whole` array with its guards, and the `length` that calls see. */
  #made = [];

  /** Gives a function that makes a poisoned buffer between guards. With `alloc`, it cuts them from pools of these sizes. */
  allocator(comm, memory, poolBytes) {
    const newPool = (bytes) => ({ buffer: comm.alloc("uint8", bytes).buffer, used: 0 });
    const pools = memory === "alloc" && poolBytes.map(newPool);
    const newArray = (dtype, length, which) => {
      if (memory === "gpu") return comm.gpu.alloc(dtype, length);
      const bytes = length * ARRAYS[dtype].BYTES_PER_ELEMENT;
      if (!pools)
        return new ARRAYS[dtype](new ArrayBuffer(bytes, memory === "resizable" ? { maxByteLength: bytes } : {}));
      const pool = pools[which];
      const whole = new ARRAYS[dtype](pool.buffer, pool.used, length);
      pool.used += 8 * Math.ceil(bytes / 8);
      return whole;
    };
    return (dtype, length, skew, which = 0) => {
      const whole = newArray(dtype, length + 2 * GUARD + skew, which);
      this.#made.push({ whole, length });
      return memory === "gpu"
        ? guardedArray({ alloc: () => whole }, dtype, length, skew)
        : guardedOnHost(whole, length, skew);
    };
  }

  /** Takes one of the buffers away from its call. Memory that has only moved is still watched in its new buffer. */
  detach(how, choice) {
    const candidates = this.#made.filter(({ length }) => length > 0);
    const made = candidates[choice % candidates.length];
    if (!made) return;
    const { buffer } = made.whole;
    if (how === "close") made.whole.close();
    else if (how === "move") made.whole = new Uint8Array(buffer.transfer());
    else if (buffer.resizable) buffer.resize(0);
    else buffer.transfer(0);
    Bun.gc(true);
  }

  /** Overwrites every buffer that is left. Returns whether there is any. */
  refill() {
    this.#made = this.#made.filter(({ whole }) => !whole.closed && whole.length > 0);
    for (const { whole } of this.#made) {
      const onHost = ArrayBuffer.isView(whole) ? whole : new ARRAYS[whole.dtype](whole.length);
      bytesOf(onHost).fill(REFILL);
      if (onHost !== whole) whole.write(onHost);
    }
    return this.#made.length > 0;
  }

  /** How many bytes have changed since `refill`. */
  countChanged() {
    let changed = 0;
    for (const { whole } of this.#made) {
      const bytes = bytesOf(ArrayBuffer.isView(whole) ? whole : whole.read());
      if (!bytes.equals(Buffer.alloc(bytes.length, REFILL))) changed += bytes.filter((byte) => byte !== REFILL).length;
    }
    return changed;
  }
}
