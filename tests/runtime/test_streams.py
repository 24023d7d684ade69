"""What only a GPU shows: streams, graphs, devices, memory and very large tensors."""

import gc

import formulas
import numpy as np
import pytest
from cuda.bindings import driver
from million_calls import checked
from support import assert_same, bf16, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.backends.cuda.driver import gpu_count

pytestmark = pytest.mark.backends("cupy")
both_libraries = pytest.mark.backends("cupy", "torch")

X, NEXT_X = normal(37, 160), normal(37, 160, seed=1) * bf16(3)


@pytest.fixture(autouse=True)
def no_dead_graphs():
    """Destroying an earlier test's CUDA graph during a capture would invalidate the capture."""
    gc.collect()


def assert_is_amax_nvfp4(q, x):
    assert q.global_scale == abs(x.astype(f32)).max() / f32(2688)
    assert_same(q, formulas.quantize(x, mg.nvfp4, q.global_scale))


def never_called(factor):
    """An operator whose module is not loaded yet, given a factor that no other test has."""

    @mg.operator(x=mg.Tensor(mg.bf16, mg.Dim("rows"), 160))
    def times(x):
        return x * factor

    return times


def test_a_first_call_can_be_captured_with_cupy(backend):
    cuda, times = backend.cupy.cuda, never_called(3.0)
    x, y = backend.put((X, np.zeros(X.shape, f32)))
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cuda.runtime.streamCaptureModeGlobal)
        times(x, out=y)
        graph = stream.end_capture()
    assert not backend.get(y).any()
    backend.overwrite(x, NEXT_X)
    graph.launch(stream)
    assert_same(backend.get(y), NEXT_X.astype(f32) * 3)


@pytest.mark.backends("torch")
def test_a_first_call_can_be_captured_with_torch(backend):
    cuda, times, x = backend.torch.cuda, never_called(5.0), backend.put(X)
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        y, q = times(x), ops.quantize(x, mg.nvfp4, "amax")
    for values in (NEXT_X, X):
        backend.overwrite(x, values)
        graph.replay()
        assert_same(backend.get(y), values.astype(f32) * 5)
        assert_is_amax_nvfp4(backend.get(q), values)


def test_a_replay_sees_new_inputs(backend):
    x = backend.put(X)
    q = ops.quantize(x, mg.nvfp4, "amax")
    size = mg.workspace_bytes(ops.quantize, x, mg.nvfp4, "amax")
    workspace = backend.put(np.full(size, 0x7F, np.uint8))
    stream = backend.new_stream()
    stream.begin_capture()
    ops.quantize(x, mg.nvfp4, "amax", out=q, workspace=workspace, stream=stream)
    graph = stream.end_capture()
    for values in (NEXT_X, X):
        backend.overwrite(x, values)
        graph.launch(stream)
        assert_is_amax_nvfp4(backend.get(q), values)


@both_libraries
@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_the_launch_goes_to_the_stream(backend, how):
    """A capture shows where it went: it runs only when that stream's graph does."""
    stream = backend.new_stream()
    handle = stream.ptr if backend.name == "cupy" else stream.cuda_stream
    x, y = backend.put((X, np.zeros_like(X)))
    checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode(0)))
    if how == "current":
        with backend.on_stream(stream):
            ops.scale_selected(x, 1.0, 1.0, out=y)
    else:
        ops.scale_selected(x, 1.0, 1.0, out=y, stream=stream if how == "object" else handle)
    graph = checked(driver.cuStreamEndCapture(handle))
    assert_same(backend.get(y), np.zeros_like(X))
    checked(driver.cuGraphLaunch(checked(driver.cuGraphInstantiate(graph, 0)), handle))
    assert_same(backend.get(y), X)


@both_libraries
def test_outputs_and_scratch_are_allocated_for_any_stream(backend):
    x, stream = backend.put(X), backend.new_stream()
    handle = stream.ptr if backend.name == "cupy" else stream.cuda_stream
    for one in (stream, handle, 0):
        assert_is_amax_nvfp4(backend.get(ops.quantize(x, mg.nvfp4, "amax", stream=one)), X)


def test_a_stream_must_be_one(backend):
    with pytest.raises(mg.MirgenError, match="stream must be a CuPy or PyTorch stream"):
        backend.run(ops.rms_inverse, X, stream="default")


def test_arrays_on_the_host_and_the_device_do_not_mix(backend):
    with pytest.raises(mg.MirgenError, match="weight is on the CPU, but x is on GPU 0"):
        ops.rms_norm_nvfp4(backend.put(X), normal(160), 1.0)


def test_no_rows_leave_no_error_behind(backend):
    q = backend.run(ops.quantize, np.zeros((0, 2048), bf16), mg.mxfp4)
    assert (q.data.shape, q.scales.shape) == ((0, 1024), (0, 64))
    assert driver.cuCtxSynchronize()[0].name == "CUDA_SUCCESS"


def test_arrays_on_another_gpu(backend):
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    cuda = backend.cupy.cuda
    with cuda.Device(1):
        x = backend.put(X)
    y = ops.scale_selected(x, 1.0, 1.0)
    assert (y.device.id, cuda.runtime.getDevice()) == (1, 0)
    with cuda.Device(1):
        assert_same(backend.get(y), X)
    with pytest.raises(mg.MirgenError, match="out is on GPU 0, but x is on GPU 1"):
        ops.scale_selected(x, 1.0, 1.0, out=backend.put(X))


def test_only_outputs_are_allocated(backend):
    x, weight = backend.put((X, normal(160)))
    cuda, sizes = backend.cupy.cuda, []
    allocate = cuda.get_allocator()
    with cuda.using_allocator(lambda size: sizes.append(size) or allocate(size)):
        q = ops.rms_norm_nvfp4(x, weight, 1.0)
        ops.rms_norm_nvfp4(x, weight, 1.0, out=q)
        assert sizes == [q.data.nbytes, q.scales.nbytes]
        sizes.clear()
        q = ops.quantize(x, mg.nvfp4, "amax")
    assert sum(sizes) - q.data.nbytes - q.scales.nbytes <= 1024


@pytest.fixture
def huge(backend):
    """Makes zeros of a shape, with one given row at the end."""
    cupy = backend.cupy
    if cupy.cuda.runtime.memGetInfo()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")

    def make(rows, last):
        x = cupy.zeros((rows, last.shape[-1]), np.uint16).view(bf16)
        backend.overwrite(x[-1:], last)
        return x

    yield make
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_gated_activation_past_2_to_the_32(backend, huge):
    last = normal(1, 34_816)
    q = ops.gated_quantize(huge(123_363, last), mg.mxfp4)
    assert_same(backend.get(q[-1:]), backend.run(ops.gated_quantize, last, mg.mxfp4))
    assert not backend.get(q.data[:2]).any()


def test_quantizing_and_decoding_past_2_to_the_32(backend, huge):
    last, rows = normal(1, 160), 2**32 // 160 + 3
    q = ops.quantize(huge(rows, last), mg.nvfp4, "amax")
    assert_is_amax_nvfp4(backend.get(q[-1:]), last)
    expected = formulas.dequantize(backend.get(q[-1:]), bf16)
    assert_same(backend.get(ops.dequantize(q)[-1:]), expected)
    assert_same(backend.get(ops.embedding(q, backend.put(np.array([len(q) - 1])))), expected)
