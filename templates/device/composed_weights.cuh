// Decodes any format for the 16-bit tensor cores, in the fragments that weights.cuh describes.
// Each weight is found exactly or in f32, and is rounded once.

// What the copies need to know of weights whose scales do not pass through shared memory.
template <int BYTES, int ROW_PITCH, bool IS_PACKED = false>
struct UnstagedScales {
  static constexpr int ROW_BYTES = BYTES, PITCH = ROW_PITCH, CODE_BYTES = 64 * ROW_BYTES;
  static constexpr int BLOCKS = 0, SCALE_BYTES = 0;
  static constexpr bool PACKED = IS_PACKED, STREAMS = true;
  static constexpr bool STORED_SCALES = false, SCALES_SUMS = false, REORDERS = false;
};

// In shared memory, byte `byte` of the unit that starts at `first`, in one of this thread's rows.
// Written so, all of a 16-byte piece in both rows takes one address and constant offsets.
template <int PITCH>
__device__ inline const u8* stored_byte(const u8* rows, int row, int first, int byte) {
  const int piece = swizzled<PITCH>(panel_row(), 0) ^ (first + byte / 16 * 16);
  return rows + piece + row * 8 * PITCH + byte % 16;
}

// `pair` gives a word with the pair's first code in slot 0, and its second in slot SECOND.
template <int BITS, int ROW_PITCH>
struct StoredCodes {
  using Geometry = UnstagedScales<8 * BITS, ROW_PITCH>;
  static constexpr int SECOND = BITS == 4 ? 4 : 1;
  const u8* rows;
  int first_byte;

  __device__ void read(const u8* start, int byte) { rows = start, first_byte = byte; }
  __device__ u32 pair(int step, int pair) const {
    const int byte = (2 * step + pair / 2) * BITS, lane_byte = threadIdx.x % 4 * BITS / 4;
    const u8* own = stored_byte<ROW_PITCH>(rows, pair % 2, first_byte, byte) + lane_byte;
    return BITS == 4 ? *own * 0x1001 : *reinterpret_cast<const u16*>(own);
  }
};

// A word for each step, with the four pairs' first codes in its low half.
struct PackedCodes {
  using Geometry = UnstagedScales<32, 32, true>;
  static constexpr int SECOND = 4;
  Vector<u8, 16> own;

  __device__ void read(const u8* unit, int) { own = load<16, true>(unit + threadIdx.x % 128 * 16); }
  __device__ u32 pair(int step, int pair) const { return own.words[step] >> 4 * pair; }
};

// The value of a code, for a whole warp. Each lane looks up one entry of a table for the others.
template <class Element>
struct WarpElement : Element {};
template <u32... VALUES>
struct WarpElement<Table<VALUES...>> {
  __device__ static float unpack(u32 word, int slot) {
    return __shfl_sync(0xFFFFFFFF, Table<VALUES...>::unpack(threadIdx.x, 0), word >> 4 * slot & 15);
  }
};

// A scaling holds what decoding needs of one block of two rows. This one works in f32, and leaves
// the weights HEADROOM times too small.
template <class T, class Element, class ScaleType, class ZeroType, int HEADROOM>
struct FloatScaling {
  using Scale = ScaleType;
  using Zero = ZeroType;
  static constexpr bool SCALES = !Same<Scale, Absent>::VALUE, ZEROS = !Same<Zero, Absent>::VALUE;
  static constexpr bool ADDS = ZEROS && !Same<Zero, ZeroPoint>::VALUE;
  float scales[2], zeros[2];

  __device__ static FloatScaling of(const BlockBits& bits) {
    FloatScaling own;
    UNROLL for (int row = 0; row < 2; ++row) {
      own.scales[row] = Scale::unpack(bits.scales[row], 0) / HEADROOM;
      own.zeros[row] = Zero::unpack(bits.zeros[row], 0) / (ADDS ? HEADROOM : 1);
    }
    return own;
  }
  __device__ FloatScaling from(int lane) const {
    FloatScaling theirs = {};
    UNROLL for (int row = 0; row < 2; ++row) {
      if constexpr (SCALES) theirs.scales[row] = from_lane(scales[row], lane);
      if constexpr (ZEROS) theirs.zeros[row] = from_lane(zeros[row], lane);
    }
    return theirs;
  }
  __device__ u32 decode(u32 codes, int second, int row) const {
    float values[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      values[i] = WarpElement<Element>::unpack(codes, i * second);
      if constexpr (ZEROS && !ADDS) values[i] -= zeros[row];
      if constexpr (SCALES) values[i] *= scales[row];
      if constexpr (ADDS) values[i] += zeros[row];
    }
    return T::pack(values);
  }
};

