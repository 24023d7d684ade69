"""Who owns an array's memory, and tensors that are not what they seem."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import bf16, f32

import mirgen as mg
from mirgen import layers, ops

tokens = mg.Dim("tokens")
on_torch = pytest.mark.backends("torch_cpu", "torch_emulator", "torch")


@mg.operator(x=mg.Tensor(mg.f32, tokens))
def twice(x):
    return x * 2


@mg.operator(total=mg.Tensor(mg.f32, tokens, mutable=True))
def increment(total):
    total.store(total + 1)


def filled(value, *shape):
    return np.full(shape, value, bf16)


@pytest.mark.parametrize(
    ("format", "value"),
    [(mg.nvfp4, 1), (mg.mxfp4, 1), (mg.mxfp4, 2**20)],
    ids=["nvfp4", "mxfp4", "mxfp4 that stays as stored"],
)
def test_a_layer_owns_what_it_packed(backend, format, value):
    q, built = None, []
    for factor in (1, 8):
        weight = backend.put(filled(value * factor, 64, 64))
        q = ops.quantize(weight, format, "amax" if format.global_scale else None, out=q)
        built.append(layers.Linear(q))
    results = [backend.run(layer, filled(1, 1, 64))[0, 0] for layer in built]
    assert results == [64 * value, 512 * value]


def test_a_weight_is_never_half_copied():
    q = ops.quantize(filled(1, 4, 64), mg.mxfp8)
    data = np.empty(4 * 64 + 1, np.uint8)[1:].reshape(4, 64)
    data[...] = q.data
    layer = layers.Linear(mg.QuantizedTensor(mg.mxfp8, data, q.scales))
    q.scales[...] += 3
    assert layer(filled(1, 1, 64))[0, 0] == 64


def wrapper_of(torch, tensor):
    """Built as DTensor and the results of functional collectives are."""

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments, **options):
            raise NotImplementedError

    return torch.Tensor._make_wrapper_subclass(Wrapper, tensor.shape, device=tensor.device)


def freed(torch, tensor):
    """As FSDP leaves a parameter between its uses."""
    view = torch.cat([tensor, tensor])[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


@on_torch
@pytest.mark.parametrize(
    ("disguise", "message"),
    [
        (wrapper_of, "is a Wrapper with no storage of its own"),
        (freed, "is a Tensor with no storage of its own"),
        (lambda torch, x: torch._efficientzerotensor(4, device=x.device), "no storage of its own"),
        (lambda torch, x: torch._neg_view(x), "is a view that negates"),
        (lambda torch, x: torch.complex(x, x).conj().imag, "is a view that negates"),
    ],
)
def test_a_tensor_that_does_not_hold_its_values_is_refused(backend, disguise, message):
    x = backend.put(np.ones(4, f32))
    hollow = disguise(backend.torch, x)
    # On a first call, and where plain tensors of that shape have a shortcut.
    for _ in range(4):
        with pytest.raises(mg.MirgenError, match=f"twice: x .*{message}"):
            twice(hollow)
        with pytest.raises(mg.MirgenError, match=f"twice: out .*{message}"):
            twice(x, out=hollow)
        assert twice(x).tolist() == twice(x, out=x.clone()).tolist() == [2] * 4


@on_torch
@pytest.mark.parametrize("write", [increment, lambda x: twice(x.clone(), out=x)])
def test_autograd_sees_a_store(backend, write):
    weight = backend.put(np.ones(4, f32)).requires_grad_()
    for _ in range(4):
        saved, read = backend.put((np.ones(4, f32), np.ones(4, f32)))
        losses = [(weight * one).sum() for one in (read, saved)]
        twice(read)
        write(saved)
        losses[0].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[1].backward()


@on_torch
def test_inference_tensors_can_be_written(backend):
    with backend.torch.inference_mode():
        total = backend.put(np.ones(4, f32)).clone()
        for _ in range(3):
            increment(total)
    assert total.tolist() == [4] * 4


@pytest.mark.backends("cupy", "torch")
def test_a_product_runs_from_a_thread_that_has_not_touched_cuda(backend):
    weight = backend.put(filled(1, 64, 128))
    calls = [backend.put((filled(turn, 3, 128), filled(0, 3, 64))) for turn in range(5)]
    for x, out in calls:
        with ThreadPoolExecutor(1) as fresh:
            fresh.submit(ops.linear, x, weight, out=out).result()
    assert [backend.get(out)[0, 0] for _, out in calls] == [0, 128, 256, 384, 512]


def keep_busy(torch, stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)


@pytest.mark.backends("torch")
def test_what_cupy_packed_is_ready_for_any_stream(backend):
    cupy, torch = pytest.importorskip("cupy"), backend.torch
    x, side, busy = backend.put(filled(1, 1, 64)), torch.cuda.Stream(), torch.cuda.Stream()
    for value in (1, 3):
        q = ops.quantize(backend.put(filled(value, 64, 64)), mg.nvfp4, 1 / 6)
        theirs = mg.QuantizedTensor(mg.nvfp4, cupy.asarray(q.data), cupy.asarray(q.scales), 1 / 6)
        torch.cuda.synchronize()
        keep_busy(torch, busy)
        with cupy.cuda.Stream.from_external(busy):
            packed = mg.pack(theirs)
        assert busy.query()
        with torch.cuda.stream(side):
            assert backend.get(ops.linear(x, packed))[0, 0] == 64 * value


class Foreign:
    """An array of a library that mirgen knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@pytest.mark.backends("torch")
def test_a_dlpack_array_lives_until_its_launch_has_run(backend):
    cupy, torch = pytest.importorskip("cupy"), backend.torch
    stream, out = torch.cuda.Stream(), cupy.empty(4, f32)
    for value in range(4):
        twice(cupy.asarray(np.ones(4, f32)), out=out)
        x = cupy.asarray(np.full(4, value, f32))
        alive = weakref.ref(x)
        torch.cuda.synchronize()
        keep_busy(torch, stream)
        twice(Foreign(x), out=out, stream=stream)
        del x
        gc.collect(0)
        assert alive() is not None or stream.query()
        stream.synchronize()
        assert out.get().tolist() == [2 * value] * 4
        deadline = time.monotonic() + 10
        while alive() is not None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
