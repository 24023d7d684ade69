"""The functions that give a fold's template its bounds, and the score and terms of an entry."""

from __future__ import annotations

from collections.abc import Sequence

from mirgen.compiler.callbacks import Callback, Callbacks, UnfitError
from mirgen.compiler.einsums import expanded, products_of
from mirgen.compiler.folds.grouping import Fold
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.rewriting import Rewriter
from mirgen.ir.dims import run_time_axes, static_size, term_of
from mirgen.ir.graph import Node
from mirgen.ir.ops import Op


class Terms:
    """A copy of the fold's graph, in which the template supplies the weights and `products`."""

    def __init__(self, kernel: Callbacks, fold: Fold, products: Sequence[Node] = ()) -> None:
        self._kernel, self._fold = kernel, fold
        self._graph = graph = Rewriter(kernel.names)
        weights = {one.weights for one in fold.weightings.values()}

        def rule(node: Node) -> Node | None:
            if node in weights:
                return graph.given("weight", node)
            if node in products:
                return graph.given(f"products[{products.index(node)}]", node)
            return expanded(graph, node)

        graph.copy((one for member in fold.members for one in member.inputs), rule)

    def copy_of(self, node: Node) -> Node:
        return self._graph.copies[node]

    def callback(self) -> tuple[Callback, Local]:
        """With its parameter `j`, the entry of the axis."""
        callback = Callback(self._kernel, self._fold.rows)
        return callback, callback.parameter("j", "u32")

    def bounds(self) -> list[str]:
        fold, callback = self._fold, Callback(self._kernel, self._fold.rows)
        node = fold.members[0]
        if not node.bounds:
            return [f"return {{0, u32({self._kernel.fields.size(term_of(fold.axis))})}};"]
        span = Index.of(callback.parameter("span", size=fold.spans))
        position = Position(callback.rows, span * (static_size(node.shape) // fold.spans))
        ends = [self.copy_of(one) for one in node.bounds]
        start, stop = (
            callback.lowering.fragment(one, position.within(node.shape, one.shape), 1)
            for one in ends
        )
        callback.lower(ends)
        return callback.lines(f"return {{u32({start}), u32({stop})}};")

    def at_head(self, callback: Callback, node: Node, j: Local, head: Index) -> list[str]:
        """Returns a value that has an element for each head and entry."""
        self._check_products(callback, j, head)
        return callback.returning(self.copy_of(node), self.position(callback, node, j, head), 1)

    def position(self, callback: Callback, node: Node, j: Local, index: Index) -> Position:
        rows = iter(callback.rows)
        axes = run_time_axes(node.shape)
        if len(axes) != len(callback.rows) + 1 or len(set(axes)) < len(axes):
            raise UnfitError("its operands have other run-time axes than its result")
        if tuple(one for one in axes if one != self._fold.axis) != self._fold.rows:
            raise UnfitError("its run-time axes change their order")
        return Position(tuple(j if one == self._fold.axis else next(rows) for one in axes), index)

    def of_member(
        self, callback: Callback, member: Node, j: Local, index: Index, width: int
    ) -> list[str]:
        """Returns a Vector of the terms of `width` neighbouring elements."""
        self._check_products(callback, j, index)
        coordinates = Position(callback.rows, index).coordinates(member.shape)
        if member.op is Op.EINSUM:
            terms, axis = products_of(self._graph, member)
            coordinates.insert(axis, j)
        else:
            terms = self.copy_of(member.inputs[0])
            coordinates[member.axis] = j
        return callback.returning(terms, Position.of(coordinates, terms.shape), width, member.dtype)

    def _check_products(self, callback: Callback, j: Local, head: Index) -> None:
        def supply(node: Node, position: Position, local: Local) -> str:
            is_product = node.parameter != "weight"
            if is_product and (position, local.width) != (
                self.position(callback, node, j, head),
                1,
            ):
                raise UnfitError("its products are used by other heads or entries than their own")
            return node.parameter

        callback.supply = supply
