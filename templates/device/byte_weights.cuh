// Weights for the 8-bit tensor cores. A unit is 128 columns, in four steps of 32. In a step a
// thread holds four words. With g = lane / 4 and c = lane % 4 * 4, they are columns c to c + 3 of
// rows g and g + 8, and then the same 16 columns on. `factors` are what a unit's sums still lack.

template <class ScaleType, class ZeroType>
struct UnitScaling {
  using Scale = ScaleType;
  using Zero = ZeroType;
  float factors[2], zeros[2];

  __device__ static UnitScaling of(const BlockBits& bits) {
    UnitScaling own;
    UNROLL for (int row = 0; row < 2; ++row) {
      own.zeros[row] = Zero::unpack(bits.zeros[row], 0);
      // Beyond that, a code less its zero point is no E4M3 value.
      own.factors[row] = own.zeros[row] > 16 ? not_a_number() : Scale::unpack(bits.scales[row], 0);
    }
    return own;
  }
  // With AGREE, the two rows are known to have the same.
  template <bool AGREE>
  __device__ void share(float (&theirs)[2], int lane) const {
    theirs[0] = from_lane(factors[0], lane);
    theirs[1] = AGREE ? theirs[0] : from_lane(factors[1], lane);
  }
};

// Codes that the tensor cores take as they are.
template <class Scale>
struct ByteWeights : UnstagedScales<128, 128> {
  using Scaling = UnitScaling<Scale, Absent>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = false, IS_E5M2 = false;
  PlainCodes<128> codes;
  float factors[2];

  template <bool AGREE>
  __device__ void take(const Scaling& held, int lane) { held.template share<AGREE>(factors, lane); }
  __device__ void decode(int step, u32 (&words)[4]) const { codes.decode<u8>(step, words); }
};

// As stored, four codes are a selector for permute_bytes, which looks them all up at once.
template <int PITCH>
struct Selectors {
  u32 fours[4][4];

  __device__ void read(const u8* rows, int first_byte) {
    UNROLL for (int j = 0; j < 16; ++j) {
      const u8* own = stored_byte<PITCH>(rows, j % 2, first_byte, j / 2 * 8) + threadIdx.x % 4 * 2;
      fours[j / 4][j % 4] = *reinterpret_cast<const u16*>(own);
    }
  }
};

// The bytes of four codes, from a table of all 16. A selector with its top bit set gives
// copies of a top bit and no entry, so each half of the table is looked up with that bit clear.
__device__ inline u32 look_up(const u32 (&table)[4], u32 four) {
  const u32 is_high = permute_bytes(four * 16, four, 0xD9C8), low_bits = four & 0x7777;
  return select_bits(is_high, permute_bytes(table[2], table[3], low_bits),
                     permute_bytes(table[0], table[1], low_bits));
}

// The same, sooner, where the first eight bytes are positive and the others even. With those halved
// no entry has its top bit set, so the half of the table that a code is not in gives 0.
__device__ inline u32 look_up_by_sign(const u32 (&table)[4], u32 four) {
  return permute_bytes(table[0], table[1], four) +
         2 * permute_bytes(table[2], table[3], four ^ 0x8888);
}

// Four-bit codes that stand for these E4M3 bytes.
template <int PITCH, class Scale, u32 A, u32 B, u32 C, u32 D>
struct TableWeights : UnstagedScales<64, PITCH> {
  using Scaling = UnitScaling<Scale, Absent>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = true, IS_E5M2 = false;
  Selectors<PITCH> codes;
  float factors[2];

  template <bool AGREE>
  __device__ void take(const Scaling& held, int lane) { held.template share<AGREE>(factors, lane); }
  __device__ void decode(int step, u32 (&words)[4]) const {
    constexpr bool BY_SIGN = !((A | B) & 0x80808080) && !((C | D) & 0x01010101);
    const u32 table[4] = {A, B, C >> BY_SIGN, D >> BY_SIGN};
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 four = codes.fours[step][i];
      words[i] = BY_SIGN ? look_up_by_sign(table, four) : look_up(table, four);
    }
  }
};

