// Number types. Each narrow float packs values into a 32-bit word, first value lowest.

#define UNROLL _Pragma("unroll")

using u8 = unsigned char;

using u16 = unsigned short;

using u32 = unsigned;

using u64 = unsigned long long;

using i64 = long long;

__device__ inline float infinity() { return __uint_as_float(0x7F800000); }

__device__ inline float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

template <class T>
__device__ inline T lowest() {
  if constexpr (sizeof(T) == 8) return T(1ULL << 63);
  else return -infinity();
}

struct bf16 {
  static constexpr int PER_WORD = 2, MANTISSA_BITS = 7;
  u16 bits;

  __device__ static u32 pack(const float* values) { return cvt_bf16x2(values[0], values[1]); }
  __device__ static float unpack(u32 word, int slot) {
    return __uint_as_float(slot ? word & 0xFFFF0000 : word << 16);
  }
  // Converting into the high half gives the f32 in one instruction.
  __device__ static float round(float x) { return __uint_as_float(cvt_bf16x2(0, x)); }
};

struct f16 {
  static constexpr int PER_WORD = 2, MANTISSA_BITS = 10;
  u16 bits;

  __device__ static u32 pack(const float* values) { return cvt_f16x2(values[0], values[1]); }
  __device__ static float unpack(u32 word, int slot) { return cvt_f32_from_f16(word >> 16 * slot); }
  __device__ static float round(float x) { return unpack(cvt_f16x2(x, 0), 0); }
};

struct e4m3 {
  static constexpr int PER_WORD = 4;
  static constexpr float LARGEST = 448.0f;
  u8 bits;

  // Both ways saturate, round ties to even, and make NaN 0x7F.
#if HAS_FP8_CVT
  __device__ static u32 code(float x) { return cvt_e4m3x2(x, 0); }
  __device__ static u32 pack(const float* values) { return cvt_e4m3x4(values); }
  __device__ static float unpack(u32 word, int slot) {
    return cvt_f32_from_f16(cvt_f16x2_from_e4m3x2(word >> slot / 2 * 16) >> slot % 2 * 16);
  }
#else
  __device__ static u32 code(float x) {
    const float magnitude = fminf(fabsf(x), LARGEST);
    // Adding 2^20 times the magnitude's power of two rounds it to three mantissa bits.
    const u32 power = __float_as_uint(fmaxf(magnitude, 0x1p-6f)) & 0x7F800000;
    const u32 steps = __float_as_uint(fmaf(__uint_as_float(power), 0x1p20f, magnitude)) & 31;
    return x != x ? 0x7F : ((power >> 20) - 121 * 8 + steps) | (__float_as_uint(x) >> 24 & 0x80);
  }
  __device__ static u32 pack(const float* values) {
    return code(values[0]) | code(values[1]) << 8 | code(values[2]) << 16 | code(values[3]) << 24;
  }
  // With its fields in an f32's places, a code is its value times 2^-120, subnormals too.
  __device__ static float unpack(u32 word, int slot) {
    const u32 fields = int(word << (24 - 8 * slot)) >> 4 & 0x87F00000;
    return fields << 1 == 0x0FE00000 ? not_a_number() : __uint_as_float(fields) * 0x1p120f;
  }
#endif
  __device__ static float round(float x) { return unpack(code(x), 0); }
};

struct e2m1 {
  static constexpr int PER_WORD = 8;
  static constexpr float LARGEST = 6.0f;

  __device__ static float unpack(u32 word, int slot) {
#if HAS_FP4_CVT
    return cvt_f32_from_f16(cvt_f16x2_from_e2m1x2(word >> slot / 2 * 8) >> slot % 2 * 16);
#else
    // With its fields in an f32's places, a code is its value times 2^-126.
    return __uint_as_float(int(word << (28 - 4 * slot)) >> 6 & 0x81C00000) * 0x1p126f;
#endif
  }
};

// Unsigned, or in two's complement.
template <int BITS, bool SIGNED>
struct Integer {
  static constexpr int PER_WORD = 32 / BITS;
  static constexpr u32 MASK = (1 << BITS) - 1, BIAS = SIGNED << (BITS - 1);
  static constexpr float LARGEST = MASK - BIAS;

  // In the mantissa of 2^23, a code is its own value. That costs less than a conversion.
  __device__ static float unpack(u32 word, int slot) {
    return __uint_as_float((word >> slot * BITS & MASK) ^ (0x4B000000 | BIAS)) - (0x1p23f + BIAS);
  }
};

// The code picks one of 16 floats, which are given by their bits.
template <u32... VALUES>
struct Table {
  static constexpr int PER_WORD = 8;

  __device__ static float unpack(u32 word, int slot) {
    u32 left[16] = {VALUES...};
    UNROLL for (int j = 0; j < 15; ++j) {
      const int bit = (j >= 8) + (j >= 12) + (j >= 14), i = j - 16 + (16 >> bit);
      left[i] = word >> (4 * slot + bit) & 1 ? left[2 * i + 1] : left[2 * i];
    }
    return __uint_as_float(left[0]);
  }
  __device__ static u32 largest_bits() {
    u32 largest = 0;
    ((largest = max(largest, VALUES & 0x7FFFFFFF)), ...);
    return largest;
  }
};

// 2^(code - 127). Code 0 is an f32 subnormal, and 255 is NaN.
__device__ inline float e8m0_value(u32 code) {
  return code == 255 ? not_a_number() : __uint_as_float(code ? code << 23 : 0x00400000);
}

// The value of a bf16, f16, e4m3 or float.
template <class T>
__device__ inline float to_float(T x) {
  if constexpr (__is_class(T)) return T::unpack(x.bits, 0);
  else return x;
}

// Rounds to a bf16, f16, e4m3 or float.
template <class T>
__device__ inline T from_float(float x) {
  if constexpr (__is_class(T)) {
    const float values[4] = {x};
    return {decltype(T::bits)(T::pack(values))};
  } else {
    return x;
  }
}
