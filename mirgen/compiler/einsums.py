"""Writes an einsum out as products and a sum, for kernels with no tensor cores."""

from __future__ import annotations

from collections.abc import Iterator

from mirgen.compiler.rewriting import Rewriter
from mirgen.ir.dims import Shape, run_time_axes, static_size
from mirgen.ir.graph import Node, RowLaunch, reachable
from mirgen.ir.ops import Op
from mirgen.ir.types import f32

# From these on, arithmetic binds a kernel that has no tensor cores.
_MANY_USES, _MANY_PRODUCTS = 16, 2**16


def without_einsums(launch: RowLaunch, names: dict[Node, str]) -> RowLaunch:
    rewriter = Rewriter(names)
    return rewriter.launch(launch, lambda node: expanded(rewriter, node))


def expanded(rewriter: Rewriter, node: Node) -> Node | None:
    if node.op is not Op.EINSUM:
        return None
    terms, axis = products_of(rewriter, node)
    bounds = [rewriter.copies[one] for one in node.bounds]
    bounds = [rewriter.reshape(one, _with_axis(one.shape, axis)) for one in bounds]
    total = rewriter.add(Op.SUM, [terms, *bounds], _with_axis(node.shape, axis), f32, axis)
    return rewriter.reshape(total, node.shape)


def products_of(rewriter: Rewriter, node: Node) -> tuple[Node, int]:
    """Its terms, and the axis to sum. That lies where the larger operand's loads stay wide."""
    contraction, result = node.contraction, node.contraction.result
    sizes = [static_size(one.shape) for one in node.operands]
    larger = contraction.operands[sizes[1] >= sizes[0]]
    axis = len(result) - bool(result and not larger.endswith(contraction.summed))
    letters = result[:axis] + contraction.summed + result[axis:]
    shape = (*node.shape[:axis], node.reduced_size, *node.shape[axis:])
    factors = []
    for operand, own in zip(node.operands, contraction.operands, strict=True):
        factor = rewriter.copies[operand]
        order = tuple(own.index(letter) for letter in letters if letter in own)
        if [*order] != sorted(order):
            moved = tuple(factor.shape[place] for place in order)
            factor = rewriter.add(Op.TRANSPOSE, [factor], moved, factor.dtype, order)
        padded = tuple(size if one in own else 1 for one, size in zip(letters, shape, strict=True))
        factors.append(rewriter.broadcast(rewriter.reshape(factor, padded), shape))
    return rewriter.apply(Op.MULTIPLY, *factors), axis


def heavy_einsums(launch: RowLaunch) -> Iterator[str]:
    """A note for each that uses all of its operands many times over."""
    for node in reachable(launch.roots):
        if node.op is not Op.EINSUM:
            continue
        shape = (*node.shape, node.reduced_size)
        products, rank = static_size(shape), len(run_time_axes(shape))
        if products >= _MANY_PRODUCTS and all(
            products >= _MANY_USES * static_size(one.shape) or len(run_time_axes(one.shape)) < rank
            for one in node.operands
        ):
            yield (
                f"the einsum at {node.location} is a matrix product without tensor cores; those "
                "serve mg.matmul, and einsums along a span or a run-time axis"
            )


def _with_axis(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis:])
