// Einsums on the 16-bit tensor cores, between 8 heads and rows that each lane loads for itself.

template <class T>
__device__ inline void mma_of(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (T::MANTISSA_BITS == 7) mma_bf16(sums, a, b0, b1);
  else mma_f16(sums, a, b0, b1);
}

// One element of each vector, as a pair of T. They must be exact in it.
template <class T, class Stored, int N>
__device__ inline u32 pair_of(const Vector<Stored, N>& low, int i, const Vector<Stored, N>& high,
                              int k) {
  if constexpr (sizeof(Stored) == 2) {
    return __byte_perm(low.words[i / 2], high.words[k / 2], 0x5410 + i % 2 * 0x22 + k % 2 * 0x2200);
  } else {
    const float values[2] = {float(low[i]), float(high[k])};
    return T::pack(values);
  }
}

// Two floats as PARTS pairs of T that add up to them. Three parts of bf16 hold any f32.
template <class T, int PARTS>
__device__ inline void split_pair(float low, float high, u32 (&parts)[PARTS]) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    const u32 mask = part < PARTS - 1 ? 0xFFFF0000 : 0xFFFFFFFF;
    const float kept[2] = {__uint_as_float(__float_as_uint(low) & mask),
                           __uint_as_float(__float_as_uint(high) & mask)};
    parts[part] = T::pack(kept);
    low -= kept[0], high -= kept[1];
  }
}

// The addresses of ROWS rows, one in each lane.
template <class T, int ROWS>
struct LaneRows {
  const T* own;

  __device__ const T* at(int row) const {
    return reinterpret_cast<const T*>(__shfl_sync(0xFFFFFFFF, u64(own), row));
  }
};

// From global memory, past caches that could only lose more useful lines to it.
template <int N, bool ALIGNED, class T>
__device__ inline Vector<T, N> load_once(const T* source) {
  if constexpr (ALIGNED && N * sizeof(T) == 16) {
    const uint4 quad = __ldcs(reinterpret_cast<const uint4*>(source));
    return {quad.x, quad.y, quad.z, quad.w};
  } else {
    return load<N, ALIGNED>(source);
  }
}

// A row of LENGTH values for each quad of lanes, which take its runs of RUN in turn.
template <class T, int PARTS, int LENGTH, int RUN>
struct Queries {
  static constexpr int RUNS = LENGTH / (4 * RUN), PAIRS = LENGTH / 8;
  // The instruction has room for 16 rows, so its lower 8 hold other columns of the same ones.
  u32 operands[PARTS][(PAIRS + 3) / 4][4] = {};

  __device__ void set(int run, const Vector<float, RUN>& values) {
    UNROLL for (int i = 0; i < RUN; i += 2) {
      const int pair = (run * RUN + i) / 2;
      u32 parts[PARTS];
      split_pair<T>(values[i], values[i + 1], parts);
      UNROLL for (int part = 0; part < PARTS; ++part) {
        operands[part][pair / 4][pair % 2 * 2 + pair % 4 / 2] = parts[part];
      }
    }
  }

  // Each quad gives a key, laid out as the queries are. A lane gets its own query's products with
  // the keys 2c and 2c + 1, where c is its place in the quad.
  template <class Stored>
  __device__ void multiply(const Vector<Stored, RUN> (&key)[RUNS], float& even, float& odd) const {
    const auto pair = [&](int number) -> u32 {
      const int run = 2 * number / RUN, i = 2 * number % RUN;
      if (number >= PAIRS) return 0;
      return sizeof(Stored) == 2 ? key[run].words[i / 2] : pair_of<T>(key[run], i, key[run], i + 1);
    };
    float upper[4] = {}, lower[4] = {};
    UNROLL for (int part = PARTS - 1; part >= 0; --part) {
      UNROLL for (int first = 0; first < PAIRS; first += 4) {
        mma_of<T>(upper, operands[part][first / 4], pair(first), pair(first + 1));
        if (first + 2 < PAIRS) {
          mma_of<T>(lower, operands[part][first / 4], pair(first + 2), pair(first + 3));
        }
      }
    }
    even = upper[0] + lower[2], odd = upper[1] + lower[3];
  }
};

// COLUMNS sums for each of 8 heads. The quads take runs of RUN columns in turn, and lane c of a
// quad holds those of the heads 2c and 2c + 1.
template <class T, int PARTS, int COLUMNS, int RUN>
struct WeightedSums {
  static constexpr int RUNS = COLUMNS / (8 * RUN);
  float sums[RUNS][RUN / 2][4];

  // Each quad gives the factor of its own head.
  __device__ void scale(float factor) {
    const int lane = threadIdx.x % 4 * 8;
    const float both[2] = {__shfl_sync(0xFFFFFFFF, factor, lane),
                           __shfl_sync(0xFFFFFFFF, factor, lane + 4)};
    UNROLL for (int run = 0; run < RUNS; ++run) {
      UNROLL for (int i = 0; i < 2 * RUN; ++i) sums[run][i / 4][i % 4] *= both[i % 2];
    }
  }

  // Adds 16 rows. Lane c of each quad gives the same four, and its own head's factors for them.
  template <class Stored>
  __device__ void add(const float* factors, const Vector<Stored, RUN> (*rows)[RUNS]) {
    u32 first[PARTS], second[PARTS];
    split_pair<T>(factors[0], factors[1], first);
    split_pair<T>(factors[2], factors[3], second);
    UNROLL for (int run = 0; run < RUNS; ++run) {
      UNROLL for (int i = 0; i < RUN; i += 2) {
        u32 pairs[4];
        UNROLL for (int k = 0; k < 4; ++k) {
          pairs[k] = pair_of<T>(rows[k & 2][run], i + k % 2, rows[k | 1][run], i + k % 2);
        }
        UNROLL for (int part = PARTS - 1; part >= 0; --part) {
          mma_of<T>(sums[run][i / 2], pairs, first[part], second[part]);
        }
      }
    }
  }

  template <int STRIDE>
  __device__ void store_to(float (*heads)[STRIDE]) const {
    UNROLL for (int odd = 0; odd < 2; ++odd) {
      float* head = heads[threadIdx.x % 4 * 2 + odd] + threadIdx.x % 32 / 4 * RUN;
      UNROLL for (int run = 0; run < RUNS; ++run) {
        float own[RUN];
        UNROLL for (int i = 0; i < RUN; ++i) own[i] = sums[run][i / 2][i % 2 * 2 + odd];
        store<true>(head + 8 * RUN * run, pack<float>(own));
      }
    }
  }
};
