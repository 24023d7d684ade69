import tracemalloc

import numpy as np
import pytest
from moe_support import (
    EXPERTS,
    HIDDEN,
    INTERMEDIATE,
    TOP_K,
    assert_close,
    clamped_swiglu,
    exact_layer,
    expert_product,
    geglu,
    layer_on,
    random_experts,
    random_inputs,
    swiglu,
)
from product_support import assert_product, random_weight, wide
from support import assert_same, bf16, f16, f32, normal, spaced

import mirgen as mg
from mirgen import ops
from mirgen.backends.cuda.driver import Gpu
from mirgen.backends.emulator.device import Emulator
from mirgen.layers import GeGLU, MoE, SwiGLU

GPT_OSS = SwiGLU(1.702, 7, 1)
PLAIN, NVFP4 = random_experts("bf16"), random_experts("nvfp4")


def assert_layer(backend, parts, inputs, formula=swiglu, **options):
    y = backend.run(layer_on(backend, parts, **options), *inputs)
    assert y.dtype == inputs[0].dtype
    assert_close(y, exact_layer(*inputs, parts, formula))


@pytest.mark.parametrize("kind", ["bf16", "f16", "nvfp4", "mxfp8"])
def test_each_weight_format(backend, kind):
    inputs = random_inputs(7, dtype=f16 if kind == "f16" else bf16)
    assert_layer(backend, random_experts(kind), inputs)


@pytest.mark.sanitize
@pytest.mark.backends("reference", "emulator", "emulator900", "cupy")
@pytest.mark.parametrize("tokens", [1, 150])
def test_few_and_many_tokens(backend, tokens):
    assert_layer(backend, NVFP4, random_inputs(tokens))


def test_mxfp4_with_biases_and_clamping(backend):
    x, *routed = random_inputs(7)
    parts = random_experts("mxfp4", biased=True)
    assert_layer(backend, parts, (x * bf16(4), *routed), clamped_swiglu, activation=GPT_OSS)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [(GeGLU(), geglu), (lambda g, u: mg.maximum(g, 0) - u, lambda g, u: g.clip(0) - u)],
    ids=["geglu", "own"],
)
def test_other_activations(backend, activation, formula):
    assert_layer(backend, PLAIN, random_inputs(7), formula, activation=activation)


def test_weights_in_different_formats(backend):
    assert_layer(backend, NVFP4 | {"up": PLAIN["up"], "down": PLAIN["down"]}, random_inputs(7))


def test_gate_and_up_keep_their_own_global_scales(backend):
    up = NVFP4["up"]
    larger = mg.QuantizedTensor(up.format, up.data, up.scales, up.global_scale * f32(37))
    assert_layer(backend, NVFP4 | {"up": larger}, random_inputs(7))


def gate_and_up_views(arrangement, fused):
    if arrangement == "transposed":
        fused = np.ascontiguousarray(fused.swapaxes(1, -1)).swapaxes(1, -1)
    if arrangement == "interleaved":
        return fused[:, 0::2], fused[:, 1::2]
    halves = fused[:, :INTERMEDIATE], fused[:, INTERMEDIATE:]
    return [half.copy() for half in halves] if arrangement == "separate" else halves


@pytest.mark.parametrize(
    ("kind", "arrangement"),
    [("bf16", one) for one in ("separate", "halves", "interleaved", "transposed")]
    + [("mxfp4", "halves"), ("mxfp4", "interleaved")],
)
def test_each_arrangement_of_gate_and_up(backend, kind, arrangement):
    parts = random_experts(kind, biased=True)
    fused = random_weight(kind, EXPERTS, 2 * INTERMEDIATE, HIDDEN)
    parts["gate"], parts["up"] = gate_and_up_views(arrangement, fused)
    parts["gate_bias"], parts["up_bias"] = gate_and_up_views(arrangement, normal(*fused.shape[:2]))
    assert_layer(backend, parts, random_inputs(7), clamped_swiglu, activation=GPT_OSS)


def test_quantized_weights_may_be_transposed_views(backend):
    gate = NVFP4["gate"]
    data, scales = (one.swapaxes(1, 2).copy().swapaxes(1, 2) for one in (gate.data, gate.scales))
    view = mg.QuantizedTensor(gate.format, data, scales, gate.global_scale)
    assert_layer(backend, NVFP4 | {"gate": view}, random_inputs(7))


@pytest.mark.parametrize("intermediate", [176, 352, 704])
def test_intermediate_sizes_need_no_padding(backend, intermediate):
    assert_layer(backend, random_experts("nvfp4", intermediate=intermediate), random_inputs(3))


