// Which conversions the target has in hardware. -DSOFTWARE_CVT selects sm_80's code on any target.

#if __CUDA_ARCH__ >= 890 && !defined(SOFTWARE_CVT)
#define HAS_FP8_CVT 1
#endif

// Only the `a` and `f` targets have it. NVRTC 12.8 has no family macro, but one for each target.
#if (__CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
     defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)) && \
    !defined(SOFTWARE_CVT)
#define HAS_FP4_CVT 1
#endif
