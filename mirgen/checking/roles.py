"""Finds which integers of a program serve as ids, and which axes they index."""

from collections.abc import Iterator

import attrs

from mirgen.language.dims import Shape, Size
from mirgen.language.graph import Node, Program, RowLaunch, reachable


@attrs.frozen
class Lookup:
    """A gather or a scattered store."""

    ids: Node
    table: Shape
    axis: int
    scatters: bool

    @property
    def size(self) -> Size:
        return self.table[self.axis]

    @property
    def parameters(self) -> set[str]:
        """The integer tensors and scalars that the ids are made from."""
        names = set()
        seen, pending = {self.ids}, [self.ids]
        while pending:
            node = pending.pop()
            if node.op in ("load", "scalar"):
                names.add(node.detail.name if node.op == "load" else node.detail)
            # The ids of an inner gather index another table.
            sources = node.inputs[:1] if node.op == "gather" else node.inputs
            fresh = [one for one in sources if one.dtype.kind == "int" and one not in seen]
            seen.update(fresh)
            pending += fresh
        return names


def row_launches(program: Program) -> list[RowLaunch]:
    return [launch for launch in program.launches if isinstance(launch, RowLaunch)]


def lookups(program: Program) -> Iterator[Lookup]:
    for launch in row_launches(program):
        for store in launch.stores:
            if store.at is not None:
                yield Lookup(store.at, store.buffer.shape, 0, scatters=True)
        for node in reachable(launch.roots):
            if node.op == "gather":
                yield Lookup(node.inputs[1], node.inputs[0].shape, node.detail, scatters=False)
