// Between f32 values and the codes of a block-scaled format.

template <class Element, int BYTES>
__device__ inline float decode(const Vector<u8, BYTES>& codes, int i) {
  return Element::unpack(codes.words[i / Element::PER_WORD], i % Element::PER_WORD);
}

// The exponent of amax less the element's, and one more if ROUND_UP and amax would saturate.
template <class Element, bool ROUND_UP>
__device__ inline u32 e8m0_scale(float amax) {
  const int top = __float_as_uint(Element::LARGEST);
  const int carry = ROUND_UP ? 0x7FFFFF - (top & 0x7FFFFF) : 0;
  const int exponent = (__float_as_uint(amax) + carry) >> 23;
  return amax < infinity() ? max(exponent - ((top >> 23) - 127), 0) : 255;
}

// The same for a table, whose largest value may be so small that subnormals and 254 are in reach.
template <class Element, bool ROUND_UP>
__device__ inline u32 e8m0_table_scale(float amax) {
  const int top = Element::largest_bits(), shift = amax < 1 ? 64 : 0;
  const int carry = ROUND_UP ? 0x7FFFFF - (top & 0x7FFFFF) : 0;
  const int exponent = (__float_as_uint(shift ? amax * 0x1p64f : amax) + carry) >> 23;
  return amax < infinity() ? min(max(exponent - shift - ((top >> 23) - 127), 0), 254) : 255;
}

// Whole numbers as codes of BITS bits.
template <int BITS, int N>
__device__ inline auto pack_codes(const float (&values)[N]) {
  Vector<u8, N * BITS / 8> codes = {};
  UNROLL for (int i = 0; i < N; ++i) {
    const u32 code = __float_as_uint(values[i] + 0x1.8p23f) & ((1 << BITS) - 1);
    codes.words[i * BITS / 32] |= code << i * BITS % 32;
  }
  return codes;
}

// The E2M1 code of 8 * a, for a in [0, 1], as an integer added to 2^23. Codes are the least of
// three lines, and the addition rounds each line, ties to even. The third crosses 6.5 just above
// 5, and is so flat that it stays under 7.5.
__device__ inline u32 e2m1_magnitude(float a) {
  const u32 below_2 = __float_as_uint(fmaf(a, 16.0f, 0x1p23f));
  const u32 below_4 = __float_as_uint(fmaf(a, 8.0f, 0x1p23f + 2));
  const u32 above = __float_as_uint(fmaf(a, 0x1.999998p-1f, 0x1p23f + 6));
  return min(min(below_2, below_4), above);
}

// An E2M1 value divided by 64 is an E4M3 value, with its code in bits 2 to 4. This rounds `a` to
// one, for a under 7/64. Beside 2^22 times itself, a number keeps only one bit of its mantissa.
__device__ inline float e2m1_as_e4m3(float a) {
  const float normal = fmaxf(a, 0x1.8p-6f);
  return fmaf(normal, 0x1p22f, -fmaf(normal, 0x1p22f, -a));
}

