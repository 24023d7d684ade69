"""Tells whether launches of different traces are the same, and so have the same kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import attrs

from mirgen.ir.graph import Buffer, Node, Numbering, Program, RowLaunch


def fingerprint(program: Program, launch: RowLaunch) -> Hashable:
    """Equal for two launches only if all that a kernel's writer reads of them is equal."""
    numbering = Numbering()

    def plain(value: Any) -> object:
        if isinstance(value, Node | Buffer):
            return numbering.place(value)
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if type(value).__module__ == Node.__module__:
            return type(value), members(value)
        # With the type and text, so that 1 differs from True, and 0.0 from -0.0.
        return type(value), value, repr(value)

    def members(value: Any) -> object:
        return plain(attrs.astuple(value, recurse=False))

    stores = plain(launch.stores)
    graph = tuple(
        (members(one), isinstance(one, Node) and program.names.get(one)) for one in numbering.met
    )
    return (
        program.declaration,
        launch.declaration,
        program.label if launch.declaration is program.declaration else None,
        program.declaration.spanning_dims(program.settings),
        tuple(buffer.name for buffer in program.buffers),
        stores,
        graph,
    )
