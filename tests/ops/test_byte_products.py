"""Products of two quantized operands, on the 8-bit tensor cores."""

import numpy as np
import pytest
from format_support import INT4, INT4_ZERO, assert_within, random_tensor, values_of
from product_support import (
    each_schedule,
    everywhere,
    grouped_product,
    on_gpu,
    plan_of,
    scattered_groups,
)
from support import normal

import mirgen as mg
from mirgen import ops
from mirgen.specs import products

N, K = 203, 864
RAGGED_GROUPS = mg.Format("ragged", mg.e4m3, (1, 128), mg.f32)
POWERS = mg.Format(
    "powers", mg.Table([0, *2.0 ** np.arange(-4, 4), *-np.arange(1.0, 8)]), 128, mg.f16
)
PAIRS = [
    (mg.fp8_group128, mg.fp8_block128),
    (RAGGED_GROUPS, mg.fp8_block128),
    (mg.fp8_row, mg.fp8_row),
    (mg.fp8_tensor, mg.fp8_tensor),
    (mg.int8_row, mg.int8_row),
    (mg.fp8_row, INT4),
    (mg.fp8_group128, INT4_ZERO),
    (mg.fp8_row, mg.mxfp4),
    (mg.fp8_block128, POWERS),
]
pairs = pytest.mark.parametrize(("x_format", "format"), PAIRS, ids=str)


def length(*formats):
    return K if all(one.fits(K) for one in formats) else K + 32


def reasons(x, weight):
    return {one.reason for one in plan_of(products.linear, x, weight).kernels if one.schedule}


@everywhere
@pairs
def test_dense(backend, x_format, format):
    k = length(x_format, format)
    x, weight = random_tensor(x_format, 45, k, seed=1), random_tensor(format, N, k)
    assert all("tensor cores" in reason for reason in reasons(x, weight))
    assert mg.workspace_bytes(ops.linear, x, weight) == 0
    sample = PAIRS.index((x_format, format)) if backend.name != "cupy" else None
    for y in each_schedule(backend, products.linear, x, weight, repeats=1, sample=sample):
        assert_within(y, values_of(x) @ values_of(weight).T)


@pytest.mark.sanitize
@everywhere
@pytest.mark.parametrize(("x_format", "format"), [PAIRS[at] for at in (0, 4, 6, 7)], ids=str)
def test_grouped_with_wild_metadata(backend, x_format, format):
    (indices, rows, offsets), capacity = scattered_groups([3, 0, 70, 9, 1, 17], 3)
    indices[0], offsets[3], rows[offsets.argmax()] = 3, -5, 2**31 - 1
    x, bank = random_tensor(x_format, capacity, 384, seed=1), random_tensor(format, 3, N, 384)
    exact, _ = grouped_product(values_of(x), values_of(bank), indices, rows, offsets)
    sample = PAIRS.index((x_format, format)) if backend.name != "cupy" else None
    arguments = x, bank, None, indices, rows, offsets
    for y in each_schedule(backend, products.grouped_matmul, *arguments, sample=sample):
        assert_within(y, exact)


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
@pytest.mark.parametrize("tile", [(128, 128), (128, 256)], ids=str)
def test_square_blocks_turn_the_product_round(backend, tile):
    rows, groups = mg.Dim("rows"), mg.Tensor(mg.i32, mg.Dim("groups"))

    @mg.operator(
        x=mg.Tensor(RAGGED_GROUPS, rows, K),
        bank=mg.Tensor(mg.fp8_block128, mg.Dim("matrices"), 384, K),
        **dict.fromkeys(("indices", "counts", "offsets"), groups),
        schedule=mg.Schedule(tile=tile),
    )
    def multiply(x, bank, indices, counts, offsets):
        return mg.matmul(x, bank, mg.Groups(counts, offsets, indices)).to(mg.bf16)

    metadata, capacity = scattered_groups([131, 64, 0, 65, 7], 2)
    x, bank = random_tensor(RAGGED_GROUPS, capacity, K), random_tensor(mg.fp8_block128, 2, 384, K)
    assert "turns the product round" in plan_of(multiply, x, bank, *metadata).kernels[0].source
    exact, _ = grouped_product(values_of(x), values_of(bank), *metadata)
    assert_within(backend.run(multiply, x, bank, *metadata), exact)


