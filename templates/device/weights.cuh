// Decodes weights in registers, as the first operand of a tensor-core product.
//
// A panel is 64 rows, 16 for each warp of a warpgroup, and a unit is 64 of its columns: four steps
// of 16. In a step a thread holds four pairs. With g = lane / 4 and c = lane % 4 * 2, they are
// columns (c, c + 1) of rows g and g + 8, and then columns (c + 8, c + 9) of the same rows.

// In shared memory, each row's 16-byte pieces are shuffled to avoid bank conflicts, as TMA does it.
template <int ROW_BYTES>
__device__ inline int swizzled(int row, int byte) {
  const int offset = row * ROW_BYTES + byte;
  return offset ^ (offset >> 3 & (ROW_BYTES - 16));
}

// The first of this thread's two rows in a panel.
__device__ inline int panel_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

// Where this lane points load_matrices, for its warp's 16 rows and the 32 bytes from `byte` on.
template <int ROW_BYTES>
__device__ inline int fragment_row(int byte) {
  const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
  return swizzled<ROW_BYTES>(row, byte + threadIdx.x / 16 % 2 * 16);
}

// What decoding needs to know of the activation type.
template <class T>
struct Pairs {
  static constexpr bool IS_BF16 = T::MANTISSA_BITS == 7;
  // With its fields in T's places, an E2M1 code is its value divided by this.
  static constexpr u32 FP4_FACTOR = IS_BF16 ? 0x7E807E80 : 0x74007400;  // 2^126 or 2^14

  __device__ static u32 multiply(u32 a, u32 b) {
    if constexpr (IS_BF16) return multiply_bf16x2(a, b);
    else return multiply_f16x2(a, b);
  }
  // From the sign in bit 15 and the magnitude in bits 6 to 8 of each half, with anything between.
  __device__ static u32 from_fields(u32 fields) {
    return IS_BF16 ? fields & 0x81C081C0 : (fields & 0x80008000) | (fields << 3 & 0x0E000E00);
  }
};

// In shared memory, rows are PITCH bytes long and may hold several units, since TMA takes about
// four cycles for a row however short it is. `read` is given the rows, and where its unit starts.
template <int ROW_PITCH>
struct PlainCodes {
  static constexpr int ROW_BYTES = 128, PITCH = ROW_PITCH;
  static constexpr bool IS_FP4 = false, PERMUTES_X = false;
  const u8* rows;

  __device__ void read(const u8* start, int) { rows = start; }
  template <class T>
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    load_matrices(pairs, rows + fragment_row<PITCH>(step * 32));
  }
};

template <int ROW_PITCH>
struct Fp8Codes {
  static constexpr int ROW_BYTES = 64, PITCH = ROW_PITCH;
  static constexpr bool IS_FP4 = false, PERMUTES_X = false;
  const u8* rows;
  int first_byte;

  __device__ void read(const u8* start, int byte) { rows = start, first_byte = byte; }
  template <class T>
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const int byte = first_byte + step * 16 + pair / 2 * 8 + threadIdx.x % 4 * 2;
      const int place = swizzled<PITCH>(panel_row() + pair % 2 * 8, byte);
      const u32 codes = *reinterpret_cast<const u16*>(rows + place);
      const float values[2] = {e4m3::unpack(codes, 0), e4m3::unpack(codes, 1)};
      pairs[pair] = T::pack(values);
    }
  }
};

// A word for each step. Each half holds four codes, with their bits placed so that shifts by
// little, most of them to the left, bring a pair's fields into position.
struct PackedFp4Codes {
  static constexpr int ROW_BYTES = 32, PITCH = 32;
  static constexpr bool IS_FP4 = true, PERMUTES_X = false;
  Vector<u8, 16> own;

  __device__ void read(const u8* unit, int) { own = load<16, true>(unit + threadIdx.x % 128 * 16); }
  template <class T>
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    const u32 word = own.words[step];
    pairs[0] = Pairs<T>::from_fields(word);
    pairs[1] = Pairs<T>::from_fields(word << 6);
    pairs[2] = Pairs<T>::from_fields(select_bits(0x80008000, word << 2, word << 3));
    pairs[3] = Pairs<T>::from_fields(select_bits(0x80008000, word << 1, word >> 4));
  }
};

