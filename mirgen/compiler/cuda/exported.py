"""The helpers that the template of an `@mg.kernel` sees. Every other name is its author's."""

_NAMES = """
    E4m3Scales E8m0Scales Factor Fp8Codes Group GroupWalk Ids Matrices Max NoScales PackedFp4Codes
    Pairs PlainCodes RowCopier RowStride ScaleLayout StoredFp4Codes Sum TensorMap Tile UNROLL Vector
    Weights access_bytes barrier_arrive barrier_arrive_after_copies barrier_arrive_expecting
    barrier_init barrier_wait bf16 checked_id commit_copies copy_async copy_box copy_bulk copy_piece
    cvt_bf16x2 cvt_e2m1x2 cvt_e4m3x2 cvt_f16x2 cvt_f16x2_from_e2m1x2 cvt_f16x2_from_e4m3x2
    cvt_f32_from_f16 decode divide_outright dynamic_shared e2m1 e2m1_magnitude e4m3 e8m0_scale
    e8m0_value encode exp2_approx exp_approx f16 fence_async_proxy floor_divide floor_remainder
    fma_bf16x2 fragment_row from_float gelu_erf gelu_tanh i64 infinity load load_matrices
    load_staged lowest mask_and_set max_bf16x2 max_nan min_nan mma_bf16 mma_f16 multiply_bf16x2
    multiply_f16x2 not_a_number pack panel_row pin prefetch_map prefetch_to_l2 quantize_by
    quantize_by_e8m0 reciprocal_approx reduce_lanes reduce_warps repeat_half rows_are_aligned
    rsqrt_approx running_sum select_bits set_registers shared_address shift_left shift_right sigmoid
    silu staged_place store store_staged store_tiled swizzled sync_team tanh_approx tiled_offset
    to_float to_integer u16 u32 u64 u8 wait_for_copies wait_for_earlier_kernel wgmma_commit
    wgmma_fence wgmma_wait zero_tile_padding
"""
EXPORTED = frozenset(_NAMES.split())
