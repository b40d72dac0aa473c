// What ptx.cuh holds, for AMD's GPUs. Kernels get it under that name there.
#pragma once

#undef __grid_constant__
#define __grid_constant__

// HIP's second bound counts the waves on each of a compute unit's four SIMDs, and not blocks.
#undef __launch_bounds__
#define __launch_bounds__(...) BUNCCL_BOUNDS(__VA_ARGS__, 1, 0)
#define BUNCCL_BOUNDS(threads, blocks, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu((threads) * (blocks) / (4 * BUNCCL_WAVE))))
#ifdef __GFX9__
#define BUNCCL_WAVE 64
#else
#define BUNCCL_WAVE 32
#endif

namespace bunccl {

template <class T> __device__ T load_acquire(const T* from) { return __hip_atomic_load(from, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM); }
template <class T> __device__ T load_relaxed(const T* from) { return __hip_atomic_load(from, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM); }

template <class T, class V> __device__ void store_release(T* to, V value) {
  __hip_atomic_store(to, T(value), __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

template <class T, class V> __device__ void store_relaxed(T* to, V value) {
  __hip_atomic_store(to, T(value), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

__device__ inline void load_pair(const void* from, unsigned long long& low, unsigned long long& high) {
  low = load_relaxed(static_cast<const unsigned long long*>(from));
  high = load_relaxed(static_cast<const unsigned long long*>(from) + 1);
}

__device__ inline void store_pair(void* to, unsigned long long low, unsigned long long high) {
  store_relaxed(static_cast<unsigned long long*>(to), low);
  store_relaxed(static_cast<unsigned long long*>(to) + 1, high);
}

// A wave's threads leave a spin together, so none may wait for what another of its block has yet to store.
__device__ inline void between_polls() { __builtin_amdgcn_s_sleep(1); }

// No kernel is launched early.
__device__ inline void follow_earlier_kernel() {}
__device__ inline void admit_next_kernel() {}

__device__ inline int extend(int x) { return x; }
__device__ inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
__device__ inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

}  // namespace bunccl
