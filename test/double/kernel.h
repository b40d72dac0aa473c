// Put before a kernel's source, to compile it as plain C++.
#pragma once
#include "place.h"

#define __global__
#define __device__
#define __noinline__
#define __shared__ static thread_local
#define __grid_constant__
#define __launch_bounds__(...)

static thread_local const Place* double_place;
#define threadIdx (double_place->thread)
#define blockIdx (double_place->block)
#define blockDim (double_place->block_size)
#define gridDim (double_place->grid_size)

inline bool __syncthreads_and(bool holds) { return double_place->meet(holds); }
inline void __syncthreads() { double_place->meet(true); }

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline unsigned atomicAdd(unsigned* at, unsigned x) { return __atomic_fetch_add(at, x, __ATOMIC_RELAXED); }
inline unsigned atomicInc(unsigned* at, unsigned last) {
  unsigned old = *at;
  while (!__atomic_compare_exchange_n(at, &old, old >= last ? 0 : old + 1, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  return old;
}
inline unsigned atomicExch(unsigned* at, unsigned x) { return __atomic_exchange_n(at, x, __ATOMIC_RELAXED); }

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

template <class... Parameters> struct Signature {
  static constexpr unsigned long sizes[] = {sizeof(Parameters)..., 0};

  template <unsigned long... I> static void call(void (*kernel)(Parameters...), void** values) {
    kernel(*static_cast<Parameters*>(values[I])...);
  }

  static void run(void (*kernel)(Parameters...), void** values) {
    call<__integer_pack(sizeof...(Parameters))...>(kernel, values);
  }
};

template <class... Parameters> Signature<Parameters...> signature_of(void (*)(Parameters...));

#define DOUBLE_KERNEL(...)                                                              \
  using Chosen = decltype(signature_of(&__VA_ARGS__));                                  \
  extern "C" const char double_name[] = #__VA_ARGS__;                                   \
  extern "C" const unsigned long* double_sizes() { return Chosen::sizes; }              \
  extern "C" void double_run(const Place* at, void** values) { double_place = at, Chosen::run(&__VA_ARGS__, values); }
