// Stands in for the product's file of the same name.
#pragma once
#include <time.h>

namespace bunccl {

template <class T> T load_acquire(const T* from) { return double_place->pause(), __atomic_load_n(from, __ATOMIC_ACQUIRE); }
inline unsigned load_relaxed(const unsigned* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
inline void store_release(unsigned* to, unsigned value) { __atomic_store_n(to, value, __ATOMIC_RELEASE); }

inline void store_relaxed(unsigned* to, unsigned value) { __atomic_store_n(to, value, __ATOMIC_RELAXED); }

inline void load_pair(const void* from, unsigned long long& low, unsigned long long& high) {
  low = __atomic_load_n((const unsigned long long*)from, __ATOMIC_RELAXED);
  high = __atomic_load_n((const unsigned long long*)from + 1, __ATOMIC_RELAXED);
}

inline void store_pair(void* to, unsigned long long low, unsigned long long high) {
  __atomic_store_n((unsigned long long*)to, low, __ATOMIC_RELAXED);
  __atomic_store_n((unsigned long long*)to + 1, high, __ATOMIC_RELAXED);
}

inline void follow_earlier_kernel() {}
inline void admit_next_kernel() {}
// The block's other threads run only while this one pauses.
inline void between_polls() { double_place->pause(); }

inline void store_release(unsigned long long* to, unsigned long long value) { __atomic_store_n(to, value, __ATOMIC_RELEASE); }

inline unsigned long long now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

inline int extend(int x) { return x; }
inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }

}  // namespace bunccl
