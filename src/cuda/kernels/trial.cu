// Makes up a collective's inputs and checks its outputs, so that a stress test needs no trip to the host.
#include "elements.cuh"

namespace bunccl {

// A call of `count` float32 a block, as in core/call.ts. A reduction is a sum.
struct Trial {
  uint64 round, rank, size, count, root;
  uint64 reduces, scatters, gathers;
};

// It differs with each of the three, and is small enough that every sum is exact.
__device__ inline float element(uint32 rank, uint32 round, uint32 position) {
  const uint32 mixed = (position * 64 + rank) * 0x9e3779b1 + round * 0x85ebca6b;
  return float((mixed ^ mixed >> 15) * 0xc2b2ae35 >> 20);
}

// With `wrong`, the data is an output, and that word is set if it is not right. Without, it is an input to fill.
template <int THREADS> __global__ void trial(const Trial call, float* data, uint64 length, uint32* wrong) {
  for (uint32 i = blockIdx.x * THREADS + threadIdx.x; i < length; i += gridDim.x * THREADS) {
    if (!wrong) {
      data[i] = element(call.rank, call.round, i);
      continue;
    }
    const uint32 count = call.count, position = (call.scatters ? call.rank * count : 0) + i % count;
    float expected = call.reduces ? 0 : element(call.gathers ? i / count : call.root, call.round, position);
    for (uint32 r = 0; call.reduces && r < call.size; r++) expected += element(r, call.round, position);
    if (data[i] != expected) *wrong = 1;
  }
}

}  // namespace bunccl