def test_every_token_on_one_expert(backend):
    x, ids, routing = random_inputs(150)
    assert_layer(backend, NVFP4, (x, np.full_like(ids, 3), routing))


@pytest.mark.backends("reference", "cupy")
def test_8192_tokens_with_top_8(backend):
    assert_layer(backend, NVFP4, random_inputs(8192, top_k=8))


@pytest.mark.sanitize
@pytest.mark.parametrize("dropped_weight", [0.5, np.nan])
def test_dropped_ids_add_nothing(backend, dropped_weight):
    layer, x, ids = layer_on(backend, NVFP4), normal(2, HIDDEN), np.array([[1, -1], [-1, EXPERTS]])
    routing = np.where(ids == 1, 0.5, dropped_weight).astype(f32)
    not_a_number = np.full(layer.workspace_bytes(2, TOP_K), 0xFF, np.uint8)
    y = backend.run(layer, x, ids, routing, workspace=not_a_number)
    assert_close(y, exact_layer(x, ids, routing, NVFP4))
    assert y[0].any()
    assert not y[1].any()


def test_padding_rows_of_nan_leave_live_rows_alone(backend):
    layer, (x, ids, routing) = layer_on(backend, NVFP4), random_inputs(7)
    clean = backend.run(layer, x, ids, routing)
    x[1::2], ids[1] = np.nan, -1
    assert_same(backend.run(layer, x, ids, routing)[::2], clean[::2])


def test_ranks_add_up_to_the_whole_layer(backend):
    inputs, total = random_inputs(7), 0
    for own in (slice(0, 2), slice(2, EXPERTS)):
        parts = {name: bank[own] for name, bank in NVFP4.items()}
        layer = layer_on(backend, parts, first_expert=own.start)
        total = total + backend.run(layer, *inputs, out_dtype=mg.f32)
    assert total.dtype == f32
    assert_close(total, exact_layer(*inputs, NVFP4))


@pytest.mark.backends("reference", "emulator", "cupy", "torch", "torch_cpu")
def test_leading_axes_views_and_out(backend):
    layer, (x, ids, routing) = layer_on(backend, NVFP4), random_inputs(6)
    expected = backend.run(layer, x, ids, routing).reshape(2, 3, HIDDEN)
    batched = [spaced(one).reshape(2, 3, -1) for one in (x, ids.astype(np.int64), routing)]
    assert_same(backend.run(layer, *batched), expected)
    out = backend.put(np.zeros_like(expected))
    workspace = backend.put(np.zeros(layer.workspace_bytes(6, TOP_K), np.uint8))
    assert layer(*backend.put((batched[0], ids, routing)), out=out, workspace=workspace) is out
    assert_same(backend.get(out), expected)


def test_leading_axes_that_do_not_merge(backend):
    inputs = [one.reshape(2, 4, -1)[:, 1:] for one in random_inputs(8)]
    y = backend.run(layer_on(backend, NVFP4), *inputs)
    assert_close(y.reshape(6, -1), exact_layer(*(one.reshape(6, -1) for one in inputs), NVFP4))


def test_no_tokens(backend):
    assert backend.run(layer_on(backend, NVFP4), *random_inputs(0)).shape == (0, HIDDEN)


