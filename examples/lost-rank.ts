// A training loop that loses a rank, takes a replacement, and ends with the same weights as if nothing had happened.
//
//   bunx bunccl run -n 4 --restarts 1 examples/lost-rank.ts [--undisturbed]
//
// It fits a line through 8 dimensions. Halfway, rank 1 is killed.
import { BuncclError, init } from "bunccl";

const [STEPS, ROWS, INPUTS] = [100, 64, 8];
const RATE = 0.5;

let comm = await init();
const isDoomed = comm.rank === 1 && !comm.isNewcomer && !process.argv.includes("--undisturbed");

/** The weights are fixed-point numbers, and so are the gradients. Their sums then do not depend on which rank has which rows. */
const ONE = 2 ** 20;
const state = { step: 0, size: comm.size, weights: new Int32Array(INPUTS) };

function gradientOf(step: number, weights: Int32Array): Int32Array {
  const gradient = new Int32Array(INPUTS);
  for (let row = comm.rank; row < ROWS; row += comm.size) {
    const x = Array.from({ length: INPUTS }, (_, i) => Bun.hash.xxHash32(`${step} ${row} ${i}`) / 2 ** 31 - 1);
    const error = x.reduce((sum, value, i) => sum + value * (weights[i]! / ONE - i), 0);
    for (const [i, value] of x.entries()) gradient[i]! += Math.round((ONE * error * value) / ROWS);
  }
  return gradient;
}

for (let isInStep = !comm.isNewcomer; state.step < STEPS; ) {
  try {
    if (comm.size < state.size) {
      const smaller = comm;
      comm = await smaller.grow({ ranks: state.size - comm.size });
      smaller.close();
    }
    // Some ranks may have finished the step that failed, and a newcomer has nothing, so all take the first rank's state.
    if (!isInStep) Object.assign(state, comm.broadcastValue(state));
    isInStep = true;

    if (isDoomed && state.step === STEPS / 2) process.kill(process.pid, "SIGKILL");
    const gradient = gradientOf(state.step, state.weights);
    comm.allReduce(gradient);
    state.weights = state.weights.map((weight, i) => weight - Math.round(RATE * gradient[i]!));
    state.step++;
  } catch (error) {
    if (!(error instanceof BuncclError && error.code === "peer-lost")) throw error;
    using failed = comm;
    comm = failed.shrink();
    isInStep = false;
    if (comm.rank === 0) console.log(`lost rank ${error.ranks.join(", ")}`);
  }
}

const weights = Array.from(state.weights, (weight) => weight / ONE);
if (comm.rank === comm.size - 1) console.log(`${comm.size} ranks finished with the weights ${weights.join(" ")}`);
comm.close();
