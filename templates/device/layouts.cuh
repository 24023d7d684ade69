// Arguments whose shape in memory is known only at run time, and the tiled scale layout.

// The distance between rows, in elements. Where leading axes do not merge into one, a further
// `gap` follows every `run` rows; otherwise `run` is 0.
struct RowStride {
  i64 step, run, gap;

  template <bool MERGED = false>
  __device__ i64 offset(i64 row) const {
    return row * step + (MERGED || run == 0 ? 0 : row / run * gap);
  }
  friend __device__ i64 operator*(i64 row, const RowStride& stride) { return stride.offset(row); }
};

// Whether every row starts on a multiple of 16 bytes.
template <class T>
__device__ inline bool rows_are_aligned(const T* first, i64 stride) {
  return (u64(first) | stride * sizeof(T)) % 16 == 0;
}

template <class T>
__device__ inline bool rows_are_aligned(const T* first, const RowStride& stride) {
  return rows_are_aligned(first, stride.step | stride.gap);
}

// Integers of any id type.
struct Ids {
  enum Type : i64 { I32, U32, I64 };
  const void* data;
  Type type;

  __device__ i64 operator[](i64 i) const {
    // With no branch, the loads of several ids overlap.
    const int* words = static_cast<const int*>(data) + (type == I64 ? 2 * i : i);
    const int low = words[0], high = words[type == I64];
    return u64(type == I64 ? high : type == I32 ? low >> 31 : 0) << 32 | u32(low);
  }
};

// One f32 for every `run` entries (for each, if `run` is 0), or `value` for all if `data` is null.
struct Factor {
  const float* data;
  i64 stride, run;
  float value;

  __device__ float operator[](i64 i) const {
    return data ? data[(run ? i / run : i) * stride] : value;
  }
};

// Scales in tiles of 128 rows by 4 columns, as cuBLAS and CUTLASS read them.
__device__ inline i64 tiled_offset(i64 row, u32 column, i64 tiles_per_row) {
  const u32 within = u32(row) % 128;
  return ((row >> 7) * tiles_per_row + column / 4) * 512 +
         (within % 32 * 16 + within / 32 * 4 + column % 4);
}

// Block scales in any layout. `rows_per_matrix` is 0 for one matrix, `tiles_per_row` 0 if untiled.
struct ScaleLayout {
  i64 rows_per_matrix, matrix_stride, row_stride, column_stride, tiles_per_row;

  // Where the matrix that holds `row` starts. `row` then counts from there.
  __device__ i64 find_matrix(i64& row) const {
    const i64 matrix = rows_per_matrix ? row / rows_per_matrix : 0;
    row -= matrix * rows_per_matrix;
    return matrix * matrix_stride;
  }
  __device__ i64 in_matrix(i64 row, u32 column) const {
    return tiles_per_row ? tiled_offset(row, column, tiles_per_row)
                         : row * row_stride + column * column_stride;
  }
  __device__ i64 offset(i64 row, u32 column) const {
    const i64 start = find_matrix(row);
    return start + in_matrix(row, column);
  }
  __device__ int column_step() const { return tiles_per_row ? 1 : column_stride; }
  __device__ int in_row(u32 column) const {
    return tiles_per_row ? column / 4 * 512 + column % 4 : column * column_stride;
  }
};

// Of the scale that ROWS neighbouring rows of a matrix share. `rows_per_matrix` counts them all.
template <i64 ROWS>
__device__ inline i64 blocked_offset(const ScaleLayout& layout, i64 row, u32 column) {
  const i64 start = layout.find_matrix(row);
  return start + layout.in_matrix(u64(row) / ROWS, column);
}

// Stores a scale, and with a row's last one the zeros that fill its tile.
template <int COLUMNS>
__device__ inline void store_tiled(u8* scales, i64 row, u32 column, u8 scale) {
  u8* place = scales + tiled_offset(row, column, (COLUMNS + 3) / 4);
  *place = scale;
  if (column == COLUMNS - 1) {
    UNROLL for (int i = 1; i <= 3 - (COLUMNS - 1) % 4; ++i) place[i] = 0;
  }
}

// Zeroes the rows that pad each matrix's last tiles. A `task` is one 16-byte line of a tile.
template <int COLUMNS, bool ALIGNED>
__device__ inline void zero_tile_padding(u8* scales, i64 matrices, i64 rows, i64 task) {
  constexpr int TILES = (COLUMNS + 3) / 4;
  const i64 matrix = task / (TILES * 32);
  const int line = task % (TILES * 32);
  if (matrix >= matrices) return;
  u8* last_tiles = scales + ((matrix + 1) * ((rows + 127) / 128) - 1) * TILES * 512;
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    if (quarter * 32 + line % 32 >= rows % 128) {
      store<ALIGNED>(last_tiles + line * 16 + quarter * 4, Vector<u8, 4>{});
    }
  }
}
