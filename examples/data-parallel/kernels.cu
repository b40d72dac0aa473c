// The arithmetic of host.ts. Each kernel has a thread for each of the `length` elements of its first array.

__device__ int element() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ float magnitude(float x) { return x < 0 ? -x : x; }
__device__ float softsign(float sum) { return sum / (1 + magnitude(sum)); }
__device__ float slope(float y) { return (1 - magnitude(y)) * (1 - magnitude(y)); }

__global__ void forward(int length, float* y, const float* x, const float* weights, int inputs, int outputs) {
  const int at = element(), row = at / outputs, o = at % outputs;
  if (at >= length) return;
  float sum = weights[o * (inputs + 1) + inputs];
  for (int i = 0; i < inputs; i++) sum += weights[o * (inputs + 1) + i] * x[row * inputs + i];
  y[at] = softsign(sum);
}

__global__ void compare(int length, float* delta, const float* y, const float* targets, float scale) {
  const int at = element();
  if (at < length) delta[at] = scale * (y[at] - targets[at]) * slope(y[at]);
}

__global__ void differentiate(int length, float* gradient, const float* delta, const float* x, int rows, int inputs,
                              int outputs) {
  const int at = element(), o = at / (inputs + 1), i = at % (inputs + 1);
  if (at >= length) return;
  float sum = 0;
  for (int row = 0; row < rows; row++) sum += delta[row * outputs + o] * (i < inputs ? x[row * inputs + i] : 1);
  gradient[at] = sum;
}

__global__ void propagate(int length, float* delta_below, const float* y_below, const float* delta,
                          const float* weights, int inputs, int outputs) {
  const int at = element(), row = at / inputs, i = at % inputs;
  if (at >= length) return;
  float sum = 0;
  for (int o = 0; o < outputs; o++) sum += delta[row * outputs + o] * weights[o * (inputs + 1) + i];
  delta_below[at] = sum * slope(y_below[at]);
}

__global__ void update(int length, float* weights, float* velocity, const float* gradient, float rate, float momentum) {
  const int at = element();
  if (at >= length) return;
  velocity[at] = momentum * velocity[at] + gradient[at];
  weights[at] -= rate * velocity[at];
}
