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
  static constexpr bool DECODES = false;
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

// The E4M3 bytes of four codes, from a table of all 16. A selector with its top bit set gives
// copies of a top bit and no entry, so each half of the table is looked up with that bit clear.
__device__ inline u32 look_up(const u32 (&table)[4], u32 four) {
  const u32 is_high = permute_bytes(four * 16, four, 0xD9C8), low_bits = four & 0x7777;
  return select_bits(is_high, permute_bytes(table[2], table[3], low_bits),
                     permute_bytes(table[0], table[1], low_bits));
}

// Four-bit codes that stand for these E4M3 bytes.
template <int PITCH, class Scale, u32... WORDS>
struct TableWeights : UnstagedScales<64, PITCH> {
  using Scaling = UnitScaling<Scale, Absent>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = true;
  Selectors<PITCH> codes;
  float factors[2];

  template <bool AGREE>
  __device__ void take(const Scaling& held, int lane) { held.template share<AGREE>(factors, lane); }
  __device__ void decode(int step, u32 (&words)[4]) const {
    const u32 table[4] = {WORDS...}, halved[4] = {WORDS / 2 ...};
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 four = codes.fours[step][i];
      if constexpr ((WORDS | ...) & 0x01010101) {
        words[i] = look_up(table, four);
      } else {
        // Halved, no entry has its top bit set, so the half that a code is not in gives 0.
        words[i] = 2 * (permute_bytes(halved[0], halved[1], four) +
                        permute_bytes(halved[2], halved[3], four ^ 0x8888));
      }
    }
  }
};

// Four-bit codes less a zero point. The four lanes that share a row each make a word of its table.
template <int PITCH, class Scale>
struct ZeroPointWeights : UnstagedScales<64, PITCH> {
  using Scaling = UnitScaling<Scale, ZeroPoint>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = true;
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

// Each of the four lanes that share two rows holds one step's E8M0 scales. It divides them by the
// unit's largest, and makes the E4M3 magnitudes of the FP4 codes under them, times 64. Those are
// exact for a scale down to 2^-14 of the largest, and are rounded below that.
struct FoldedScaling {
  using Scale = E8m0Scale;
  using Zero = Absent;
  float factors[2];
  u32 tables[2][2];

  __device__ static FoldedScaling of(const BlockBits& bits) {
    FoldedScaling own;
    UNROLL for (int row = 0; row < 2; ++row) {
      // The factor must stay a normal f32.
      const u32 largest = max(reduce_lanes<Max, 4>(bits.scales[row]), 7u);
      const float share = __uint_as_float(max(133 + int(bits.scales[row] - largest), 0) << 23);
      const float values[8] = {0,         share / 2, share,     share * 1.5f,
                               share * 2, share * 3, share * 4, share * 6};
      own.tables[row][0] = e4m3::pack(values), own.tables[row][1] = e4m3::pack(values + 4);
      own.factors[row] = largest == 255 ? not_a_number() : __uint_as_float((largest - 6) << 23);
    }
    return own;
  }
};

template <int PITCH>
struct FoldedWeights : UnstagedScales<64, PITCH>, FoldedScaling {
  using Scaling = FoldedScaling;
  static constexpr int GRANULE = 32;
  static constexpr bool DECODES = true;
  Selectors<PITCH> codes;

  template <bool AGREE>
  __device__ void take(const Scaling& held, int) { static_cast<Scaling&>(*this) = held; }
  __device__ void decode(int step, u32 (&words)[4]) const {
    UNROLL for (int row = 0; row < 2; ++row) {
      const u32 low = from_lane(tables[row][0], step), high = from_lane(tables[row][1], step);
      UNROLL for (int i = row; i < 4; i += 2) {
        const u32 four = codes.fours[step][i];
        // Each of these bytes has one code's sign on top.
        const u32 signs = permute_bytes(four * 16, four, 0x5140);
        words[i] = mask_and_set(signs, 0x80808080, permute_bytes(low, high, four & 0x7777));
      }
    }
  }
};

// sums[16 x 8] += a[16 x 32] * b[32 x 8]. Without FP8 tensor cores it takes two products in f16.
__device__ inline void multiply_e4m3(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#if HAS_FP8_CVT
  mma_e4m3(sums, a, b0, b1);
#else
  const auto widened = [](u32 word, int first) {
    const float values[2] = {e4m3::unpack(word, first), e4m3::unpack(word, first + 1)};
    return f16::pack(values);
  };
  UNROLL for (int first = 0; first < 4; first += 2) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = widened(a[i], first);
    mma_f16(sums, pairs, widened(b0, first), widened(b1, first));
  }
#endif
}
