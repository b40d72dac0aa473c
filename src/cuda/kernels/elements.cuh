// Element types and operators, with the same results as the host's kernels. No toolkit header is needed.
#pragma once
#include "ptx.cuh"

namespace bunccl {

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
struct float8e4m3 { uint8 bits; };
struct float8e5m2 { uint8 bits; };

// N elements that are loaded or stored at once.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T lanes[N]; };

// widen gives the type that an element is accumulated in, and narrow stores it back.
template <class T> __device__ T widen(T x) { return x; }

__device__ inline int32 widen(int8 x) { return extend(x); }
__device__ inline int32 widen(uint8 x) { return extend(x); }
__device__ inline int32 widen(int16 x) { return extend(x); }
__device__ inline int32 widen(uint16 x) { return extend(x); }

__device__ inline float widen(float16 x) { return from_half(x.bits); }

__device__ inline float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }

// Its exponent and fraction, put in a float16, are 2^8 too small.
__device__ inline float widen(float8e4m3 x) {
  const uint32 size = x.bits & 0x7f;
  return 256 * from_half(uint16((x.bits & 0x80) << 8 | (size == 0x7f ? 0x7e00 : size << 7)));
}

__device__ inline float widen(float8e5m2 x) { return from_half(uint16(x.bits << 8)); }

// Every NaN leaves as the standard one, whatever its payload.
template <class Wide, class T> __device__ void narrow(Wide x, T& to) { to = T(x); }

__device__ inline void narrow(float x, float& to) { to = x != x ? __uint_as_float(0x7fc00000) : x; }

__device__ inline void narrow(double x, double& to) { to = x != x ? __longlong_as_double(0x7ff8000000000000) : x; }

__device__ inline void narrow(float x, float16& to) { to.bits = x != x ? 0x7e00 : to_half(x); }

__device__ inline void narrow(float x, bfloat16& to) {
  uint32 bits = __float_as_uint(x);
  to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// It rounds to nearest even and saturates, as NCCL does. Only newer GPUs have an instruction for that.
template <int FRACTION_BITS, int LEAST_EXPONENT, int LARGEST> __device__ uint8 to_float8(float x) {
  constexpr uint32 LEAST = 127 + LEAST_EXPONENT;
  const uint32 sign = __float_as_uint(x) >> 31 << 7;
  const float whole = __uint_as_float(__float_as_uint(x) & 0x7fffffff), size = whole < LARGEST ? whole : LARGEST;
  const uint32 own = __float_as_uint(size) >> 23, exponent = own > LEAST ? own : LEAST;
  // Adding a power of two whose last bit is worth the element's does the rounding, and leaves the fraction in the low bits.
  const uint32 magic = (exponent + 23 - FRACTION_BITS) << 23;
  const uint32 units = __float_as_uint(size + __uint_as_float(magic)) - magic;
  return uint8(x != x ? 0x7f : sign | (((exponent - LEAST) << FRACTION_BITS) + units));
}

__device__ inline void narrow(float x, float8e4m3& to) { to.bits = to_float8<3, -6, 448>(x); }
__device__ inline void narrow(float x, float8e5m2& to) { to.bits = to_float8<2, -14, 57344>(x); }

// Integers are added and multiplied unsigned, where C++ lets them wrap.
template <class T> __device__ uint64 wrapping(T x) { return uint64(x); }
__device__ inline float wrapping(float x) { return x; }
__device__ inline double wrapping(double x) { return x; }

template <class T> __device__ bool is_negative(T) { return false; }
__device__ inline bool is_negative(float x) { return __float_as_int(x) < 0; }
__device__ inline bool is_negative(double x) { return __double_as_longlong(x) < 0; }

struct Operator { static constexpr bool DIVIDES = false; };

struct sum : Operator {
  template <class T> static __device__ T combine(T a, T b) { return T(wrapping(a) + wrapping(b)); }
};

struct prod : Operator {
  template <class T> static __device__ T combine(T a, T b) { return T(wrapping(a) * wrapping(b)); }
};

// Both pass NaN on, and put -0 below +0.
struct min : Operator {
  template <class T> static __device__ T combine(T a, T b) { return b < a || b != b || (a == b && is_negative(b)) ? b : a; }
};

struct max : Operator {
  template <class T> static __device__ T combine(T a, T b) { return b > a || b != b || (a == b && is_negative(a)) ? b : a; }
};

struct avg : sum { static constexpr bool DIVIDES = true; };

struct bit_and : Operator {
  template <class T> static __device__ T combine(T a, T b) { return a & b; }
};

struct bit_or : Operator {
  template <class T> static __device__ T combine(T a, T b) { return a | b; }
};

struct bit_xor : Operator {
  template <class T> static __device__ T combine(T a, T b) { return a ^ b; }
};

// A product that is never fused with the addition after it, as on the host.
__device__ inline float times(float x, float scale) { return __fmul_rn(x, scale); }
__device__ inline double times(double x, float scale) { return __dmul_rn(x, scale); }

// A sum of floats can overflow though their average is finite. These scales are as in core/operator.ts.
constexpr float OVERFLOW_SCALE = 1.0f / 65536;
__device__ inline float headroom_scale(uint64 bits) { return __uint_as_float(uint32(127 - bits) << 23); }

template <class T> constexpr bool MAY_OVERFLOW = true;
template <> constexpr bool MAY_OVERFLOW<float16> = false;
template <> constexpr bool MAY_OVERFLOW<float8e4m3> = false;
template <> constexpr bool MAY_OVERFLOW<float8e5m2> = false;

// One element's reduction.
template <class T, class Op> struct Total {
  using Wide = decltype(widen(T()));
  static constexpr bool AVERAGES_FLOATS = Op::DIVIDES && Wide(0.5) != 0;
  static constexpr bool KEEPS_SPARE = AVERAGES_FLOATS && MAY_OVERFLOW<T>;

  Wide value;
  // The sum of the scaled terms, which stands in where `value` is not finite.
  Wide spare;

  __device__ void start(Wide x) {
    value = x;
    if constexpr (KEEPS_SPARE) spare = times(x, OVERFLOW_SCALE);
  }

  __device__ void add(Wide x) {
    value = Op::combine(value, x);
    if constexpr (KEEPS_SPARE) spare += times(x, OVERFLOW_SCALE);
  }

  // `scale` is what the terms of an average of floats were multiplied by.
  __device__ void finish(T& to, int terms, float scale = 1) const {
    if constexpr (AVERAGES_FLOATS) {
      Wide result = value / (Wide(terms) * scale);
      if constexpr (KEEPS_SPARE) {
        if (value - value != 0) result = spare / (Wide(terms) * scale * OVERFLOW_SCALE);
      }
      narrow(result, to);
    } else if constexpr (Op::DIVIDES) {
      // An integer sum wraps to its element's width before it is divided.
      narrow(widen(T(value)) / terms, to);
    } else {
      narrow(value, to);
    }
  }
};

}  // namespace bunccl
