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
  __device__ void take(const Scaling& held, int lane) {
    factors[0] = from_lane(held.factors[0], lane);
    factors[1] = AGREE ? factors[0] : from_lane(held.factors[1], lane);
  }
  __device__ void decode(int step, u32 (&words)[4]) const { codes.decode<u8>(step, words); }
};

// As stored, four codes are a selector for permute_bytes, which looks them all up at once.
template <int PITCH>
struct Selectors {
  u32 fours[4][4];

  __device__ void read(const u8* rows, int first_byte) {
    UNROLL for (int j = 0; j < 16; ++j) {
      const int byte = first_byte + j / 2 * 8 + threadIdx.x % 4 * 2;
      const u8* own = rows + swizzled<PITCH>(panel_row() + j % 2 * 8, byte);
      fours[j / 4][j % 4] = *reinterpret_cast<const u16*>(own);
    }
  }
};

// Four-bit codes whose values, less any zero point, are exact in E4M3.
template <int PITCH, class Element, class Scale, class Zero>
struct NibbleWeights : UnstagedScales<64, PITCH> {
  using Scaling = UnitScaling<Scale, Zero>;
  static constexpr int GRANULE = 128;
  static constexpr bool DECODES = true;
  Selectors<PITCH> codes;
  float factors[2];
  // For each row, the bytes of the 16 codes.
  u32 tables[2][4];

  __device__ static u32 table_word(u32 quarter, float zero) {
    float values[4];
    UNROLL for (int i = 0; i < 4; ++i) values[i] = Element::unpack(4 * quarter + i, 0) - zero;
    return e4m3::pack(values);
  }
  template <bool AGREE>
  __device__ void take(const Scaling& held, int lane) {
    UNROLL for (int row = 0; row < 2; ++row) {
      factors[row] = from_lane(held.factors[row], lane);
      if constexpr (Same<Zero, Absent>::VALUE) {
        UNROLL for (int i = 0; i < 4; ++i) tables[row][i] = table_word(i, 0);
      } else {
        const u32 own = table_word(threadIdx.x % 4, from_lane(held.zeros[row], lane));
        UNROLL for (int i = 0; i < 4; ++i) tables[row][i] = from_lane(own, i);
      }
    }
  }
  __device__ void decode(int step, u32 (&words)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 four = codes.fours[step][i], low_bits = four & 0x7777, *table = tables[i % 2];
      words[i] = permute_bytes(permute_bytes(table[0], table[1], low_bits),
                               permute_bytes(table[2], table[3], low_bits),
                               mask_and_set(four >> 1, 0x4444, 0x3210));
    }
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
