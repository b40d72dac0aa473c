// Transfers between threads that share a GPU. A leg waits for a count, copies, and raises another count.
#include "peers.cuh"

namespace bunccl {

struct Leg {
  // Either count may be null. `finished` counts this leg's blocks, and is back at 0 when all have.
  const uint32* awaited;
  uint32 *raised, *finished;
  uint32 least, value;
  // Both are aligned to 16 bytes.
  char* to;
  const char* from;
  uint32 bytes, blocks;
};

// What a leg waits for has been enqueued, so it needs no deadline. It ends early if the job has failed.
__device__ inline bool await(const Leg& leg, const Status* status) {
  for (uint32 spins = 1; int32(load_relaxed(leg.awaited) - leg.least) < 0; between_polls()) {
    if (spins++ % 256 == 0 && load_relaxed(&status->abort)) return false;
  }
  return __threadfence(), true;
}

// The second leg has the blocks after those of the first, if there are any.
template <int UNROLL> __global__ void transfer(const Status* status, const Leg first, const Leg second) {
  using Vector = Pack<uint32, 4>;
  const Leg leg = blockIdx.x < first.blocks ? first : second;
  const uint32 blocks = leg.blocks, block = blockIdx.x < first.blocks ? blockIdx.x : blockIdx.x - first.blocks;
  follow_earlier_kernel();
  admit_next_kernel();
  if (!__syncthreads_and(threadIdx.x > 0 || !leg.awaited || await(leg, status))) return;

  const uint32 thread = block * blockDim.x + threadIdx.x, threads = blocks * blockDim.x, vectors = leg.bytes / 16;
  for (uint32 base = thread; base < vectors; base += UNROLL * threads) {
    Vector x[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) x[u] = reinterpret_cast<const Vector*>(leg.from)[base + u * threads < vectors ? base + u * threads : base];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      if (base + u * threads < vectors) reinterpret_cast<Vector*>(leg.to)[base + u * threads] = x[u];
    }
  }
  if (thread < leg.bytes % 16) leg.to[16 * vectors + thread] = leg.from[16 * vectors + thread];

  __syncthreads();
  if (threadIdx.x > 0 || !leg.raised) return;
  __threadfence();
  if (blocks > 1 && atomicInc(leg.finished, blocks - 1) < blocks - 1) return;
  if (blocks > 1) __threadfence();
  store_relaxed(leg.raised, leg.value);
}

}  // namespace bunccl
