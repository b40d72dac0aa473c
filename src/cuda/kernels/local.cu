// Work within one GPU, around a library that moves the data. Each takes two addresses, a count and the number of ranks.
#include "elements.cuh"

namespace bunccl {

// These take 16-bit elements to 32 bits and back, for a library that lacks the type or would round at every hop.
template <class T, class Wide> __global__ void to_wide(Wide* to, const T* from, uint64 count, uint64) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) to[i] = widen(from[i]);
}

template <class T, class Wide, class Op> __global__ void from_wide(T* to, const Wide* from, uint64 count, uint64 ranks) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) narrow(Op::template finish<T>(from[i], int(ranks)), to[i]);
}

// Combines an input for each rank, in order. Each starts at the first 16-byte boundary after the one before.
template <class T, class Op> __global__ void fold(T* to, const T* from, uint64 count, uint64 ranks) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const uint64 stride = (count * sizeof(T) + 15) / 16 * 16 / sizeof(T);
  auto total = widen(from[i]);
  for (uint64 r = 1; r < ranks; r++) total = Op::combine(total, widen(from[r * stride + i]));
  narrow(Op::template finish<T>(total, int(ranks)), to[i]);
}

// Brings a flag from host memory, which takes a microsecond for each reader, to where a whole grid can look at it.
template <class T> __global__ void fetch_flag(T* to, const T* from, uint64, uint64) {
  if (threadIdx.x == 0) *to = load_relaxed(from);
}

}  // namespace bunccl
