"""Calling: `out=`, workspaces, threads and the array libraries."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import formulas
import numpy as np
import pytest
from support import assert_same, bf16, e4m3, f32, normal, shifted

import mirgen as mg
from mirgen import ops

X = normal(37, 160)
rows = mg.Dim("rows")
with_torch = pytest.mark.backends("torch_cpu", "torch")


def empty_nvfp4(global_scale=None):
    data, scales = np.zeros((37, 80), np.uint8), np.zeros((37, 10), np.uint8)
    return mg.QuantizedTensor(mg.nvfp4, data, scales, global_scale)


@mg.operator(x=mg.Tensor(mg.bf16, rows, 160), shift=mg.Scalar(mg.f32), scale=mg.Scalar(mg.f32))
def both(x, shift=1.0, *, scale=2.0):
    return {"shifted": x + shift, "scaled": (x * scale).to(mg.e4m3)}


def test_arguments_go_by_position_by_name_or_by_default():
    for _ in range(2):
        assert_same(both(X), both(scale=2.0, shift=1.0, x=X))
        assert_same(both(X, 3).shifted, X.astype(f32) + 3)
        assert_same(both(X, scale=4).shifted, X.astype(f32) + 1)


def test_out_is_filled_and_returned(backend):
    x, y = backend.put((X, np.zeros_like(X)))
    assert ops.scale_selected(x, 2.0, 1.0, out=y) is y
    assert_same(backend.get(y), X * bf16(2))


def test_an_elementwise_operator_works_in_place(backend):
    x = backend.put(X)
    for _ in range(2):
        ops.scale_selected(x, 2.0, 1.0, out=x)
    assert_same(backend.get(x), X * bf16(4))


def test_views_that_interleave_do_not_overlap(backend):
    halves = backend.put(np.concatenate([X, X], axis=1))
    ops.scale_selected(halves[:, :160], 2.0, 1.0, out=halves[:, 160:])
    assert_same(backend.get(halves), np.concatenate([X, X * bf16(2)], axis=1))


def test_some_of_several_outputs_may_be_left_to_the_launcher(backend):
    x, codes = backend.put((X, np.zeros(X.shape, np.uint8)))
    results = both(x, out=(None, codes))
    assert results.scaled is codes
    expected = (X.astype(f32) + 1, formulas.nearest_code(X.astype(f32) * 2, mg.e4m3))
    assert_same(backend.get(results), expected)


@pytest.mark.parametrize("own", [None, 9.0, np.array([9], f32)], ids=["none", "float", "array"])
@pytest.mark.parametrize("given", [0.25, np.array([0.25], f32), "amax"], ids=str)
def test_out_gets_the_global_scale(backend, own, given):
    x, out, given = backend.put((X, empty_nvfp4(own), given))
    array = out.global_scale
    assert ops.quantize(x, mg.nvfp4, given, out=out) is out
    assert (out.global_scale is array) == isinstance(own, np.ndarray)
    q = backend.get(out)
    assert q.global_scale == (abs(X.astype(f32)).max() / 2688 if isinstance(given, str) else 0.25)
    assert_same(q, formulas.quantize(X, mg.nvfp4, q.global_scale))


def test_reusing_a_result_never_overwrites_the_global_scale_that_made_it(backend):
    x, first, second = backend.put((X, np.array([0.25], f32), np.array([0.5], f32)))
    q = ops.quantize(x, mg.nvfp4, first)
    ops.quantize(x[:3], mg.nvfp4, 7.0, out=q[:3])
    ops.quantize(x, mg.nvfp4, "amax", out=ops.quantize(x, mg.nvfp4, first))
    ops.quantize(x, mg.nvfp4, second, out=q)
    assert q.global_scale is second
    assert backend.get(first) == 0.25


def test_a_workspace_may_hold_anything_and_start_anywhere(backend):
    x = backend.put(X)
    size = mg.workspace_bytes(ops.quantize, x, mg.nvfp4, "amax")
    assert 0 < size <= 1024
    workspace = backend.put(shifted(np.full(size, 0x7F, np.uint8)))
    q = backend.get(ops.quantize(x, mg.nvfp4, "amax", workspace=workspace))
    assert_same(q, formulas.quantize(X, mg.nvfp4, abs(X.astype(f32)).max() / 2688))


def test_a_given_global_scale_needs_no_workspace():
    assert mg.workspace_bytes(ops.quantize, X, mg.nvfp4, 1.0) == 0


def test_many_threads_share_one_plan(backend):
    x = backend.put(X)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda factor: ops.scale_selected(x, factor, 1.0), range(64)))
    for factor, y in enumerate(results):
        assert_same(backend.get(y), (X.astype(f32) * factor).astype(bf16))


def test_the_oldest_families_of_calls_are_dropped(monkeypatch):
    monkeypatch.setattr("mirgen.runtime.calls._MAX_FAMILIES", 4)

    @mg.operator(x=mg.Tensor(mg.bf16, rows, mg.Dim("width", static=True)))
    def twice(x):
        return x + x

    for width in [*range(1, 9), 1]:
        assert_same(twice(X[:, :width]), X[:, :width].astype(f32) * 2)
    assert len(twice._launcher._calls._families) == 4


@with_torch
def test_torch_tensors_give_torch_tensors(backend):
    torch = backend.torch
    for view in (X, shifted(X), normal(3, 9, 160)[:, 1:], X[:0]):
        q = ops.quantize(backend.put(view), mg.nvfp4, "amax")
        y = ops.dequantize(q)
        assert (q.data.dtype, y.dtype) == (torch.uint8, torch.bfloat16)
        assert y.device.type == backend.device
        expected = formulas.quantize(view, mg.nvfp4, backend.get(q.global_scale))
        assert_same(backend.get((q, y)), (expected, formulas.dequantize(expected, bf16)))


@with_torch
def test_torch_has_fp8_and_column_scales(backend):
    assert backend.run(both, X).scaled.dtype == e4m3
    x = normal(7, 384)
    q = ops.quantize(backend.put(x), mg.fp8_group128, layout="column")
    assert q.scales.stride() == (1, 8)
    assert_same(backend.get(q).scales, formulas.quantize(x, mg.fp8_group128).scales)


@pytest.mark.backends("torch_cpu")
def test_torch_fp8_and_fp4_are_taken_as_views(backend):
    torch, q = backend.torch, backend.put(formulas.quantize(X, mg.nvfp4, 0.01))
    data, scales = q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e4m3fn)
    native = mg.QuantizedTensor(mg.nvfp4, data, scales, 0.01)
    assert (native.data.dtype, native.data.data_ptr()) == (torch.uint8, q.data.data_ptr())
    assert torch.equal(ops.dequantize(native), ops.dequantize(q))


@pytest.mark.backends("torch_cpu")
def test_torch_tensors_that_cannot_be_read(backend):
    torch, x = backend.torch, backend.put(X)
    trained = x.clone().requires_grad_()
    with torch.no_grad():
        assert torch.equal(ops.rms_inverse(trained), ops.rms_inverse(x))
    for tensor, problem in [
        (trained, "needs a gradient"),
        (x.to("meta"), "is on meta"),
        (x.to_sparse(), "must be a dense tensor"),
    ]:
        with pytest.raises(mg.MirgenError, match=f"^rms_inverse: x {problem}"):
            ops.rms_inverse(tensor)


class Foreign:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_other_libraries_come_in_through_dlpack(backend):
    x = normal(5, 7, dtype=np.float16)
    y = ops.scale_selected(Foreign(backend.put(x)), 2.0, 1.0)
    assert_same(backend.get(y), x * 2)
    with pytest.raises(mg.MirgenError, match="can only be a tensor that is not written"):
        ops.scale_selected(y, 2.0, 1.0, out=Foreign(y))


def test_importing_loads_neither_torch_nor_cupy():
    code = "import sys, mirgen.ops; print(sorted({'torch', 'cupy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
