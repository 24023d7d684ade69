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

  __device__ static u32 multiply(u32 a, u32 b) {
    if constexpr (IS_BF16) return multiply_bf16x2(a, b);
    else return multiply_f16x2(a, b);
  }
  __device__ static u32 fma(u32 a, u32 b, u32 c) {
    if constexpr (IS_BF16) return fma_bf16x2(a, b, c);
    else return fma_f16x2(a, b, c);
  }
  // From the sign in bit 15 and the magnitude in bits 6 to 8 of each half, with anything between.
  // That is an E2M1 code's value times 2^-126 in bf16, or 2^-14 in f16.
  __device__ static u32 from_fields(u32 fields) {
    return IS_BF16 ? fields & 0x81C081C0 : (fields & 0x80008000) | (fields << 3 & 0x0E000E00);
  }
};

// In shared memory, rows are PITCH bytes long and may hold several units, since TMA takes about
// four cycles for a row however short it is. `read` is given the rows, and where its unit starts.
template <int ROW_PITCH>
struct PlainCodes {
  static constexpr int ROW_BYTES = 128, PITCH = ROW_PITCH;
  static constexpr bool OFFSET = false, REORDERS = false;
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
  static constexpr bool OFFSET = false, REORDERS = false;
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
  static constexpr bool OFFSET = false, REORDERS = false;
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

// As stored, a byte is a pair. Each code becomes the byte 64 + 8 * value through a table, and that
// becomes the low byte of a number: 3/4 + value / 32 in bf16, or 17/16 + value / 128 in f16.
// The multiplication by the scale also takes the offset away, and is exact.
//
// A sum does not care about the order of K. Where x passes through registers and can follow, the
// thread takes 16 neighbouring columns of a unit, four in each step, and need not pick out bytes.
template <int ROW_PITCH, bool ANY_ORDER>
struct StoredFp4Codes {
  static constexpr int ROW_BYTES = 32, PITCH = ROW_PITCH;
  static constexpr bool OFFSET = true, REORDERS = ANY_ORDER;
  template <class T>
  static constexpr u32 MINUS_OFFSET = Pairs<T>::IS_BF16 ? 0xBF40BF40 : 0xBC40BC40;
  // For each step and row, four codes in the low half.
  u32 codes[4][2];

  __device__ void read(const u8* rows, int byte) {
    const u32 lane = threadIdx.x % 4;
    UNROLL for (int j = 0; j < 4; ++j) {
      const int half = j / 2, row = j % 2, own_row = panel_row() + 8 * row;
      UNROLL for (int step = 2 * half; step < 2 * half + 2; ++step) {
        if constexpr (REORDERS) {
          const auto piece = load<8, true>(rows + swizzled<PITCH>(own_row, byte + 8 * lane));
          codes[step][row] = piece.words[half] >> step % 2 * 16;
        } else {
          const auto piece = load<16, true>(rows + swizzled<PITCH>(own_row, byte + 16 * half));
          const u32* words = piece.words + step % 2 * 2;
          codes[step][row] = permute_bytes(words[0], words[1], 0x40 + lane * 0x11);
        }
      }
    }
  }
  template <class T>
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    constexpr u32 HIGH_BYTE = Pairs<T>::IS_BF16 ? 0x3F : 0x3C;
    UNROLL for (int row = 0; row < 2; ++row) {
      // A code with its top bit set looks up 0, so each sign has a table.
      const u32 levels = permute_bytes(0x4C484440, 0x70605850, codes[step][row]) +
                         permute_bytes(0x34383C40, 0x10202830, codes[step][row] ^ 0x8888);
      pairs[row] = permute_bytes(levels, HIGH_BYTE, 0x4140);
      pairs[row + 2] = permute_bytes(levels, HIGH_BYTE, 0x4342);
    }
  }
};

// The scale types give each block a pair: the scale of row g, then that of row g + 8.
// A packed word holds two blocks' pairs: one in its even bytes, and one in its odd bytes.
struct NoScales {
  static constexpr int BLOCKS = 0;
  template <class T>
  static constexpr bool AFTER_PRODUCT = false;
};

