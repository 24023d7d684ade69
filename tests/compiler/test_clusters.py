"""Narrow dense products, whose tiles the blocks of a cluster share along K."""

import numpy as np
import pytest
from product_support import (
    N,
    arranged,
    assert_product,
    chosen,
    on_gpu,
    plan_of,
    product,
    projection,
    random_weight,
    wide,
)
from support import assert_same, bf16, f32, normal

import mirgen as mg
from mirgen.compiler.products.hopper.rules import CLUSTER_SHAPES
from mirgen.compiler.products.tiling import Shape
from mirgen.specs.products import linear

pytestmark = pytest.mark.backends("emulator900", "cupy")

# 27 units, the last half full. Stages of 8 or 4 leave a remainder, and no cluster divides them all.
K = 26 * 64 + 32
tokens = mg.Dim("tokens")
ROWS, WEIGHT = mg.Tensor(mg.bf16, tokens, K), mg.Tensor(mg.nvfp4, N, K)


@on_gpu
@pytest.mark.parametrize("repeats", [pytest.param(0, marks=pytest.mark.sanitize), 100])
@pytest.mark.parametrize("shape", CLUSTER_SHAPES, ids=str)
def test_every_tiling_and_size(backend, force, shape, repeats):
    """The repeats have more clusters than the GPU holds at once."""
    x, weight = normal(shape.tokens * (40 if repeats else 1) + 3, K), random_weight("nvfp4", N, K)
    placed = backend.put((x, mg.pack(weight)))
    force(shape)
    project = projection(mg.nvfp4, N, K)
    first = backend.get(project(*placed))
    assert_product(first, product(x, weight))
    for _ in range(repeats):
        assert_same(backend.get(project(*placed)), first)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "format", "shape"),
    [
        ("mxfp4", mg.mxfp4, Shape(8, split=2, units=4, cluster=3)),
        ("bf16", mg.bf16, Shape(64, teams=2, units=2, cluster=2)),
        ("nvfp4_packed", mg.nvfp4, Shape(16, units=4, blocks=3, cluster=4)),
    ],
    ids=["stored", "plain", "packed"],
)
def test_each_kind_of_weight(backend, force, kind, format, shape):
    force(shape)
    project, weight = projection(format, N, K), random_weight(kind, N, K)
    for rows in (0, 1, shape.tokens + 1):
        x = normal(rows, K)
        assert_product(backend.run(project, x, arranged(kind, weight)), product(x, weight))


@pytest.mark.sanitize
def test_an_update_from_two_passes_is_made_once(backend, force):
    short = 17 * 64
    force(Shape(8, split=2, units=2, cluster=4))

    @mg.operator(
        x=mg.Tensor(mg.bf16, mg.Dim("entries"), K),
        ids=mg.Tensor(mg.i32, tokens),
        w=WEIGHT,
        z=mg.Tensor(mg.bf16, tokens, short),
        v=mg.Tensor(mg.bf16, N, short),
        total=mg.Tensor(mg.f32, tokens, N, mutable=True),
    )
    def accumulate(x, ids, w, z, v, total):
        total.store(total + mg.matmul(x[ids], w) - mg.matmul(z, v))

    x, ids, z = normal(5, K), np.arange(11, dtype=np.int32) % 5, normal(11, short)
    w, v, before = random_weight("nvfp4", N, K), random_weight("bf16", N, short), normal(11, N)
    total = backend.put(before.astype(f32))
    accumulate(*backend.put((x, ids, w, z, v)), total)
    exact = wide(before) + product(x[ids], w) - product(z, v)
    assert_product(backend.get(total), exact, f32)


@pytest.mark.sanitize
def test_two_products_with_tiles_of_their_own(backend, force):
    force(Shape(16, split=2, units=4, cluster=2))

    @mg.operator(x=ROWS, w=WEIGHT, z=ROWS, v=WEIGHT)
    def both(x, w, z, v):
        return {"left": mg.matmul(x, w).to(mg.bf16), "right": mg.matmul(z, v).to(mg.bf16)}

    sides = [(normal(3, K, seed=seed), random_weight("nvfp4", N, K, seed=seed)) for seed in (0, 1)]
    for y, side in zip(backend.run(both, *sides[0], *sides[1]), sides, strict=True):
        assert_product(y, product(*side))


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    ("columns", "length", "rows", "is_shared"),
    [
        (4096, 14336, 1, True),
        (4096, 14336, 4096, False),
        (8192, 2048, 1, False),
        (64, 512, 1, False),
    ],
)
def test_only_few_long_tiles_are_shared(backend, columns, length, rows, is_shared):
    plan = plan_of(linear, np.empty((rows, length), bf16), np.empty((columns, length), bf16))
    assert ("cluster" in chosen(plan, 90, tokens=rows).schedule) == is_shared


@on_gpu
def test_a_chain_of_them_gives_what_it_gives_with_a_wait_after_each(backend):
    cuda, size = backend.cupy.cuda, 2048
    weight, start = mg.pack(backend.put(random_weight("nvfp4", size, size))), normal(5, size)
    x, y = backend.put(start), backend.put(start)
    assert "cluster" in chosen(plan_of(linear, x, weight), 90, tokens=len(start)).schedule

    def chain(between=lambda: None):
        for source, target in [(x, y), (y, x)] * 10:
            linear(source, weight, out=target)
            between()

    def outcome(run):
        backend.overwrite(x, start)
        run()
        return backend.get(x)

    expected = outcome(lambda: chain(cuda.Device().synchronize))
    assert np.isfinite(expected.astype(f32)).all()
    assert expected.any()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        chain()
        graph = stream.end_capture()
    for _ in range(20):
        assert_same(outcome(lambda: graph.launch(stream)), expected)