@on_gpu
@pytest.mark.parametrize("negative", [True, False])
@pytest.mark.parametrize(("x_format", "format"), [PAIRS[at] for at in (0, 2, 4, 5, 7)], ids=str)
def test_long_sums_of_one_sign_keep_their_accuracy(backend, x_format, format, negative):
    k = 28_672
    x = ops.quantize(backend.put(abs(normal(24, k))), x_format)
    values = normal(64, k, seed=1)
    weight = ops.quantize(backend.put(values if negative else abs(values)), format)
    y, x, weight = backend.get((ops.linear(x, weight), x, weight))
    assert_within(y, values_of(x) @ values_of(weight).T)


@pytest.mark.backends("software")
def test_without_fp8_tensor_cores_the_codes_are_widened(backend):
    x, weight = random_tensor(mg.fp8_group128, 45, 384), random_tensor(mg.fp8_block128, N, 384)
    with products.linear._launcher.forcing("mma_128x64"):
        assert_within(backend.run(products.linear, x, weight), values_of(x) @ values_of(weight).T)


@everywhere
def test_rows_of_any_length_and_alignment(backend):
    x, weight = random_tensor(RAGGED_GROUPS, 5, 301), random_tensor(mg.fp8_block128, 7, 301)
    assert_within(backend.run(ops.linear, x, weight), values_of(x) @ values_of(weight).T)


@everywhere
def test_column_scales_of_x_and_tiled_ones_of_the_weights(backend):
    x, values = normal(45, 384), normal(N, 384, seed=1)
    exact = (
        values_of(ops.quantize(x, mg.fp8_group128)) @ values_of(ops.quantize(values, mg.mxfp4)).T
    )
    x = ops.quantize(x, mg.fp8_group128, layout="column")
    assert_within(backend.run(ops.linear, x, ops.quantize(values, mg.mxfp4, layout="tiled")), exact)


@everywhere
def test_mx_scales_far_apart_stay_exact(backend):
    weight = random_tensor(mg.mxfp4, 64, 128)
    weight.scales[...] = 120 - np.arange(256).reshape(64, 4) % 27 * [0, 1, 1, 1]
    ones = mg.QuantizedTensor(
        mg.fp8_row, np.eye(128, dtype=np.uint8) * 0x38, np.ones((128, 1), np.float32)
    )
    assert np.array_equal(backend.run(ops.linear, ones, weight).T, values_of(weight))


@everywhere
def test_a_zero_point_that_e4m3_cannot_take_gives_nan(backend):
    x, weight = random_tensor(mg.fp8_row, 3, 256), random_tensor(INT4_ZERO, 16, 256)
    weight.zeros[2, 1], weight.zeros[5, 0] = 16, 17
    y, exact = backend.run(ops.linear, x, weight), values_of(x) @ values_of(weight).T
    assert np.isnan(y[:, 5].astype(float)).all()
    assert_within(np.delete(y, 5, 1), np.delete(exact, 5, 1))


@pytest.mark.parametrize(
    ("x_format", "format", "why"),
    [
        (mg.nvfp4, mg.fp8_row, "x's codes are not plain E4M3 or INT8"),
        (mg.mxfp8, mg.fp8_row, "x's scales are neither by row"),
        (mg.fp8_row, mg.int8_row, "the weights' codes are not exact in e4m3"),
        (mg.int8_row, INT4, "the weights' codes are not exact in i8"),
        (mg.fp8_row, mg.nvfp4, "the weights' scales change within 128 columns"),
        (mg.fp8_row, INT4, "the weights were packed without input_format"),
    ],
    ids=str,
)
def test_other_pairs_are_decoded_and_say_why(x_format, format, why):
    x, weight = random_tensor(x_format, 4, 256), random_tensor(format, 24, 256)
    packed = mg.pack(weight)
    assert all(f"decoded to bf16 first, since {why}" in one for one in reasons(x, packed))
    assert_within(ops.linear(x, packed), values_of(x) @ values_of(weight).T)