// The codes of `values * (high + low)`, rounded once to f32, or zeros if `high` is NaN.
// The factor is positive, and `low` counts only if SPLIT. Then no E2M1 product may reach 7.
template <class Element, bool SPLIT, int N>
__device__ inline auto encode(const float (&values)[N], float high, float low) {
  constexpr int PER_WORD = Element::PER_WORD;
  const auto times = [](float x, float high, float low) {
    return SPLIT ? fmaf(fabsf(x), high, fabsf(x) * low) : fabsf(x) * high;
  };
  Vector<u8, N * 4 / PER_WORD> codes;
  UNROLL for (int first = 0; first < N; first += PER_WORD) {
    constexpr int COUNT = N < PER_WORD ? N : PER_WORD;
    float scaled[PER_WORD] = {};
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const float x = values[first + i];
      scaled[i] = SPLIT ? copysignf(times(x, high, low), x) : x * high;
    }
    u32 word = 0;
    if constexpr (PER_WORD == 4) {
      word = Element::pack(scaled);
    } else {
#if HAS_FP4_CVT
      UNROLL for (int i = 0; i < COUNT; i += 2) {
        word |= cvt_e2m1x2(scaled[i], scaled[i + 1]) << 4 * i;
      }
#elif HAS_FP8_CVT
      // Even values, then odd ones. One conversion packs two magnitudes, or two signs.
      float sizes[2][4] = {}, signs[2][4] = {};
      UNROLL for (int i = 0; i < COUNT; ++i) {
        const float x = values[first + i], a = times(x, high / 64, low / 64);
        signs[i % 2][i / 2] = x;
        sizes[i % 2][i / 2] = e2m1_as_e4m3(SPLIT ? a : fminf(a, 6.0f / 64));
      }
      word = (e4m3::pack(sizes[0]) >> 2) + e4m3::pack(sizes[1]) * 4;
      word |= (e4m3::pack(signs[0]) >> 4 & 0x08080808) | (e4m3::pack(signs[1]) & 0x80808080);
#else
      u32 signs = 0, offsets = 0;
      UNROLL for (int i = COUNT - 1; i >= 0; --i) {
        const float x = values[first + i];
        word = word * 16 + e2m1_magnitude(__saturatef(times(x, high / 8, low / 8)));
        offsets = offsets * 16 + __float_as_uint(0x1p23f);
        signs = __funnelshift_l(__float_as_uint(x), signs, 4);
      }
      word = (word - offsets) | (signs & 0x88888888);
#endif
    }
    codes.words[first / PER_WORD] = high != high ? 0 : word;
  }
  return codes;
}

// The codes of `values / 2^(scale - 127)`.
template <class Element, int N>
__device__ inline auto quantize_by_e8m0(const float (&values)[N], u32 scale) {
  return encode<Element, false>(values, e8m0_value((254 - scale) & 255), 0);
}

// For divisors and values so extreme that a product could overflow or vanish. Zeros and infinities
// stay what they are even where the divisor is one of them, and then infinity becomes merely large.
// Passing the values round keeps this rare path one short loop, with every value in a register.
template <int N>
__device__ inline void divide_outright(float (&values)[N], float divisor) {
#pragma unroll 1
  for (int turn = 0; turn < N; ++turn) {
    const float x = values[0];
    const float quotient = x == 0 || fabsf(x) == infinity() ? x : x / divisor;
    UNROLL for (int i = 1; i < N; ++i) values[i - 1] = values[i];
    values[N - 1] = copysignf(fminf(fabsf(quotient), 1024.0f), x);
  }
}

// The codes of the IEEE quotients `values / divisor`, where no magnitude is above `amax`.
// Multiplying by a reciprocal held in two floats gives the same code as dividing: that holds at
// every rounding threshold of E2M1 and E4M3 for all 2^23 significands of the divisor.
template <class Element, int N>
__device__ inline auto quantize_by(const float (&values)[N], float divisor, float amax) {
  float dividends[N];
  UNROLL for (int i = 0; i < N; ++i) dividends[i] = values[i];
  constexpr bool IS_FP4 = Element::PER_WORD == 8;
  // E2M1 needs no care for a large `amax`, since whatever would saturate is clamped.
  const float largest = IS_FP4 ? divisor : fmaxf(divisor, amax);
  const bool is_extreme = (divisor < 0x1p-60f) | (largest > 0x1p60f);
  if (is_extreme | (IS_FP4 && amax > 6.5f * divisor)) {
    if (is_extreme) {
      divide_outright(dividends, divisor);
      divisor = divisor != divisor ? divisor : 1.0f;
    }
    UNROLL for (int i = 0; i < N * IS_FP4; ++i) {
      dividends[i] = fminf(fmaxf(dividends[i], -6 * divisor), 6 * divisor);
    }
  }
  // One Newton step rounds the hardware's estimate correctly.
  const float estimate = reciprocal_approx(divisor);
  const float high = fmaf(estimate, fmaf(-divisor, estimate, 1.0f), estimate);
  const float error = fmaf(-divisor, high, 1.0f);
  return encode<Element, true>(dividends, high, fmaf(error, error, error) * high);
}
