// Takes 16-bit elements to 32 bits and back, around a library that lacks the type or would round at every hop.
#include "elements.cuh"

namespace bunccl {

template <class T, class Wide> __global__ void to_wide(Wide* to, const T* from, uint64 count, uint64) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) to[i] = widen(from[i]);
}

template <class T, class Wide, class Op> __global__ void from_wide(T* to, const Wide* from, uint64 count, uint64 ranks) {
  const uint64 i = uint64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) narrow(Op::template finish<T>(from[i], int(ranks)), to[i]);
}

}  // namespace bunccl
