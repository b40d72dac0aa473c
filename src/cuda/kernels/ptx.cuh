// The instructions that C++ has no words for. Every kernel reaches the hardware's oddities through these.
#pragma once

namespace bunccl {

__device__ inline unsigned load_acquire(const unsigned* from) {
  unsigned value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline unsigned load_relaxed(const unsigned* from) {
  unsigned value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline void store_release(unsigned* to, unsigned value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" : : "l"(to), "r"(value) : "memory");
}

__device__ inline unsigned long long load_acquire(const unsigned long long* from) {
  unsigned long long value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline void store_release(unsigned long long* to, unsigned long long value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(to), "l"(value) : "memory");
}

// The assembly keeps the compiler from taking the arithmetic back to 8 bits, where CUDA 13.0 loses a sign
// extension and gives a wrong average.
#define BUNCCL_EXTEND(T, type)                                  \
  __device__ inline int extend(T x) {                           \
    int wide;                                                   \
    asm("cvt.s32." type " %0, %1;" : "=r"(wide) : "r"(int(x))); \
    return wide;                                                \
  }
BUNCCL_EXTEND(signed char, "s8")
BUNCCL_EXTEND(unsigned char, "u8")
BUNCCL_EXTEND(short, "s16")
BUNCCL_EXTEND(unsigned short, "u16")

__device__ inline float from_half(unsigned short bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

__device__ inline unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

}  // namespace bunccl
