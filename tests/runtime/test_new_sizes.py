"""A call is planned for a variant and its strides, and not for each token count."""

import json
import types

import numpy as np
import pytest
from moe_support import layer_on, random_experts, random_inputs
from product_support import K, N, random_weight
from support import assert_same, f32, normal, spaced

import mirgen as mg
from mirgen import layers, ops
from mirgen.plan.storage import plan_from_data, to_data
from mirgen.runtime import calls
from mirgen.specs import fusions, quantization

pytestmark = pytest.mark.backends("reference", "emulator", "torch_emulator", "cupy", "torch")

tokens = mg.Dim("tokens", multiple_of=2, max=40)


@pytest.fixture
def planning(monkeypatch):
    """Lists each binding that is made, and each call that is written."""
    done = []

    def noting(name):
        real = getattr(calls, name)
        monkeypatch.setattr(calls, name, lambda *given: done.append(name) or real(*given))

    noting("Binding")
    noting("write_call")
    return done


@pytest.mark.backends("emulator900", "torch_emulator", "cupy", "torch")
def test_a_new_token_count_is_not_planned(backend, planning):
    x, weight = backend.put((normal(200, K), normal(K)))
    linear = layers.Linear(backend.put(random_weight("nvfp4", N, K)))
    moe, routed = layer_on(backend, random_experts("nvfp4")), backend.put(random_inputs(200))
    steps = [
        lambda count: linear(x[:count]),
        lambda count: ops.rms_norm_nvfp4(x[:count], weight, 1.0),
        lambda count: ops.rms_norm_nvfp4(x[: 2 * count].reshape(2, count, K), weight, 1.0),
        lambda count: moe(*(one[:count] for one in routed)),
    ]
    for step in steps:
        # No schedule starts between 33 and 36 tokens.
        for count in (33, 34):
            step(count)
        planning.clear()
        for count in (35, 36, 33):
            step(count)
        assert not planning
        # Other schedules are other launches of the same binding.
        for count in (2, 7, 100):
            step(count)
        assert "Binding" not in planning


def as_if_first(launcher, *arguments, **options):
    return mg.Operator(launcher._launcher.declaration)(*arguments, **options)


def test_results_are_those_of_a_launcher_that_has_seen_nothing_else(backend):
    rng = np.random.default_rng(0)
    quantize, dequantize = (
        mg.Operator(one._launcher.declaration)
        for one in (quantization.quantize, quantization.dequantize)
    )
    for turn in range(60):
        batch, count = (int(rng.choice(sizes)) for sizes in ([0, 1, 2, 3], [0, 1, 2, 5, 127, 130]))
        x = normal(batch, count + 2, 128, seed=turn)
        x = backend.put(
            [x[:, :count], x[:, :count].copy(), spaced(x, 8 + turn % 2)[:, 2:]][turn % 3]
        )
        options = {"layout": "tiled" if turn % 2 else "column", "bank": turn % 4 == 3 and batch > 0}
        format = mg.mxfp4 if turn % 2 else mg.fp8_row
        q = quantize(x, format, **options)
        assert_same(backend.get(q), backend.get(as_if_first(quantize, x, format, **options)))
        assert_same(backend.get(dequantize(q)), backend.get(as_if_first(dequantize, q)))


def test_every_check_holds_for_a_new_size(backend):
    @mg.pipeline(
        x=mg.Tensor(mg.f32, tokens, 8),
        y=mg.Tensor(mg.f32, tokens, 8),
        row=mg.Scalar(mg.i32, max=tokens - 1),
    )
    def shift(x, y, row):
        mg.require_at_most(4, tokens, "too few tokens")
        return ops.rms_inverse((x + y[row]).to(mg.bf16)) + x

    x, y, out = (backend.put(normal(64, 8, dtype=f32, seed=seed)) for seed in range(3))
    scratch = backend.put(np.zeros(4096, np.uint8))
    needed = mg.workspace_bytes(shift, x[:12], y[:12], 0)

    def call(count=12, other=None, row=0, out=out, room=4096):
        return shift(x[:count], y[: other or count], row, out=out[:count], workspace=scratch[:room])

    for options, message in [
        ({"count": 13}, "must be a multiple of 2"),
        ({"count": 42}, "must be at most 40"),
        ({"count": 2}, "too few tokens"),
        ({"other": 14}, "y has shape .14, 8., but tokens is 12"),
        ({"row": 12}, "row must be at most 11"),
        ({"out": out[:10]}, "out has shape .10, 8., but must be .12, 8."),
        ({"out": x[11:]}, "out overlaps x"),
        ({"room": needed - 1}, f"workspace has {needed - 1} bytes, but needs {needed}"),
    ]:
        for count in (6, 8, 10, 8):
            call(count, row=count - 1, out=x[11:] if count == 10 else out, room=4096 - count)
        with pytest.raises(mg.MirgenError, match=message):
            call(**options)
    call(row=11, room=needed)


def test_a_dim_that_is_passed_by_name_may_vary_too(backend, planning):
    limit = mg.Dim("limit")

    @mg.operator(x=mg.Tensor(mg.f32, tokens, 2), limit=limit)
    def first(x, limit=None):
        return mg.where(mg.arange(tokens)[:, None] < limit, x, 0)

    x = backend.put(np.ones((20, 2), f32))
    totals = [backend.get(first(x, size)).sum() for size in (*range(3, 12), None, np.int64(2))]
    assert totals == [*range(6, 24, 2), 40, 4]
    assert planning.count("Binding") == 4
    with pytest.raises(mg.MirgenError, match="limit is -1, but must be at least 0"):
        first(x, -1)


@pytest.mark.backends("emulator", "cupy")
def test_a_stored_plan_is_all_that_the_runtime_needs(backend):
    x, weight, residual = backend.put((normal(5, 4096), normal(4096), normal(5, 4096, seed=1)))
    operator = fusions.add_rms_norm_quantize
    variant = operator._launcher.listed_variants[1]
    plan = plan_from_data(json.loads(json.dumps(to_data(variant.plan))))
    alone = types.SimpleNamespace(label="alone", signature=plan.signature, plan=plan)
    names = ("x", "residual", "weight", "eps")
    runtime = calls.Calls(
        calls.Roles({name: at for at, name in enumerate(names)}, {}, (), {}), None
    )
    for count in (5, 3, 4):
        result = runtime.run(
            lambda _: alone, (x[:count], residual[:count].copy(), weight, 1e-6), None, None, None
        )
        expected = operator(
            x[:count], residual[:count].copy(), weight, mg.fp8_group128, layout="column"
        )
        assert_same(backend.get(result), backend.get(expected))
