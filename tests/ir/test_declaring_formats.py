"""What a format may be declared as, and that its name means nothing."""

import math
import pickle

import attrs
import numpy as np
import pytest
from format_support import random_format, random_tensor, values_of
from support import bf16, normal

import mirgen as mg
from mirgen import ops
from mirgen.plan.storage import from_data, to_data


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"element": mg.bf16}, "element must be mg.e2m1, .* or mg.Table"),
        ({"element": [0.0] * 16}, "element must be"),
        ({"scale": mg.u8}, "scale must be"),
        *(({"block": one}, "block must be") for one in (3, 0, True, "row", (128,), (2, 3), (0, 2))),
        ({"block": (4097, 2)}, "up to 4096 rows"),
        ({"zero": True}, "zero must be None"),
        ({"element": mg.i4, "zero": "integer"}, "the zero point is a code"),
        ({"element": mg.e4m3, "zero": "offset"}, "evenly spaced"),
        ({"scale": mg.e8m0, "zero": "offset"}, "e8m0 has no sign"),
        ({"rule": "floor"}, "rule must be 'nearest' for f16 scales"),
    ],
)
def test_a_format_that_cannot_work_is_refused_with_the_reason(changes, reason):
    with pytest.raises(mg.MirgenError, match=reason):
        mg.Format(**{"name": "mine", "element": mg.u4, "block": 64, "scale": mg.f16} | changes)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        *((one, "16 numbers") for one in (range(15), "0123456789abcdef", None, [[1.0] * 16])),
        *(([one] * 16, "finite, and their largest") for one in (0, 1e5, math.nan, math.inf)),
    ],
)
def test_a_table_that_cannot_work(values, reason):
    with pytest.raises(mg.MirgenError, match=reason):
        mg.Table(values)


@pytest.mark.parametrize("seed", range(14))
def test_a_format_survives_a_package_and_a_pickle(seed):
    format = random_format(seed)
    assert from_data(to_data(format)) == format == pickle.loads(pickle.dumps(format))


@pytest.mark.parametrize("stock", [mg.nvfp4, mg.mxfp4, mg.fp8_block128], ids=str)
def test_a_name_changes_nothing(stock):
    mine, x = attrs.evolve(stock, name="mine"), normal(3, 128)
    weight = random_tensor(stock, 70, 128)
    renamed = mg.QuantizedTensor(mine, weight.data, weight.scales, weight.global_scale)
    for one, other in zip(mg.pack(weight)._parts, mg.pack(renamed)._parts, strict=True):
        assert np.array_equal(one, other)
    assert np.array_equal(ops.linear(x, mg.pack(renamed)), ops.linear(x, mg.pack(weight)))

    @mg.operator(q=mg.Tensor(stock, mg.Dim("rows"), 128))
    def decode(q):
        return q.to(mg.f32)

    assert np.array_equal(decode(renamed), decode(weight))


ZEROS = mg.Format("zeros", mg.u4, (16, 32), mg.bf16, zero="integer")


@pytest.mark.parametrize(
    "key", [np.s_[1], np.s_[::2], np.s_[:, 16:], np.s_[0, :32, 64:], np.s_[..., 32:64]], ids=str
)
def test_slices_of_whole_blocks(key):
    bank = random_tensor(ZEROS, 3, 40, 70)
    assert np.array_equal(values_of(bank[key]), values_of(bank)[key])


@pytest.mark.parametrize("shape", [(64,), (6, 64), (3, 6, 64)], ids=str)
@pytest.mark.parametrize("format", [mg.fp8_tensor, ZEROS], ids=str)
def test_rows_that_share_scales_slice_whatever_their_axes(format, shape):
    q = ops.quantize(normal(*shape), format)
    keys = [np.s_[:], np.s_[...], np.s_[..., 32:] if format is ZEROS else np.s_[..., :]]
    if format is mg.fp8_tensor and len(shape) > 1:
        keys += [np.s_[1], np.s_[1::2], np.s_[..., 2, :], np.s_[:0]]
    for key in keys:
        assert np.array_equal(ops.dequantize(q[key]), ops.dequantize(q)[key])


@pytest.mark.parametrize(
    "key", [np.s_[:, 8:], np.s_[:, ::2], np.s_[0, 3], np.s_[..., :40]], ids=str
)
def test_a_slice_may_not_cut_a_block(key):
    with pytest.raises(mg.MirgenError, match="only into whole blocks"):
        random_tensor(ZEROS, 3, 40, 70)[key]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zeros": None}, "zeros needs zeros"),
        ({"zeros": np.zeros((3, 2), np.uint8)}, r"zeros has shape \(3, 2\)"),
        ({"scales": np.zeros((3, 3), np.float16)}, "scales is f16, but must be bf16"),
        (
            {"scales": np.zeros((40, 3), bf16), "zeros": np.zeros((40, 3), np.uint8)},
            r"but data needs \(3, 3\)",
        ),
        ({"layout": "tiled"}, "the layout of zeros is 'linear'"),
    ],
)
def test_parts_that_do_not_fit(changes, message):
    q = random_tensor(ZEROS, 40, 70)
    with pytest.raises(mg.MirgenError, match=message):
        mg.QuantizedTensor(
            ZEROS, **{"data": q.data, "scales": q.scales, "zeros": q.zeros} | changes
        )


def test_int8_data_is_taken_as_bytes():
    codes = np.arange(-4, 4, dtype=np.int8)[None]
    q = mg.QuantizedTensor(mg.int8_row, codes, np.full((1, 1), 0.5, np.float32))
    assert np.shares_memory(q.data, codes)
    assert np.array_equal(ops.dequantize(q, mg.f32), codes / 2)


def test_one_scale_for_more_rows_than_one_step_reduces(backend):
    x = np.ones((2, 2100, 2), bf16)
    x[1, -1, 0] = 896
    q = backend.run(ops.quantize, x, mg.fp8_tensor)
    assert (q.scales.tolist(), q.shape) == ([[2.0]], x.shape)
    assert np.array_equal(backend.run(ops.dequantize, q), x)
