"""Bodies whose rows need tiles, clusters or pieces, and those that need no copy."""

import numpy as np
import pytest
from spec_support import (
    assert_agrees,
    kernels_of,
    like,
    notes_of,
    operator,
    slots,
    tokens,
    variant_of,
)
from support import assert_same, bf16, f32, normal, shifted, spaced

import mirgen as mg
from mirgen import ops
from mirgen.backends.emulator.kernel import EmulatedKernel
from mirgen.compiler.build import plan_with_sites
from mirgen.compiler.rows.choosing import best_row_kernel
from mirgen.ir.dims import evaluate

on_kernels = pytest.mark.backends("emulator", "cupy")


def only_kernel(operator):
    """With what the compiler measured of it."""
    plan, [site] = plan_with_sites(variant_of(operator).program)
    assert not plan.temporaries
    return best_row_kernel(site.program, site.launch)


def loads_a_row(written):
    return written.sections[0].loaded * written.schedule.threads_per_row * written.schedule.slices


def linear_attention(keys, heads):
    tensors = {"q": (1, heads, 128), "k": (keys, heads, 128)}
    declared = {name: mg.Tensor(mg.bf16, tokens, *shape) for name, shape in tensors.items()}
    return operator(lambda q, k: mg.sum(mg.sum(q * k) * k, axis=1), **declared)


def block_scaled(blocks):
    def body(x):
        tiles = x.reshape(tokens, 128, blocks, 128)
        scale = mg.max(mg.max(abs(tiles)), axis=1) / 448
        return {"codes": (tiles / scale).to(mg.e4m3).reshape(x.shape), "scale": scale}

    return operator(body, x=mg.Tensor(mg.bf16, tokens, 128, 128 * blocks))


def delta_rule(heads, formula, unique=True):
    def body(state, k, v, ids):
        old = state[ids] * 0.9
        error = v - mg.einsum(f"thk,{formula}->thv", k, old)
        new = state.store(old + mg.einsum(f"thk,thv->{formula}", k, error), at=ids, unique=unique)
        return mg.einsum(f"thk,{formula}->thv", k, new)

    rows, state = mg.Tensor(mg.bf16, tokens, heads, 128), (slots, heads, 128, 128)
    tensors = {"state": mg.Tensor(mg.f32, *state, mutable=True), "k": rows, "v": rows}
    return operator(body, **tensors, ids=mg.Tensor(mg.i32, tokens))


def test_no_block_is_dropped_from_a_long_column_sum():
    written = only_kernel(linear_attention(1024, 32))
    assert not written.sections[0].drops_blocks
    assert written.schedule.slices >= 32
    assert loads_a_row(written) < 1.1 * 1024 * 32 * 128


def test_a_maximum_over_tiles_reads_them_once():
    assert loads_a_row(only_kernel(block_scaled(56))) == 128 * 7168


@pytest.mark.parametrize("formula", ["thkv", "thvk"])
def test_unique_ids_update_state_in_place_with_a_block_or_more_a_head(formula):
    written = only_kernel(delta_rule(32, formula))
    assert written.schedule.slices >= 32
    assert written.schedule.resident


def test_ids_that_may_be_equal_cost_a_copy_and_say_so():
    assert "store with unique=True" in notes_of(delta_rule(2, "thkv", unique=False))[0]


@on_kernels
@pytest.mark.sanitize
def test_tiles_agree_with_the_reference(backend):
    assert_agrees(backend, linear_attention(256, 2), normal(2, 1, 2, 128), normal(2, 256, 2, 128))
    assert_agrees(backend, block_scaled(3), normal(2, 128, 384))
    arrays = normal(4, 2, 128, 128, dtype=f32), normal(3, 2, 128), normal(3, 2, 128, seed=1)
    for formula in ("thkv", "thvk"):
        assert_agrees(backend, delta_rule(2, formula), *arrays, np.array([3, -1, 0], np.int32))


@on_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(4096,), (64, 16), (4096, 16), (48, 2048)])
def test_adding_a_sum_in_place_is_one_launch(backend, shape):
    y, b = normal(3, *shape[:-1], dtype=f32), normal(3, *shape)
    add = operator(
        lambda y, b: y.store(y + mg.sum(b)[..., 0]) * 2, y=like(y, mutable=True), b=like(b)
    )
    assert not variant_of(add).plan.temporaries
    assert_agrees(backend, add, y, b)


@on_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("axis", [1, 2])
def test_a_history_shifts_in_place(backend, axis):
    def body(history, x, ids):
        window = mg.concat([history[ids], x], axis)
        history.store(window[(slice(None),) * axis + (slice(1, None),)], at=ids, unique=True)
        return mg.sum(window, axis)

    history, x = (normal(5, taps, 16_384).swapaxes(1, axis).copy() for taps in (3, 1))
    ids = np.array([4, 0, 9, 2, 1], np.int32)
    shift = operator(body, history=like(history, slots, mutable=True), x=like(x), ids=like(ids))
    assert only_kernel(shift).schedule.slices > 1
    assert_agrees(backend, shift, history, x, ids)