def test_the_steps_one_by_one(backend):
    x, ids, routing = random_inputs(7)
    ids[2, 0] = -1
    gate, up, down = PLAIN.values()
    order = backend.run(ops.moe_dispatch, ids, EXPERTS)
    dispatched = order.counts, order.offsets, order.assignments
    h = backend.run(ops.moe_gated, x, gate, up, *dispatched, top_k=TOP_K)
    p = backend.run(ops.moe_project, h, down, *dispatched, top_k=TOP_K)
    y = backend.run(ops.moe_combine, p, ids, routing, EXPERTS)

    exact_h, exact_p = np.zeros((ids.size, INTERMEDIATE)), np.zeros((ids.size, HIDDEN))
    for row, (a, expert) in enumerate(zip(order.assignments[:-1], order.experts, strict=False)):
        g, u = (expert_product(wide(x[a // TOP_K]), PLAIN, name, expert) for name in ("gate", "up"))
        exact_h[row] = swiglu(g, u)
        exact_p[a] = expert_product(wide(h[row]), PLAIN, "down", expert)
    assert_close(h, exact_h)
    assert_product(p, exact_p.reshape(7, TOP_K, HIDDEN))
    assert_same(y, backend.run(layer_on(backend, PLAIN), x, ids, routing))


def test_combine_sums_in_f32_and_in_slot_order(backend):
    p, routing, ids = normal(5, 10, 40), normal(5, 10, seed=1), np.zeros((5, 10), np.int32)
    p *= np.exp2(np.arange(10) % 3 * 9).astype(bf16)[:, None]
    expected = np.cumsum(p.astype(f32) * routing.astype(f32)[..., None], axis=1)[:, -1]
    assert_same(backend.run(ops.moe_combine, p, ids, routing, 1, out_dtype=mg.f32), expected)


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize(("tokens", "launches"), [(1, 4), (1024, 4), (1025, 6)])
def test_launch_count_and_no_memset(backend, monkeypatch, request, tokens, launches):
    device, seen = Gpu if backend.name == "cupy" else Emulator, []
    layer = layer_on(backend, NVFP4)
    # A planned call keeps its launchers, and serves other sizes too.
    ops._launch_moe._calls.clear()
    request.addfinalizer(ops._launch_moe._calls.clear)
    monkeypatch.setattr(device, "launcher", lambda *_: (lambda _: seen.append("launch"), [0] * 7))
    for name in ("clear", "fill", "copy"):
        monkeypatch.setattr(device, name, lambda *_, name=name: seen.append(name))
    layer(*backend.put(random_inputs(tokens)))
    assert seen == ["launch"] * launches


@pytest.mark.backends("cupy")
@pytest.mark.parametrize("tokens", [7, 1100])
def test_a_replay_sees_new_routing(backend, tokens):
    layer, inputs = layer_on(backend, NVFP4), backend.put(random_inputs(tokens))
    out = backend.put(np.zeros((tokens, HIDDEN), bf16))
    workspace = backend.put(np.full(layer.workspace_bytes(tokens, TOP_K), 0xFF, np.uint8))
    stream = backend.new_stream()
    stream.begin_capture()
    layer(*inputs, out=out, workspace=workspace, stream=stream)
    graph = stream.end_capture()
    for seed in (1, 2):
        x, ids, routing = random_inputs(tokens, seed=seed)
        ids[seed] = -1
        for target, values in zip(inputs, (x, ids, routing), strict=True):
            backend.overwrite(target, values)
        graph.launch(stream)
        assert_close(backend.get(out), exact_layer(x, ids, routing, NVFP4))


def test_workspace_bytes_covers_fewer_tokens_and_allocates_little():
    layer = MoE(**NVFP4)
    counts = [0, 1, 16, 20, 21, 80, 81, 1024, 1025, 4097]
    sizes = [layer.workspace_bytes(count, TOP_K) for count in counts]
    assert sizes == sorted(sizes)
    assert sizes == [mg.workspace_bytes(layer, *random_inputs(count)) for count in counts]
    tracemalloc.start()
    size = layer.workspace_bytes(10**6, TOP_K)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert size <= 10**6 * TOP_K * (2 * (INTERMEDIATE + HIDDEN) + 9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate": PLAIN["gate"][0]}, r"gate has shape \(160, 96\), but must be \[E, I, H\]"),
        ({"up": PLAIN["up"][1:]}, r"up has shape \(4, 160, 96\), but gate of"),
        ({"down": PLAIN["up"]}, r"down has shape \(5, 160, 96\), .* needs \(5, 96, 160\)"),
        ({"down": PLAIN["down"].astype(f16)}, "down is f16, but gate is bf16"),
        ({"up": PLAIN["up"].astype(f32)}, "up is f32, but must be bf16"),
        ({"up": None}, "up must be an array"),
        ({"gate": normal(4097, 1, 8)}, "gate has 4097 experts, but may have at most 4096"),
        ({"gate_bias": normal(EXPERTS, HIDDEN)}, "gate_bias has shape"),
        ({"up_bias": normal(INTERMEDIATE)}, "up_bias has shape"),
        ({"down_bias": np.zeros((EXPERTS, HIDDEN))}, "down_bias is float64"),
        ({"activation": "silu"}, "activation must be a function"),
        ({"activation": GeGLU}, "activation must be a function"),
        ({"first_expert": -1}, "first_expert must be at least 0"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(change, message):
    with pytest.raises(mg.MirgenError, match=f"MoE: {message}"):
        MoE(**PLAIN | change)


def test_activations_are_values():
    assert {GPT_OSS, GeGLU()} == {SwiGLU(alpha=1.702, limit=7.0, up_shift=1.0), GeGLU()}
    assert repr(GPT_OSS) == "SwiGLU(alpha=1.702, limit=7.0, up_shift=1.0)"
    for options in ({"alpha": np.inf}, {"limit": 0}, {"up_shift": "1"}):
        with pytest.raises(mg.MirgenError, match="SwiGLU"):
            SwiGLU(**options)
