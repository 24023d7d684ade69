// Which tile of a matrix product a block works on.

// `rows` is 0 for a group that is skipped, and never reaches past the last row.
struct Group {
  int first_row, rows, matrix;
};

// Some rows of x, all in one group, times some panels of that group's matrix.
struct Tile {
  int first_row, rows, matrix, group;
  int first_panel;
  // Which of several unrelated products it belongs to.
  int job;
  // Whether its weights should pass through L2 and not stay, as when no other tile needs them.
  bool streams;
  // Where blocks divide K: this block's stages, and how many blocks before it send it their sums.
  int first_stage, end_stage, senders;
};

// Numbers the groups' tiles of TOKENS rows in group order, and finds them on the device.
// A whole warp calls `find`, with numbers that never go down.
// With a STEP, a group's tiles share its rows about evenly, in multiples of that.
template <int TOKENS, int STEP = TOKENS>
struct GroupWalk {
  static constexpr int PER_LANE = 4;
  int first_group = 0;
  u32 tiles_before = 0;

  template <class GroupAt>
  __device__ bool find(u32 number, int groups, GroupAt group_at, Tile& tile) {
    const int lane = threadIdx.x % 32;
    for (; first_group < groups; first_group += 32 * PER_LANE) {
      const int first = first_group + lane * PER_LANE;
      Group own[PER_LANE];
      u32 tiles[PER_LANE], own_tiles = 0;
      UNROLL for (int i = 0; i < PER_LANE; ++i) own[i] = group_at(min(first + i, groups - 1));
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        tiles[i] = first + i < groups ? (u32(own[i].rows) + TOKENS - 1) / TOKENS : 0;
        own_tiles += tiles[i];
      }
      const u32 through = running_sum(own_tiles);
      // It wraps around in every lane but the one that holds the tile.
      u32 within = number - tiles_before - (through - own_tiles);
      const u32 holders = __ballot_sync(0xFFFFFFFF, within < own_tiles);
      if (holders == 0) {
        tiles_before += __shfl_sync(0xFFFFFFFF, through, 31);
        continue;
      }
      UNROLL for (int i = 0; i < PER_LANE; ++i) {
        if (within < tiles[i]) {
          const u32 steps = (u32(own[i].rows) + STEP - 1) / STEP;
          const u32 each = STEP == TOKENS ? TOKENS : (steps + tiles[i] - 1) / tiles[i] * STEP;
          tile.first_row = own[i].first_row + within * each;
          tile.rows = min(own[i].rows - within * each, each);
          tile.matrix = own[i].matrix;
          tile.group = first + i;
          tile.streams = tiles[i] == 1;
        }
        within -= tiles[i];
      }
      const int holder = __ffs(holders) - 1;
      tile.first_row = __shfl_sync(0xFFFFFFFF, tile.first_row, holder);
      tile.rows = __shfl_sync(0xFFFFFFFF, tile.rows, holder);
      tile.matrix = __shfl_sync(0xFFFFFFFF, tile.matrix, holder);
      tile.group = __shfl_sync(0xFFFFFFFF, tile.group, holder);
      tile.streams = __shfl_sync(0xFFFFFFFF, int(tile.streams), holder);
      return true;
    }
    return false;
  }
};

// Copies 16 bytes into shared memory, of which only the first `live` exist and the rest are zeros.
template <bool ALIGNED>
__device__ inline void copy_piece(u8* target, const u8* source, int live) {
  if constexpr (ALIGNED) {
    copy_async(target, source, live > 0);
  } else {
#pragma unroll 1
    for (int byte = 0; byte < 16; ++byte) target[byte] = byte < live ? source[byte] : 0;
  }
}

