"""A kernel may start before the one ahead of it ends. Nothing that it reads or writes may race."""

import numpy as np
import pytest
from product_support import assert_product, grouped_product, on_gpu, plan_of, random_weight
from support import assert_same, bf16, normal

import mirgen as mg
from mirgen import ops
from mirgen.layers import MoE
from mirgen.specs.moe import moe, moe_gated
from mirgen.specs.products import grouped_matmul

HIDDEN, EXPERTS, ROUNDS = 256, 8, 40
tokens = mg.Dim("tokens")


@mg.operator(x=mg.Tensor(mg.bf16, tokens, HIDDEN))
def normalized_in_reverse(x):
    """Reads the rows that the kernel before wrote last."""
    rows = x[tokens - 1 - mg.arange(tokens)]
    return (rows * mg.rsqrt(mg.mean(rows * rows) + 1e-6)).to(mg.bf16)


@pytest.mark.backends("cupy")
@pytest.mark.parametrize("count", [1, 24, 3000])
def test_a_chain_gives_what_it_gives_with_a_wait_after_every_kernel(backend, count):
    """Three buffers go round, so each step also overwrites what the one before it read."""
    cuda, rng = backend.cupy.cuda, np.random.default_rng(0)
    weight = mg.pack(backend.put(random_weight("nvfp4", HIDDEN, HIDDEN)))
    banks = [random_weight("nvfp4", EXPERTS, HIDDEN, HIDDEN, seed=seed) for seed in range(3)]
    layer = MoE(*map(backend.put, banks))
    ids = backend.put(rng.integers(EXPERTS, size=(count, 2), dtype=np.int32))
    routing = backend.put(np.full((count, 2), 0.5, np.float32))
    workspace = backend.put(np.zeros(layer.workspace_bytes(count, 2), np.uint8))
    start = normal(count, HIDDEN)
    x, y, z = (backend.put(start) for _ in range(3))
    q = ops.quantize(x, mg.nvfp4, "amax")
    steps = [
        lambda: normalized_in_reverse(x, out=y),
        lambda: ops.linear(y, weight, out=x),
        lambda: ops.quantize(x, mg.nvfp4, "amax", out=q, workspace=workspace),
        lambda: ops.dequantize(q, out=z),
        lambda: layer(z, ids, routing, out=x, workspace=workspace),
    ]

    def outcome(run):
        backend.overwrite(x, start)
        cuda.Device().synchronize()
        run()
        cuda.Device().synchronize()
        return backend.get(x)

    def chain(between=lambda: None):
        for step in steps * ROUNDS:
            step()
            between()

    expected = outcome(lambda: chain(cuda.Device().synchronize))
    assert np.isfinite(expected.astype(np.float32)).all()
    assert expected.any()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        chain()
        graph = stream.end_capture()
    assert_same(outcome(chain), expected)
    for _ in range(10):
        assert_same(outcome(lambda: graph.launch(stream)), expected)


ROWS, BANK = mg.Tensor(mg.bf16, tokens, 64), mg.Tensor(mg.bf16, 2, 64, 64)
PER_GROUP, columns = mg.Tensor(mg.i32, 2), mg.Dim("columns")
X, WEIGHTS, SIZES = normal(2, 64), normal(2, 64, 64), np.ones(2, np.int32)


def early_steps(operator, *args):
    """For each product, whether it trusts the first tile that it finds before it waits."""
    kernels = [one for one in plan_of(operator, *args).kernels if one.needs]
    early = {(one.step, "EARLY = true, GUESSES = false;" in one.source) for one in kernels}
    return [is_early for _, is_early in sorted(early)]


def grouped(x, bank, rows, offsets):
    return mg.matmul(x, bank, mg.Groups(rows, offsets)).to(mg.bf16)


def test_only_the_second_product_of_a_layer_reads_its_groups_early():
    ids, routing = np.zeros((2, 1), np.int32), np.ones((2, 1), np.float32)
    assert early_steps(moe, X, ids, routing, WEIGHTS, WEIGHTS, WEIGHTS) == [False, True]


