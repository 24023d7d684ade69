"""Matches a call's arguments with a signature, and checks all that their geometry decides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from mirgen.errors import MirgenError
from mirgen.ir.parameters import is_int
from mirgen.ir.shapes import settle
from mirgen.plan.kernels import Plan
from mirgen.plan.signature import Signature
from mirgen.runtime.arrays import NUMPY, Library, device_name
from mirgen.runtime.checks import Checks, number_ranges
from mirgen.runtime.inputs import place_inputs, shapes_of
from mirgen.runtime.operands import Argument, Describer, Operand, options
from mirgen.runtime.outputs import Outputs, check_out
from mirgen.runtime.placement import Bindings, Placement
from mirgen.runtime.views import CPU
from mirgen.runtime.workspace import Workspace, place_workspace


class Runnable(Protocol):
    """A variant. Its plan is asked for only when kernels are needed."""

    label: str

    @property
    def signature(self) -> Signature: ...

    @property
    def plan(self) -> Plan: ...

    def interpret(self, bindings: Bindings, numbers: Sequence[Any], leaves: Sequence[Any]) -> None:
        """Runs the reference."""


class Binding:
    """Slots go to the arguments, `out` and `workspace`; then to new outputs and temporaries.

    `dims` are the dims given by name, and `geometry` stands in for the arrays' shapes and strides.
    Either may hold formulas.
    """

    def __init__(
        self,
        variant: Runnable,
        arguments: Sequence[Argument],
        dims: Mapping[str, Any],
        out: Any,
        workspace: Any,
        geometry: Iterator[Any] | None = None,
    ) -> None:
        self.variant, signature = variant, variant.signature
        check_out(signature.keys, out)
        describe = Describer(geometry)
        inputs = {one.name: describe(one) for one in arguments}
        extras = [(one, describe(one)) for one in options(out, workspace, signature.keys)]
        self.operands = describe.operands
        self.library, self.device = _home(self.operands)

        named = {name: int(size) if is_int(size) else size for name, size in dims.items()}
        known = {**signature.static_sizes, **{k: v for k, v in named.items() if v is not None}}
        sizing = settle(signature.shapes, shapes_of(signature.shapes, inputs), known)
        placements = place_inputs(signature, inputs, sizing.sizes)
        slots = itertools.count(len(self.operands))
        self.outputs = Outputs(signature, sizing, self.library, self.device, slots, placements)
        outs = [None if one.value is None else own for one, own in extras if one.is_out]
        self.outputs.plan(outs or [None] * len(signature.results))
        self.free_slot = next(slots)
        self.scratch = None if workspace is None else place_workspace(extras[-1][1])

        scalars = {one.name: _slot(inputs[one.name], one.name) for one in signature.numbers}
        self.bindings = Bindings(placements, scalars, sizing.sizes, self.outputs.copies)
        values = {one.name: one.value for one in arguments}
        ranges = [*number_ranges(signature, scalars, placements, sizing.sizes, values)]
        self.checks = self._checks(ranges)

    def _checks(self, ranges: Sequence[Any]) -> Checks:
        variant, copies = self.variant, self.outputs.copies
        roles = {one.name: one.role for one in variant.signature.arrays}
        given = {
            name: one
            for name, one in self.bindings.placements.items()
            if one.slot < len(self.operands)
        }
        written = [one for name, one in given.items() if roles[name] != "input"]
        written += [*(target for target, _ in copies), *filter(None, [self.scratch])]
        # A global scale may be read under two names.
        read = {one.slot: one for name, one in given.items() if roles[name] == "input"}
        names = {one.slot: name for name, one in given.items()}
        copied = {(target.slot, source.slot) for target, source in copies}

        def may_coincide(output: Placement, source: Placement) -> bool:
            pair = (names.get(output.slot), names.get(source.slot))
            return (output.slot, source.slot) in copied or pair in variant.plan.in_place

        return Checks(ranges, self.operands, written, [*read.values()], may_coincide)

    def workspace(self) -> Workspace:
        temporaries = self.variant.plan.temporaries
        return Workspace(temporaries, self.bindings, self.free_slot, self.device, self.scratch)


def _slot(operand: Any, name: str) -> int:
    if not isinstance(operand, Operand):
        raise MirgenError(f"{name} must be a number, not QuantizedTensor")
    return operand.slot


def _home(operands: Sequence[Operand]) -> tuple[Library, int]:
    """The library of the first array, and the device that all must share."""
    arrays = [
        (one.name, one.library, one.view.device) for one in operands if one.view and one.library
    ]
    if not arrays:
        return NUMPY, CPU
    first, library, device = arrays[0]
    for name, _, other in arrays:
        if other != device:
            raise MirgenError(
                f"{name} is on {device_name(other)}, but {first} is on {device_name(device)}"
            )
    return library, device
