// CUDA's keywords, types and one-thread built-in functions, for the host.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
// This gathers every __shared__ variable, and nothing else, into one segment of the library.
#define __shared__ thread_local

using size_t = mirgen_emulator::Size;

constexpr int warpSize = mirgen_emulator::WARP_SIZE;
constexpr const uint3& threadIdx = mirgen_emulator::position.thread;
constexpr const uint3& blockIdx = mirgen_emulator::position.block;
constexpr const uint3& blockDim = mirgen_emulator::position.block_size;
constexpr const uint3& gridDim = mirgen_emulator::position.grid_size;

#define MIRGEN_VECTORS(name, T)                                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };        \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
MIRGEN_VECTORS(char, signed char)
MIRGEN_VECTORS(uchar, unsigned char)
MIRGEN_VECTORS(short, short)
MIRGEN_VECTORS(ushort, unsigned short)
MIRGEN_VECTORS(int, int)
MIRGEN_VECTORS(uint, unsigned)
MIRGEN_VECTORS(longlong, long long)
MIRGEN_VECTORS(ulonglong, unsigned long long)
MIRGEN_VECTORS(float, float)
MIRGEN_VECTORS(double, double)

// The C library has these under the same names.
extern "C" {
float fabsf(float), sqrtf(float), floorf(float), ceilf(float), rintf(float), roundf(float);
float truncf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float);
float log1pf(float), sinf(float), cosf(float), tanhf(float), erff(float), erfcf(float);
float copysignf(float, float), powf(float, float), fmodf(float, float), ldexpf(float, int);
float fmaf(float, float, float);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
int printf(const char*, ...);
}

[[noreturn]] inline void __trap() { mirgen_emulator::fail("calls __trap"); }

// Floating point

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }

// Unlike the C library's, these put -0 below +0.
inline float fminf(float a, float b) { return isnan(b) || a < b || (a == b && signbit(a)) ? a : b; }
inline float fmaxf(float a, float b) { return isnan(b) || a > b || (a == b && signbit(b)) ? a : b; }

inline float __saturatef(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __expf(float x) { return __builtin_expf(x); }
inline float __logf(float x) { return __builtin_logf(x); }
inline float rsqrtf(float x) { return 1.0 / __builtin_sqrt(x); }

// These saturate. NaN becomes 0 in 32 bits, but the lowest value in 64.
inline int __float2int_rz(float x) {
  return isnan(x) ? 0 : x >= 0x1p31f ? __INT_MAX__ : int(fmaxf(x, -0x1p31f));
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline unsigned __float2uint_rz(float x) { return x >= 0x1p32f ? ~0u : unsigned(fmaxf(x, 0.0f)); }
inline long long __float2ll_rz(float x) {
  return x >= 0x1p63f ? __LONG_LONG_MAX__ : (long long)fmaxf(x, -0x1p63f);
}

// Integers

// Overloads, as in CUDA, so that a kernel's own template of the same name is not ambiguous.
#define MIRGEN_MIN_MAX(A, B)                                              \
  inline auto min(A a, B b) { return a < b ? a : b; }                     \
  inline auto max(A a, B b) { return a > b ? a : b; }
#define MIRGEN_INTEGER_FUNCTIONS(T)                                       \
  MIRGEN_MIN_MAX(T, T) MIRGEN_MIN_MAX(unsigned T, unsigned T)             \
  MIRGEN_MIN_MAX(T, unsigned T) MIRGEN_MIN_MAX(unsigned T, T)             \
  inline T abs(T x) { return x < 0 ? -x : x; }
MIRGEN_INTEGER_FUNCTIONS(int)
MIRGEN_INTEGER_FUNCTIONS(long)
MIRGEN_INTEGER_FUNCTIONS(long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float abs(float x) { return fabsf(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

// Memory. One thread runs at a time, so every update is atomic and every write is visible.

inline void __threadfence() {}
inline void __threadfence_block() {}
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stcg(T* address, T value) { *address = value; }
template <class T> void __stcs(T* address, T value) { *address = value; }

#define MIRGEN_ATOMIC(name, updated)                            \
  template <class T, class U> T name(T* address, U operand) {   \
    T old = *address, value = operand;                          \
    *address = updated;                                         \
    return old;                                                 \
  }
MIRGEN_ATOMIC(atomicAdd, old + value)
MIRGEN_ATOMIC(atomicSub, old - value)
MIRGEN_ATOMIC(atomicMin, min(old, value))
MIRGEN_ATOMIC(atomicMax, max(old, value))
MIRGEN_ATOMIC(atomicAnd, old & value)
MIRGEN_ATOMIC(atomicOr, old | value)
MIRGEN_ATOMIC(atomicXor, old ^ value)
MIRGEN_ATOMIC(atomicExch, value)
MIRGEN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

template <class T, class U, class V> T atomicCAS(T* address, U expected, V desired) {
  return atomicExch(address, *address == T(expected) ? T(desired) : *address);
}
