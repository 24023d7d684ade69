"""Launchers and layers under torch.compile give the bytes that they give without it."""

import numpy as np
import pytest
from moe_support import HIDDEN, layer_on, random_experts, random_inputs
from product_support import random_weight
from support import assert_same, bf16, e4m3, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.layers import GeGLU, Linear, SwiGLU

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.backends("torch_cpu")
on_the_gpu_too = pytest.mark.backends("torch_cpu", "torch")

tokens, width = mg.Dim("tokens"), mg.Dim("width", static=True)


@mg.operator(x=mg.Tensor(mg.bf16, tokens, 2 * width), by=mg.Scalar(mg.i32), sign=mg.Choice(1, -1))
def halves(x, by=2, *, sign=1):
    left, right = x[..., :width], x[..., width:]
    return {"total": (left + sign * right).to(mg.bf16), "scaled": (left * by).to(mg.e4m3)}


@mg.operator(
    x=mg.Tensor(mg.bf16, tokens, width),
    slots=mg.Tensor(mg.i32, tokens),
    cache=mg.Tensor(mg.bf16, mg.Dim("places"), width, mutable=True),
)
def remember(x, slots, cache):
    cache.store(x, at=slots)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compare(backend, function, inputs, counts=(32, 33, 150), compiler="aot_eager", dynamic=True):
    """Compares results, and arguments afterwards. The last count must need no new graph."""
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=compiler)
    for count in counts:
        ours, theirs = ([backend.put(one) for one in inputs(count)] for _ in range(2))
        with torch.compiler.set_stance("fail_on_recompile" if count == counts[-1] else "default"):
            result = compiled(*ours)
        expected = function(*theirs)
        assert type(result) is type(expected)
        assert_same(backend.get((result, *ours)), backend.get((expected, *theirs)))


@on_the_gpu_too
def test_inductor_on_a_cold_cache(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(tmp_path))

    def block(x, residual, weight):
        q = ops.add_rms_norm_quantize(x, residual, weight, mg.fp8_group128, layout="column")
        return q, ops.rms_norm_nvfp4(residual, weight, 0.01)

    def inputs(count):
        return normal(count, 384), normal(count, 384, seed=1), normal(384)

    compare(backend, block, inputs, compiler="inductor", dynamic=None)


@pytest.mark.parametrize(
    ("format", "scale", "layout"),
    [
        (mg.nvfp4, "amax", "tiled"),
        (mg.nvfp4, np.array([0.02], f32), "linear"),
        (mg.Format("own", mg.e4m3, 32, mg.f32), None, "column"),
    ],
)
def test_quantized_results_and_arguments(backend, format, scale, layout):
    scale = backend.put(scale)

    def there_and_back(x):
        q = ops.quantize(x, format, scale, layout=layout)
        return q, ops.dequantize(q)

    compare(backend, there_and_back, lambda count: [normal(2, count, 64)])


@pytest.mark.parametrize("own_scale", [None, np.ones((), f32)])
def test_out_and_workspace(backend, own_scale):
    def into(x, q, y, workspace):
        ops.quantize(x, mg.nvfp4, "amax", out=q, workspace=workspace)
        ops.scale_selected(ops.dequantize(q, out=y), 2.0, 3, out=y)
        return workspace.zero_()

    def inputs(count):
        q = ops.quantize(normal(count, 64, seed=1), mg.nvfp4, 1.0)
        q = mg.QuantizedTensor(mg.nvfp4, q.data, q.scales, own_scale)
        return normal(count, 64), q, np.zeros((count, 64), bf16), np.zeros(1024, np.uint8)

    compare(backend, into, inputs)


def test_an_operator_with_named_results(backend):
    compare(backend, lambda x: halves(x, sign=-1), lambda count: [normal(count, 64)])
    compare(
        backend,
        lambda x, y: halves(x, x.shape[0], out=(None, y)).total,
        lambda count: [normal(count, 64), np.zeros((count, 32), e4m3)],
    )


def test_generated_named_results(backend):
    compare(backend, lambda ids: ops.moe_dispatch(ids, 5), lambda count: random_inputs(count)[1:2])


def test_an_operator_that_only_stores(backend):
    def twice_remembered(x, slots, cache):
        remember(x, slots, cache)
        return cache * 2

    def inputs(count):
        return normal(count, 16), np.arange(count, dtype=np.int32) + 3, normal(200, 16)

    compare(backend, twice_remembered, inputs)


def test_another_static_size_or_operator_gets_another_graph(backend):
    compiled = torch.compile(lambda op, x: op(x), fullgraph=True, dynamic=True, backend="aot_eager")
    negated = mg.operator(x=mg.Tensor(mg.bf16, tokens, width))(_negated)
    for operator, columns in [(halves, 64), (halves, 96), (negated, 96)]:
        x = backend.put(normal(5, columns))
        assert_same(backend.get(compiled(operator, x)), backend.get(operator(x)))


def _negated(x):
    return -x


@on_the_gpu_too
def test_layers(backend):
    linear = Linear(backend.put(random_weight("nvfp4", HIDDEN, HIDDEN)))
    moe = layer_on(backend, random_experts("nvfp4"))
    compare(backend, lambda x, *routes: moe(linear(x), *routes), random_inputs)


@pytest.mark.parametrize("activation", [SwiGLU(1.702, 7, 1), GeGLU(), lambda gate, up: gate * up])
def test_a_module_with_another_activation(backend, activation):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = layer_on(backend, random_experts("mxfp4", True), activation=activation)

        def forward(self, x, ids, routing):
            return self.moe(x, ids, routing, out_dtype=mg.f32)

    compare(backend, Block(), random_inputs, counts=(7, 9))


def test_errors_say_what_is_wrong(backend):
    x = backend.put(normal(4, 64))
    trained = x.clone().requires_grad_()
    for function, argument, message in [
        (halves, trained, "halves: an argument needs a gradient"),
        (halves, x.float(), "halves: x is f32, but must be bf16"),
        (lambda x: halves(x, stream=0), x, "takes no stream"),
    ]:
        with pytest.raises(Exception, match=message):
            torch.compile(function, fullgraph=True, backend="aot_eager")(argument)
    with torch.no_grad():
        result = torch.compile(halves, fullgraph=True, backend="aot_eager")(trained)
    assert torch.equal(result.total, halves(x).total)
