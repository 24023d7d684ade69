"""The stock norms and lookups."""

import formulas
import numpy as np
import pytest
from formulas import assert_near
from support import assert_same, bf16, f16, f32, normal, shifted, spaced

import mirgen as mg
from mirgen import ops

sanitize = pytest.mark.sanitize


@pytest.mark.parametrize(
    ("rows", "length"), [pytest.param(37, 160, marks=sanitize), (5, 1001), (2, 262_144)]
)
def test_rms_inverse(backend, rows, length):
    x = normal(rows, length)
    x[0] = 0
    for eps in (1e-6, 3):
        inverse = backend.run(ops.rms_inverse, x, eps)
        np.testing.assert_allclose(inverse, formulas.rms_inverse(x, eps), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [
        (0, 160, bf16),
        pytest.param(131, 160, bf16, marks=sanitize),
        (67, 704, f16),
        pytest.param(19, 2880, bf16, marks=sanitize),
        (2, 262_144, bf16),
    ],
)
def test_rms_norm_nvfp4(backend, rows, length, dtype):
    x, weight = normal(rows, length, dtype=dtype), normal(length, dtype=dtype)
    y = (x.astype(f32) * formulas.rms_inverse(x, 1e-5) * weight.astype(f32)).astype(dtype)
    q = backend.run(ops.rms_norm_nvfp4, x, weight, np.array([0.004], f32), 1e-5)
    assert_near(q, formulas.quantize(y, mg.nvfp4, 0.004))
    assert_same(q.scales, formulas.tile(formulas.linear_scales(q)))


@sanitize
@pytest.mark.parametrize("length", [160, 2880])
def test_a_row_does_not_depend_on_its_company_or_alignment(backend, length):
    x, weight = normal(70, length), normal(length)

    def last_row(x, weight=weight):
        q = backend.run(ops.rms_norm_nvfp4, x, weight, 0.004)
        return q.data[-1], formulas.linear_scales(q)[-1], backend.run(ops.rms_inverse, x)[-1]

    alone = last_row(x[-1:].copy())
    among_nan = np.concatenate([np.full((2, length), np.nan, bf16), x[-1:]])
    for view in (x, x[-33:], shifted(x), spaced(x, 1), among_nan):
        assert_same(last_row(view), alone)
    assert_same(last_row(x, shifted(weight)), alone)


BAD_IDS = {np.int32: [-1, 11, -(2**31)], np.uint32: [11, 2**32 - 1], np.int64: [-1, 2**32 + 1]}


@pytest.mark.parametrize(
    "format", [pytest.param(mg.mxfp8, marks=sanitize), mg.nvfp4, mg.fp8_row, None], ids=str
)
def test_embedding(backend, format):
    table = values = normal(11, 160, dtype=f16)
    if format:
        table = formulas.quantize(table, format, 0.01 if format.global_scale else None)
        values = formulas.dequantize(table)
    good = [3, 10, 0, 3]
    rows = (values[good].astype(f32) * f32(-1.7)).astype(bf16 if format else f16)
    for id_type, bad in BAD_IDS.items():
        result = backend.run(ops.embedding, table, np.array(good + bad, id_type), -1.7)
        assert_same(result, np.concatenate([rows, np.zeros((len(bad), 160), rows.dtype)]))


def test_embedding_takes_any_view_of_ids_and_a_tiled_table(backend):
    table = formulas.quantize(normal(131, 160), mg.mxfp8, layout="tiled")
    ids = np.arange(130, 10, -5).reshape(4, 6).copy()
    for view in (ids, ids[1:, ::2], ids[0, 3:], ids[:0]):
        expected = formulas.dequantize(table, bf16)[view]
        assert_same(backend.run(ops.embedding, table, view), expected)


@pytest.mark.parametrize("layout", ["linear", "tiled"])
@pytest.mark.parametrize("format", [pytest.param(mg.nvfp4, marks=sanitize), mg.mxfp4], ids=str)
def test_select_expert(backend, format, layout):
    x, input_scales = normal(3, 130, 160), np.array([5, 6, 7], f32)
    scales = np.array([0.1, 0.2, 0.3], f32) if format.global_scale else None
    bank = formulas.quantize(x, format, scales, layout=layout, bank=True)
    selected = np.array([2, 0, -1, 3], np.int32)
    for rank, expert in enumerate(selected):
        weight, input_scale = backend.run(ops.select_expert, bank, input_scales, selected, rank)
        if 0 <= expert < 3:
            g = None if scales is None else scales[expert]
            assert_same(weight, formulas.quantize(x[expert], format, g, layout="tiled"))
            assert (weight.global_scale, input_scale) == (g, input_scales[expert])
        else:
            assert not weight.data.any()
            assert not weight.scales.any()
            assert (weight.global_scale, input_scale) == (None if scales is None else 1, 1)


@pytest.mark.parametrize(("length", "dtype"), [pytest.param(160, bf16, marks=sanitize), (7, f16)])
def test_scale_selected(backend, length, dtype):
    x = normal(37, length, dtype=dtype)
    expected = (x.astype(f32) * (f32(0.3) * f32(1.7))).astype(dtype)
    for view in (x, shifted(x), spaced(x)):
        assert_same(backend.run(ops.scale_selected, view, np.array([0.3], f32), 1.7), expected)
