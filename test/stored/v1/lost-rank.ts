// The ranks add up the numbers below 10,000, a hundred in each step. The last rank is killed halfway, and the others
// share its work and finish.
//
//   bunx bunccl run -n 4 --keep-going examples/lost-rank.ts
import { BuncclError, init } from "bunccl";

const STEPS = 100;

let comm = await init();
const isDoomed = comm.rank > 0 && comm.rank === comm.size - 1;

/** The sum of each step that has finished. */
const sums: number[] = [];

for (let isInStep = true; sums.length < STEPS; ) {
  try {
    // Some ranks may have finished the call that failed, so all go back to the last step that all have finished.
    if (!isInStep) sums.length = Math.min(...comm.allGatherValues(sums.length));
    isInStep = true;

    const step = sums.length;
    if (isDoomed && step === STEPS / 2) process.kill(process.pid, "SIGKILL");

    // Shares follow from the present rank and size, so they cover the step after a loss too.
    const sum = new Float64Array(1);
    for (let i = comm.rank; i < 100; i += comm.size) sum[0]! += 100 * step + i;
    comm.allReduce(sum);
    sums.push(sum[0]!);
  } catch (error) {
    if (!(error instanceof BuncclError && error.code === "peer-lost")) throw error;
    using failed = comm;
    comm = failed.shrink();
    isInStep = false;
    if (comm.rank === 0) console.log(`lost rank ${error.ranks.join(", ")}`);
  }
}

if (comm.rank === 0) console.log(`${comm.size} ranks finished with the total ${sums.reduce((a, b) => a + b)}`);
comm.close();
