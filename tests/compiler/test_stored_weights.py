"""Weights as a checkpoint stores them: their scales reach every schedule from any layout."""

import formulas
import numpy as np
import pytest
from epilogue_support import gated_experts
from product_support import (
    FORMATS,
    K,
    N,
    assert_product,
    each_schedule,
    everywhere,
    grouped_product,
    product,
    random_weight,
    scattered_groups,
    tiled,
    wide,
)
from support import bf16, f16, f32, normal

import mirgen as mg
from mirgen.specs.products import grouped_matmul, linear

pytestmark = everywhere

# In E4M3 and in E8M0.
NAN = 0xFF


def placed(values, start, *strides):
    """An equal array with these strides, `start` bytes into NaNs that end where it does."""
    reach = [(size - 1) * step for size, step in zip(values.shape, strides, strict=True)]
    before = start - sum(min(one, 0) for one in reach)
    room = np.full(start + sum(map(abs, reach)) + 1, NAN, np.uint8)
    view = np.ndarray(values.shape, np.uint8, room, before, strides)
    view[...] = values
    return view


def with_scales(q, scales, layout="linear"):
    return mg.QuantizedTensor(q.format, q.data, scales, q.global_scale, layout)


def scale_views(q):
    """The same values, with their scales in other places."""
    *bank, rows, columns = q.scales.shape
    whole = -(-columns // 4) * 4
    for start, row, column in [
        (1, columns, 1),
        (0, whole + 4, 1),
        (2, whole + 3, 1),
        (0, -columns, 1),
        (0, columns, -1),
        (0, 2 * columns, 2),
        (0, 1, rows),
    ]:
        matrix = (max(abs(row) * rows, abs(column) * columns) + start) * (-1 if start == 2 else 1)
        yield with_scales(q, placed(q.scales, start, *[matrix] * len(bank), row, column))
    is_padding = tiled(with_scales(q, np.ones_like(q.scales))).scales == 0
    tiles = np.where(is_padding, NAN, tiled(q).scales).astype(np.uint8)
    for start in (0, 3):
        strides = [tiles.shape[-1] + start] * len(bank)
        yield with_scales(q, placed(tiles, start, *strides, 1), "tiled")


def repeated_scales(q):
    """Other values, with one row or column of scales for all."""
    for part in (q.scales[..., :1, :], q.scales[..., :1]):
        yield with_scales(q, np.broadcast_to(part, q.scales.shape))


def check_dense(backend, kind, columns, length, dtype=bf16):
    x, weight = normal(3, length, dtype=dtype), random_weight(kind, columns, length)
    for view in (*scale_views(weight), *repeated_scales(weight)):
        print(view.layout, view.scales.strides)
        exact = product(x, weight if view.layout == "tiled" else view)
        for y in each_schedule(backend, linear, x, view):
            assert_product(y, exact, dtype)


def check_grouped(backend, kind, columns, length, dtype=bf16):
    groups, capacity = (np.array([[2, 1], [2, 1], [0, 2]], np.int32)), 3
    a, bank = normal(capacity, length, dtype=dtype), random_weight(kind, 3, columns, length)
    for view in (*scale_views(bank), *repeated_scales(bank)):
        print(view.layout, view.scales.strides)
        exact = grouped_product(a, bank if view.layout == "tiled" else view, *groups)[0]
        for y in each_schedule(backend, grouped_matmul, a, view, None, *groups):
            assert_product(y, exact, dtype)


@pytest.mark.sanitize
def test_views_of_scales(backend):
    check_dense(backend, "nvfp4", N, K)


@pytest.mark.sanitize
def test_views_of_the_scales_of_a_bank(backend):
    check_grouped(backend, "mxfp4", N, K)


@pytest.mark.backends("cupy")
@pytest.mark.parametrize("check", [check_dense, check_grouped])
@pytest.mark.parametrize(("kind", "length"), [("mxfp4", 2880), ("nvfp4", 2048)])
def test_views_of_long_rows_of_scales(backend, check, kind, length):
    check(backend, kind, 72, length)


def test_two_products_whose_scales_lie_differently(backend):
    """A thread may then have words to copy for one product, and bytes for the other."""
    groups, capacity = scattered_groups([2, 0, 9], 3)
    x, ids = normal(capacity, K), np.arange(capacity) * 2
    bank, bias = random_weight("mxfp4", 3, 2 * 96, K), np.zeros((3, 96), f32)
    gate, up = bank[:, 0::2], bank[:, 1::2]
    g, u = (grouped_product(x, one, *groups)[0] for one in (gate, up))
    gates, ups = [*scale_views(gate)], [*scale_views(up)]
    for pair in [(gate, up), *zip(gates[::2], ups[::-2], strict=True), (gates[-2], up)]:
        for y in each_schedule(backend, gated_experts, x, ids, *pair, bias, *groups):
            assert_product(y, g / (1 + np.exp(-g)) * u)


@mg.operator(
    x=mg.Tensor(mg.bf16, mg.Dim("tokens"), K), weight=mg.Tensor(mg.nvfp4, mg.Dim("columns"), K)
)
def logits(x, weight):
    return mg.matmul(x, weight)


@pytest.mark.backends("reference", "emulator900", "cupy")
def test_packed_rows_span_two_axes_only_in_whole_panels(backend):
    """Each matrix is padded to 64 rows, and the padding would count as rows."""
    x, heads = normal(5, K), random_weight("nvfp4", 3, 64, K)
    y = backend.run(logits, x, mg.pack(heads))
    assert_product(y, product(x, wide(heads).reshape(-1, K)), f32)
    with pytest.raises(mg.MirgenError, match="weight is packed as matrices of 40 rows"):
        backend.run(logits, x, mg.pack(heads[:, :40]))


@pytest.mark.parametrize("layout", ["linear", "tiled"])
def test_rows_of_a_weight_that_span_two_axes(backend, layout):
    """The codes of all the matrices are one run of rows, but their scales are not."""
    x, heads = normal(5, K), random_weight("nvfp4", 3, 40, K)
    apart = with_scales(heads, placed(heads.scales, 0, 1024, K // 16, 1))
    y = backend.run(logits, x, tiled(heads) if layout == "tiled" else apart)
    assert_product(y, product(x, wide(heads).reshape(-1, K)), f32)


@pytest.mark.backends("emulator900", "cupy")
@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_every_scale_with_every_code_in_each_order_of_k(backend, kind, dtype):
    """Row s has the scale s in one block and every code in it. Each token picks one column."""
    format, rng = FORMATS[kind], np.random.default_rng(0)
    scale, block = np.arange(256), rng.integers(64 // format.block, size=256)
    codes = (np.arange(64) + rng.integers(16, size=(256, 1))).astype(np.uint8) % 16
    scales = np.full((256, 64 // format.block), 0x38 if format is mg.nvfp4 else 127, np.uint8)
    scales[scale, block] = scale
    weight = mg.QuantizedTensor(format, codes[:, 0::2] | codes[:, 1::2] << 4, scales)
    values = wide(formulas.code_value(codes, format.element))
    values *= formulas.scale_value(scales, format).repeat(format.block, 1)
    # These bring into f16's range values that lie outside it.
    factors = [1, 2**-14, 2**15] if dtype is f16 else [1]
    x = np.concatenate([np.eye(64) * factor for factor in factors])
    with np.errstate(over="ignore"):
        expected = wide((x @ values.T).astype(dtype))
    for y in each_schedule(backend, linear, x.astype(dtype), weight, sample=True):
        np.testing.assert_array_equal(wide(y), expected)


@pytest.mark.backends("reference")
def test_a_weight_may_be_declared_as_packed(backend):
    @mg.operator(x=mg.Tensor(mg.bf16, mg.Dim("tokens"), K), w=mg.Tensor(mg.nvfp4.packed, 64, K))
    def project(x, w):
        return mg.matmul(x, w).to(mg.bf16)

    x, weight = normal(3, K), random_weight("nvfp4", 64, K)
    assert_product(backend.run(project, x, mg.pack(weight)), product(x, weight))
