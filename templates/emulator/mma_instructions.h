// The wrappers of device/mma_instructions.cuh, for the host.
#pragma once
#include "instructions.h"

namespace mirgen_emulator {

inline float low_bf16(unsigned pair) { return __uint_as_float(pair << 16); }
inline float high_bf16(unsigned pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Rounds an inexact result to the odd neighbour, so that rounding it again is as good as once.
inline float fma_to_odd(float a, float b, float c) {
  double product = double(a) * b, sum = product + c, addend = sum - product;
  float nearest = sum;
  double error = (sum - nearest) + ((product - (sum - addend)) + (c - addend));
  unsigned bits = __float_as_uint(nearest);
  if (!isfinite(nearest) || error == 0 || bits & 1) return nearest;
  return __uint_as_float(signbit(error) == signbit(nearest) ? bits + 1 : bits - 1);
}

}  // namespace mirgen_emulator

namespace mirgen_emulator::instructions {

inline unsigned mask_and_set(unsigned bits, unsigned mask, unsigned ones) {
  return (bits & mask) | ones;
}

inline unsigned mask_and_flip(unsigned bits, unsigned mask, unsigned flips) {
  return (bits & mask) ^ flips;
}

inline unsigned select_bits(unsigned mask, unsigned chosen, unsigned other) {
  return (chosen & mask) | (other & ~mask);
}

inline unsigned shared_address(const void* pointer) {
  return shared_offset(pointer);
}

inline void copy_async(void* target, const void* source, bool live) {
  start_copy(target, source, 16, live ? 16 : 0);
}

inline void copy_word_async(void* target, const void* source, int live) {
  start_copy(target, source, 4, live);
}

inline void commit_copies() { commit_copy_group(); }

template <int PENDING> void wait_for_copies() {
  static_assert(PENDING >= 0);
  finish_copy_groups(PENDING);
}

inline void prefetch_to_l2(const void*) {}

inline void sync_team(int id, int threads, int line = __builtin_LINE()) {
  wait_for_team(id, threads, line);
}

inline void arrive_for_team(int id, int threads, int line = __builtin_LINE()) {
  wait_for_team(id, threads, line, false);
}

inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  ldmatrix(pairs, row);
}

inline void mma_bf16(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(Element::bf16, sums, a, b0, b1);
}

inline void mma_f16(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(Element::f16, sums, a, b0, b1);
}

inline void mma_e4m3(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(Element::e4m3, sums, a, b0, b1);
}

inline void mma_e5m2(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(Element::e5m2, sums, a, b0, b1);
}

inline void mma_i8(int* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma(Element::i8, sums, a, b0, b1);
}

inline unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
  using namespace mirgen_emulator;
  return cvt_bf16x2(fma_to_odd(low_bf16(a), low_bf16(b), low_bf16(c)),
                    fma_to_odd(high_bf16(a), high_bf16(b), high_bf16(c)));
}

inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) {
    return fma_to_odd(cvt_f32_from_f16(a >> shift), cvt_f32_from_f16(b >> shift),
                                       cvt_f32_from_f16(c >> shift));
  };
  return cvt_f16x2(half(0), half(16));
}

// A product is exact in f32, unless it is so small that it becomes zero either way.
inline unsigned multiply_bf16x2(unsigned a, unsigned b) {
  using namespace mirgen_emulator;
  return cvt_bf16x2(low_bf16(a) * low_bf16(b), high_bf16(a) * high_bf16(b));
}

inline unsigned multiply_f16x2(unsigned a, unsigned b) {
  return cvt_f16x2(cvt_f32_from_f16(a) * cvt_f32_from_f16(b),
                   cvt_f32_from_f16(a >> 16) * cvt_f32_from_f16(b >> 16));
}

inline unsigned max_bf16x2(unsigned a, unsigned b) {
  using namespace mirgen_emulator;
  return cvt_bf16x2(fmaxf(low_bf16(a), low_bf16(b)), fmaxf(high_bf16(a), high_bf16(b)));
}

template <bool HIGH> unsigned repeat_half(unsigned pair) {
  return (HIGH ? pair >> 16 : pair & 0xFFFF) * 0x10001;
}

inline unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  unsigned result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if (!(selector >> 4 * i & 8)) continue;
    const unsigned byte = 0xFFu << 8 * i;
    result = result >> 8 * i & 0x80 ? result | byte : result & ~byte;
  }
  return result;
}

}  // namespace mirgen_emulator::instructions
