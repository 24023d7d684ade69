// Loads and stores of several elements at once.

// N elements as they lie in memory. Indexing gives a float or an i64.
template <class T, int N>
struct Vector {
  static constexpr int BYTES = N * sizeof(T);
  u32 words[(BYTES + 3) / 4];

  __device__ auto operator[](int i) const {
    if constexpr (__is_class(T)) return T::unpack(words[i / T::PER_WORD], i % T::PER_WORD);
    else if constexpr (sizeof(T) == 1) return i64(T(words[i / 4] >> i % 4 * 8));
    else if constexpr (sizeof(T) == 8) return i64(u64(words[2 * i + 1]) << 32 | words[2 * i]);
    else if constexpr (T(0.5) != 0) return __uint_as_float(words[i]);
    else return i64(T(words[i]));
  }
};

// Rounds floats, or truncates integers, to T.
template <class T, class Value, int N>
__device__ inline Vector<T, N> pack(const Value (&values)[N]) {
  Vector<T, N> packed = {};
  if constexpr (__is_class(T)) {
    UNROLL for (int first = 0; first < N; first += T::PER_WORD) {
      float word[T::PER_WORD] = {};
      UNROLL for (int i = 0; i < T::PER_WORD && i < N; ++i) word[i] = values[first + i];
      packed.words[first / T::PER_WORD] = T::pack(word);
    }
  } else {
    UNROLL for (int i = 0; i < N; ++i) {
      if constexpr (T(0.5) != 0) packed.words[i] = __float_as_uint(values[i]);
      else if constexpr (sizeof(T) == 1) packed.words[i / 4] |= u32(u8(values[i])) << i % 4 * 8;
      else packed.words[i * sizeof(T) / 4] = u32(values[i]);
      if constexpr (sizeof(T) == 8) packed.words[2 * i + 1] = values[i] >> 32;
    }
  }
  return packed;
}

// The same bits as elements of T.
template <class T, class Other, int N>
__device__ inline Vector<T, N> view_as(const Vector<Other, N>& other) {
  Vector<T, N> viewed;
  UNROLL for (int i = 0; i < (viewed.BYTES + 3) / 4; ++i) viewed.words[i] = other.words[i];
  return viewed;
}

// The bytes in one access: up to 16 where the address is known to be aligned, else one element.
template <class T, int N, bool ALIGNED>
__device__ constexpr int access_bytes() {
  return !ALIGNED ? sizeof(T) : N * sizeof(T) < 16 ? N * sizeof(T) : 16;
}

template <int N, bool ALIGNED, class T>
__device__ inline Vector<T, N> load(const T* source) {
  constexpr int STEP = access_bytes<T, N, ALIGNED>();
  Vector<T, N> loaded = {};
  UNROLL for (int at = 0; at < loaded.BYTES; at += STEP) {
    const u8* bytes = reinterpret_cast<const u8*>(source) + at;
    u32* words = loaded.words + at / 4;
    if constexpr (STEP == 16) {
      const uint4 quad = *reinterpret_cast<const uint4*>(bytes);
      words[0] = quad.x, words[1] = quad.y, words[2] = quad.z, words[3] = quad.w;
    } else if constexpr (STEP == 8) {
      const uint2 pair = *reinterpret_cast<const uint2*>(bytes);
      words[0] = pair.x, words[1] = pair.y;
    } else if constexpr (STEP == 4) {
      words[0] = *reinterpret_cast<const u32*>(bytes);
    } else {
      words[0] |= u32(STEP == 2 ? *reinterpret_cast<const u16*>(bytes) : *bytes) << at % 4 * 8;
    }
  }
  return loaded;
}

// `source` in global memory, or else N zeros. Unlike a branch, it lets many loads start together.
template <int N, class T>
__device__ inline const T* or_zeros(bool wanted, const T* source) {
  static uint4 zeros[(N * sizeof(T) + 15) / 16];
  return wanted ? source : reinterpret_cast<const T*>(zeros);
}

template <bool ALIGNED, class T, int N>
__device__ inline void store(T* target, const Vector<T, N>& stored) {
  constexpr int STEP = access_bytes<T, N, ALIGNED>();
  UNROLL for (int at = 0; at < stored.BYTES; at += STEP) {
    u8* bytes = reinterpret_cast<u8*>(target) + at;
    const u32* words = stored.words + at / 4;
    if constexpr (STEP == 16) {
      *reinterpret_cast<uint4*>(bytes) = make_uint4(words[0], words[1], words[2], words[3]);
    } else if constexpr (STEP == 8) {
      *reinterpret_cast<uint2*>(bytes) = make_uint2(words[0], words[1]);
    } else if constexpr (STEP == 4) {
      *reinterpret_cast<u32*>(bytes) = words[0];
    } else if constexpr (STEP == 2) {
      *reinterpret_cast<u16*>(bytes) = words[0] >> at % 4 * 8;
    } else {
      *bytes = words[0] >> at % 4 * 8;
    }
  }
}

// Where a row's value lies in shared memory. A gap after every 32 avoids bank conflicts.
__device__ inline int staged_place(int index) { return index + index / 32 * 4; }

template <int N>
__device__ inline Vector<float, N> load_staged(const float* row, int index) {
  Vector<float, N> loaded;
  constexpr int RUN = N < 4 ? N : 4;
  UNROLL for (int first = 0; first < N; first += RUN) {
    const Vector<float, RUN> run = load<RUN, true>(row + staged_place(index + first));
    UNROLL for (int i = 0; i < RUN; ++i) loaded.words[first + i] = run.words[i];
  }
  return loaded;
}

template <int N>
__device__ inline void store_staged(float* row, int index, const float (&values)[N]) {
  store<true>(row + staged_place(index), pack<float>(values));
}

// A turn of `in_batches`. Only a late one can pass the end of a row.
struct BatchedStep {
  int number;
  bool is_late;
  __device__ operator int() const { return number; }
};

// Calls `load` for COUNT steps, and then the functions that those calls gave.
template <int COUNT, class Load, class... Stores>
__device__ __forceinline__ void one_batch(BatchedStep step, Load load, Stores... stores) {
  if constexpr (COUNT > 0) one_batch<COUNT - 1>({step + 1, step.is_late}, load, stores..., load(step));
  else (stores(), ...);
}

// A long loop of narrow loads. Its stores wait for the end of a batch, since no load can start
// before an earlier store.
template <int STEPS, int BATCH, class Load>
__device__ __forceinline__ void in_batches(Load load) {
  constexpr int LATE = (STEPS - 1) / BATCH * BATCH;
#pragma unroll 1
  for (int first = 0; first < LATE; first += BATCH) {
    // If NVRTC knows its range, it works out each address in 64 bits, and not as an offset.
    int hidden = first;
    asm("" : "+r"(hidden));
    one_batch<BATCH>({hidden, false}, load);
  }
  one_batch<STEPS - LATE>({LATE, true}, load);
}