@pytest.mark.parametrize("part", ["rows", "offsets", "indices"])
def test_groups_that_the_product_before_writes_are_not_read_early(part):
    @mg.operator(x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, sizes=PER_GROUP)
    def measure(x, bank, sizes):
        return mg.matmul(x, bank, mg.Groups(sizes, sizes)).to(mg.i32)

    @mg.operator(
        x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, sizes=PER_GROUP, found=mg.Tensor(mg.i32, 2, 64)
    )
    def use(x, bank, sizes, found):
        parts = dict.fromkeys(("rows", "offsets", "indices"), sizes) | {part: sizes[found[:, 3]]}
        return mg.matmul(x, bank, mg.Groups(**parts))

    @mg.pipeline(x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, sizes=PER_GROUP)
    def both(x, bank, sizes):
        return use(x, bank, sizes, measure(x, bank, sizes))

    assert early_steps(both, X, WEIGHTS, SIZES) == [False, False]


def test_groups_in_a_mutable_tensor_that_the_product_before_stores():
    state = mg.Tensor(mg.i32, 2, 64, mutable=True)

    @mg.operator(x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, sizes=PER_GROUP, state=state)
    def update(x, bank, sizes, state):
        state.store(mg.matmul(x, bank, mg.Groups(sizes, sizes)).to(mg.i32))

    @mg.operator(x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, state=mg.Tensor(mg.i32, 2, 64))
    def use(x, bank, state):
        return grouped(x, bank, state[:, 0], state[:, 1])

    @mg.pipeline(x=mg.Tensor(mg.bf16, 2, 64), bank=BANK, sizes=PER_GROUP, state=state)
    def both(x, bank, sizes, state):
        update(x, bank, sizes, state)
        return use(x, bank, state)

    memory = np.zeros((2, 64), np.int32)
    assert early_steps(both, X, WEIGHTS, SIZES, memory) == [False, False]
    # Under two names, the plan could not tell.
    with pytest.raises(mg.MirgenError, match="overlaps"):
        both(X, WEIGHTS, memory[0, :2], memory)


@pytest.mark.parametrize(
    ("x", "bank", "expected"),
    [
        (ROWS, BANK, True),
        (mg.Tensor(mg.bf16, mg.Dim("others"), 64), BANK, False),
        (ROWS, mg.Tensor(mg.bf16, 2, columns, 64), False),
    ],
    ids=["alike", "rows", "columns"],
)
def test_groups_are_not_read_early_after_a_product_that_may_have_no_work(x, bank, expected):
    """It is then not launched, and the kernel that is still running is the one before it."""

    @mg.operator(x=x, bank=bank, sizes=PER_GROUP)
    def first(x, bank, sizes):
        return grouped(x, bank, sizes, sizes)

    @mg.operator(y=ROWS, other=BANK, sizes=PER_GROUP)
    def second(y, other, sizes):
        return grouped(y, other, sizes, sizes)

    @mg.pipeline(x=x, bank=bank, y=ROWS, other=BANK, sizes=PER_GROUP)
    def both(x, bank, y, other, sizes):
        return {"first": first(x, bank, sizes), "second": second(y, other, sizes)}

    assert early_steps(both, X, WEIGHTS, X, WEIGHTS, SIZES) == [False, expected]


