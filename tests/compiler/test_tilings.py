"""The default tilings of products, and the edges of their tiles, main loops and rings."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from product_support import (
    K,
    N,
    arranged,
    assert_product,
    each_schedule,
    everywhere,
    grouped_product,
    on_gpu,
    plan_of,
    product,
    projection,
    random_weight,
    scattered_groups,
)
from spec_texts import generate, import_package, write_spec
from support import normal

import mirgen as mg
from mirgen.compiler.products.choosing import choose_products
from mirgen.compiler.products.hopper.costs import CARDS
from mirgen.compiler.products.hopper.trials import WHOLE_TILES
from mirgen.compiler.products.problem import Pass, Problem
from mirgen.ir.dims import evaluate
from mirgen.plan.kernels import choose
from mirgen.specs.products import grouped_matmul, linear

# Bits, block, and whether packed.
WEIGHTS = [(16, None, False), (8, 32, False), *itertools.product([4], (16, 32), (False, True))]


def problems(columns, length, groups):
    """One product, two in one pass, and two in passes or jobs of their own; and on bytes."""

    def own(weight, products=1):
        return Pass(length, products, *weight, gathers=False, scales_sums=False)

    for weight, products in itertools.product(WEIGHTS, (1, 2)):
        yield Problem("rows", columns, groups, 1, products, (own(weight, products),))
    for bits, products, span, by_block in itertools.product(
        (4, 8), (1, 2), (1, 128), (False, True)
    ):
        codes = Pass(length, products, bits, None, False, by_block, False, 8, by_block, 128)
        if span == 1 or (isinstance(columns, int) and columns % span == 0):
            yield Problem("rows", columns, groups, 1, products, (codes,), frozenset({span} - {1}))
    for pair, jobs in itertools.product(itertools.combinations(WEIGHTS[:4], 2), (1, 2)):
        yield Problem("rows", columns, groups, jobs, 2 // jobs, tuple(map(own, pair)))


@pytest.mark.parametrize("groups", [None, "groups"])
@pytest.mark.parametrize(
    ("columns", "length"), [(7, 64), (2880, 2880), (4100, 14336), (151936, 1024), ("n", 4096)]
)
def test_default_tilings_fit_and_serve_every_row_count(columns, length, groups):
    for problem in problems(columns, length, groups):
        rules = choose_products(problem, SimpleNamespace(schedule=mg.Schedule()))
        tilings = {rule.tiling for rule in rules}
        assert len({one.name for one in tilings}) == len(tilings), problem
        for one in tilings:
            assert one.stages >= 2, (problem, one)
            assert one.can_share_tiles(problem), (problem, one)
            # A block of Hopper's also has its barriers, and the driver's 1 KiB.
            most = 228 // one.blocks_per_sm - 2 if one.capability == 90 else 99
            assert one.shared_bytes(problem) <= most * 1024, (problem, one)
            share = min(2**16 // (one.threads * one.blocks_per_sm) // 8 * 8, 255)
            copying, multiplying = one.registers(problem) or (share, share)
            groups_of_warps = one.teams * one.split
            assert copying + groups_of_warps * multiplying <= share * (groups_of_warps + 1)
            assert one.held_registers(problem) + (24 if problem.promotes else 32) <= multiplying, (
                one
            )
            assert 64 * one.depth * one.crew(problem) % problem.span == 0, one
            if problem.promotes and one.uses_wgmma:
                # The only widths of INT8's wgmma.
                assert all(n <= 24 or n % 16 == 0 for n in one.widths(problem)), one
            assert one.teams % one.crew(problem) == 0, one
        for target, card, rows in itertools.product((80, 90), CARDS, (0, 1, 300, 2**31 - 1)):
            sizes = {"rows": rows, "groups": 8, "n": 4096}
            usable = [
                rule
                for rule in rules
                if rule.tiling.capability in (None, target) and target not in rule.replaced_on
            ]
            tiling = choose(usable, card, sizes).tiling
            assert (tiling.aligned, tiling.capability or 80) == (True, target), (problem, rows)


def rows_around_limits(plan, most):
    counts = {0, 1}
    for kernel in plan.kernels:
        fits = [rows for rows in range(most) if evaluate(kernel.limit, {"tokens": rows}) >= 0]
        counts.update(fits[-1:], [rows + 1 for rows in fits[-1:]])
    return sorted(counts)


@everywhere
def test_row_counts_around_the_limit_of_each_rule(backend):
    x, weight = normal(600, K), random_weight("nvfp4", N, K)
    exact, (placed, packed) = product(x, weight), backend.put((x, mg.pack(weight)))
    for rows in rows_around_limits(plan_of(linear, placed, packed), len(x)):
        assert_product(backend.get(linear(placed[:rows], packed)), exact[:rows])


@everywhere
@pytest.mark.parametrize("rows", [0, 1, 17, 257])
def test_dense_tiles_share_the_rows_and_touch_no_others(backend, rows):
    x, weight = normal(rows + 2, K), random_weight("nvfp4", N, K)
    x[[0, -1]] = np.nan
    for y in each_schedule(backend, linear, x[1:-1], mg.pack(weight)):
        assert_product(y, product(x[1:-1], weight))


@on_gpu
@pytest.mark.parametrize(("kind", "columns"), [("nvfp4_packed", 4100), ("mxfp4", 14336)])
def test_the_tilings_of_wide_weights(backend, kind, columns):
    """Narrow ones never get the widest tiles."""
    x, weight = normal(259, 1376), random_weight(kind, columns, 1376)
    exact = product(x, weight)
    for y in each_schedule(backend, linear, x, arranged(kind, weight)):
        assert_product(y, exact)


SPEC = f"""
@mg.operator(
    x=mg.Tensor(mg.bf16, rows, width),
    weight=mg.Tensor(mg.bf16, 8, width),
    variants=[{{"width": {K}}}],
)
def project(x, weight):
    return mg.matmul(x, weight).to(mg.bf16)