// Copies a tile's rows of x, UNITS times 128 bytes at a go, from wherever each row is.
// Rows past the tile's end are left as they are: their products are never stored.
template <int TOKENS, int K, int UNITS, int THREADS, bool ALIGNED, int ELEMENT_BYTES = 2>
struct RowCopier {
  static constexpr int ROWS_AT_ONCE = THREADS / 8;
  static constexpr int OWN_ROWS = (TOKENS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
  static constexpr int UNITS_AT_ONCE = ROWS_AT_ONCE > TOKENS ? ROWS_AT_ONCE / TOKENS : 1;
  const u8* rows[OWN_ROWS];
  int tile_rows;

  __device__ static int row(int i) {
    return (threadIdx.x % THREADS / 8 + i * ROWS_AT_ONCE) % TOKENS;
  }

  // `locate` gives the address of a row, or null for a row of zeros.
  template <class Locate>
  __device__ void open(const Tile& tile, Locate locate) {
    tile_rows = tile.rows;
    UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
      rows[i] = reinterpret_cast<const u8*>(locate(tile.first_row + min(row(i), tile.rows - 1)));
    }
  }
  __device__ void copy(u8* stage, int first_unit) const {
    const int piece = threadIdx.x % 8 * 16;
    UNROLL for (int first = 0; first < UNITS; first += UNITS_AT_ONCE) {
      const int unit = first + threadIdx.x % THREADS / 8 / TOKENS;
      const int byte = (first_unit + unit) * 128 + piece;
      UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
        if (unit < UNITS && row(i) < tile_rows) {
          u8* target = stage + unit * TOKENS * 128 + swizzled<128>(row(i), piece);
          copy_piece<ALIGNED>(target, rows[i] + byte, rows[i] ? ELEMENT_BYTES * K - byte : 0);
        }
      }
    }
  }
};

// Copies the scales of a stage's panels as they are stored, in any layout: SPAN of each row's
// COLUMNS. They are too narrow for TMA, so they travel as the aligned words that hold them.
template <int COLUMNS, int SPAN, int PANELS, int THREADS>
struct ScaleCopier {
  // Such rows start anywhere in a word, so each takes one more.
  static constexpr bool RAGGED = COLUMNS % 4;
  static constexpr int WORDS = (SPAN + 3) / 4 + RAGGED;
  static constexpr int LANES = THREADS > 128 ? THREADS / 64 : WORDS > 2 ? 4 : 2;
  static constexpr int PER_PANEL = 64 * LANES / THREADS;
  const u8* rows[PANELS][PER_PANEL];
  // The columns that this thread may fetch in words. It has to move the bytes of others itself.
  int word_columns = 0x7FFFFFFF;

  __device__ bool in_words(int first) const { return first + 4 * WORDS <= word_columns; }
  __device__ static int row(int i) { return threadIdx.x % THREADS / LANES + i * THREADS / LANES; }
  // The bytes before a row's first scale in its first word.
  __device__ static int lead(const u8* row) { return RAGGED ? u64(row) % 4 : 0; }

  // `locate` gives the address of a row of this panel. No word may start before `scales`, or end
  // after the row at `highest`: compute-sanitizer counts even the bytes that are not live.
  template <class Locate>
  __device__ void open(int panel, const u8* scales, const u8* highest, const ScaleLayout& layout,
                       Locate locate) {
    UNROLL for (int i = 0; i < PER_PANEL; ++i) {
      const u8* own = rows[panel][i] = locate(row(i));
      const bool may_lead = RAGGED && !layout.tiles_per_row && own - lead(own) >= scales;
      const bool overruns = RAGGED && own + (0 - u32(u64(own + COLUMNS))) % 4 > highest;
      if (overruns && !layout.tiles_per_row) word_columns = min(word_columns, COLUMNS);
      if (layout.column_step() != 1 || (u64(own) % 4 && !may_lead)) word_columns = 0;
    }
  }
  // From column `first` on. Past the last there are zeros.
  __device__ void copy(int panel, const ScaleLayout& layout, u8* target, u32 first) const {
    UNROLL for (int j = 0; j < PER_PANEL * ((WORDS + LANES - 1) / LANES); ++j) {
      const int i = j % PER_PANEL, word = j / PER_PANEL * LANES + threadIdx.x % LANES;
      if (WORDS % LANES && word >= WORDS) continue;
      const u8* own = rows[panel][i];
      const int quad = first / 4 + word, column = 4 * quad - lead(own);
      const u8* source = own - lead(own) + quad * (layout.tiles_per_row ? 512 : 4);
      const int live = max(min(COLUMNS - column, 4), 0);
      copy_word_async(target + (row(i) * WORDS + word) * 4, source, live);
    }
  }
  __device__ void copy_bytes(int panel, const ScaleLayout& layout, u8* target, u32 first) const {
    UNROLL for (int i = 0; i < PER_PANEL; ++i) {
#pragma unroll 1
      for (int byte = 0; byte < 4 * WORDS; ++byte) {
        if (byte / 4 % LANES != threadIdx.x % LANES) continue;
        const u8* own = rows[panel][i];
        const u32 column = first / 4 * 4 + byte - lead(own);
        target[row(i) * WORDS * 4 + byte] = column < COLUMNS ? own[layout.in_row(column)] : 0;
      }
    }
  }
};
