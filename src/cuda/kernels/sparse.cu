// The stages of a sparse all-reduce. Each element has a key of its own: its magnitude, and below that its position,
// turned over. The smallest key to send is found a digit at a time, with a launch for each, and the host never looks.
#include "elements.cuh"

namespace bunccl {

constexpr int THREADS = BUNCCL_THREADS;

// Between launches, `counts` and `blocks_done` are zero.
template <int BINS> struct Search {
  // The digits that are known, at the top. At the end, every key from here up is sent.
  uint64 threshold;
  // How many of the keys that start with those digits are to be sent, or 0 if all are.
  uint32 wanted;
  uint32 blocks_done;
  uint32 picked;
  uint32 counts[BINS];
};

struct Entry {
  uint32 position;
  float value;
};

enum Stage : uint64 { ACCUMULATE, COUNT, PICK, ADD, DIVIDE };

template <int BINS> struct Sparse {
  Stage stage;
  float* gradient;
  float* velocity;
  float* residual;
  Search<BINS>* search;
  Entry* entries;
  uint64 length;
  uint64 wanted;
  uint64 position_bits;
  uint64 known_bits;
  // The momentum, the scale of what is added, or the divisor.
  float factor;
};

__device__ inline uint64 key_of(float value, uint64 position, uint64 position_bits) {
  const uint64 turned = (1ull << position_bits) - 1 - position;
  return uint64(__float_as_uint(value) & 0x7fffffff) << 33 | turned << (33 - position_bits);
}

// Run by the last block to finish counting. It takes the next digit of the threshold from the counts, and clears them.
template <int DIGIT_BITS, int BINS> __device__ void take_digit(const Sparse<BINS>& s, uint32* counts) {
  constexpr int RUN = 32;
  __shared__ uint32 runs[BINS / RUN];
  Search<BINS>& search = *s.search;
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = atomicExch(&search.counts[bin], 0u);
  __syncthreads();
  if (threadIdx.x < BINS / RUN) {
    uint32 sum = 0;
    for (int i = 0; i < RUN; i++) sum += counts[threadIdx.x * RUN + (i + threadIdx.x) % RUN];
    runs[threadIdx.x] = sum;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;

  const bool is_first = s.stage == ACCUMULATE;
  uint32 wanted = is_first ? uint32(s.wanted) : search.wanted;
  int run = BINS / RUN - 1;
  while (run > 0 && runs[run] < wanted) wanted -= runs[run--];
  int digit = run * RUN + RUN - 1;
  while (digit > 0 && counts[digit] < wanted) wanted -= counts[digit--];
  search.threshold = (is_first ? 0 : search.threshold) | uint64(digit) << (64 - DIGIT_BITS) >> s.known_bits;
  search.wanted = counts[digit] == wanted ? 0 : wanted;
  search.blocks_done = search.picked = 0;
}

template <int DIGIT_BITS, int BINS> __device__ void count_digits(const Sparse<BINS>& s, uint64 first, uint64 stride) {
  __shared__ uint32 counts[BINS];
  const bool is_first = s.stage == ACCUMULATE;
  if (!is_first && s.search->wanted == 0) return;
  const uint64 known = is_first ? 0 : s.search->threshold;
  const uint64 mask = ~(~0ull >> s.known_bits);
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) counts[bin] = 0;
  __syncthreads();

  for (uint64 i = first; i < s.length; i += stride) {
    float residual = s.residual[i];
    if (is_first) {
      // Rounded twice, as on the host.
      const float velocity = __fmul_rn(s.factor, s.velocity[i]) + s.gradient[i];
      narrow(residual + velocity, residual);
      s.velocity[i] = velocity;
      s.residual[i] = residual;
      s.gradient[i] = 0;
    }
    const uint64 key = key_of(residual, i, s.position_bits);
    if ((key & mask) == known) atomicAdd(&counts[key << s.known_bits >> (64 - DIGIT_BITS)], 1u);
  }
  __syncthreads();

  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    if (counts[bin] > 0) atomicAdd(&s.search->counts[bin], counts[bin]);
  }
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x != 0 || atomicAdd(&s.search->blocks_done, 1u) == gridDim.x - 1;
  if (!__syncthreads_and(is_last)) return;
  __threadfence();
  take_digit<DIGIT_BITS>(s, counts);
}

template <int DIGIT_BITS> __global__ void __launch_bounds__(THREADS) sparse(const __grid_constant__ Sparse<1 << DIGIT_BITS> s) {
  const uint64 first = uint64(blockIdx.x) * THREADS + threadIdx.x;
  const uint64 stride = uint64(gridDim.x) * THREADS;
  if (s.stage == ACCUMULATE || s.stage == COUNT) {
    count_digits<DIGIT_BITS>(s, first, stride);
  } else if (s.stage == PICK) {
    const uint64 threshold = s.search->threshold;
    for (uint64 i = first; i < s.length; i += stride) {
      const float residual = s.residual[i];
      const bool is_sent = key_of(residual, i, s.position_bits) >= threshold;
      const bool is_finite = (__float_as_uint(residual) & 0x7fffffff) < 0x7f800000;
      if (is_sent) s.entries[atomicAdd(&s.search->picked, 1u)] = {uint32(i), residual};
      if (is_sent || !is_finite) s.velocity[i] = s.residual[i] = 0;
    }
  } else if (s.stage == ADD) {
    // One rank's entries are all at different positions. If the collective was given up, they may be anything.
    for (uint64 i = first; i < s.wanted; i += stride) {
      const Entry entry = s.entries[i];
      if (entry.position < s.length) narrow(s.gradient[entry.position] + times(entry.value, s.factor), s.gradient[entry.position]);
    }
  } else {
    for (uint64 i = first; i < s.length; i += stride) narrow(s.gradient[i] / s.factor, s.gradient[i]);
  }
}

}  // namespace bunccl