"""


@pytest.mark.backends("emulator900", "cupy")
def test_a_package_keeps_a_box_that_follows_the_rows(backend, tmp_path):
    package = import_package(generate(tmp_path / "boxes", write_spec(tmp_path / "spec.py", SPEC)))
    weight = random_weight("bf16", 8, K)
    for rows in (0, 1, 13, 8, 29):
        x = normal(rows, K)
        assert_product(backend.run(package.project, x, weight), product(x, weight))


@everywhere
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4_packed"])
def test_groups_around_the_width_of_each_main_loop(backend, kind):
    widths = (8, 16, 24, 32, 48, 64, 96)
    if backend.name == "cupy":
        counts = range(300)
    else:
        counts = [width + more for width in widths for more in (0, 1)]
    groups, capacity = scattered_groups(list(counts), 4)
    a, bank = normal(capacity, K), random_weight(kind, 4, N, K)
    exact = grouped_product(a, bank, *groups)[0]
    for y in each_schedule(backend, grouped_matmul, a, arranged(kind, bank), None, *groups):
        assert_product(y, exact)


@on_gpu
@pytest.mark.parametrize("repeats", [pytest.param(0, marks=pytest.mark.sanitize), 100])
@pytest.mark.parametrize("tokens", sorted({shape.tokens for shape in WHOLE_TILES}))
def test_every_tiling_that_tuning_tries(backend, tokens, repeats, force):
    """They include every default one, of which a single shape gets only some."""
    x, weight = normal(tokens + 3, K), random_weight("nvfp4", N, K)
    for shape in (one for one in WHOLE_TILES if one.tokens == tokens):
        force(shape)
        project = projection(mg.nvfp4, N, K)
        y, _ = each_schedule(backend, project, x, mg.pack(weight), repeats=repeats)
        assert_product(y, product(x, weight))


@pytest.mark.backends("emulator", "emulator900")
def test_scales_as_stored_may_take_the_room_of_a_requested_stage(backend):
    def with_stages(stages):
        @mg.operator(
            x=mg.Tensor(mg.bf16, mg.Dim("rows"), K),
            w=mg.Tensor(mg.mxfp4, N, K),
            schedule=mg.Schedule(tile=(64, 256), stages=stages),
        )
        def project(x, w):
            return mg.matmul(x, w).to(mg.bf16)

        return project

    x, weight = normal(70, K), random_weight("mxfp4", N, K)
    assert_product(backend.run(with_stages(6), x, weight), product(x, weight))
    with pytest.raises(mg.MirgenError, match="only 5 stages fit"):
        backend.run(with_stages(7), x, weight)


# 75 units, the last of them half full: more than eight stages of eight, and a remainder for any.
LONG = 74 * 64 + 32


@mg.operator(
    x=mg.Tensor(mg.bf16, mg.Dim("entries"), LONG),
    ids=mg.Tensor(mg.i32, mg.Dim("tokens")),
    bank=mg.Tensor(mg.mxfp4, 2, 8, LONG),
    rows=mg.Tensor(mg.i32, 2),
    offsets=mg.Tensor(mg.i32, 2),
)
def gathered(x, ids, bank, rows, offsets):
    return mg.matmul(x[ids], bank, mg.Groups(rows, offsets)).to(mg.bf16)


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
@pytest.mark.parametrize("kind", ["nvfp4_packed", "nvfp4"])
def test_the_ring_of_stages_wraps(backend, kind):
    x, weight = normal(3, LONG), random_weight(kind, 8, LONG)
    for y in each_schedule(backend, linear, x, arranged(kind, weight), sample=True):
        assert_product(y, product(x, weight))


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
def test_the_ring_of_stages_wraps_with_gathered_rows(backend):
    x, ids, bank = (
        normal(2, LONG),
        np.array([1, 0, 1], np.int32),
        random_weight("mxfp4", 2, 8, LONG),
    )
    indices, rows, offsets = np.array([[0, 1], [2, 1], [1, 0]], np.int32)
    for y in each_schedule(backend, gathered, x, ids, bank, rows, offsets, sample=True):
        assert_product(y, grouped_product(x[ids], bank, indices, rows, offsets)[0])


@pytest.mark.parametrize("weight", [mg.bf16, mg.nvfp4, mg.nvfp4.packed, mg.mxfp8], ids=str)
def test_the_blocks_of_a_portable_kernel_fit_every_multiprocessor(weight):
    settings = {"in_features": 4096, "out_features": 4096, "weight": weight}
    launcher = linear._launcher
    kernels = launcher.variant(launcher.declaration.complete(settings)).plan.kernels
    pattern = r"__launch_bounds__\(MATH_THREADS, (\d)\)"
    shares = [
        (int(re.search(pattern, one.source)[1]), one.shared_bytes)
        for one in kernels
        if one.runs_on(89)
    ]
    # sm_89 and sm_120 have 100 KiB, of which the driver takes 1 KiB for each block.
    assert all(blocks * (size + 1024) <= 100 * 1024 for blocks, size in shares)
    assert max(blocks for blocks, _ in shares) == 2


def test_a_stage_is_fenced_before_it_is_freed_unless_wgmma_has_waited():
    settings = {"in_features": 4096, "out_features": 4096, "weight": mg.nvfp4}
    launcher = linear._launcher
    kernels = launcher.variant(launcher.declaration.complete(settings)).plan.kernels
    loading = [one.source for one in kernels if one.schedule.startswith("tma_")]
    assert loading
    for source in loading:
        assert re.search(r"void free\(\) const {\s+fence_async_proxy\(\);\s+barrier_arrive", source)
        assert source.count("barrier_arrive(&control.freed") == 1
