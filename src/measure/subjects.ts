import type { Communicator } from "../comm/communicator";
import type { DeviceGroup } from "../comm/device-group";
import { newArray } from "../core/size";
import { bytesOf, PERIOD, POISON } from "./data";
import type { Subject } from "./sweep";

/** Host arrays on this rank of a job: ordinary ones, or with `shared`, ones from `comm.alloc`. */
export function hostSubject(comm: Communicator, shared = false): Subject {
  const overRanks = (value: number, op: "sum" | "max"): number => {
    const x = Float64Array.of(value);
    comm.allReduce(x, { op });
    return x[0]!;
  };
  return {
    size: comm.size,
    prepare({ pattern, dtype, count, op, root }, inPlace) {
      const x = shared ? comm.alloc(dtype, count) : newArray(dtype, count);
      const out = inPlace ? x : shared ? comm.alloc(dtype, count) : newArray(dtype, count);
      const [reducing, rooted] = [
        { op, out, dtype },
        { root, out, dtype },
      ] as const;
      return {
        reset(data) {
          bytesOf(out).fill(POISON);
          data.fill(x, comm.rank);
        },
        time(iterations) {
          comm.barrier();
          const start = Bun.nanoseconds();
          if (pattern === "broadcast") for (let i = 0; i < iterations; i++) comm.broadcast(x, rooted);
          else for (let i = 0; i < iterations; i++) comm.allReduce(x, reducing);
          return overRanks((Bun.nanoseconds() - start) / 1e3 / iterations, "max");
        },
        countWrong: (data) => overRanks(data.countWrong(out), "sum"),
        [Symbol.dispose]() {},
      };
    },
  };
}

/** The host handles this many elements of a GPU array at a time. */
const PART = 2048 * PERIOD;

/** GPU arrays on every member of a group. */
export function groupSubject(gpus: DeviceGroup): Subject {
  return {
    size: gpus.size,
    prepare({ pattern, dtype, count, op, root }, inPlace) {
      using arrays = new DisposableStack();
      const xs = gpus.devices.map((device) => arrays.use(device.alloc(dtype, count)));
      const out = inPlace ? xs : gpus.devices.map((device) => arrays.use(device.alloc(dtype, count)));
      const [reducing, rooted] = [
        { op, out },
        { root, out },
      ] as const;
      const host = newArray(dtype, Math.min(count, PART));
      const starts = Array.from({ length: Math.ceil(count / PART) }, (_, i) => i * PART);
      const owned = arrays.move();
      return {
        reset(data) {
          for (const [rank, x] of xs.entries()) {
            out[rank]!.fillBytes(POISON);
            data.fill(host, rank);
            for (const start of starts) x.subarray(start, start + PART).write(host.subarray(0, count - start));
          }
        },
        time(iterations) {
          gpus.synchronize();
          const start = Bun.nanoseconds();
          if (pattern === "broadcast") for (let i = 0; i < iterations; i++) gpus.broadcast(xs, rooted);
          else for (let i = 0; i < iterations; i++) gpus.allReduce(xs, reducing);
          gpus.synchronize();
          return (Bun.nanoseconds() - start) / 1e3 / iterations;
        },
        countWrong(data) {
          let wrong = 0;
          for (const result of out) {
            for (const start of starts) {
              wrong += data.countWrong(result.subarray(start, start + PART).read(host.subarray(0, count - start)));
            }
          }
          return wrong;
        },
        [Symbol.dispose]: () => owned.dispose(),
      };
    },
  };
}