def weighted_norm(length):
    def body(x, weight):
        return (x * mg.rsqrt(mg.mean(x * x) + 1e-6) * weight).to(mg.bf16)

    return operator(body, x=mg.Tensor(mg.bf16, tokens, length), weight=mg.Tensor(mg.bf16, length))


def layer_norm(length):
    def body(x):
        centred = x - mg.mean(x)
        return (centred * mg.rsqrt(mg.mean(centred * centred)) + mg.argmax(x) % 2).to(mg.bf16)

    return operator(body, x=mg.Tensor(mg.bf16, tokens, length))


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
@pytest.mark.parametrize("length", [40_000, 50_257, 262_152])
def test_blocks_share_a_long_row_whatever_the_batch(backend, length):
    normalize, x = layer_norm(length), normal(2, length)
    reducing = kernels_of(normalize)[0]
    assert evaluate(reducing.grid, {"tokens": 1}) > 1
    assert_agrees(backend, normalize, x)
    expected, own = backend.run(normalize, x), backend.put(shifted(x[1:]))
    assert_same(backend.get(normalize(own, out=own)), expected[1:])


@pytest.mark.sanitize
@pytest.mark.backends("emulator900", "cupy")
def test_a_long_odd_row_loads_a_batch_before_it_stores_any(backend):
    """20 turns in batches of 8 leave a short batch, whose last turn passes the end of the row."""
    x, weight = normal(2, 80_051), normal(80_051)
    normalize = weighted_norm(80_051)
    [kernel] = kernels_of(normalize)
    assert "in_batches<20, 8>" in kernel.source
    assert_agrees(backend, normalize, x, weight)
    expected, own = backend.run(normalize, x, weight), backend.put(x.copy())
    assert_same(backend.get(normalize(own, backend.put(weight), out=own)), expected)


@pytest.mark.parametrize("name", ["dequantize", "paired_grouped_matmul"])
def test_a_thread_that_decodes_takes_32_values(name):
    kernel = getattr(ops, f"_launch_{name}").listed_variants[0].plan.kernels[0]
    assert "each thread takes 32 values" in kernel.reason


def test_only_the_first_row_prefetches_what_all_rows_read():
    [kernel] = kernels_of(weighted_norm(128))
    [line] = (one for one in kernel.source.splitlines() if "prefetch_to_l2(args.weight" in one)
    assert "block < 1 && threadIdx.y == 0" in line


@on_kernels
def test_a_long_static_column_is_cut_into_pieces(backend):
    x = normal(2, 5000, 24)
    total = operator(lambda x: mg.sum(x, 1), x=like(x))
    assert "pieces" in kernels_of(total)[0].reason
    assert_agrees(backend, total, x)


@on_kernels
def test_a_long_reduction_that_every_thread_wants_is_made_once(backend):
    x, ids = normal(2, 3, 4096), np.random.default_rng(0).integers(3, size=(2, 40_000))
    spread = operator(
        lambda x, ids: mg.take_along(mg.sum(x * x)[..., 0], ids), x=like(x), ids=like(ids)
    )
    sites = plan_with_sites(variant_of(spread).program)[1]
    loads = sum(loads_a_row(best_row_kernel(one.program, one.launch)) for one in sites)
    assert loads < 40_000 * 4096 / 500
    assert_agrees(backend, spread, x, ids)


def test_a_reduction_over_a_table_that_stays_repeated_says_so():
    tensors = {"table": mg.Tensor(mg.bf16, slots, 4096), "ids": mg.Tensor(mg.i32, tokens, 512)}
    [note] = notes_of(operator(lambda table, ids: mg.sum(table)[ids], **tensors))
    assert "pick the rows first" in note


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("is_made_here", [False, True])
def test_a_reshape_between_steps_copies_only_what_is_not_contiguous(
    backend, monkeypatch, is_made_here
):
    h, w = normal(3, 4, 32), normal(64, 128)
    double = operator(lambda h: (h * 2).to(mg.bf16), h=like(h))

    def body(h, w):
        return ops.linear((double(h) if is_made_here else h).reshape(tokens, 128), w)

    project = operator(body, mg.pipeline, h=like(h), w=mg.Tensor(mg.bf16, 64, 128))
    expected = ops.linear((h * bf16(1 + is_made_here)).reshape(3, 128), w)
    launches, launch = [], EmulatedKernel.launch
    monkeypatch.setattr(EmulatedKernel, "launch", lambda *all: launches.append(launch(*all)))
    for given, count in ((h, 1 + is_made_here), (spaced(h), 2)):
        launches.clear()
        assert_same(backend.run(project, given, w), expected)
        assert len(launches) == count
    assert bool(mg.workspace_bytes(project, h, w)) == is_made_here
