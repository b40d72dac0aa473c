// Work within one GPU, around a library that moves the data. Each starts with two addresses, a count and the number of ranks.
#include "elements.cuh"

namespace bunccl {

// These take narrow elements to 32 bits and back, for a library that lacks the type or would round at every hop.
// An average's terms travel scaled, which is exact: a float32 has 16 more bits below the least bfloat16.
template <class T, class Wide, class Op> __global__ void to_wide(Wide* to, const T* from, uint64 count, uint64) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  if constexpr (Total<T, Op>::KEEPS_SPARE) to[i] = times(widen(from[i]), OVERFLOW_SCALE);
  else to[i] = widen(from[i]);
}

template <class T, class Wide, class Op> __global__ void from_wide(T* to, const Wide* from, uint64 count, uint64 ranks) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  Total<T, Op> total;
  total.start(from[i]);
  total.finish(to[i], int(ranks), total.KEEPS_SPARE ? OVERFLOW_SCALE : 1);
}

template <class T> constexpr int LANES = 16 / sizeof(T);
template <class T> using Vector = Pack<T, LANES<T>>;

// These move 16 bytes at once where that many are `left` and aligned, and otherwise go element by element.
template <class T> __device__ Vector<T> load_vector(const T* from, uint64 left) {
  if (left >= LANES<T> && uint64(from) % 16 == 0) return *reinterpret_cast<const Vector<T>*>(from);
  Vector<T> x;
#pragma unroll
  for (int i = 0; i < LANES<T>; i++) x.lanes[i] = from[i < left ? i : 0];
  return x;
}

template <class T> __device__ void store_vector(T* to, uint64 left, const Vector<T>& x) {
  if (left >= LANES<T> && uint64(to) % 16 == 0) return void(*reinterpret_cast<Vector<T>*>(to) = x);
#pragma unroll
  for (int i = 0; i < LANES<T>; i++) {
    if (i < left) to[i] = x.lanes[i];
  }
}

// Combines an input for each rank, in order, 16 bytes to a thread. Each starts at the first 16-byte boundary after the
// one before, but that of `rank` is read from `own`, which may be `to`.
template <class T, class Op>
__global__ void fold(T* to, const T* from, uint64 count, uint64 ranks, uint64 rank, const T* own) {
  constexpr int N = LANES<T>;
  const uint64 at = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  if (at >= count) return;
  const uint64 stride = (count + N - 1) / N * N;
  const auto load = [&](uint64 r) { return load_vector((r == rank ? own : from + r * stride) + at, count - at); };
  Total<T, Op> totals[N];
  Vector<T> x = load(0);
#pragma unroll
  for (int i = 0; i < N; i++) totals[i].start(widen(x.lanes[i]));
  for (uint64 r = 1; r < ranks; r++) {
    x = load(r);
#pragma unroll
    for (int i = 0; i < N; i++) totals[i].add(widen(x.lanes[i]));
  }
#pragma unroll
  for (int i = 0; i < N; i++) totals[i].finish(x.lanes[i], int(ranks));
  store_vector(to + at, count - at, x);
}

// Inputs of `count` elements lie side by side. For each number of terms from `least` to `most`, it combines that many of
// the first, and puts the results side by side. No terms give the bits of `identity`, and one is copied bit for bit.
template <class T, class Op>
__global__ void scan(T* to, const T* from, uint64 count, uint64 least, uint64 most, uint64 identity) {
  constexpr int N = LANES<T>;
  const uint64 at = (uint64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  if (at >= count) return;
  const union { uint64 bits; T value; } none{identity};
  Total<T, Op> totals[N];
  Vector<T> x;
#pragma unroll
  for (int i = 0; i < N; i++) x.lanes[i] = none.value;
  for (uint64 terms = 0;; terms++) {
    if (terms >= least) store_vector(to + (terms - least) * count + at, count - at, x);
    if (terms == most) return;
    x = load_vector(from + terms * count + at, count - at);
#pragma unroll
    for (int i = 0; i < N; i++) {
      if (terms == 0) totals[i].start(widen(x.lanes[i]));
      else totals[i].add(widen(x.lanes[i])), totals[i].finish(x.lanes[i], int(terms + 1));
    }
  }
}

// Brings a flag from host memory, which takes a microsecond for each reader, to where a whole grid can look at it.
template <class T> __global__ void fetch_flag(T* to, const T* from, uint64, uint64) {
  if (threadIdx.x == 0) *to = load_relaxed(from);
}

}  // namespace bunccl
