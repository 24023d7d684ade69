"""Operands that do not fit together are refused by name, and the workspace stays small."""

import re

import numpy as np
import pytest
from product_support import random_weight, scattered_groups, without_global_scale
from support import bf16, f16, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.layers import Linear

GROUPS, CAPACITY = scattered_groups([3, 0, 5], 2)
X, WEIGHT = normal(CAPACITY, 128), random_weight("nvfp4", 24, 128)
BANK, ALPHAS = random_weight("nvfp4", 2, 24, 128), np.ones(2, f32)
METADATA = dict(zip(("indices", "rows", "offsets"), GROUPS, strict=True))
GROUPED_X = ops.quantize_grouped(X, ALPHAS, *GROUPS, max_rows=5)


def refused(message):
    return pytest.raises(mg.MirgenError, match=re.escape(message))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.astype(f32)}, "x is f32, but must be"),
        ({"x": X[:, :64]}, "weight has shape (24, 128), but in_features is 64 (from x"),
        ({"x": mg.pack(WEIGHT)}, "only weights can be packed, not x"),
        ({"x": GROUPED_X}, "x has the grouped layout"),
        ({"weight": BANK}, "weight has shape (2, 24, 128)"),
        ({"weight": normal(24, 128, dtype=f16)}, "weight is f16, but must be quantized or bf16"),
        ({"weight": normal(128, 24).T}, "weight has strides (1, 24)"),
        ({"bias": normal(23)}, "bias has shape (23,), but out_features is 24"),
        ({"out": np.zeros((CAPACITY, 24), f16)}, "out is f16, but must be bf16"),
        ({"out": X[:, :24]}, "out overlaps x"),
    ],
)
def test_linear(changes, message):
    with refused(message):
        ops.linear(**{"x": X, "weight": WEIGHT} | changes)


def test_a_square_product_is_not_safe_in_place():
    with refused("out is the same array as x"):
        ops.linear(X, random_weight("nvfp4", 128, 128), out=X)


@pytest.mark.backends("reference", "emulator")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": BANK}, "b carries a global scale, but alphas is the only global factor"),
        ({"b": mg.pack(BANK)}, "b carries a global scale"),
        ({"a": ops.quantize(X, mg.nvfp4, 0.5)}, "a carries a global scale"),
        ({"b": WEIGHT}, "alphas has shape (2,), but matrices is 1 (from b"),
        ({"alphas": np.ones(3, f32)}, "alphas has shape (3,), but matrices is 2"),
        ({"rows": GROUPS[1][:2]}, "rows has shape (2,), but groups is 3"),
        ({"offsets": GROUPS[2].astype(f32)}, "offsets is f32"),
        ({"max_rows": -1}, "max_rows"),
        ({"a": GROUPED_X}, "the grouped layout needs max_rows or scale_offsets"),
        ({"a": GROUPED_X, "max_rows": 129}, "a.scales has 3072 bytes, but these groups need 6144"),
    ],
)
def test_grouped_matmul(backend, changes, message):
    out = np.full((CAPACITY, 24), 7, bf16)
    given = {"a": X, "b": without_global_scale(BANK), "alphas": ALPHAS} | METADATA
    with refused(message):
        ops.grouped_matmul(**given | changes, out=out)
    assert (out == 7).all()


@pytest.mark.backends("emulator")
def test_a_bank_whose_matrices_are_unevenly_spaced(backend):
    with refused("b has strides (9216, 3072, 128, 1), and its leading axes do not merge"):
        ops.grouped_matmul(X, normal(2, 3, 24, 128)[:, :2], None, *GROUPS)


def test_the_sides_of_a_pair_have_one_shape():
    with refused("right_b has shape (2, 16, 128), but out_features is 24 (from left_b"):
        ops.paired_grouped_matmul(X, BANK, None, X, BANK[:, :16], None, *GROUPS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dequantize(mg.pack(WEIGHT)), "q is packed, so only a matrix product"),
        (lambda: ops.dequantize(GROUPED_X), "q is grouped, so only a matrix product"),
        (lambda: ops.quantize_grouped(X, ALPHAS, *GROUPS), "needs max_rows or scale_offsets"),
        (lambda: mg.pack(WEIGHT)[:8], "slices only into whole matrices"),
        (lambda: mg.pack(normal(8)), "pack: the weight has shape (8,)"),
        (lambda: mg.pack([[1.0]]), "pack: the weight must be an array"),
        (lambda: Linear(BANK), "Linear: weight has shape (2, 24, 128), but must be [N, K]"),
        (lambda: Linear(normal(8, 8, dtype=f32)), "Linear: weight is f32"),
        (lambda: Linear(WEIGHT, normal(8)), "Linear: bias has shape (8,)"),
    ],
)
def test_layouts_and_layers(call, message):
    with refused(message):
        call()


def mixes_groups(x, bank, ids):
    return mg.matmul(x, bank, mg.Groups(ids, ids)) + mg.matmul(x, bank, mg.Groups(ids, ids))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, bank, _: mg.matmul(x, bank), "they must be [rows, K] and [N, K]"),
        (lambda x, bank, _: mg.matmul(x, bank[0]), "must be a whole parameter"),
        (lambda x, bank, ids: mg.matmul(x * 2, bank, mg.Groups(ids, ids)), "round it with .to"),
        (lambda x, bank, ids: mg.matmul(x, bank, (ids, ids)), "groups must be an mg.Groups"),
        (lambda x, _, ids: mg.Groups(x, ids), "rows must hold an integer for each group"),
        (lambda x, _, ids: mg.Groups(ids, ids).index, "never given to mg.matmul or mg.quantize"),
        (lambda x, _, ids: mg.scatter(ids, ids, 4) + 1, "can only be returned"),
        (mixes_groups, "mixes values of different mg.Groups"),
    ],
)
def test_mistakes_in_a_spec(body, message):
    @mg.operator(
        x=mg.Tensor(mg.bf16, mg.Dim("tokens"), 128),
        bank=mg.Tensor(mg.bf16, 2, 24, 128),
        ids=mg.Tensor(mg.i32, mg.Dim("groups")),
    )
    def wrong(x, bank, ids):
        return body(x, bank, ids)

    with refused(message):
        wrong(X, normal(2, 24, 128), GROUPS[0])


def test_the_workspace_does_not_grow_with_the_weights():
    larger = random_weight("nvfp4", 9, 512, 128)
    assert mg.workspace_bytes(ops.linear, X, WEIGHT) == 0
    assert mg.workspace_bytes(ops.grouped_matmul, X, larger, None, *GROUPS) == 0
    sizes = {
        mg.workspace_bytes(ops.grouped_matmul, GROUPED_X, bank, None, *GROUPS, max_rows=5)
        for bank in (BANK, larger)
    }
    assert len(sizes) == 1
    assert X.nbytes <= sizes.pop() <= X.nbytes + 512
