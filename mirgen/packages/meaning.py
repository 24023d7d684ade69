"""A digest of what a program computes, which ties a stored plan to the spec that it came from."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs

from mirgen.compiler.template_kernel import authors_lines, is_stock, write_template_kernel
from mirgen.ir.dims import Extent
from mirgen.ir.formats import Format
from mirgen.ir.graph import Buffer, Node, Numbering, Program, RowLaunch, TemplateLaunch
from mirgen.ir.layouts import Layout
from mirgen.ir.types import DType

# Raise it when an unchanged spec gets another digest, as it does if the graph of a stock operator
# or of `mg.quantize` changes. Packages of another revision are judged by their kernels' text.
REVISION = 1


def meaning_of(program: Program) -> str:
    """Names of variables, comments, unused values and the schedule do not count."""
    numbering = Numbering()

    def plain(value: Any) -> object:
        if isinstance(value, Node | Buffer):
            return numbering.place(value)
        if isinstance(value, tuple | list):
            return [plain(one) for one in value]
        if isinstance(value, Mapping):
            return plain([*value.items()])
        if isinstance(value, Extent):
            return value.term
        if isinstance(value, DType | Layout):
            return value.name
        if isinstance(value, Format):
            return plain(_stated_fields(value) | {"name": None})
        if isinstance(value, RowLaunch):
            return plain(value.stores)
        if isinstance(value, TemplateLaunch):
            return plain(_template(program, value))
        if attrs.has(type(value)):
            return plain(_stated_fields(value))
        return int(value) if isinstance(value, int) else value

    spanning = sorted(program.declaration.spanning_dims(program.settings))
    whole = plain([spanning, program.launches, program.results])
    graph = [plain(_members(one)) for one in numbering.met]
    return f"{REVISION}:{hashlib.sha256(repr([whole, graph]).encode()).hexdigest()[:32]}"


def is_comparable(meaning: str | None) -> bool:
    return str(meaning).startswith(f"{REVISION}:")


def _stated_fields(value: Any) -> dict[str, Any]:
    """Without those at their default, so that a new field leaves older digests as they are."""
    fields = {one: getattr(value, one.name) for one in attrs.fields(type(value))}
    return {one.name: own for one, own in fields.items() if own != one.default}


def _members(one: Node | Buffer) -> list[Any]:
    if isinstance(one, Node):
        return [one.op.value, one.inputs, one.shape, one.dtype, one.detail]
    name = None if one.role == "temporary" else one.name
    return [name, one.dtype, one.shape, one.role, one.layout, one.bank, one.partial, one.zeroed]


def _template(program: Program, launch: TemplateLaunch) -> list[Any]:
    arrays = [launch.sizes, launch.values, launch.inputs, launch.outputs]
    if is_stock(launch):
        # A release may rewrite it, and a package then keeps the kernel that it has.
        return [*arrays, launch.declaration.label(launch.settings)]
    kernel = write_template_kernel(program, launch)
    geometry = [kernel.grid, kernel.block, kernel.shared_bytes, bool(kernel.cleared)]
    return [*arrays, geometry, authors_lines(launch)]
