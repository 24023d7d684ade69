"""Copies a launch's graph with some of its nodes replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs

from mirgen.ir.dims import Shape
from mirgen.ir.graph import Buffer, Node, RowLaunch, Store, reachable
from mirgen.ir.locations import Location
from mirgen.ir.ops import Op
from mirgen.ir.types import DType, f32, i64

# Takes a node of the old graph, whose inputs have their copies by now. None keeps it as it is.
Rule: TypeAlias = Callable[[Node], Node | None]


@attrs.define
class Scratch:
    """What the passes add to a program: buffers in its workspace, and names for new nodes."""

    buffers: list[Buffer]
    names: dict[Node, str]

    def buffer(self, name: str, dtype: DType, shape: Shape) -> Buffer:
        taken = {one.name for one in self.buffers}
        own = name if name not in taken else f"{name}.{len(self.buffers)}"
        self.buffers.append(Buffer(own, dtype, shape, "temporary"))
        return self.buffers[-1]


class Rewriter:
    """New nodes are numbered in the order that they are made, and take the old one's line."""

    def __init__(self, names: dict[Node, str]) -> None:
        self.copies: dict[Node, Node] = {}
        self._names = names
        self._count = 0
        self._location = Location("", 0)

    def copy(self, roots: Iterable[Node], rule: Rule) -> None:
        for node in reachable(roots, self.copies):
            if node in self.copies:
                continue
            self._location = node.location
            inputs = [self.copies[one] for one in node.inputs]
            new = rule(node) or self.add(node.op, inputs, node.shape, node.dtype, node.detail)
            self.copies[node] = new
            if node in self._names:
                self.name(new, self._names[node])

    def launch(self, launch: RowLaunch, rule: Rule) -> RowLaunch:
        self.copy(launch.roots, rule)

        def moved(store: Store) -> Store:
            at, mask = (one and self.copies[one] for one in (store.at, store.mask))
            return attrs.evolve(store, value=self.copies[store.value], at=at, mask=mask)

        return RowLaunch(launch.declaration, tuple(map(moved, launch.stores)))

    def name(self, node: Node, name: str) -> Node:
        self._names[node.inputs[0] if node.op is Op.RESHAPE else node] = name
        return node

    def add(
        self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, detail: Any = None
    ) -> Node:
        self._count += 1
        return Node(self._count, op, tuple(inputs), shape, dtype, detail, self._location)

    def load(self, buffer: Buffer) -> Node:
        return self.add(Op.LOAD, (), buffer.shape, buffer.dtype, buffer)

    def given(self, name: str, like: Node) -> Node:
        return self.add(Op.GIVEN, (), like.shape, like.dtype, name)

    def integer(self, value: int, shape: Shape) -> Node:
        return self.add(Op.CONSTANT, (), shape, i64, value)

    def apply(self, op: Op, first: Node, *others: Node | int) -> Node:
        shape = first.shape
        rest = (
            self.integer(one, shape) if isinstance(one, int) else self.broadcast(one, shape)
            for one in others
        )
        return self.add(op, [first, *rest], shape, f32 if first.dtype.kind == "float" else i64)

    def reshape(self, node: Node, shape: Shape) -> Node:
        """Unlike the language's, it may move run-time axes past static ones."""
        return node if node.shape == shape else self.add(Op.RESHAPE, [node], shape, node.dtype)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        walks = tuple((0, int(own == size)) for own, size in zip(node.shape, shape, strict=True))
        return node if node.shape == shape else self.add(Op.VIEW, [node], shape, node.dtype, walks)


def park_all(launch: RowLaunch, nodes: Sequence[Node], scratch: Scratch) -> list[RowLaunch]:
    """A launch that leaves `nodes` in the workspace, and one that reads them from there."""
    buffers = {
        node: scratch.buffer(f"{scratch.names.get(node, node.op)}.kept", node.dtype, node.shape)
        for node in nodes
    }
    rewriter = Rewriter(scratch.names)
    rest = rewriter.launch(
        launch, lambda node: rewriter.load(buffers[node]) if node in buffers else None
    )
    return [RowLaunch(launch.declaration, tuple(Store(buffers[one], one) for one in nodes)), rest]
