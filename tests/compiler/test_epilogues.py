"""Users' own operators around `mg.matmul`: what they compute, and how many kernels they take."""

import formulas
import numpy as np
import pytest
from epilogue_support import (
    BANK,
    GROUPED,
    ROWS,
    WEIGHT,
    N,
    gated_experts,
    matrices,
    tokens,
)
from product_support import (
    K,
    assert_product,
    each_schedule,
    everywhere,
    grouped_product,
    on_gpu,
    plan_of,
    product,
    random_weight,
    scattered_groups,
    schedules_of,
    wide,
)
from support import assert_same, bf16, f32, normal

import mirgen as mg
from mirgen.specs.products import linear

pytestmark = everywhere

GROUPS, TOKENS = scattered_groups([3, 0, 70, 1], 3)
X, W, OTHER_W = (
    normal(TOKENS, K),
    random_weight("nvfp4", N, K),
    random_weight("nvfp4", N, K, seed=1),
)
GATES, UPS = (random_weight("mxfp4", 3, N, K, seed=seed) for seed in (0, 1))
Y = product(X, W)


def run(backend, operator, *args, launches, **kwargs):
    assert len({kernel.step for kernel in plan_of(operator, *args).kernels}) == launches
    return backend.run(operator, *args, **kwargs)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.sanitize
