// Data-parallel training with a tensor library. Each rank takes the gradient on its own rows, and bunccl adds them up.
//
//   bun add @jax-js/jax
//   bunx bunccl run -n 4 examples/jax.ts
//
// Every rank prints its weights. They are those of a single process, except for the rounding of the sums.
import { jit, numpy as np, random, valueAndGrad } from "@jax-js/jax";
import { init } from "bunccl";

const [ROWS, INPUTS, HIDDEN] = [120, 4, 8];
const [STEPS, RATE] = [150, 0.1];

using comm = await init();

type Weights = [hidden: np.Array, bias: np.Array, output: np.Array];

/** These rows' share of the mean squared error. Shares add up to the mean, however unevenly the rows are dealt. */
function lossOf([hidden, bias, output]: Weights, x: np.Array, y: np.Array): np.Array {
  const predicted = np.dot(np.tanh(np.dot(x, hidden).add(bias)), output);
  return np.square(predicted.sub(y)).sum().div(ROWS);
}
const lossAndGradient = jit((weights: Weights, x: np.Array, y: np.Array) => valueAndGrad(lossOf)(weights, x, y));

const rows = [comm.rank, comm.rank + 1].map((rank) => Math.floor((rank * ROWS) / comm.size)) as [number, number];
const x = random.normal(random.key(0), [ROWS, INPUTS]).slice(rows);
const y = np.sin(np.dot(x.ref, np.array([0.8, -0.5, 0.3, 0.1])));

// All ranks start from the same weights, because they use the same keys.
let weights = [[INPUTS, HIDDEN], [HIDDEN], [HIDDEN]].map((shape, i) =>
  random.normal(random.key(1 + i), shape).mul(0.5),
) as Weights;

const losses: number[] = [];
for (let step = 0; step < STEPS; step++) {
  // jax-js frees an array that is passed on, unless it is passed as `.ref`.
  const [share, gradient] = lossAndGradient(weights.map((weight) => weight.ref) as Weights, x.ref, y.ref);
  const loss = share.dataSync() as Float32Array<ArrayBuffer>;
  const gradients = gradient.map((leaf) => leaf.dataSync() as Float32Array<ArrayBuffer>);

  comm.allReduce({ loss, gradients });

  losses.push(loss[0]!);
  weights = weights.map((weight, i) => weight.sub(np.array(gradients[i]!).reshape(weight.shape).mul(RATE))) as Weights;
}

const trained = weights.flatMap((weight) => [...weight.dataSync()]);
console.log(JSON.stringify({ rank: comm.rank, initialLoss: losses[0], loss: losses.at(-1), weights: trained }));
