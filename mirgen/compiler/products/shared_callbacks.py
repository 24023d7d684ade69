"""Lets the tilings of one product share their callbacks, since lowering them is slow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.products.callbacks import Callbacks, Epilogue, HeldEpilogue
from mirgen.ir.graph import Buffer, Grouping, Node, Store

_Code = TypeVar("_Code")

# Each callback's code, with the fields and the alignments that it needs.
Lowered: TypeAlias = dict[Hashable, tuple[Any, Fields, Mapping[str, int]]]


class SharedCallbacks(Callbacks):
    """The callbacks of one kernel. All kernels of a launch are given the same `lowered`."""

    def __init__(
        self,
        fields: Fields,
        written: frozenset[Buffer],
        names: Mapping[Node, str],
        lowered: Lowered,
    ) -> None:
        super().__init__(fields, written, names)
        self._lowered = lowered

    def group_at(self, grouping: Grouping) -> list[str]:
        return self._once(grouping, lambda own: Callbacks.group_at(own, grouping))

    def x_row(self, x: Node) -> list[str]:
        return self._once(x, lambda own: Callbacks.x_row(own, x))

    def epilogue(
        self, stores: Sequence[Store], gains: Mapping[Node, int], width: int, items: int
    ) -> Epilogue:
        key = (tuple(stores), tuple(gains.items()), width, items)
        return self._once(key, lambda own: Callbacks.epilogue(own, stores, gains, width, items))

    def held_epilogue(self, store: Store, gains: Mapping[Node, int]) -> HeldEpilogue:
        key = (store, tuple(gains.items()))
        return self._once(key, lambda own: Callbacks.held_epilogue(own, store, gains))

    def _once(self, key: Hashable, lower: Callable[[Callbacks], _Code]) -> _Code:
        if key not in self._lowered:
            alone = Callbacks(self._fields.blank(), self._written, self._names)
            self._lowered[key] = (lower(alone), alone._fields, alone.alignments)
        code: _Code
        code, fields, alignments = self._lowered[key]
        if not self._fields.absorb(fields):
            # Another field of this kernel has taken a name that the code uses.
            return lower(self)
        for name, size in alignments.items():
            self.alignments[name] = max(size, self.alignments.get(name, 1))
        return code
