// The mean and variance of numbers that are spread over the ranks. moments.test.ts shows how to test such code.
import type { Communicator } from "bunccl";

export interface Moments {
  readonly mean: number;
  readonly variance: number;
}

/** Every rank calls it, and gets the same result. Rank r looks only at `shards[r]`. */
export default function moments(comm: Communicator, shards: readonly (readonly number[])[]): Moments {
  const own = shards[comm.rank]!;
  if (!own.every(Number.isFinite)) throw new RangeError("A value is not finite.");
  const meanOf = (values: readonly number[]): number => {
    const totals = Float64Array.of(
      values.reduce((sum, value) => sum + value, 0),
      values.length,
    );
    comm.allReduce(totals);
    return totals[0]! / totals[1]!;
  };
  const mean = meanOf(own);
  return { mean, variance: meanOf(own.map((value) => (value - mean) ** 2)) };
}
