"""What a QuantizedTensor accepts, and how it slices."""

import re

import formulas
import ml_dtypes
import numpy as np
import pytest
from support import assert_same, e4m3, f32, normal

import mirgen as mg

X, SCALES = normal(3, 6, 64), np.array([0.1, 0.2, 0.3], f32)
BANK = formulas.quantize(X, mg.nvfp4, SCALES)
TILED_BANK = formulas.quantize(X, mg.nvfp4, SCALES, layout="tiled", bank=True)


def test_it_holds_the_arrays_themselves():
    q = mg.QuantizedTensor(mg.nvfp4, BANK.data, BANK.scales, SCALES)
    assert q.data is BANK.data
    assert q.scales is BANK.scales
    assert q.global_scale is SCALES
    assert repr(q) == "QuantizedTensor(nvfp4, shape=(3, 6, 64), layout='linear')"


def test_words_and_native_types_are_taken_as_views():
    q = mg.QuantizedTensor(mg.nvfp4, BANK.data.view("<u4"), BANK.scales.view(e4m3))
    assert_same(q, BANK)
    assert np.shares_memory(q.data, BANK.data)
    mx = formulas.quantize(X, mg.mxfp8)
    scales = mx.scales.view(ml_dtypes.float8_e8m0fnu)
    assert_same(mg.QuantizedTensor(mg.mxfp8, mx.data.view(e4m3), scales), mx)


def test_flat_tiles_are_a_bank_if_they_have_its_size():
    q = mg.QuantizedTensor(mg.nvfp4, BANK.data, TILED_BANK.scales.ravel(), layout="tiled")
    assert_same(q, TILED_BANK)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "nvfp4"}, "format must be a format such as mg.nvfp4"),
        ({"format": mg.mxfp4}, "mxfp4 takes no global_scale"),
        ({"layout": "column"}, "the layout of nvfp4 is 'linear', 'tiled' or 'grouped'"),
        ({"layout": "tiled"}, "scales has shape (3, 6, 4), but tiled scales of (3, 6, 64)"),
        ({"data": [1]}, "data must be an array, not list"),
        ({"data": BANK.data.view(np.int8)}, "data is i8, but must be u8"),
        ({"data": BANK.data.view(">u4")}, "data is u32 that is byte-swapped"),
        ({"data": BANK.data.view("<u4")[..., ::2]}, "data holds words"),
        ({"data": np.zeros((), np.uint8)}, "data has no axes"),
        ({"data": BANK.data[..., :30]}, "rows of 60 are not whole blocks of nvfp4"),
        ({"scales": BANK.scales.astype(f32)}, "scales is f32, but must be u8"),
        ({"scales": BANK.scales[:2]}, "scales has shape (2, 6, 4), but data needs (3, 6, 4)"),
        ({"global_scale": SCALES[:2]}, "global_scale has 2 elements"),
        ({"global_scale": np.ones(1)}, "global_scale is float64"),
        ({"global_scale": "amax"}, "global_scale must be an array, not str"),
        ({"global_scale": 0.0}, "global_scale must be finite and positive"),
        ({"global_scale": np.nan}, "global_scale must be finite and positive"),
    ],
)
def test_parts_that_do_not_fit(changes, message):
    parts = {"format": mg.nvfp4, "data": BANK.data, "scales": BANK.scales, "global_scale": SCALES}
    with pytest.raises(mg.MirgenError, match=re.escape(f"QuantizedTensor: {message}")):
        mg.QuantizedTensor(**parts | changes)


def test_row_major_scales_do_not_pass_for_column_ones():
    q = formulas.quantize(normal(8, 512), mg.fp8_group128)
    with pytest.raises(mg.MirgenError, match="column scales have rows side by side"):
        mg.QuantizedTensor(q.format, q.data, q.scales, layout="column")


@pytest.mark.parametrize(
    "key",
    [2, -1, np.int64(1), np.s_[:, 0::2], np.s_[1:], np.s_[::2, 1:4], np.s_[..., 16:48], (0, 5)],
    ids=str,
)
def test_it_slices_like_its_values(key):
    assert np.shares_memory(BANK[key].data, BANK.data)
    assert_same(formulas.dequantize(BANK[key]), formulas.dequantize(BANK)[key])


@pytest.mark.parametrize("bank", [BANK, TILED_BANK], ids=["linear", "tiled"])
def test_a_loop_gives_the_matrices_of_a_bank(bank):
    assert_same(np.stack([*map(formulas.dequantize, bank)]), formulas.dequantize(BANK))


@pytest.mark.parametrize(
    ("q", "key", "message"),
    [
        (BANK, np.s_[..., 8:], "only into whole blocks of 16"),
        (BANK, np.s_[..., ::2], "only into whole blocks of 16"),
        (BANK, np.s_[..., 0], "only into whole blocks of 16"),
        (BANK, np.s_[::-1], "takes ints and forward slices"),
        (BANK, np.s_[1.5:], "takes ints and forward slices"),
        (BANK, [0, 1], "takes ints and forward slices"),
        (BANK, 3, "index 3 is outside an axis of 3"),
        (BANK, (0, 0, 0, 0), "too many indices"),
        (BANK, np.s_[:, 0], "global_scale has 3 elements, but shape (3, 64) takes one"),
        (TILED_BANK, np.s_[:, :2], "only into whole matrices of a bank"),
        (TILED_BANK[0], np.s_[:2], "only into whole matrices of a bank"),
    ],
)
def test_slices_that_it_refuses(q, key, message):
    with pytest.raises(mg.MirgenError, match=re.escape(message)):
        q[key]


def test_numpy_cannot_take_it_for_an_array():
    with pytest.raises(mg.MirgenError, match="dequantize gives its values"):
        np.asarray(BANK)
