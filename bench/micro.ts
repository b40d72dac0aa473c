// Single-process microbenchmarks: the host kernels in cache, and what a call costs before any data moves.
import { init } from "bunccl";
import { bench, group, run, summary } from "mitata";
import { stableAddressOf } from "../ffi/struct";
import { elementType } from "../src/core/element";
import { operatorId } from "../src/core/operator";
import { KiB } from "../src/core/size";
import { instructionSets, kernelsFor } from "../src/host/kernels";

const BYTES = 64 * KiB;

export async function micro(): Promise<void> {
  const buffers = [1, 2, 3].map((value) => new Float32Array(BYTES / 4).fill(value));
  const table = Float64Array.from(buffers, stableAddressOf);

  for (const dtype of ["float32", "bfloat16"] as const) {
    group(`sum two arrays of 64 KiB, ${dtype}`, () => {
      summary(() => {
        for (const name of instructionSets()) {
          const reduce = kernelsFor(name).reducer(elementType(dtype), operatorId("sum"));
          bench(name, () => reduce(table, 2, 1, buffers[0]!.byteLength));
        }
      });
    });
  }

  using comm = await init();
  const x = new Float32Array(2);
  group("checking a call, on one rank", () => {
    bench("allReduce(x)", () => comm.allReduce(x));
    bench("allReduce(x, { op })", () => comm.allReduce(x, { op: "max" }));
  });
  await run({ throw: true });
}