// As stored, a thread takes one word from each 32 columns of a row, and pairs its nibbles p and
// p + 4. A sum does not care about the order of K, provided that x is permuted to match.
template <int ROW_PITCH>
struct StoredFp4Codes {
  static constexpr int ROW_BYTES = 32, PITCH = ROW_PITCH;
  static constexpr bool IS_FP4 = true, PERMUTES_X = true;
  u32 words[4];

  __device__ void read(const u8* rows, int byte) { load_matrices(words, rows + fragment_row<PITCH>(byte)); }
  template <class T>
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const u32 nibbles = words[step / 2 * 2 + pair % 2] >> step % 2 * 8 & 0x000F000F << pair / 2 * 4;
      // One multiplication puts a copy of each nibble under the sign and one under the exponent.
      pairs[pair] = Pairs<T>::from_fields(nibbles * (0x1040 >> pair / 2 * 4));
    }
  }
};

// Eight neighbouring values of x as the pairs that StoredFp4Codes makes: those of two steps.
__device__ inline void permute_like_stored(const u8* piece, u32 (&pairs)[4]) {
  const Vector<u8, 16> own = load<16, true>(piece);
  UNROLL for (int p = 0; p < 4; ++p) {
    pairs[p] = __byte_perm(own.words[p / 2], own.words[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
  }
}

// The scale types give each block a pair: the scale of row g, then that of row g + 8.
// A packed word holds two blocks' pairs: one in its even bytes, and one in its odd bytes.
struct NoScales {
  static constexpr int BLOCKS = 0;
  template <class T>
  static constexpr bool AFTER_PRODUCT = false;
};

// Each is held times FP4_FACTOR / 128, which T can hold exactly, so one exact multiplication
// decodes a pair. The sums then lack a factor of 128.
struct E4m3Scales {
  static constexpr int BLOCKS = 4;
  template <class T>
  static constexpr bool AFTER_PRODUCT = false;

  template <class T>
  __device__ static u32 from_stored(u32 upper, u32 lower) {
    constexpr float FOLD = Pairs<T>::IS_BF16 ? 0x1p119f : 0x1p7f;
    const u32 codes = upper | lower << 8;
    const float values[2] = {e4m3::unpack(codes, 0) * FOLD, e4m3::unpack(codes, 1) * FOLD};
    return T::pack(values);
  }
  // A packed scale is bits 7 to 14 of that f16. The bf16 has the same ones, under three 1 bits.
  template <class T>
  __device__ static u32 from_packed(u32 bytes, int odd) {
    if constexpr (Pairs<T>::IS_BF16) return mask_and_set(odd ? bytes >> 4 : bytes << 4, 0x0FF00FF0, 0x70007000);
    else return (odd ? bytes >> 1 : bytes << 7) & 0x7F807F80;
  }
  template <class T, bool IS_FP4>
  __device__ static u32 apply(u32 pair, u32 scale) { return Pairs<T>::multiply(pair, scale); }
};

// Held as bf16. They do not fit in f16, so there they multiply each block's f32 sum instead.
// Decoding takes two multiplications, which are exact for every scale.
struct E8m0Scales {
  static constexpr int BLOCKS = 2;
  template <class T>
  static constexpr bool AFTER_PRODUCT = !Pairs<T>::IS_BF16;

  template <class T>
  __device__ static u32 from_stored(u32 upper, u32 lower) {
    // Byte 0 is a subnormal. Byte 255 reads as infinity, and infinity times 0 is NaN.
    const u32 powers = max_bf16x2((upper | lower << 16) << 7, 0x00400040);
    return fma_bf16x2(powers, 0, powers);
  }
  template <class T, bool IS_FP4>
  __device__ static u32 apply(u32 pair, u32 scale) {
    if constexpr (IS_FP4) pair = Pairs<T>::multiply(pair, Pairs<T>::FP4_FACTOR);
    return AFTER_PRODUCT<T> ? pair : multiply_bf16x2(pair, scale);
  }
};

// Packed times 2^110, so that one multiplication decodes a bf16 pair. The sums then lack 2^16.
// Weights for which that would not be exact are not packed.
struct FoldedE8m0Scales {
  static constexpr int BLOCKS = 2;
  template <class T>
  static constexpr bool AFTER_PRODUCT = !Pairs<T>::IS_BF16;

  template <class T>
  __device__ static u32 from_packed(u32 bytes, int odd) {
    const u32 powers = (odd ? bytes >> 1 : bytes << 7) & 0x7F807F80;
    return AFTER_PRODUCT<T> ? powers - 110 * 0x00800080 : powers;
  }
  template <class T, bool IS_FP4>
  __device__ static u32 apply(u32 pair, u32 scale) {
    return Pairs<T>::multiply(pair, AFTER_PRODUCT<T> ? Pairs<T>::FP4_FACTOR : scale);
  }
};

// One thread's share of a unit.
template <class T, class Codes, class Scales, bool IS_PACKED>
struct Weights {
  static constexpr bool PACKED = IS_PACKED;
  static constexpr int ROW_BYTES = Codes::ROW_BYTES, PITCH = Codes::PITCH, BLOCKS = Scales::BLOCKS;
  // A unit in shared memory. Scales as stored are too narrow and too unaligned to be copied there.
  static constexpr int CODE_BYTES = 64 * ROW_BYTES, SCALE_BYTES = PACKED ? 64 * BLOCKS : 0;
  static constexpr bool LOADS_SCALES = BLOCKS && !PACKED;
  static constexpr bool SCALES_SUMS = Scales::template AFTER_PRODUCT<T>;
  static constexpr bool PERMUTES_X = Codes::PERMUTES_X;
  // A thread's columns lie in one block for each half of the unit, or if packed for each step.
  static constexpr int OWN_BLOCKS = PACKED ? BLOCKS : 2;
  Codes codes;
  u32 scales[OWN_BLOCKS];

  // For weights that are not packed, `own` is the pair of scales of block lane % BLOCKS.
  __device__ void read(const u8* rows, int byte, const u8* unit_scales, u32 own) {
    codes.read(rows, byte);
    if constexpr (PACKED) {
      const auto bytes = load<2 * BLOCKS, true>(unit_scales + threadIdx.x % 128 / 4 * 2 * BLOCKS);
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        scales[block] = Scales::template from_packed<T>(bytes.words[block / 2], block % 2);
      }
    } else if constexpr (LOADS_SCALES) {
      UNROLL for (int half = 0; half < 2; ++half) {
        scales[half] = __shfl_sync(0xFFFFFFFF, own, BLOCKS == 2 ? half : 2 * half + threadIdx.x / 2 % 2, 4);
      }
    }
  }
  __device__ static u32 scale_pair(const u32 (&stored)[2]) {
    return Scales::template from_stored<T>(stored[0], stored[1]);
  }
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    codes.template decode<T>(step, pairs);
    if constexpr (BLOCKS > 0) {
      const u32 both = scales[step * OWN_BLOCKS / 4];
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const u32 scale = pair % 2 ? repeat_half<true>(both) : repeat_half<false>(both);
        pairs[pair] = Scales::template apply<T, Codes::IS_FP4>(pairs[pair], scale);
      }
    }
  }
};

