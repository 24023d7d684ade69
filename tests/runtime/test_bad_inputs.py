"""Each bad input gives a short error that names the operand, before anything is written."""

import re

import formulas
import numpy as np
import pytest
from support import assert_same, bf16, f16, f32, normal, spaced

import mirgen as mg
from mirgen import ops
from mirgen.specs.norms import rms_inverse

X, WEIGHT = normal(4, 160), normal(160)
BANK = formulas.quantize(normal(2, 100, 160), mg.nvfp4, np.array([1, 2], f32))


def refusal(operator, *args, **kwargs):
    with pytest.raises(mg.MirgenError) as caught:
        operator(*args, **kwargs)
    message = str(caught.value)
    assert len(message) < 160
    assert "\n" not in message
    return message


def filled(shape, dtype=np.uint8):
    return np.full(shape, 99, dtype)


def tiled(rows=4, format=mg.nvfp4, global_scale=None):
    scales = filled(512 * -(-160 // format.block // 4))
    return mg.QuantizedTensor(format, filled((rows, 80)), scales, global_scale, "tiled")


def read_only(array):
    array.flags.writeable = False
    return array


BAD_NORMS = [
    ({"x": X.astype(f32)}, "x is f32, but must be bf16 or f16"),
    ({"x": X.astype(">f2")}, "x is f16 that is byte-swapped"),
    ({"x": X.tolist()}, "x must be an array, not list"),
    ({"x": None}, "x must be an array, not None"),
    ({"x": 1.0}, "x must be an array, not float"),
    ({"x": BANK}, "x is nvfp4, but must be bf16 or f16"),
    ({"x": normal(4, 320)[:, ::2]}, "x has strides (320, 2), but its last axis must be contiguous"),
    ({"x": normal(4, 24), "weight": normal(24)}, "hidden is 24 (from x, axis 1), but must be a"),
    ({"x": X[:, :0], "weight": WEIGHT[:0]}, "hidden is 0 (from x, axis 1), but must be at least 1"),
    ({"x": np.ndarray((4, 160), bf16, filled(1281), 1)}, "x does not start on a multiple of"),
    ({"weight": normal(159)}, "weight has shape (159,), but hidden is 160 (from x, axis 1)"),
    ({"weight": normal(1, 160)}, "weight has shape (1, 160), but must be [hidden]"),
    ({"weight": WEIGHT.astype(f16)}, "weight is f16, but must match x, which is bf16"),
    ({"global_scale": np.ones(2, f32)}, "global_scale has shape (2,)"),
    ({"global_scale": np.ones(1)}, "global_scale is float64, but must be f32"),
    ({"global_scale": "amax"}, "global_scale must be an array or a float, not 'amax'"),
    *(
        ({"global_scale": g}, "global_scale must be finite and positive")
        for g in (0.0, -1.0, 1e-50, 1e39, 10**40, np.inf, np.nan)
    ),
    ({"eps": -1e-6}, "eps must be at least 0"),
    ({"eps": np.nan}, "eps must be finite"),
    ({"eps": 1e39}, "eps must be finite in f32"),
    ({"eps": True}, "eps must be a number, not bool"),
    ({"eps": np.ones(1, f32)}, "eps must be a number, not ndarray"),
    ({"stream": 0}, "stream is for arrays on a GPU"),
    ({"out": filled((4, 80))}, "out must be an mg.QuantizedTensor"),
    ({"out": (tiled(),)}, "out must be an array or an mg.QuantizedTensor, not a tuple"),
    ({"out": tiled(5)}, "out.data has shape (5, 80), but must be (4, 80)"),
    ({"out": tiled(format=mg.mxfp4)}, "out is tiled mxfp4, but must be tiled nvfp4"),
    ({"out": BANK[0][:4]}, "out is linear nvfp4, but must be tiled nvfp4"),
]


@pytest.mark.backends("reference", "emulator")
@pytest.mark.parametrize(("changes", "message"), BAD_NORMS, ids=[one[1] for one in BAD_NORMS])
def test_a_bad_argument(backend, changes, message):
    good = {"x": X, "weight": WEIGHT, "global_scale": 1.0, "eps": 1e-6}
    # A plan for good arguments must not let bad ones through.
    ops.rms_norm_nvfp4(**good, out=tiled())
    out = tiled()
    error = refusal(ops.rms_norm_nvfp4, **good | {"out": out} | changes)
    assert error.startswith(f"rms_norm_nvfp4: {message}")
    assert_same(out, tiled())


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (filled((4, 160), f32), "out is f32, but must be bf16"),
        (filled((160, 4), bf16), "out has shape (160, 4), but must be (4, 160)"),
        (filled((160, 4), bf16).T, "out has strides (1, 4), but its last axis must be contiguous"),
        (read_only(filled((4, 160), bf16)), "out is written, but the array is read-only"),
        (np.ndarray((4, 160), bf16, filled(400, bf16), 0, (2, 2)), "its elements overlap"),
        ([], "out must be an array, not list"),
        (tiled(), "out must be an array, not an mg.QuantizedTensor"),
    ],
)
def test_a_bad_out(out, message):
    assert message in refusal(ops.scale_selected, X, 1.0, 1.0, out=out)