// For 4-bit integers, two at a time. Each member holds a 16-bit number for each row. In the
// mantissa of BASE a code is its own value, and taking away BASE and the zero point is exact.
template <class T, class Element, class ScaleType, class ZeroType>
struct PairScaling {
  using Scale = ScaleType;
  using Zero = ZeroType;
  static constexpr bool IS_BF16 = Pairs<T>::IS_BF16, POINTS = Same<Zero, ZeroPoint>::VALUE;
  static constexpr bool SCALES = !Same<Scale, Absent>::VALUE;
  // An f16 scale takes a second bf16 for its last three bits.
  static constexpr bool SPLITS = IS_BF16 && Same<Scale, f16>::VALUE;
  // An offset is added. So is what bf16 loses of BASE plus a zero point above 128.
  static constexpr bool ADDS = POINTS ? IS_BF16 : !Same<Zero, Absent>::VALUE;
  static constexpr float BASE = IS_BF16 ? 128 : 1024;
  static constexpr u32 BASES = IS_BF16 ? 0x43004300 : 0x64006400;
  static constexpr u32 ONES = IS_BF16 ? 0x3F803F80 : 0x3C003C00;
  u32 shifts, scales, rests, addends;

  __device__ static PairScaling of(const BlockBits& bits) {
    float shifts[2], scales[2], rests[2], addends[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const float scale = SCALES ? Scale::unpack(bits.scales[row], 0) : 1;
      const float zero = Zero::unpack(bits.zeros[row], 0);
      shifts[row] = -BASE - zero;
      const float lost = POINTS ? shifts[row] - T::round(shifts[row]) : 0;
      scales[row] = SPLITS ? T::round(scale) : scale;
      rests[row] = fabsf(scale) < infinity() ? scale - scales[row] : 0;
      addends[row] = !POINTS ? zero : lost ? lost * scale : 0;
    }
    // NVRTC 12.9 and 13.0 can crash on a conversion of constants beside wgmma.
    return {POINTS ? T::pack(shifts) : (BASES | Element::BIAS * 0x10001) ^ 0x80008000,
            SCALES ? T::pack(scales) : 0, SPLITS ? T::pack(rests) : 0, ADDS ? T::pack(addends) : 0};
  }
  __device__ PairScaling from(int lane) const {
    PairScaling theirs = *this;
    if constexpr (POINTS) theirs.shifts = from_lane(shifts, lane);
    if constexpr (SCALES) theirs.scales = from_lane(scales, lane);
    if constexpr (SPLITS) theirs.rests = from_lane(rests, lane);
    if constexpr (ADDS) theirs.addends = from_lane(addends, lane);
    return theirs;
  }
  __device__ u32 decode(u32 codes, int, int row) const {
    const auto own = [&](u32 both) {
      return row ? repeat_half<true>(both) : repeat_half<false>(both);
    };
    const u32 based = mask_and_flip(codes, 0x000F000F, BASES | Element::BIAS * 0x10001);
    const u32 whole = Pairs<T>::fma(based, ONES, own(shifts));
    if constexpr (SPLITS) {
      const u32 rest = Pairs<T>::fma(whole, own(rests), ADDS ? own(addends) : 0);
      return Pairs<T>::fma(whole, own(scales), rest);
    }
    if constexpr (ADDS) return Pairs<T>::fma(whole, own(scales), own(addends));
    return SCALES ? Pairs<T>::multiply(whole, own(scales)) : whole;
  }
};

// One thread's share of a unit, in which scales can change only every COLUMNS columns.
template <class Codes, class BlockScaling, int COLUMNS>
struct ComposedWeights : Codes::Geometry {
  using Scaling = BlockScaling;
  static constexpr int GRANULE = COLUMNS;
  // Under 16 columns, the lanes of a step are in different blocks, and each pair has its own.
  static constexpr int COUNT = GRANULE < 16 ? 8 : 64 / GRANULE;
  Codes codes;
  Scaling scalings[COUNT];

  // The lanes from `first_lane` on hold the scalings of this unit's granules.
  template <bool AGREE>
  __device__ void take(const Scaling& held, int first_lane) {
    UNROLL for (int i = 0; i < COUNT; ++i) scalings[i] = held.from(first_lane + i);
  }
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const Scaling& own = scalings[(2 * step + pair / 2) * COUNT / 8];
      pairs[pair] = own.decode(codes.pair(step, pair), Codes::SECOND, pair % 2);
    }
  }
};
