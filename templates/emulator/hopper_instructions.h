// The wrappers of device/hopper_instructions.cuh and device/wgmma.cuh.j2, for the host.
#pragma once
#include "collectives.h"
#include "builtins.h"

namespace mirgen_emulator::instructions {

// Here the host fills it with a TensorLayout.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

inline bool elect_one() {
  __syncwarp();
  return lane() == 0;
}

inline void barrier_init(unsigned long long* barrier, int arrivals) {
  init_mbarrier(barrier, arrivals);
}

inline void barrier_arrive(unsigned long long* barrier) { arrive(barrier, 0); }

inline void barrier_arrive_expecting(unsigned long long* barrier, int bytes) {
  arrive(barrier, bytes);
}

inline void barrier_arrive_after_copies(unsigned long long* barrier) {
  arrive_after_copies(barrier);
}

inline void barrier_wait(unsigned long long* barrier, unsigned parity,
                         int line = __builtin_LINE()) {
  wait_for_phase(barrier, parity, line);
}

inline void copy_bulk(void* target, const void* source, int bytes, unsigned long long* barrier,
                      bool = false) {
  start_bulk_copy(target, source, bytes, barrier);
}

inline void copy_box(void* target, const TensorMap* map, int matrix, int row, int byte,
                     unsigned long long* barrier, bool = false) {
  start_box_copy(target, map, matrix, row, byte, barrier);
}

// Blocks run one at a time, so each stands in for its twin, which does the same.
inline void copy_box_to_pair(void* target, const TensorMap* map, int row, int byte,
                             unsigned long long* barrier, bool) {
  if (position.grid_size.x % 2) fail("is in a grid of pairs with an odd number of blocks");
  start_box_copy(target, map, 0, row, byte, barrier);
}

inline void barrier_arrive_in(unsigned, unsigned long long* barrier) { arrive(barrier, 0); }

inline unsigned long long exchange_if(unsigned long long* word, unsigned long long expected,
                                      unsigned long long value) {
  const unsigned long long old = *word;
  if (old == expected) *word = value;
  return old;
}

inline void add_and_publish(unsigned long long* word, unsigned long long value) { *word += value; }

inline unsigned long long load_latest(const unsigned long long* word) { return *word; }

inline bool others_are_running() { return false; }

inline void store_global(void* target, const unsigned (&words)[4], bool wanted) {
  if (wanted) *static_cast<uint4*>(target) = make_uint4(words[0], words[1], words[2], words[3]);
}

template <bool TRANSPOSED>
void store_fragments(void* row, const unsigned (&pairs)[4]) {
  const auto rows = warp_exchange("stmatrix", ~0u, row);
  const int across = lane() / 4, along = lane() % 4 * 2;
  for (int i = 0; i < 8; ++i) {
    const int matrix = i / 2, half = i % 2;
    void* own = rows.values[8 * matrix + (TRANSPOSED ? along + half : across)];
    static_cast<unsigned short*>(own)[TRANSPOSED ? across : along + half] =
        pairs[matrix] >> 16 * half;
  }
}

template <int BLOCKS>
struct Cluster {
  static void share_barriers() {}
  static void sync(int line = __builtin_LINE()) { wait_for_cluster(line); }
  static void send_to_last(float* target, const float* four, unsigned long long* barrier) {
    send_to_last_block(BLOCKS, target, four, barrier);
  }
  static void receive(unsigned long long* barrier, int line = __builtin_LINE()) {
    wait_for_phase(barrier, 0, line);
  }
};

template <int BLOCKS>
void exchange_in_cluster(unsigned long long part, unsigned long long (&parts)[BLOCKS],
                         unsigned long long*) {
  gather_from_cluster(BLOCKS, part, parts);
}

#define MIRGEN_WGMMA(type)                                                                 \
  template <int COUNT>                                                                     \
  void wgmma_##type(float (&sums)[COUNT], const unsigned (&a)[4], unsigned long long b) {  \
    static_assert(COUNT % 4 == 0 && COUNT <= 128, "N is a multiple of 8, up to 256");      \
    start_wgmma(Element::type, sums, 2 * COUNT, a, b);                                     \
  }                                                                                        \
  template <int COUNT>                                                                     \
  void wgmma_##type(float (&sums)[COUNT], unsigned long long a, unsigned long long b) {    \
    start_wgmma(Element::type, sums, 2 * COUNT, nullptr, b, true, a);                      \
  }
MIRGEN_WGMMA(bf16)
MIRGEN_WGMMA(f16)

#define MIRGEN_BYTE_WGMMA(type, Sum)                                                               \
  template <int COUNT>                                                                             \
  void wgmma_##type(Sum (&sums)[COUNT], const unsigned (&a)[4], unsigned long long b, bool adds) { \
    start_wgmma(Element::type, sums, 2 * COUNT, a, b, adds);                                       \
  }                                                                                                \
  template <int COUNT>                                                                             \
  void wgmma_##type(Sum (&sums)[COUNT], unsigned long long a, unsigned long long b, bool adds) {   \
    start_wgmma(Element::type, sums, 2 * COUNT, nullptr, b, adds, a);                              \
  }
MIRGEN_BYTE_WGMMA(e4m3, float)
MIRGEN_BYTE_WGMMA(e5m2, float)
MIRGEN_BYTE_WGMMA(i8, int)

inline void wgmma_commit() { commit_wgmma_group(); }

template <int PENDING> void wgmma_wait() {
  static_assert(PENDING >= 0);
  finish_wgmma_groups(PENDING);
}

inline void acquire_finished_writes() {}
inline void fence_async_proxy() {}
inline void wgmma_fence() {}
template <class T> void pin(T&) {}
inline void prefetch_bulk(const void*, int) {}
inline void prefetch_box(const TensorMap*, int, int, int) {}
inline void prefetch_map(const TensorMap*) {}

// Only packages of earlier releases name these two.
template <int BLOCKS> using MirgenCluster = Cluster<BLOCKS>;

inline void store_matrices(void* row, const unsigned (&pairs)[4]) {
  store_fragments<false>(row, pairs);
}

template <int REGISTERS, bool MORE> void set_registers() {
  static_assert(REGISTERS % 8 == 0 && REGISTERS >= 24 && REGISTERS <= 256);
}

}  // namespace mirgen_emulator::instructions
