"""Experts with no gate, routing on the input, dealt experts, and columns in another order."""

import numpy as np
import pytest
from format_support import INT4_ZERO, assert_within, random_tensor, values_of
from moe_support import (
    EXPERTS,
    HIDDEN,
    assert_close,
    exact_layer,
    layer_on,
    random_experts,
    random_inputs,
    swiglu,
)
from product_support import everywhere, plan_of, wide
from support import normal

import mirgen as mg
from mirgen.layers import Linear, MoE
from mirgen.layers.activations import LateClampedSwiGLU, SquaredReLU, Ungated
from mirgen.layers.side_by_side import SideBySide
from mirgen.specs import moe

K = 384


def run(backend, layer, *inputs, **options):
    return backend.get(layer(*backend.put(inputs), **options))


def orders(seed):
    return np.random.default_rng(seed).permuted(np.tile(np.arange(HIDDEN), (EXPERTS, 1)), axis=1)


@everywhere
def test_experts_with_no_gate(backend):
    parts, inputs = random_experts("nvfp4", biased=True), random_inputs(9)
    ungated = parts | {"gate": None, "gate_bias": None}
    y = run(backend, layer_on(backend, ungated, activation=SquaredReLU()), *inputs)
    assert_close(y, exact_layer(*inputs, parts, lambda _, u: np.maximum(u, 0) ** 2))


def test_no_gate_is_one_product():
    parts = random_experts("bf16")
    plan = plan_of(moe.moe, *random_inputs(9), *parts.values(), activation=Ungated(SquaredReLU()))
    read = {str(field.source) for one in plan.kernels for field in one.fields}
    assert read & {"gate", "up"} == {"up"}


def test_a_clamp_after_silu():
    def clamped(g, u):
        return np.minimum(swiglu(g, 1), 0.5) * np.clip(u, -0.5, 0.5)

    parts, inputs = random_experts("bf16"), random_inputs(9)
    y = MoE(**parts, activation=LateClampedSwiGLU(0.5))(*inputs)
    assert_close(y, exact_layer(*inputs, parts, clamped))


@pytest.mark.sanitize
@everywhere
def test_routing_on_the_input(backend):
    parts, (x, ids, routing) = random_experts("bf16", biased=True), random_inputs(9)
    ids[0, 1], routing[0, 1] = -1, np.nan
    y = run(backend, layer_on(backend, parts, routing_on_input=True), x, ids, routing)
    ones = np.ones((len(x), 1))
    slots = [(wide(x) * routing[:, [slot]], ids[:, [slot]], ones) for slot in range(2)]
    assert_close(y, sum(exact_layer(*one, parts) for one in slots))


@everywhere
def test_experts_that_are_dealt_in_turn(backend):
    parts, (x, ids, routing) = random_experts("bf16"), random_inputs(9)
    ids = ids.astype(np.int64)
    ids[:4, 0] = -2, EXPERTS + 1, 2**33 + 2, -(2**63)
    shares = [{name: one[rank::2] for name, one in parts.items()} for rank in (0, 1)]
    layers = [
        layer_on(backend, own, first_expert=rank, expert_step=2) for rank, own in enumerate(shares)
    ]
    y = sum(run(backend, one, x, ids, routing, out_dtype=mg.f32) for one in layers)
    assert_close(y, exact_layer(x, ids, routing, parts))


@pytest.mark.sanitize
@everywhere
@pytest.mark.parametrize("has_own_order", [False, True])
def test_each_expert_has_its_order_of_columns(backend, has_own_order):
    parts, (x, ids, routing) = random_experts("bf16"), random_inputs(9)
    ids[0] = -1, EXPERTS + 3
    columns = {"gate": orders(0), "up": orders(int(has_own_order))}
    moved = {
        name: np.take_along_axis(parts[name], own[:, None], -1) for name, own in columns.items()
    }
    options = {"columns": columns["gate"], "up_columns": columns["up"] if has_own_order else None}
    layer = layer_on(backend, parts | moved | options, first_expert=3)
    y = run(backend, layer, x, ids + 3, routing)
    assert_close(y, exact_layer(x, ids, routing, parts))


@pytest.mark.sanitize
@everywhere
def test_a_column_that_does_not_exist_reads_as_zero(backend):
    parts, (x, ids, routing) = random_experts("bf16"), random_inputs(3)
    columns = np.tile(np.arange(HIDDEN), (EXPERTS, 1))
    columns[:, :3] = -1, HIDDEN, 2**40
    y = run(backend, layer_on(backend, parts | {"columns": columns}), x, ids, routing)
    x[:, :3] = 0
    assert_close(y, exact_layer(x, ids, routing, parts))


@everywhere
@pytest.mark.parametrize("input_format", [None, mg.fp8_row], ids=str)
def test_a_linear_layer_has_its_order_of_columns(backend, input_format):
    x, weight = np.sign(normal(5, K)), random_tensor(INT4_ZERO, 40, K)
    columns = np.random.default_rng(0).permutation(K).astype(np.int32)
    layer = Linear(backend.put(weight), columns=backend.put(columns), input_format=input_format)
    assert_within(run(backend, layer, x), values_of(x)[:, columns] @ values_of(weight).T)


@pytest.mark.backends("reference", "emulator900", "torch_cpu", "cupy", "torch")
def test_layers_of_two_formats_stand_side_by_side(backend):
    x, weights = normal(2, 3, K), [random_tensor(INT4_ZERO, 41, K), normal(24, K, seed=1)]
    layer = SideBySide([Linear(backend.put(one)) for one in weights])
    exact = values_of(x).reshape(6, K) @ np.concat([*map(values_of, weights)]).T
    assert_within(run(backend, layer, x).reshape(6, -1), exact)
    assert mg.workspace_bytes(layer, backend.put(x)) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": None}, "must take one value, since gate is None"),
        ({"activation": SquaredReLU()}, "must take two values"),
        ({"gate": None, "gate_bias": normal(1)}, "no gate_bias"),
        ({"expert_step": 0}, "expert_step must be an int from 1"),
        ({"routing_on_input": "yes"}, "True or False"),
        ({"up_columns": orders(0)}, "up_columns needs columns"),
        ({"columns": orders(0)[0]}, "columns has shape"),
        ({"columns": normal(EXPERTS, HIDDEN)}, "columns is bf16"),
    ],
)
def test_options_that_cannot_work_are_refused(changes, message):
    with pytest.raises(mg.MirgenError, match=message):
        MoE(**random_experts("bf16") | changes)
