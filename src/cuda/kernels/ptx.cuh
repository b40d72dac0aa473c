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

__device__ inline void store_relaxed(unsigned* to, unsigned value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" : : "l"(to), "r"(value) : "memory");
}

// Each half is one access, which no link splits. The pair need not land together.
__device__ inline void load_pair(const void* from, unsigned long long& low, unsigned long long& high) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(low), "=l"(high) : "l"(from) : "memory");
}

__device__ inline void store_pair(void* to, unsigned long long low, unsigned long long high) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" : : "l"(to), "l"(low), "l"(high) : "memory");
}

// The hardware runs a block's other threads while one spins, so this needs no instruction.
__device__ inline void between_polls() {}

// A kernel that may be launched early touches no memory before this, which waits until the one before it has ended.
__device__ inline void follow_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Once every block has come here, the stream's next kernel is launched, if it may be launched early.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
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
