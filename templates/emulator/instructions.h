// The wrappers of device/instructions.cuh, for the host.
#pragma once
#include "collectives.h"

namespace mirgen_emulator {

inline float canonical_nan() { return __uint_as_float(0x7FFFFFFF); }

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }

// A float format narrower than f32.
struct Minifloat {
  int exponent_bits, mantissa_bits;
  unsigned overflow;  // the code of what is too large: infinity, or the largest value

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  unsigned sign_bit() const { return 1u << (exponent_bits + mantissa_bits); }

  // Ties go to even, and NaN sets every bit but the sign.
  unsigned encode(float x) const {
    if (isnan(x)) return sign_bit() - 1;
    int magnitude = __float_as_int(fabsf(x));
    int wide_exponent = max(magnitude >> 23, 1), exponent = wide_exponent - 127 + bias();
    unsigned rebiased = magnitude + (max(exponent, 1) - wide_exponent) * (1 << 23);
    // A subnormal result drops more bits; with 25 gone, nothing is left.
    int dropped = min(23 - mantissa_bits + max(1 - exponent, 0), 25);
    unsigned code = (rebiased + (1u << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
    return min(code, overflow) | (signbit(x) ? sign_bit() : 0);
  }

  unsigned encode_pair(float low, float high) const {
    return encode(low) | encode(high) * 2 * sign_bit();
  }

  // Ignores the bits above the sign, and takes every code to be finite.
  float decode(unsigned code) const {
    int magnitude = code & (sign_bit() - 1), exponent = max(magnitude >> mantissa_bits, 1);
    float unit = __int_as_float((exponent - bias() - mantissa_bits + 127) << 23);
    float value = (magnitude - ((exponent - 1) << mantissa_bits)) * unit;
    return code & sign_bit() ? -value : value;
  }
};

constexpr Minifloat BF16{8, 7, 0x7F80}, F16{5, 10, 0x7C00}, E4M3{4, 3, 0x7E}, E2M1{2, 1, 0x7};

inline float decode_e4m3(unsigned code) {
  return (code & 0x7F) == 0x7F ? canonical_nan() : E4M3.decode(code);
}

}  // namespace mirgen_emulator

namespace mirgen_emulator::instructions {

inline void wait_for_earlier_kernel() { wait_for_grid_before(); }

inline unsigned char* dynamic_shared() { return dynamic_shared_memory(); }

inline float max_nan(float a, float b) {
  return isnan(a) || isnan(b) ? canonical_nan() : fmaxf(a, b);
}

inline float min_nan(float a, float b) {
  return isnan(a) || isnan(b) ? canonical_nan() : fminf(a, b);
}

inline float exp2_approx(float x) { return flush_subnormal(exp2f(x)); }

inline float reciprocal_approx(float x) {
  return flush_subnormal(1.0f / flush_subnormal(x));
}

inline float rsqrt_approx(float x) { return rsqrtf(x); }

inline unsigned cvt_bf16x2(float low, float high) {
  return BF16.encode_pair(low, high);
}

inline unsigned cvt_f16x2(float low, float high) {
  return F16.encode_pair(low, high);
}

inline float cvt_f32_from_f16(unsigned short bits) {
  if ((bits & 0x7FFF) > 0x7C00) return canonical_nan();
  float value = F16.decode(bits);
  return (bits & 0x7FFF) == 0x7C00 ? copysignf(__builtin_inff(), value) : value;
}

inline unsigned cvt_e4m3x2(float low, float high) {
  return E4M3.encode_pair(low, high);
}

inline unsigned cvt_e4m3x4(const float* values) {
  return cvt_e4m3x2(values[0], values[1]) | cvt_e4m3x2(values[2], values[3]) << 16;
}

inline unsigned cvt_f16x2_from_e4m3x2(unsigned short pair) {
  return cvt_f16x2(decode_e4m3(pair), decode_e4m3(pair >> 8));
}

inline unsigned cvt_e2m1x2(float low, float high) {
  return E2M1.encode_pair(low, high);
}

inline unsigned cvt_f16x2_from_e2m1x2(unsigned pair) {
  return cvt_f16x2(E2M1.decode(pair), E2M1.decode(pair >> 4));
}

}  // namespace mirgen_emulator::instructions
