// Trains a small neural network. Each rank takes a share of every batch, and the ranks add up their gradients.
//
//   bunx bunccl run -n 4 examples/data-parallel.ts [--gpu] [--sparse 0.01] [--width 2048 --steps 5] [--blocking]
//
// The batch is the same for any number of ranks, so the loss is too, up to rounding. `--sparse` trains a second time,
// sending only that fraction of each gradient. With wide layers, `--blocking` shows what asynchronous calls save.
// The last line of output is JSON.
import { parseArgs } from "node:util";
import { type DeviceArray, init } from "bunccl";
import { gpuBackend } from "./data-parallel/gpu";
import { type Backend, hostBackend, type Layer } from "./data-parallel/host";

type Floats = Float32Array | DeviceArray<"float32">;

const { values: flags } = parseArgs({
  options: {
    gpu: { type: "boolean" },
    sparse: { type: "string" },
    width: { type: "string", default: "64" },
    steps: { type: "string", default: "120" },
    blocking: { type: "boolean" },
  },
});

const [INPUTS, OUTPUTS, WIDTH] = [16, 4, Number(flags.width)];
const WIDTHS = [INPUTS, WIDTH, WIDTH, OUTPUTS];
const BATCH = 64;
const BATCHES = 50;
const STEPS = Number(flags.steps);
const RATE = 0.1 * Math.min(1, 64 / WIDTH);
const MOMENTUM = 0.9;

using comm = await init();
const backend: Backend<Floats> = flags.gpu ? await gpuBackend(comm.gpu) : hostBackend;
const stream = flags.gpu ? comm.gpu.createStream() : undefined;

// This rank's rows of each batch. The shares need not be equal.
const firstRow = Math.floor((BATCH * comm.rank) / comm.size);
const rows = Math.floor((BATCH * (comm.rank + 1)) / comm.size) - firstRow;

/** Numbers between -scale and scale that depend on the seed alone. */
function noise(seed: string, length: number, scale = 1): Float32Array {
  return Float32Array.from({ length }, (_, i) => scale * (Bun.hash.xxHash32(`${seed} ${i}`) / 2 ** 31 - 1));
}

/** This rank's share of a batch. What the network must learn is that each target is a wave across the inputs. */
function makeBatch(name: string) {
  const x = noise(name, BATCH * INPUTS).subarray(firstRow * INPUTS, (firstRow + rows) * INPUTS);
  const waves = noise("waves", OUTPUTS * INPUTS, 0.7);
  const targets = Float32Array.from({ length: rows * OUTPUTS }, (_, at) => {
    const [row, output] = [Math.floor(at / OUTPUTS), at % OUTPUTS];
    let phase = 0;
    for (let i = 0; i < INPUTS; i++) phase += x[row * INPUTS + i]! * waves[output * INPUTS + i]!;
    return 0.7 * Math.sin(phase);
  });
  return { x: backend.upload(x), targets: backend.upload(targets) };
}

const batches = Array.from({ length: BATCHES }, (_, i) => makeBatch(`batch ${i}`));
const unseen = makeBatch("unseen");

/** Every rank draws other weights, and then takes rank 0's. */
function makeNetwork(): Layer<Floats>[] {
  const zeros = (length: number) => backend.upload(new Float32Array(length));
  return WIDTHS.slice(1).map((outputs, depth) => {
    const inputs = WIDTHS[depth]!;
    const length = outputs * (inputs + 1);
    const weights = backend.upload(noise(`rank ${comm.rank}, layer ${depth}`, length, Math.sqrt(3 / inputs)));
    comm.broadcast(weights, { root: 0 });
    const [gradient, velocity, y, delta] = [zeros(length), zeros(length), zeros(rows * outputs), zeros(rows * outputs)];
    return { rows, inputs, outputs, weights, gradient, velocity, y, delta };
  });
}

function forward(layers: Layer<Floats>[], x: Floats): void {
  for (const [depth, layer] of layers.entries()) backend.forward(layer, layers[depth - 1]?.y ?? x);
}

/** The squared error for each row of a whole batch that training never sees. */
function measureLoss(layers: Layer<Floats>[]): number {
  forward(layers, unseen.x);
  const [y, targets] = [backend.download(layers.at(-1)!.y), backend.download(unseen.targets)];
  const total = Float64Array.of(y.reduce((sum, value, i) => sum + (value - targets[i]!) ** 2, 0));
  comm.allReduce(total);
  return total[0]! / BATCH;
}

/** Gradient descent with momentum. With a density, the gradients travel sparsely. */
async function train(density?: number) {
  const layers = makeNetwork();
  const initialLoss = measureLoss(layers);

  // A sparse all-reduce keeps what it has not sent yet, so each gradient has its own. It also applies the momentum.
  using owned = new DisposableStack();
  const sparse = density === undefined ? [] : layers.map(() => owned.use(comm.sparse({ density, momentum: MOMENTUM })));
  const momentum = density === undefined ? MOMENTUM : 0;

  const waits = new Float64Array(STEPS);
  for (let step = 0; step < STEPS; step++) {
    const { x, targets } = batches[step % BATCHES]!;
    forward(layers, x);
    backend.compare(layers.at(-1)!, targets, 1 / BATCH);

    // Each layer's gradient sets off as soon as it is known, and nothing waits for it until all layers are done.
    // On the host, a long call goes on in another thread meanwhile.
    const sums: Promise<void>[] = [];
    let inCalls = 0;
    for (let depth = layers.length - 1; depth >= 0; depth--) {
      const [layer, below] = [layers[depth]!, layers[depth - 1]];
      backend.differentiate(layer, below?.y ?? x);
      const reducer = sparse[depth] ?? comm;
      const start = performance.now();
      // Uses of a GPU array keep their order across streams, so the update waits for the sum, and the host does not.
      if (stream) reducer.allReduce(layer.gradient, { stream });
      else if (flags.blocking) reducer.allReduce(layer.gradient);
      else sums.push(reducer.async.allReduce(layer.gradient));
      inCalls += performance.now() - start;
      if (below) backend.propagate(layer, below);
    }
    const start = performance.now();
    await Promise.all(sums);
    waits[step] = inCalls + performance.now() - start;
    for (const layer of layers) backend.update(layer, RATE, momentum);
  }

  // The least that a dense all-reduce of n ranks can send from each is 2(n - 1)/n times the array.
  const denseBytes = (array: Floats) => Math.round((STEPS * array.byteLength * 2 * (comm.size - 1)) / comm.size);
  const bytesSent = layers.reduce((sum, layer, i) => sum + (sparse[i]?.bytesSent ?? denseBytes(layer.gradient)), 0);
  const loss = measureLoss(layers);
  // All but the slowest rank of a step also wait for that one's arithmetic.
  comm.allReduce(waits, { op: "min" });
  const waited = waits.sort()[STEPS >> 1]!;
  if (comm.rank === 0) {
    const name = density === undefined ? "dense" : `sparse at ${density}`;
    console.log(`${name}: loss ${initialLoss.toFixed(4)} → ${loss.toFixed(4)}, ${bytesSent} bytes sent by each rank`);
    console.log(`${name}: a step waits ${waited.toFixed(2)} ms for its sums`);
  }
  return { initialLoss, loss, bytesSent };
}

const report: Record<string, unknown> = { ranks: comm.size, steps: STEPS, ...(await train()) };
if (flags.sparse !== undefined) {
  const density = Number(flags.sparse);
  const { loss, bytesSent } = await train(density);
  report.sparse = { density, loss, bytesSent };
}
if (comm.rank === 0) console.log(JSON.stringify(report));
