// Where one block of a product leaves its sums for another.

// All launches on a GPU share these, on any stream, so a locker bears the label of what it holds.
// There is one for each block number, and as many spare ones for when another launch has that.
// A block that takes a spare one stays until it is empty again, so those cannot run out.
struct Lockers {
  // A locker's first word is 0 if it is free. Else it is a label, plus the warps that have filled
  // their share, or plus TAKEN. The sums follow its head.
  static constexpr u32 HEAD = 128, ROOM = 144 * 1024, TAKEN = 255;
  u8* start;
  i64 count;

  __device__ u64* word(int locker) const {
    return reinterpret_cast<u64*>(start + u32(locker) * (HEAD + ROOM));
  }
  __device__ u8* sums(int locker) const { return reinterpret_cast<u8*>(word(locker)) + HEAD; }

  // Launches that run at once differ in their arguments, or else their sums are alike too.
  template <class Arguments>
  __device__ static u64 label(const Arguments& args, u32 block) {
    u64 hash = block * 0x9E3779B97F4A7C15;
    u32 factor = 1;
    UNROLL for (int i = 0; i < sizeof args / 4; ++i) {
      factor = factor * 747796405 + 2891336454;
      hash += u64(load<1, true>(reinterpret_cast<const u32*>(&args) + i).words[0]) * factor;
    }
    return hash << 8 | 1ULL << 63;
  }

  // A whole warp calls it.
  __device__ int claim(u64 label, int block) const {
    int locker = block;
    while (__any_sync(0xFFFFFFFF, threadIdx.x % 32 == 0 && exchange_if(word(locker), 0, label))) {
      locker = locker < count ? count + block : locker + 1 < 2 * count ? locker + 1 : count;
    }
    return locker;
  }
  __device__ void leave(int locker, u64 label) const {
    if (locker < count) return;
    while (load_latest(word(locker)) >> 8 == label >> 8 && others_are_running()) {}
  }

  // Takes that block's locker if so many `warps` have filled it. If `locker` is not that one, it
  // becomes a better guess.
  __device__ bool try_to_take(u64 label, int block, u32 warps, int& locker) const {
    const u64 filled = exchange_if(word(locker), label + warps, label + TAKEN) - label;
    if (filled <= warps) return filled == warps;
    locker = block;
#pragma unroll 12
    for (int spare = count; spare < 2 * count; ++spare) {
      if (load_latest(word(spare)) - label <= warps) locker = spare;
    }
    return false;
  }
  __device__ void free(int locker, u64 label) const {
    add_and_publish(word(locker), -(label + TAKEN));
  }
};
