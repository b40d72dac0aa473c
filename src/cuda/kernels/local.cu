// Work within one GPU, around a library that moves the data. Each takes two addresses, a count and the number of ranks.
#include "elements.cuh"

namespace bunccl {

// These take 16-bit elements to 32 bits and back, for a library that lacks the type or would round at every hop.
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

// Combines an input for each rank, in order. Each starts at the first 16-byte boundary after the one before.
template <class T, class Op> __global__ void fold(T* to, const T* from, uint64 count, uint64 ranks) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint64 stride = (count * sizeof(T) + 15) / 16 * 16 / sizeof(T);
  Total<T, Op> total;
  total.start(widen(from[i]));
  for (uint64 r = 1; r < ranks; r++) total.add(widen(from[r * stride + i]));
  total.finish(to[i], int(ranks));
}

// Brings a flag from host memory, which takes a microsecond for each reader, to where a whole grid can look at it.
template <class T> __global__ void fetch_flag(T* to, const T* from, uint64, uint64) {
  if (threadIdx.x == 0) *to = load_relaxed(from);
}

}  // namespace bunccl