// A weight matrix or a bank of them, with strides in bytes. A packed one has a row per panel.
struct Matrices {
  const u8* data;
  i64 matrix_stride, row_stride;

  __device__ const u8* row(i64 matrix, i64 row) const {
    return data + matrix * matrix_stride + row * row_stride;
  }
};

// Reads the scales of this thread's two rows from global memory, in any layout.
template <int BLOCKS, int COLUMNS>
struct ScaleReader {
  const u8* rows[2];
  int column_stride, quad_stride;

  // `first_row` counts through all the matrices, and `last_row` is the last of this one.
  __device__ void open(const u8* scales, const ScaleLayout& layout, i64 first_row, i64 last_row) {
    column_stride = layout.tiles_per_row ? 1 : layout.column_stride;
    quad_stride = layout.tiles_per_row ? 512 : 4 * column_stride;
    const int per_sector = layout.tiles_per_row ? 4 : 32;
    UNROLL for (int i = 0; i < 2; ++i) {
      rows[i] = scales + layout.offset(min(first_row + panel_row() + 8 * i, last_row), 0);
      // Reading a stage ahead then hides the latency that is left.
      for (int column = threadIdx.x % 4 * per_sector; column < COLUMNS; column += 4 * per_sector) {
        prefetch_to_l2(rows[i] + offset(column));
      }
    }
  }
  __device__ int offset(u32 column) const { return column / 4 * quad_stride + column % 4 * column_stride; }
  __device__ void read(int unit, u32 (&stored)[2]) const {
    const int place = offset(min(unit * BLOCKS + int(threadIdx.x % BLOCKS), COLUMNS - 1));
    UNROLL for (int i = 0; i < 2; ++i) stored[i] = rows[i][place];
  }
};
