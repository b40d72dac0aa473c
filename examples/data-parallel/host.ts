// The network's arithmetic, and how the CPU does it. Nothing here knows about other ranks.

/** A fully connected layer, with this rank's `rows` of a batch passing through it. Matrices are stored row by row. */
export interface Layer<A> {
  readonly rows: number;
  readonly inputs: number;
  readonly outputs: number;
  /** `outputs` × (`inputs` + 1), as are `gradient` and `velocity`. The last column holds the biases. */
  readonly weights: A;
  readonly gradient: A;
  readonly velocity: A;
  /** `rows` × `outputs`: what the layer gives. */
  readonly y: A;
  /** `rows` × `outputs`: the loss's derivative by the sums from which `y` came. */
  readonly delta: A;
}

/** Computes on float32 arrays of the kind `A`. */
export interface Backend<A> {
  upload(values: Float32Array): A;
  download(array: A): Float32Array;
  /** Sets the layer's `y` from its input. */
  forward(layer: Layer<A>, x: A): void;
  /** Sets the top layer's `delta`, for a loss of `scale` times half the squared error. */
  compare(layer: Layer<A>, targets: A, scale: number): void;
  /** Sets the layer's `gradient` from its `delta` and its input. */
  differentiate(layer: Layer<A>, x: A): void;
  /** Sets the `delta` of the layer below. */
  propagate(layer: Layer<A>, below: Layer<A>): void;
  /** Moves the layer's `weights` against its `gradient`. */
  update(layer: Layer<A>, rate: number, momentum: number): void;
}

const softsign = (sum: number) => sum / (1 + Math.abs(sum));
/** Softsign's derivative where its value is `y`. */
const slope = (y: number) => (1 - Math.abs(y)) ** 2;

export const hostBackend: Backend<Float32Array> = {
  upload: (values) => values,
  download: (array) => array,

  forward({ rows, inputs, outputs, weights, y }, x) {
    for (let row = 0; row < rows; row++) {
      for (let o = 0; o < outputs; o++) {
        let sum = weights[o * (inputs + 1) + inputs]!;
        for (let i = 0; i < inputs; i++) sum += weights[o * (inputs + 1) + i]! * x[row * inputs + i]!;
        y[row * outputs + o] = softsign(sum);
      }
    }
  },

  compare({ y, delta }, targets, scale) {
    for (let at = 0; at < y.length; at++) delta[at] = scale * (y[at]! - targets[at]!) * slope(y[at]!);
  },

  differentiate({ rows, inputs, outputs, delta, gradient }, x) {
    for (let o = 0; o < outputs; o++) {
      for (let i = 0; i <= inputs; i++) {
        let sum = 0;
        for (let row = 0; row < rows; row++) sum += delta[row * outputs + o]! * (i < inputs ? x[row * inputs + i]! : 1);
        gradient[o * (inputs + 1) + i] = sum;
      }
    }
  },

  propagate({ rows, inputs, outputs, weights, delta }, below) {
    for (let row = 0; row < rows; row++) {
      for (let i = 0; i < inputs; i++) {
        let sum = 0;
        for (let o = 0; o < outputs; o++) sum += delta[row * outputs + o]! * weights[o * (inputs + 1) + i]!;
        below.delta[row * inputs + i] = sum * slope(below.y[row * inputs + i]!);
      }
    }
  },

  update({ weights, gradient, velocity }, rate, momentum) {
    for (let at = 0; at < weights.length; at++) {
      velocity[at] = momentum * velocity[at]! + gradient[at]!;
      weights[at]! -= rate * velocity[at]!;
    }
  },
};