def test_every_schedule_gathers_rows_for_two_products(backend):
    x, bias = normal(20, K), normal(3, N, dtype=f32)
    ids = np.random.default_rng(0).integers(-3, 44, TOKENS)
    ids[5] = 2**33
    picked = np.where(((ids >= 0) & (ids < 40))[:, None], x[ids // 2 % 20], bf16(0))
    (g, matrix), (u, _) = (grouped_product(picked, bank, *GROUPS) for bank in (GATES, UPS))
    arguments = (x, ids, GATES, UPS, bias, *GROUPS)
    assert not plan_of(gated_experts, *arguments).temporaries
    for y in each_schedule(backend, gated_experts, *arguments):
        assert_product(y, silu(g + bias[matrix]) * u)


@on_gpu
@pytest.mark.parametrize("name", ["packed", "stored", "gathered"])
def test_every_schedule_repeats_its_bits(backend, name):
    """With more tiles than the GPU holds at once, so that blocks go on to further ones."""
    if name == "gathered":
        groups, capacity = scattered_groups([0, 5, 40, 140] * 50, 3)
        ids = np.arange(capacity) % (2 * TOKENS)
        arguments = (gated_experts, X, ids, GATES, UPS, normal(3, N, dtype=f32), *groups)
    else:
        weight = random_weight("nvfp4", 203, K)
        arguments = (linear, normal(18_000, K), mg.pack(weight) if name == "packed" else weight)
    for y in each_schedule(backend, *arguments, repeats=100):
        assert np.isfinite(y).all()


def test_two_products_of_one_x(backend):
    @mg.operator(x=ROWS, gate=WEIGHT, up=WEIGHT)
    def gated(x, gate, up):
        g = mg.matmul(x, gate)
        return {"gate": g, "gated": (mg.silu(g) * mg.matmul(x, up)).to(mg.bf16)}

    y = run(backend, gated, X, W, OTHER_W, launches=1)
    assert_product(y.gate, Y, f32)
    assert_product(y.gated, silu(Y) * product(X, OTHER_W))


def test_two_products_of_different_rows_lengths_and_formats(backend):
    @mg.operator(
        x=ROWS,
        weight=WEIGHT,
        low=mg.Tensor(mg.bf16, tokens, 16),
        adapter=mg.Tensor(mg.bf16, N, 16),
        strength=mg.Scalar(mg.f32),
    )
    def adapted(x, weight, low, adapter, strength):
        return mg.matmul(x, weight) + strength * mg.matmul(low, adapter)

    low, adapter = normal(TOKENS, 16), random_weight("bf16", N, 16)
    y = run(backend, adapted, X, W, low, adapter, 0.5, launches=1)
    assert_product(y, Y + 0.5 * product(low, adapter), f32)


def test_a_residual_in_place(backend):
    @mg.operator(x=ROWS, weight=WEIGHT, residual=mg.Tensor(mg.bf16, tokens, N, mutable=True))
    def add_projection(x, weight, residual):
        residual.store(residual + mg.matmul(x, weight))

    before = normal(TOKENS, N)
    x, weight, residual = backend.put((X, W, before))
    assert not plan_of(add_projection, x, weight, residual).temporaries
    add_projection(x, weight, residual)
    assert_product(backend.get(residual), wide(before) + Y)


@pytest.mark.backends("reference", "emulator900", "cupy")
@pytest.mark.parametrize("columns", [131, 264])
def test_loads_by_tile_row_column_and_element(backend, columns):
    """Some are the same all over a tile, and are made before its products."""

    @mg.operator(
        x=ROWS,
        bank=mg.Tensor(mg.mxfp4, matrices, columns, K),
        single=mg.Tensor(mg.f32, 1),
        by_matrix=mg.Tensor(mg.i32, matrices),
        table=mg.Tensor(mg.f32, 4),
        by_row=mg.Tensor(mg.f32, tokens),
        by_column=mg.Tensor(mg.bf16, columns),
        bias=mg.Tensor(mg.f32, matrices, columns),
        residual=mg.Tensor(mg.f32, tokens, columns, mutable=True),
        places=mg.Tensor(mg.i32, tokens),
        **GROUPED,
    )
    def busy(
        x, bank, single, by_matrix, table, by_row, by_column, bias, residual, places,
        indices, rows, offsets,
    ):  # fmt: skip
        groups = mg.Groups(rows, offsets, indices)
        y = mg.matmul(x, bank, groups) * table[by_matrix[groups.index]][:, None] * single
        y = y * by_row[:, None] + by_column + bias[groups.index] + residual
        residual.store(y)
        return mg.scatter(y.to(mg.bf16), places, (tokens,))

    bank, single = random_weight("mxfp4", 3, columns, K), np.array([0.5], f32)
    by_matrix, table = np.array([3, 0, 2], np.int32), np.array([2, 9, -1, 0.75], f32)
    by_row, by_column = normal(TOKENS, dtype=f32), normal(columns)
    bias, before = normal(3, columns, dtype=f32), normal(TOKENS, columns, dtype=f32)
    places = np.random.default_rng(0).permutation(TOKENS).astype(np.int32)
    y, matrix = grouped_product(X, bank, *GROUPS)
    y = y * (table[by_matrix[matrix]] * single * by_row)[:, None] + wide(by_column) + bias[matrix]
    live, scattered = matrix[:, None] >= 0, np.zeros_like(y)
    scattered[places] = np.where(live, y + before, 0)
    loaded = (X, bank, single, by_matrix, table, by_row, by_column, bias)
    assert not plan_of(busy, *loaded, before, places, *GROUPS).temporaries
    for name in schedules_of(backend, busy, *loaded, before, places, *GROUPS, sample=True):
        residual = backend.put(before)
        with busy._launcher.forcing(name):
            result = busy(*backend.put(loaded), residual, *backend.put((places, *GROUPS)))
        assert_product(backend.get(result), scattered)
        assert_product(backend.get(residual), before + live * y, f32)


def test_x_updated_in_place_by_its_own_product(backend):
    @mg.operator(x=mg.Tensor(mg.bf16, tokens, K, mutable=True), weight=mg.Tensor(mg.nvfp4, K, K))
    def mix(x, weight):
        x.store(x + mg.matmul(x, weight))

    weight = random_weight("nvfp4", K, K)
    x = backend.put(X)
    mix(x, backend.put(weight))
    assert_product(backend.get(x), wide(X) + product(X, weight))


def test_scattered_rows(backend):
    @mg.operator(x=ROWS, bank=BANK, places=mg.Tensor(mg.i32, tokens), **GROUPED)
    def project(x, bank, places, indices, rows, offsets):
        y = mg.matmul(x, bank, mg.Groups(rows, offsets, indices))
        return mg.scatter(y.to(mg.bf16), places, (tokens, 2))

    places = np.random.default_rng(0).permutation(np.arange(-20, 2 * TOKENS + 20, dtype=np.int32))
    places = places[:TOKENS]
    exact, matrix = grouped_product(X, GATES, *GROUPS)
    live = (matrix >= 0) & (places >= 0) & (places < 2 * TOKENS)
    for fill, out in ((0.0, None), (7.0, np.full((TOKENS, 2, N), 7, bf16))):
        expected = np.full((2 * TOKENS, N), fill)
        expected[places[live]] = exact[live]
        y = run(backend, project, X, GATES, places, *GROUPS, launches=1, out=out)
        assert_product(y, expected.reshape(TOKENS, 2, N))


def test_the_index_of_a_group_before_its_product(backend):
    @mg.operator(x=ROWS, bank=BANK, smoothing=mg.Tensor(mg.f32, matrices, K), **GROUPED)
    def smoothed(x, bank, smoothing, indices, rows, offsets):
        groups = mg.Groups(rows, offsets, indices)
        return mg.matmul((x * smoothing[groups.index]).to(mg.bf16), bank, groups)

    smoothing, matrix = normal(3, K, dtype=f32), grouped_product(X, GATES, *GROUPS)[1]
    exact = grouped_product((X.astype(f32) * smoothing[matrix]).astype(bf16), GATES, *GROUPS)[0]
    assert_product(run(backend, smoothed, X, GATES, smoothing, *GROUPS, launches=2), exact, f32)


def test_n_at_run_time(backend):
    columns = mg.Dim("columns")

    @mg.operator(x=ROWS, weight=mg.Tensor(mg.nvfp4, columns, K), bias=mg.Tensor(mg.f32, columns))
    def logits(x, weight, bias):
        return mg.matmul(x, weight) + bias

    for count in (0, 1, 77, 300):
        weight, bias = random_weight("nvfp4", count, K), normal(count, dtype=f32)
        y = run(backend, logits, X, weight, bias, launches=1)
        assert_product(y, product(X, weight) + bias, f32)


def rms_norm(y):
    return y / np.sqrt((y * y).mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (lambda y: mg.silu(y[:, 0::2]) * y[:, 1::2], silu(Y[:, 0::2]) * Y[:, 1::2]),
        (lambda y: y * mg.rsqrt(mg.mean(y * y)), rms_norm(Y)),
        (lambda y: y.reshape(tokens, 3, -1), Y.reshape(TOKENS, 3, -1)),
    ],
    ids=["slices", "reduction", "reshape"],
)
def test_what_is_not_elementwise_takes_a_second_kernel(backend, epilogue, expected):
    @mg.operator(x=ROWS, weight=WEIGHT)
    def staged(x, weight):
        return epilogue(mg.matmul(x, weight))

    assert_product(run(backend, staged, X, W, launches=2), expected, f32)


def test_a_quantized_product(backend):
    @mg.operator(x=ROWS, weight=WEIGHT)
    def staged(x, weight):
        y = mg.matmul(x, weight)
        return {"y": y, "q": mg.quantize(y, mg.mxfp8, layout="tiled")}

    result = run(backend, staged, X, W, launches=1)
    assert_product(result.y, Y, f32)
    assert_same(result.q, formulas.quantize(result.y, mg.mxfp8, layout="tiled"))


def test_a_reduction_of_a_grouped_product(backend):
    @mg.operator(x=ROWS, bank=BANK, **GROUPED)
    def peaks(x, bank, indices, rows, offsets):
        return mg.max(mg.matmul(x, bank, mg.Groups(rows, offsets, indices))) + 1

    exact, matrix = grouped_product(X, GATES, *GROUPS)
    expected = np.where(matrix < 0, 0, exact.max(-1) + 1)[:, None]
    assert_product(run(backend, peaks, X, GATES, *GROUPS, launches=2), expected, f32)


def test_a_reduction_beside_the_product(backend):
    @mg.operator(x=ROWS, weight=WEIGHT)
    def normalized(x, weight):
        return mg.matmul(x, weight) * mg.rsqrt(mg.mean(x * x))

    assert_product(run(backend, normalized, X, W, launches=2), product(rms_norm(wide(X)), W), f32)


def test_three_products(backend):
    @mg.operator(x=ROWS, a=WEIGHT, b=WEIGHT, c=WEIGHT)
    def three(x, a, b, c):
        return mg.matmul(x, a) * mg.matmul(x, b) + mg.matmul(x, c)

    third = random_weight("nvfp4", N, K, seed=2)
    y = run(backend, three, X, W, OTHER_W, third, launches=2)
    assert_product(y, Y * product(X, OTHER_W) + product(X, third), f32)


def test_chained_products(backend):
    @mg.operator(x=ROWS, up=WEIGHT, down=mg.Tensor(mg.mxfp4, 40, N))
    def mlp(x, up, down):
        hidden = mg.maximum(mg.matmul(x, up), 0).to(mg.bf16)
        return mg.matmul(hidden, down)

    # Powers of two keep the first product exact, so that its rounding is beyond doubt.
    x, down = np.round(X * 4).astype(bf16), random_weight("mxfp4", 40, N)
    up = mg.QuantizedTensor(mg.nvfp4, W.data, W.scales, 2.0**-10)
    exact = product(np.maximum(product(x, up), 0).astype(bf16), down)
    assert_product(run(backend, mlp, x, up, down, launches=2), exact, f32)


@pytest.mark.parametrize("tile", [(8, 64), (32, 256)])
def test_a_spec_may_fix_the_tile(backend, tile):
    @mg.operator(
        x=mg.Tensor(mg.bf16, mg.Dim("tokens"), 192),
        weight=mg.Tensor(mg.nvfp4, 264, 192),
        schedule=mg.Schedule(tile=tile, stages=2),
    )
    def tiled_product(x, weight):
        return mg.matmul(x, weight).to(mg.bf16)

    x, weight = normal(37, 192), random_weight("nvfp4", 264, 192)
    names = {kernel.schedule for kernel in plan_of(tiled_product, x, weight).kernels}
    assert names == {f"{family}_{tile[1]}x{tile[0]}" for family in ("tma", "mma")} | {
        "unaligned_64x32"
    }
    assert_product(backend.run(tiled_product, x, weight), product(x, weight))


@pytest.mark.backends("reference")
def test_more_stages_than_fit_are_refused(backend):
    @mg.operator(
        x=mg.Tensor(mg.bf16, mg.Dim("tokens"), 192),
        weight=mg.Tensor(mg.bf16, 264, 192),
        schedule=mg.Schedule(tile=(128, 256), stages=8),
    )
    def deep(x, weight):
        return mg.matmul(x, weight)

    with pytest.raises(mg.MirgenError, match=r"test_epilogues.py:\d+: impossible schedule"):
        plan_of(deep, normal(3, 192), normal(264, 192))
