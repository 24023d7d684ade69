"""A call like an earlier one skips planning, and must still see all that planning would."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, bf16, f32

import mirgen as mg
from mirgen import ops

pytestmark = pytest.mark.backends("emulator", "torch_emulator", "cupy", "torch")

rows = mg.Dim("rows")
X = np.random.default_rng(0).normal(size=(40, 64)).astype(f32)


@pytest.fixture
def scale():
    @mg.operator(
        x=mg.Tensor(mg.f32, rows, 64), by=mg.Scalar(mg.f32, max=100), negate=mg.Choice(False, True)
    )
    def scale(x, by, negate=False):
        return -x * by if negate else x * by

    return scale


def repeat(call):
    """The third call is the first that finds a recognizer waiting."""
    return [call() for _ in range(3)][-1]


def test_a_rotation_of_shapes_needs_no_general_path(backend, scale, monkeypatch):
    x = backend.put(X)
    for count in [1, 2, 3] * 2:
        scale(x[:count], 1.0)
    monkeypatch.delattr("mirgen.runtime.calls.Calls.run")
    for start, by in enumerate([2.0, 0.0, -0.0, 3.0, 4.0, 5.0]):
        part = slice(start, start + start % 3 + 1)
        assert backend.get(scale(x[part], by)).tobytes() == (X[part] * f32(by)).tobytes()


def test_other_arguments_are_not_taken_for_the_last(backend, scale):
    x, flat = backend.put(X), backend.put(X.ravel())
    repeat(lambda: scale(x[:8], 2.0))
    for given, wanted in [
        ((x[:9], 2.0), X[:9] * 2),
        ((x[:16:2], 2.0), X[:16:2] * 2),
        ((flat[1:513].reshape(8, 64), 2.0), X.ravel()[1:513].reshape(8, 64) * 2),
        ((x[:8], 3), X[:8] * 3),
        ((x[:8], f32(4)), X[:8] * 4),
        ((x[:8], 2.0, True), X[:8] * -2),
    ]:
        for _ in range(3):
            assert_same(backend.get(scale(*given)), wanted)


def test_every_check_is_still_made(backend, scale):
    x, y = backend.put(X), backend.put(X)
    repeat(lambda: scale(x[:8], 2.0, out=y[:8]))
    for given, out, message in [
        ((x[:8], 101.0), y[:8], "by must be at most 100"),
        ((x[:8], float("nan")), y[:8], "by must be finite"),
        ((x[:8], "2"), y[:8], "by must be a number"),
        ((x[:8], 2.0, 0), y[:8], "negate must be"),
        ((x[:8], 2.0), x[7:15], "out overlaps x"),
        ((x[7:15], 2.0), x[:8], "out overlaps x"),
        ((x[:8], 2.0), y[:9], "out has shape"),
        ((x[:8], 2.0), (y[:8],), "not a tuple"),
        ((backend.put(X[:8].astype(np.int32)), 2.0), y[:8], "x is i32"),
    ]:
        with pytest.raises(mg.MirgenError, match=f"scale: .*{message}"):
            scale(*given, out=out)
    assert_same(backend.get(x), X)


def test_the_same_arrays_with_other_numbers_and_after_other_arrays(backend, scale):
    flat, y = backend.put(X.ravel()), backend.put(X[:8])
    # A start of 1 is not aligned, so it takes another kernel.
    starts = [0, 0, 0, 0, 1, 0, 64, 64, 0]
    for start, by in zip(starts, [2.0, 2.0, 0.0, -0.0, 3.0, 4.0, 4.0, 5.0, 5.0], strict=True):
        scale(flat[start : start + 512].reshape(8, 64), by, out=y)
        assert backend.get(y).tobytes() == (X.ravel()[start : start + 512] * f32(by)).tobytes()


def test_in_place_and_apart_in_turn(backend, scale):
    x, y = backend.put(X), backend.put(X)
    for _ in range(3):
        scale(x, 2.0, out=y)
        scale(x, 2.0, out=x)
    assert_same(backend.get(x), X * 8)
    assert_same(backend.get(y), X * 8)


@pytest.mark.parametrize("global_scale", ["amax", 0.5])
@pytest.mark.parametrize("options", [(), ("out",), ("out", "workspace")])
def test_quantized_results_and_several_kernels(backend, global_scale, options):
    def quantize(x, **keywords):
        return ops.quantize(backend.put(x.astype(bf16)), mg.nvfp4, global_scale, **keywords)

    def parts(q):
        return backend.get(ops.dequantize(q))

    wanted, other = parts(quantize(X)), quantize(X * 3)
    out = mg.QuantizedTensor(mg.nvfp4, other.data, other.scales, backend.put(np.ones((), f32)))
    given = {"out": out, "workspace": backend.put(np.full(1024, 0xFF, np.uint8))}
    keywords = {name: given[name] for name in options}
    repeat(lambda: quantize(X * 5, **keywords))
    assert_same(parts(quantize(X, **keywords)), wanted)


@pytest.mark.backends("torch_emulator", "torch")
def test_a_gradient_is_refused_after_calls_without_one(backend, scale):
    torch = pytest.importorskip("torch")
    x = backend.put(X)
    repeat(lambda: scale(x, 2.0))
    x.requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(backend.get(repeat(lambda: scale(x, 2.0))), X * 2)
        with pytest.raises(mg.MirgenError, match="x needs a gradient"):
            scale(x, 2.0)


def test_threads_with_their_own_shapes_and_numbers(backend, scale):
    x, cases = backend.put(X), [(1 + turn % 11, turn / 8) for turn in range(400)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: scale(x[: case[0]], case[1]), cases))
    for (count, by), y in zip(cases, results, strict=True):
        assert_same(backend.get(y), X[:count] * f32(by))


def test_no_array_is_kept(backend, scale):
    x = backend.put(X)
    repeat(lambda x=x: scale(x, 2.0, out=x))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_new_token_counts_grow_no_memory(backend, scale):
    x = backend.put(np.resize(X, (760, 64)))

    def held_after(counts):
        for count in counts:
            repeat(lambda count=count: scale(x[:count], 2.0))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        held = [held_after(range(*counts)) for counts in ((2, 40), (40, 400), (400, 760))]
    finally:
        tracemalloc.stop()
    # One plan takes more. A leak shows both times, and a table of Python's that grows only once.
    assert min(np.diff(held)) < 10_000


FORK = """
import os, numpy as np, mirgen as mg
from mirgen import ops
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
import {library} as library
x = library.asarray(np.full((2, 64), 2, "float16"))
print([float(ops.scale_selected(x, 2.0, 3.0)[1, 1]) for _ in range(3)])
"""


@pytest.mark.backends("emulator", "cupy")
def test_a_fork_after_import(backend):
    script = FORK.format(library="cupy" if backend.name == "cupy" else "numpy")
    child = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert child.stdout == "[12.0, 12.0, 12.0]\n"
