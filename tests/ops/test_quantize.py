"""The options of `quantize` and `dequantize`, and the shapes and views that they take."""

import formulas
import numpy as np
import pytest
from support import assert_same, bf16, f16, f32, normal, shifted, spaced

import mirgen as mg
from mirgen import ops


def amax_scale(x, axis=None):
    magnitudes = abs(x.astype(f32))
    return magnitudes.max(axis, where=np.isfinite(magnitudes), initial=0) / f32(2688)


@pytest.mark.sanitize
def test_amax_fits_the_largest_finite_magnitude(backend):
    x = normal(301, 160)
    x[-1, -1], x[0, 0], x[7, 33] = -50, np.inf, np.nan
    for view in (x, shifted(x), spaced(x, 3)):
        q = backend.run(ops.quantize, view, mg.nvfp4, "amax")
        assert q.global_scale == f32(50) / f32(2688)
        assert_same(q, formulas.quantize(x, mg.nvfp4, q.global_scale))


@pytest.mark.parametrize("rows", [0, 3])
def test_amax_of_nothing_but_zeros_is_one(backend, rows):
    q = backend.run(ops.quantize, np.zeros((rows, 160), bf16), mg.nvfp4, "amax")
    assert q.global_scale == 1
    assert_same(backend.run(ops.dequantize, q, mg.f32), np.zeros((rows, 160), f32))


@pytest.mark.sanitize
def test_each_matrix_of_a_bank_has_its_own_scale_and_tiles(backend):
    x = normal(3, 130, 160) * np.array([1, 100, 0.01], bf16)[:, None, None]
    q = backend.run(ops.quantize, x, mg.nvfp4, "amax", layout="tiled", bank=True)
    assert_same(q.global_scale, amax_scale(x, (1, 2)))
    assert_same(q, formulas.quantize(x, mg.nvfp4, q.global_scale, layout="tiled", bank=True))
    for part in (q, q[1], q[::2]):
        assert_same(backend.run(ops.dequantize, part, mg.f32), formulas.dequantize(part))


def test_a_bank_takes_one_float_or_a_scale_for_each_matrix(backend):
    x = normal(3, 5, 160)
    for g in (0.25, np.array([0.1, 2, 30], f32), np.array([0.1, 9, 2, 9, 30], f32)[::2]):
        q = backend.run(ops.quantize, x, mg.nvfp4, g, bank=True)
        assert_same(q, formulas.quantize(x, mg.nvfp4, g))


def test_the_kernel_zeroes_the_padding_of_tiles(backend):
    data, scales = np.zeros((1, 8), np.uint8), np.full(512, 0x7F, np.uint8)
    out = mg.QuantizedTensor(mg.nvfp4, data, scales, layout="tiled")
    x = np.full((1, 16), 6, bf16)
    q = backend.run(ops.quantize, x, mg.nvfp4, 1.0, layout="tiled", out=out)
    assert q.scales.tolist() == [0x38] + [0] * 511


@pytest.mark.parametrize(("layout", "shape"), [("linear", (128, 90)), ("tiled", (11_776,))])
def test_scale_columns_that_do_not_fill_a_tile(backend, layout, shape):
    x = normal(128, 2880)
    q = backend.run(ops.quantize, x, mg.mxfp4, layout=layout)
    assert q.scales.shape == shape
    assert_same(q, formulas.quantize(x, mg.mxfp4, layout=layout))


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(0,), (1,), (7,), (2, 3)], ids=str)
def test_column_scales_are_laid_out_as_deepgemm_reads_them(backend, shape):
    x, rows = normal(*shape, 384), np.prod(shape)
    q = backend.run(ops.quantize, x, mg.fp8_group128, layout="column")
    expected = formulas.quantize(x, mg.fp8_group128)
    assert_same((q.data, q.scales), (expected.data, expected.scales))
    assert rows < 2 or q.scales.strides[-2:] == (4, 4 * 8)
    assert_same(backend.run(ops.dequantize, q, mg.f32), formulas.dequantize(expected))


