"""Each part that handles operations handles all of them."""

import pytest

from mirgen.compiler.lowering import expressions
from mirgen.ir.graph import Node
from mirgen.ir.locations import Location
from mirgen.ir.ops import APPROXIMATIONS, ELEMENTWISE, LEAVES, MOVES, REDUCTIONS, Op
from mirgen.ir.types import f32
from mirgen.reference import error_bounds, numerics


def test_each_operation_is_of_one_kind():
    others = {Op.CONCAT, Op.GATHER, Op.DECODE, Op.ENCODE, Op.PRODUCT, Op.FIND_GROUP, Op.KERNEL}
    others |= {Op.PACK, Op.TAKE, Op.BITCAST, Op.EINSUM, Op.CUMSUM, Op.TOP_K}
    assert sorted([*LEAVES, *MOVES, *REDUCTIONS, *ELEMENTWISE, *others]) == sorted(Op)


def test_each_elementwise_operation_has_its_cuda_its_numpy_and_its_bound():
    assert {
        *expressions._INFIX,
        *expressions._CALLS,
        *expressions._INTEGER_CALLS,
        *expressions._E8M0_RULES,
        Op.CAST,
    } == ELEMENTWISE
    assert {*numerics.ELEMENTWISE, Op.CAST, Op.E8M0_RCEIL, Op.E8M0_FLOOR} == ELEMENTWISE
    assert set(error_bounds.APPROXIMATE) == APPROXIMATIONS


def test_a_detail_is_read_only_under_its_own_name():
    node = Node(0, Op.SUM, (), (1,), f32, 0, Location("spec.py", 1))
    assert node.axis == 0
    with pytest.raises(AssertionError, match="sum"):
        _ = node.buffer