def test_an_output_that_overlaps_an_input(backend):
    before = normal(5, 160)
    room = backend.put(before)
    for _ in range(2):
        assert "out overlaps x" in refusal(ops.scale_selected, room[:4], 2.0, 1.0, out=room[1:])
    ids = backend.put(np.arange(5))
    assert "cannot work in place" in refusal(ops.embedding, room, ids, out=room)
    error = refusal(ops.add_rms_norm_quantize, room[:4], room[1:], backend.put(WEIGHT), mg.mxfp8)
    assert "residual overlaps x" in error
    assert_same(backend.get(room), before)


def test_every_output_is_checked_for_overlap():
    scales, selected = np.ones(2, f32), np.zeros(1, np.int32)
    error = refusal(ops.select_expert, BANK, scales, selected, 0, out=(None, scales[1:]))
    assert "out.input_scale overlaps input_scales" in error
    room = filled((4, 80))
    out = mg.QuantizedTensor(mg.nvfp4, room, room[:, :10])
    assert "out.data overlaps out.scales" in refusal(ops.quantize, X, mg.nvfp4, 1.0, out=out)


def test_one_matrix_of_tiles_does_not_pass_for_a_bank_of_as_many():
    out = mg.QuantizedTensor(mg.nvfp4, filled((2, 100, 80)), filled(3072), layout="tiled")
    x = normal(2, 100, 160)
    error = refusal(ops.quantize, x, mg.nvfp4, 1.0, layout="tiled", bank=True, out=out)
    assert "out.scales has shape (3072,), but must be (2, 1536)" in error


def test_a_bad_workspace(backend):
    x = backend.put(X)
    for workspace, message in [
        (backend.put(filled(8)), "workspace has 8 bytes, but needs 512"),
        (backend.put(spaced(filled((4, 512)))), "workspace must be a contiguous, writable array"),
        (4096, "workspace must be a contiguous, writable array"),
        (x, "workspace is the same array as x"),
    ]:
        assert message in refusal(ops.quantize, x, mg.nvfp4, "amax", workspace=workspace)


@pytest.mark.backends("emulator", "cupy")
def test_leading_axes_that_take_three_strides(backend):
    x = backend.put(normal(3, 3, 3, 160)[:, :2, :2])
    assert re.search("x has strides .* make it contiguous", refusal(ops.rms_inverse, x))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["nvfp4"], {}, "not 'nvfp4'; pass mirgen's own object"),
        ([[]], {}, "format must be"),
        ([mg.nvfp4], {}, "nvfp4 needs a global_scale"),
        (
            [mg.nvfp4, "max"],
            {},
            "global_scale must be an array, a float, 'amax' or None, not 'max'",
        ),
        ([mg.mxfp4, 1.0], {}, "mxfp4 takes no global_scale"),
        ([mg.fp8_group128], {}, "fp8_group128 needs rows of a multiple of 128"),
        ([mg.mxfp4], {"layout": "column"}, "the layout of mxfp4 is 'linear', 'tiled' or 'grouped'"),
        ([mg.nvfp4, 1.0], {"rule": "floor"}, "rule must be 'nearest'"),
        ([mg.mxfp4], {"bank": 1}, "bank must be False or True, not 1"),
        ([mg.mxfp4], {"bank": True}, "x has shape (4, 160)"),
    ],
)
def test_bad_options(args, options, message):
    assert message in refusal(ops.quantize, X, *args, **options)


@pytest.mark.parametrize(
    ("rank", "options", "message"),
    [
        (-1, {}, "rank must be at least 0"),
        (3, {}, "rank must be at most 2"),
        (1.0, {}, "rank must be an int"),
        (0, {"out": tiled()}, "out must be a tuple of (weight, input_scale)"),
    ],
)
def test_a_bad_selection(rank, options, message):
    arguments = (BANK, np.ones(2, f32), np.zeros(3, np.int32))
    ops.select_expert(*arguments, 0)
    assert message in refusal(ops.select_expert, *arguments, rank, **options)


def test_arguments_that_do_not_fit_the_signature():
    assert refusal(rms_inverse) == "rms_inverse: missing a required argument: 'x'"
    assert "unexpected keyword argument 'epsilon'" in refusal(rms_inverse, X, epsilon=1.0)


def test_an_unknown_back_end(monkeypatch):
    monkeypatch.setenv("MIRGEN_BACKEND", "gpu")
    assert "MIRGEN_BACKEND must be reference or emulator" in refusal(ops.rms_inverse, X)
