// Scales and zeros of any type and block, which a product reads straight from global memory.

struct E8m0Scale {
  u8 bits;

  __device__ static float unpack(u32 word, int) { return e8m0_value(word); }
};

struct F32Scale {
  u32 bits;

  __device__ static float unpack(u32 word, int) { return __uint_as_float(word); }
};

// It is taken from a code before the scale applies. A zero of any other type is added after.
struct ZeroPoint {
  u8 bits;

  __device__ static float unpack(u32 word, int) { return float(word); }
};

// A part that the format lacks, or that the epilogue applies.
struct Absent {
  __device__ static float unpack(u32, int) { return 0; }
};

template <class A, class B>
struct Same {
  static constexpr bool VALUE = false;
};
template <class A>
struct Same<A, A> {
  static constexpr bool VALUE = true;
};

// As they are stored, for one block of a thread's two rows.
struct BlockBits {
  u32 scales[2], zeros[2];
};

// A thread's two rows of one part. With AGREE, the second is known to be the first.
template <class T, bool AGREE>
struct PartRows {
  const T* rows[2];

  __device__ void fetch(const ScaleLayout& layout, u32 block, u32 (&bits)[2]) const {
    // Only bytes can be tiled.
    const int step = layout.column_step(), quad_step = layout.tiles_per_row ? 512 : 4 * step;
    const int column = sizeof(T) == 1 ? block / 4 * quad_step + block % 4 * step
                                      : block * int(layout.column_stride);
    bits[0] = rows[0][column].bits;
    bits[1] = AGREE ? bits[0] : rows[1][column].bits;
  }
};

// Gives the four lanes that share two rows what one of them holds.
template <class T>
__device__ inline T from_lane(T own, int lane) {
  return __shfl_sync(0xFFFFFFFF, own, lane, 4);
}