// Four-bit codes less a zero point. The four lanes that share a row each make a word of its table.
template <int PITCH, class Scale>
struct ZeroPointWeights : UnstagedScales<64, PITCH> {
  using Scaling = UnitScaling<Scale, ZeroPoint>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = true, IS_E5M2 = false;
  Selectors<PITCH> codes;
  float factors[2];
  u32 tables[2][4];

  template <bool AGREE>
  __device__ void take(const Scaling& held, int lane) {
    held.template share<AGREE>(factors, lane);
    UNROLL for (int row = 0; row < 2; ++row) {
      const float first = float(threadIdx.x % 4 * 4) - from_lane(held.zeros[row], lane);
      const float values[4] = {first, first + 1, first + 2, first + 3};
      const u32 own = e4m3::pack(values);
      UNROLL for (int i = 0; i < 4; ++i) tables[row][i] = from_lane(own, i);
    }
  }
  __device__ void decode(int step, u32 (&words)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) words[i] = look_up(tables[i % 2], codes.fours[step][i]);
  }
};

// The E8M0 bytes of two rows, one in each half.
struct FoldedScaling {
  using Scale = E8m0Scale;
  using Zero = Absent;
  u32 bytes;

  __device__ static FoldedScaling of(const BlockBits& bits) {
    return {bits.scales[0] | bits.scales[1] << 16};
  }
};

// FP4 codes whose E8M0 scale changes with each step. They become E5M2, which has the range to hold
// each code times its scale over the unit's largest. A scale more than 2^26 below that is raised.
template <int PITCH>
struct FoldedWeights : UnstagedScales<64, PITCH> {
  using Scaling = FoldedScaling;
  static constexpr int GRANULE = 32;
  static constexpr bool DECODES = true, IS_E5M2 = true;
  Selectors<PITCH> codes;
  float factors[2];
  // For each step and row, an exponent from 0 to 26.
  u32 exponents[4];

  template <bool AGREE>
  __device__ void take(const Scaling& held, int) {
    // As bf16 bits, small integers keep their order.
    u32 largest = 0x001A001A;
    UNROLL for (int step = 0; step < 4; ++step) {
      exponents[step] = from_lane(held.bytes, step);
      largest = max_bf16x2(largest, exponents[step]);
    }
    const u32 least = largest - 0x001A001A;
    UNROLL for (u32& own : exponents) own = max_bf16x2(own, least) - least;
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 byte = largest >> 16 * row & 255;
      factors[row] = byte == 255 ? not_a_number() : __uint_as_float((byte - 13) << 23);
    }
  }
  __device__ void decode(int step, u32 (&words)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 exponent = exponents[step] >> i % 2 * 16 & 0xFFFF;
      const u32 low = 0x0A080400 + exponent * 0x04040400, high = 0x12100E0C + exponent * 0x04040404;
      const u32 table[4] = {low, high, low / 2 + 0x40404040, high / 2 + 0x40404040};
      words[i] = look_up_by_sign(table, codes.fours[step][i]);
    }
  }
};

// sums[16 x 8] += a[16 x 32] * b[32 x 8], where b is E4M3. Without FP8 tensor cores it takes two
// products in f16.
template <bool IS_E5M2>
__device__ inline void multiply_fp8(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#if HAS_FP8_CVT
  if constexpr (IS_E5M2) mma_e5m2(sums, a, b0, b1);
  else mma_e4m3(sums, a, b0, b1);
#else
  const auto widened = [](u32 word, int first) {
    const float values[2] = {e4m3::unpack(word, first), e4m3::unpack(word, first + 1)};
    return f16::pack(values);
  };
  UNROLL for (int first = 0; first < 4; first += 2) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      // E5M2 is the high byte of an f16.
      pairs[i] = IS_E5M2 ? permute_bytes(a[i], 0, first ? 0x3424 : 0x1404) : widened(a[i], first);
    }
    mma_f16(sums, pairs, widened(b0, first), widened(b1, first));
  }
#endif
}
