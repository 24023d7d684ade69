// CUDA's barriers and warp-wide built-in functions, for the host.
#pragma once
#include "builtins.h"

namespace mirgen_emulator {

template <class T> struct Lanes { T values[WARP_SIZE]; };

// Every warp-wide operation is this: each lane of `mask` deposits a value and receives them all.
template <class T> Lanes<T> warp_exchange(const char* operation, unsigned mask, const T& deposit) {
  static_assert(sizeof(T) <= MAX_EXCHANGE_BYTES);
  Lanes<T> all;
  exchange_bytes(operation, mask, &deposit, &all, sizeof(T));
  return all;
}

inline int flat_thread() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

inline int lane() { return flat_thread() % WARP_SIZE; }

// Folds `combine(result, deposit, lane)` over the lanes of `mask` that the block has.
template <class Result, class T, class Combine>
Result warp_fold(const char* operation, unsigned mask, T deposit, Result result, Combine combine) {
  Lanes<T> all = warp_exchange(operation, mask, deposit);
  int lane_count = blockDim.x * blockDim.y * blockDim.z - (flat_thread() - lane());
  for (int i = 0; i < min(lane_count, WARP_SIZE); ++i) {
    if (mask >> i & 1) result = combine(result, all.values[i], i);
  }
  return result;
}

template <class T> T shuffle(const char* operation, unsigned mask, T value, int source) {
  return warp_exchange(operation, mask, value).values[source];
}

}  // namespace mirgen_emulator

inline void __syncthreads(int line = __builtin_LINE()) { mirgen_emulator::wait_for_block(line); }

inline void __syncwarp(unsigned mask = ~0u) {
  mirgen_emulator::warp_exchange("__syncwarp", mask, 0);
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  int first = mirgen_emulator::lane() & -width;
  return mirgen_emulator::shuffle("__shfl_sync", mask, value, first + (source & (width - 1)));
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int lane = mirgen_emulator::lane(), source = lane - int(delta % warpSize);
  bool inside = source >= (lane & -width);
  return mirgen_emulator::shuffle("__shfl_up_sync", mask, value, inside ? source : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int lane = mirgen_emulator::lane(), source = lane + int(delta % warpSize);
  bool inside = source < (lane & -width) + width;
  return mirgen_emulator::shuffle("__shfl_down_sync", mask, value, inside ? source : lane);
}

// A lane may read from an earlier group of `width` lanes, but not from a later one.
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize) {
  int lane = mirgen_emulator::lane(), source = lane ^ (flip & (warpSize - 1));
  bool inside = source < (lane & -width) + width;
  return mirgen_emulator::shuffle("__shfl_xor_sync", mask, value, inside ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  auto combine = [](unsigned bits, int vote, int lane) { return vote ? bits | 1u << lane : bits; };
  return mirgen_emulator::warp_fold("__ballot_sync", mask, predicate, 0u, combine);
}

inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  auto combine = [&](unsigned bits, T other, int lane) {
    return bits | unsigned(__builtin_memcmp(&value, &other, sizeof(T)) == 0) << lane;
  };
  return mirgen_emulator::warp_fold("__match_any_sync", mask, value, 0u, combine);
}

#define MIRGEN_WARP_REDUCTION(name, initial, combined)                          \
  template <class T> T name(unsigned mask, T value) {                           \
    auto combine = [](T a, T b, int) { return combined; };                      \
    return mirgen_emulator::warp_fold(#name, mask, value, T(initial), combine); \
  }
MIRGEN_WARP_REDUCTION(__reduce_add_sync, 0, a + b)
MIRGEN_WARP_REDUCTION(__reduce_min_sync, value, min(a, b))
MIRGEN_WARP_REDUCTION(__reduce_max_sync, value, max(a, b))
MIRGEN_WARP_REDUCTION(__reduce_and_sync, value, a & b)
MIRGEN_WARP_REDUCTION(__reduce_or_sync, value, a | b)
