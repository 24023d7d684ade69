// PTX wrappers: the only inline assembly, and the only text that the emulator replaces.
// In a packed pair the first value is the low half.

// The block's dynamic shared memory, aligned to 1,024 bytes as swizzled tiles need.
__device__ inline unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

// Passes NaN on, unlike fmaxf. +0 is greater than -0.
__device__ inline float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Passes NaN on, unlike fminf. -0 is less than +0.
__device__ inline float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Within 2 ulp. Subnormal results become zero.
__device__ inline float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 ulp. Subnormal inputs and results become zero.
__device__ inline float reciprocal_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 2 ulp, subnormal inputs included.
__device__ inline float rsqrt_approx(float x) {
  float result;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Ties go to even, and NaN becomes 0x7FFF.
__device__ inline unsigned cvt_bf16x2(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Ties go to even, and NaN becomes 0x7FFF.
__device__ inline unsigned cvt_f16x2(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float cvt_f32_from_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if HAS_FP8_CVT
// Saturates, and NaN becomes 0x7F.
__device__ inline unsigned cvt_e4m3x2(float low, float high) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

#if HAS_FP8_CVT
// In this form, the second conversion also joins the halves.
__device__ inline unsigned cvt_e4m3x4(const float* values) {
  unsigned word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}
#endif

#if HAS_FP8_CVT
__device__ inline unsigned cvt_f16x2_from_e4m3x2(unsigned short pair) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#endif

#if HAS_FP4_CVT
// One byte. Saturates, and NaN becomes +6.
__device__ inline unsigned cvt_e2m1x2(float low, float high) {
  unsigned pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; cvt.u32.u8 %0, pair; }"
      : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#endif

#if HAS_FP4_CVT
// Reads the low byte of `pair`.
__device__ inline unsigned cvt_f16x2_from_e2m1x2(unsigned pair) {
  unsigned halves;
  asm("{ .reg .b8 pair; cvt.u8.u32 pair, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }"
      : "=r"(halves) : "r"(pair));
  return halves;
}
#endif

// On sm_90 and later a kernel may start while the one before it in the stream still runs. This
// waits until that one has finished, and lets the next start early in turn. Every thread calls it
// before it touches global memory. Pointers must not be __restrict__, or loads move above it.
__device__ inline void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Safe before that wait too, since L2 sees every later write.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}