@pytest.mark.parametrize(
    "format",
    [
        mg.Format("fp4_block8", mg.e2m1, 8, mg.e8m0, "floor"),
        mg.Format("fp8_block40", mg.e4m3, 40, mg.e4m3, global_scale=True),
    ],
    ids=str,
)
def test_formats_that_users_define(backend, format):
    x, g = normal(9, 160), 0.003 if format.global_scale else None
    q = backend.run(ops.quantize, x, format, g)
    assert_same(q, formulas.quantize(x, format, g))
    assert_same(backend.run(ops.dequantize, q), formulas.dequantize(q, bf16))


@pytest.mark.parametrize(
    ("format", "length", "dtype"),
    [(mg.mxfp8, 704, f16), (mg.nvfp4, 262_144, bf16), (mg.fp8_row, 262_144, bf16)],
    ids=str,
)
def test_row_lengths(backend, format, length, dtype):
    x, g = normal(2, length, dtype=dtype), 0.002 if format.global_scale else None
    q = backend.run(ops.quantize, x, format, g)
    assert_same(q, formulas.quantize(x, format, g))
    decoded = backend.run(ops.dequantize, q, mg.f16 if dtype is f16 else mg.bf16)
    assert_same(decoded, formulas.dequantize(q, dtype))


VIEWS = {
    "no rows": lambda: normal(0, 160),
    "no rows in a batch": lambda: normal(2, 0, 160),
    "a vector": lambda: normal(160),
    "leading axes": lambda: normal(2, 3, 25, 160),
    "unmergeable leading axes": lambda: normal(3, 50, 160)[:, 2:47],
    "swapped leading axes": lambda: normal(5, 3, 160).swapaxes(0, 1),
    "row strides": lambda: spaced(normal(131, 160)),
    "odd row strides": lambda: spaced(normal(131, 160), 1),
    "reversed rows": lambda: normal(5, 160)[::-1],
    "one row repeated": lambda: np.broadcast_to(normal(160), (5, 160)),
    "unaligned": lambda: shifted(normal(131, 160)),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_the_input(backend, view):
    x = VIEWS[view]()
    for layout in ("linear", "tiled"):
        q = backend.run(ops.quantize, x, mg.nvfp4, 0.01, layout=layout)
        assert_same(q, formulas.quantize(x, mg.nvfp4, 0.01, layout=layout))
        assert_same(backend.run(ops.dequantize, q, mg.f32), formulas.dequantize(q))


@pytest.mark.sanitize
@pytest.mark.parametrize("start", [0, 1])
def test_views_of_the_output_leave_their_neighbours_alone(backend, start):
    x = normal(5, 160)
    expected = formulas.quantize(x, mg.nvfp4, 0.01)
    parts = (expected.data, expected.scales, formulas.dequantize(expected))
    rooms = [np.full((7, 192), 99, part.dtype) for part in parts]
    windows = [np.s_[1:6, start : start + part.shape[1]] for part in parts]
    placed = backend.put(tuple(rooms))
    data, scales, values = (room[window] for room, window in zip(placed, windows, strict=True))
    q = ops.quantize(backend.put(x), mg.nvfp4, 0.01, out=mg.QuantizedTensor(mg.nvfp4, data, scales))
    ops.dequantize(q, mg.f32, out=values)
    for room, window, part in zip(rooms, windows, parts, strict=True):
        room[window] = part
    assert_same(backend.get(placed), tuple(rooms))


def test_slices_decode_as_the_slices_of_the_values(backend):
    q = formulas.quantize(normal(4, 6, 320), mg.nvfp4, np.array([0.1, 0.2, 0.3, 0.4], f32))
    placed, values = backend.put(q), formulas.dequantize(q)
    for key in (
        np.s_[2, :, :160],
        np.s_[:, 0::2, 160:],
        np.s_[1:3, 4:, 16:176],
        np.s_[-1, 0, :160],
    ):
        assert_same(backend.get(ops.dequantize(placed[key], mg.f32)), values[key])
