"""Dense products whose tiles are cut along K, or made shorter, to give each block the same work."""

import ctypes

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
)
from support import assert_same, bf16, normal

import mirgen as mg
from mirgen.backends.emulator.device import Emulator
from mirgen.compiler.products.hopper.costs import H200
from mirgen.compiler.products.hopper.rules import CUT_SHAPES
from mirgen.compiler.products.tiling import Shape
from mirgen.ir.dims import evaluate
from mirgen.plan.abi import LOCKER_BYTES
from mirgen.plan.kernels import MULTIPROCESSORS, Card
from mirgen.specs.products import linear

emulated = pytest.mark.backends("emulator900")

# Long enough for a cut to save more than it costs. The last unit is half full.
K = 120 * 64 + 32
NARROW = Shape(8, split=2, units=4, parts=8)


def lockers_of(monkeypatch, multiprocessors):
    """The words of the lockers of an emulator of this size, all zero."""
    monkeypatch.setattr(Emulator, "card", Card(multiprocessors, H200.bandwidth))
    words = ctypes.cast(Emulator().lockers(), ctypes.POINTER(ctypes.c_uint64))
    lockers = np.ctypeslib.as_array(words, (2 * multiprocessors, LOCKER_BYTES // 8))
    lockers[...] = 0
    return lockers


@emulated
@pytest.mark.parametrize(
    ("kind", "format", "shape", "rows"),
    [
        ("nvfp4_packed", mg.nvfp4, NARROW, 3),
        ("bf16", mg.bf16, Shape(64, teams=2, units=4, parts=8), 35),
    ],
    ids=["narrow", "held"],
)
def test_tiles_are_cut_for_any_number_of_blocks(
    backend, force, monkeypatch, kind, format, shape, rows
):
    force(shape)
    x, weight = normal(rows, K), random_weight(kind, N, K)
    for multiprocessors in (3, 7, 16):
        project, lockers = projection(format, N, K), lockers_of(monkeypatch, multiprocessors)
        assert_product(project(x, arranged(kind, weight)), product(x, weight))
        assert lockers[:, 1:].any(), "no sums were passed on"
        assert not lockers[:, 0].any(), "a locker was not freed"


@emulated
def test_a_launch_leaves_alone_the_lockers_that_another_holds(backend, force, monkeypatch):
    force(NARROW)
    x, weight = normal(3, K), mg.pack(random_weight("nvfp4", N, K))
    project, lockers = projection(mg.nvfp4, N, K), lockers_of(monkeypatch, 7)
    alone = project(x, weight)
    lockers[...] = 0
    lockers[:7] = foreign = 1 << 63 | 5 << 8
    assert_same(project(x, weight), alone)
    assert (lockers[:7] == foreign).all()
    assert not lockers[7:, 0].any()
    lockers[...] = 0


@on_gpu
@pytest.mark.parametrize("repeats", [pytest.param(0, marks=pytest.mark.sanitize), 30])
@pytest.mark.parametrize("shape", CUT_SHAPES, ids=str)
def test_every_tiling_that_cuts(backend, force, shape, repeats):
    """The repeats also have whole waves before the tiles that are cut."""
    columns = 2048 if repeats else N
    x, weight = normal(9 * shape.tokens, K), random_weight("nvfp4", columns, K)
    exact, (placed, packed) = product(x, weight), backend.put((x, mg.pack(weight)))
    force(shape)
    project = projection(mg.nvfp4, columns, K)
    for rows in (0, 1, shape.tokens + 3, len(x)) if repeats else (shape.tokens + 3,):
        first = backend.get(project(placed[:rows], packed))
        assert_product(first, exact[:rows])
        for _ in range(repeats):
            assert_same(backend.get(project(placed[:rows], packed)), first)


@on_gpu
def test_graphs_on_several_streams_share_the_lockers(backend, force):
    """Each launch has 32 blocks, so all four run at once."""
    cuda, weight = backend.cupy.cuda, backend.put(mg.pack(random_weight("nvfp4", N, K)))
    force(NARROW)
    project = projection(mg.nvfp4, N, K)
    inputs = [backend.put(normal(5, K, seed=seed)) for seed in range(4)]
    expected = [backend.get(project(x, weight)) for x in inputs]
    outputs = [backend.put(np.zeros((50, 5, N), bf16)) for _ in inputs]
    cuda.Device().synchronize()
    graphs = []
    for x, own in zip(inputs, outputs, strict=True):
        with cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for out in own:
                project(x, weight, out=out)
            graphs.append((stream.end_capture(), stream))
    for graph, stream in graphs * 20:
        graph.launch(stream)
    cuda.Device().synchronize()
    for own, alone in zip(outputs, expected, strict=True):
        assert_same(backend.get(own), np.broadcast_to(alone, own.shape))


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
@pytest.mark.parametrize(
    ("shape", "columns", "pair"),
    [(Shape(256, teams=2, units=2), 248, 2), (Shape(128, teams=2, slots=2, units=2), 264, 1)],
    ids=["paired", "deep"],
)
def test_results_are_held_until_the_next_tile(backend, force, shape, columns, pair):
    """Each block has several tiles, and the last has too few stages to store the one before."""
    force(shape, holds=True, pair=pair)
    length, many = 128, 150 if backend.name == "cupy" else 2
    x, weight = normal(many * shape.tokens + 9, length), random_weight("bf16", columns, length)
    project = projection(mg.bf16, columns, length)
    for rows in (1, shape.tokens // 2 + 20, len(x)):
        out = backend.put(np.ones((rows + 2, columns), bf16))
        project(*backend.put((x[:rows], weight)), out=out[1:-1])
        assert_product(backend.get(out)[1:-1], product(x[:rows], weight))
        assert (backend.get(out)[[0, -1]] == 1).all()


def linear_plan(columns, length):
    return plan_of(linear, np.empty((1, length), bf16), np.empty((columns, length), bf16))


@pytest.mark.parametrize(("multiprocessors", "tile_rows"), [(132, 200), (114, 229)])
def test_shorter_tiles_fill_the_last_wave(multiprocessors, tile_rows):
    """1,600 rows need 7 tiles of 256 in each of 16 columns, and 132 blocks have room for 8."""
    kernel = chosen(linear_plan(2048, 512), 90, tokens=2**20)
    [box_rows] = (one.box[0] for one in kernel.fields if one.source == "x" and one.kind == "map")
    assert kernel.schedule == "wgmma_128x256"
    assert evaluate(box_rows, {"tokens": 1600, MULTIPROCESSORS: multiprocessors}) == tile_rows


def test_a_card_gets_the_rules_of_the_nearest_that_is_known():
    """64 clusters of two fit on 132 multiprocessors, and not on 114."""
    plan = linear_plan(4096, 14336)

    def schedule(*card):
        return chosen(plan, 90, card=Card(*card), tokens=1).schedule

    assert schedule(132, 4814) == schedule(132, 4000) == "tma_64x8_split2_cluster2"
    assert "cluster" not in schedule(114, 2039)


@pytest.mark.parametrize(
    ("x", "weight", "bias", "holds"),
    [
        (mg.bf16, mg.bf16, mg.bf16, True),
        (mg.fp8_row, mg.fp8_row, None, False),
        (mg.fp8_group128, mg.fp8_block128, None, True),
        (mg.fp8_group128, mg.fp8_block128, mg.bf16, False),
    ],
    ids=str,
)
def test_results_are_not_held_where_each_sum_would_need_a_load(x, weight, bias, holds):
    """A thread has many rows of few columns, but the reverse in block FP8."""
    settings = {"in_features": 8192, "out_features": 8192, "x": x, "weight": weight, "bias": bias}
    plan = linear._launcher.variant(linear._launcher.declaration.complete(settings)).plan
    assert ("struct Held" in chosen(plan, 90, tokens=256).source) == holds