@on_gpu
@pytest.mark.parametrize(("count", "experts"), [(1, 64), (24, 64), (300, 8), (1500, 64)])
def test_a_layer_whose_routing_changes_with_every_call(backend, count, experts):
    """The calls share a workspace, so groups that were read too early would be the last call's.

    The second product is much wider than the first, and so runs where that one did not.
    """
    cuda, rng, hidden = backend.cupy.cuda, np.random.default_rng(count), 2048
    shapes = [(64, hidden), (64, hidden), (hidden, 64)]
    banks = [random_weight("nvfp4", experts, *one, seed=seed) for seed, one in enumerate(shapes)]
    layer, x = MoE(*map(backend.put, banks)), backend.put(normal(count, hidden))
    routing = backend.put(np.full((count, 2), 0.5, np.float32))
    workspace = backend.put(np.zeros(layer.workspace_bytes(count, 2), np.uint8))
    lowest = rng.integers(-1, experts - 1, 12)
    choices = [backend.put(rng.integers(low, experts, (count, 2), np.int32)) for low in lowest]
    zeros = np.zeros((len(choices), count, hidden), bf16)
    results = backend.put(zeros)

    def calls(between=lambda: None):
        for ids, out in zip(choices, results, strict=True):
            layer(x, ids, routing, out=out, workspace=workspace)
            between()

    def outcome(run):
        backend.overwrite(results, zeros)
        run()
        return backend.get(results)

    expected = outcome(lambda: calls(cuda.Device().synchronize))
    assert expected.any()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        calls()
        graph = stream.end_capture()
    for _ in range(10):
        assert_same(outcome(calls), expected)
        assert_same(outcome(lambda: graph.launch(stream)), expected)


def test_only_rows_in_group_order_times_packed_weights_make_a_guess():
    def guesses(operator, *args, **kwargs):
        kernels = plan_of(operator, *args, **kwargs).kernels
        return {"GUESSES = true" in one.source for one in kernels if one.needs}

    stored = random_weight("mxfp4", 2, 64, 64)
    packed = mg.pack(stored)
    assert guesses(grouped_matmul, X, packed, None, SIZES, SIZES, SIZES) == {True}
    assert guesses(grouped_matmul, X, stored, None, SIZES, SIZES, SIZES) == {False}
    assert guesses(moe_gated, X, packed, packed, SIZES, SIZES, SIZES, top_k=1) == {False}


@mg.operator(groups=mg.Tensor(mg.i32, 3, mg.Dim("count")), delay=mg.Tensor(mg.f32, 2**18))
def slowly_copied(groups, delay):
    return (groups + mg.sum(delay).to(mg.i32)).to(mg.i32)


@on_gpu
@pytest.mark.parametrize(("count", "experts"), [(4, 4), (300, 200)])
def test_a_guess_from_groups_that_the_kernel_before_rewrites(backend, count, experts):
    """The guess reads the last call's groups, or wild ones, and must leave no trace."""
    cuda, rng = backend.cupy.cuda, np.random.default_rng(count)
    x, bank = normal(count, HIDDEN), random_weight("mxfp4", experts, 64, HIDDEN)
    placed, packed = backend.put(x), mg.pack(backend.put(bank))
    sizes = rng.multinomial(count, np.ones(experts) / experts, 12)
    parts = [rng.integers(experts, size=sizes.shape), sizes, sizes.cumsum(1) - sizes]
    choices = np.stack(parts, 1).astype(np.int32)
    choices[2::3, 0] = rng.integers(experts, 2**31, experts)
    zeros = np.zeros((len(choices), count, 64), bf16)
    sources, results = backend.put(choices), backend.put(zeros)
    groups, delay = backend.put(choices[-1]), backend.put(np.zeros(2**18, np.float32))
    plan = plan_of(grouped_matmul, placed, packed, None, *groups)
    assert all("GUESSES = true" in one.source for one in plan.kernels if one.needs)

    def calls():
        for source, out in zip(sources, results, strict=True):
            slowly_copied(source, delay, out=groups)
            grouped_matmul(placed, packed, None, *groups, out=out)

    calls()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        calls()
        graph = stream.end_capture()
    exact = np.stack([grouped_product(x, bank, *one)[0] for one in choices])
    for run in [calls, lambda: graph.launch(stream)] * 5:
        backend.overwrite(results, zeros)
        run()
        assert_product(backend.get(results), exact)