struct E4m3Scales {
  static constexpr int BLOCKS = 4;
  template <class T>
  static constexpr bool AFTER_PRODUCT = false;

  template <class T>
  __device__ static u32 from_stored(u32 upper, u32 lower) {
    const u32 codes = upper | lower << 8;
    const float values[2] = {e4m3::unpack(codes, 0), e4m3::unpack(codes, 1)};
    return T::pack(values);
  }
  // Times 2^119 in bf16 or 2^7 in f16, so the sums lack a factor of 128. A packed scale is
  // bits 7 to 14 of that f16. The bf16 has the same ones, under three 1 bits.
  template <class T>
  __device__ static u32 from_packed(u32 bytes, int odd) {
    if constexpr (!Pairs<T>::IS_BF16) return (odd ? bytes >> 1 : bytes << 7) & 0x7F807F80;
    else return mask_and_set(odd ? bytes >> 4 : bytes << 4, 0x0FF00FF0, 0x70007000);
  }
};

// Held as bf16. They do not fit in f16, so there they multiply each block's f32 sum instead.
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
  // Packed times 2^110, so in bf16 the sums lack 2^16. Weights for which that would not be exact
  // are not packed.
  template <class T>
  __device__ static u32 from_packed(u32 bytes, int odd) {
    const u32 powers = (odd ? bytes >> 1 : bytes << 7) & 0x7F807F80;
    return AFTER_PRODUCT<T> ? powers - 110 * 0x00800080 : powers;
  }
};

// One thread's share of a unit.
template <class T, class Codes, class Scales, bool IS_PACKED>
struct Weights {
  static constexpr bool PACKED = IS_PACKED, SCALES_SUMS = Scales::template AFTER_PRODUCT<T>;
  static constexpr int ROW_BYTES = Codes::ROW_BYTES, PITCH = Codes::PITCH, BLOCKS = Scales::BLOCKS;
  static constexpr int CODE_BYTES = 64 * ROW_BYTES, SCALE_BYTES = 64 * BLOCKS;
  static constexpr bool STORED_SCALES = BLOCKS && !PACKED, REORDERS = Codes::REORDERS;
  static constexpr bool STREAMS = false;
  Codes codes;
  u32 scales[BLOCKS ? BLOCKS : 1];

  __device__ void read_packed_scales(const u8* unit) {
    const auto bytes = load<2 * BLOCKS, true>(unit + threadIdx.x % 128 / 4 * 2 * BLOCKS);
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      scales[block] = Scales::template from_packed<T>(bytes.words[block / 2], block % 2);
    }
  }
  // The lanes that share two rows convert one block each, which may be the only one that they need.
  __device__ void read_stored_scales(const u8* upper, const u8* lower) {
    const u32 block = threadIdx.x % 4 * BLOCKS / 4;
    const u32 own = Scales::template from_stored<T>(upper[block], lower[block]);
    UNROLL for (int each = 0; each < BLOCKS; ++each) {
      scales[each] = REORDERS ? own : __shfl_sync(0xFFFFFFFF, own, each * 4 / BLOCKS, 4);
    }
  }
  __device__ void decode(int step, u32 (&pairs)[4]) const {
    codes.template decode<T>(step, pairs);
    if constexpr (BLOCKS > 0 && (ROW_BYTES == 32 || !SCALES_SUMS)) {
      // In place of the scale, what brings FP4 codes to their values in f16: 2^14 or 2^7.
      const u32 both = !SCALES_SUMS ? scales[step * BLOCKS / 4] : PACKED ? 0x74007400 : 0x58005800;
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        const auto own = [&](u32 rows) {
          return pair % 2 ? repeat_half<true>(rows) : repeat_half<false>(rows);
        };
        if constexpr (Codes::OFFSET) {
          const u32 offsets = Pairs<T>::multiply(both, Codes::template MINUS_OFFSET<T>);
          pairs[pair] = Pairs<T>::fma(pairs[pair], own(both), own(offsets));
        } else {
          pairs[pair] = Pairs<T>::multiply(pairs[pair], own(both));
        }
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
