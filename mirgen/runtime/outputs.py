"""Checks `out=`, or plans the arrays to allocate, and puts the result together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.dims import concrete, term_of
from mirgen.ir.graph import Buffer, Program, QuantizedBuffers, Result
from mirgen.ir.shapes import Sizing
from mirgen.ir.types import DType, e4m3
from mirgen.runtime import scale_layouts
from mirgen.runtime.arrays import Library
from mirgen.runtime.binding import place, place_grouped
from mirgen.runtime.operands import Operand, QuantizedOperand, describe
from mirgen.runtime.placement import Placement
from mirgen.runtime.quantized import QuantizedTensor
from mirgen.runtime.views import View, dense_strides, plain_strides

# Makes one result from the call's objects by slot, and what `out=` gave for it.
Assembler: TypeAlias = Callable[[Sequence[Any], Any], Any]

_LAYOUTS = {"tiled": "tiled", "scales": "column"}


def fresh_view(
    shape: tuple[int, ...], dtype: DType, addressing: str, bank: bool, device: int
) -> tuple[View, int]:
    """A new array for a buffer of this logical shape, and the elements to allocate for it."""
    if addressing == "scales":
        strides, size = scale_layouts.column_strides(shape, bank)
        return View(shape, plain_strides(shape, strides), dtype.name, dtype.bits // 8, device), size
    stored = scale_layouts.tiled_shape(shape, bank) if addressing == "tiled" else shape
    view = View(stored, dense_strides(stored), dtype.name, dtype.bits // 8, device)
    return view, view.size


def output_shape(buffer: Buffer, sizing: Sizing) -> tuple[int, ...]:
    """With a first axis that spans several of the inputs' unfolded again."""
    shape = concrete(buffer.shape, sizing.sizes)
    first = term_of(buffer.shape[0]) if shape else None
    spans: Mapping[Any, tuple[int, ...]] = sizing.spans
    return (*spans[first], *shape[1:]) if first in spans and not buffer.bank else shape


def layout_of(addressing: str) -> str:
    return _LAYOUTS.get(addressing, "linear")


def describe_outs(
    keys: tuple[str, ...], out: Any, slots: Iterator[int]
) -> list[Operand | QuantizedOperand | None]:
    """What `out=` gives for each result, or None where it is to be allocated."""
    if out is None:
        return [None] * len(keys)
    if not keys:
        raise MirgenError("returns nothing, so it takes no out")
    if keys == ("",):
        if isinstance(out, tuple):
            raise MirgenError("out must be an array or an mg.QuantizedTensor, not a tuple")
        return [describe("out", out, slots, is_out=True)]
    if not isinstance(out, tuple) or len(out) != len(keys):
        raise MirgenError(f"out must be a tuple of ({', '.join(keys)})")
    outs = []
    for key, one in zip(keys, out, strict=True):
        # A None takes a slot too.
        operand = describe(f"out.{key}", one, slots, is_out=True)
        outs.append(None if one is None else operand)
    return outs


@attrs.define
class Outputs:
    sizing: Sizing
    library: Library
    device: int
    slots: Iterator[int]
    placements: dict[str, Placement]
    # In the order of their slots.
    allocators: list[Callable[[], Any]] = attrs.field(factory=list)
    assemblers: list[Assembler] = attrs.field(factory=list)
    copies: list[tuple[Placement, Placement]] = attrs.field(factory=list)

    def plan(self, program: Program, given: Sequence[Operand | QuantizedOperand | None]) -> None:
        for result, operand in zip(program.results.values(), given, strict=True):
            self.assemblers.append(self._result(result, operand))

    def _result(self, result: Result, given: Operand | QuantizedOperand | None) -> Assembler:
        if isinstance(result, QuantizedBuffers):
            if isinstance(given, Operand):
                raise MirgenError(f"{given.name} must be an mg.QuantizedTensor")
            return self._quantized(result, given)
        if isinstance(given, QuantizedOperand):
            raise MirgenError(f"{given.name} must be an array, not an mg.QuantizedTensor")
        slot = self._array(result, given)
        return lambda leaves, _: leaves[slot]

    def _quantized(self, result: QuantizedBuffers, given: QuantizedOperand | None) -> Assembler:
        format, layout, bank = result.format, result.layout, result.bank
        if given is not None and (given.format, given.layout) != (format, layout):
            raise MirgenError(
                f"{given.name} is {given.layout} {given.format}, but must be {layout} {format}"
            )
        data = self._array(result.data, given.data if given else None)
        scales = self._array(result.scales, given.scales if given else None)
        own = given.global_scale if given and given.global_scale.view else None
        factor, borrowed = self._global_scale(result.global_scale, own)

        def assemble(leaves: Sequence[Any], out: Any) -> Any:
            if out is None:
                out = QuantizedTensor._trusted(format, leaves[data], leaves[scales], layout, bank)
            out._take_global_scale(factor(leaves), borrowed)
            return out

        return assemble

    def _global_scale(
        self, buffer: Buffer | None, given: Operand | None
    ) -> tuple[Callable[[Sequence[Any]], Any], bool]:
        """What finds it among the call's objects, and whether it is one of the inputs."""
        if buffer is None:
            return lambda _: None, False
        if buffer.role == "output":
            return itemgetter(self._array(buffer, given)), False
        source = self.placements[buffer.name]
        if given is None and source.is_number:
            return lambda leaves: float(leaves[source.slot]), True
        if given is None:
            return itemgetter(source.slot), True
        target = self._checked(attrs.evolve(buffer, role="output"), given)
        if not target.array.is_contiguous or (source.view and not source.view.is_contiguous):
            raise MirgenError(f"{target.name} and {source.name} must be contiguous")
        self.copies.append((target, source))
        return itemgetter(given.slot), False

    def _array(self, buffer: Buffer, given: Operand | None) -> int:
        if given is None:
            shape = output_shape(buffer, self.sizing)
            view, size = fresh_view(
                shape, buffer.dtype, buffer.addressing, buffer.bank, self.device
            )
            if buffer.addressing == "scales" and size:
                flat = self.library.allocator((size,), buffer.dtype, self.device)
                strides = scale_layouts.column_strides(shape, buffer.bank)[0]
                restride = self.library.restride
                self.allocators.append(lambda: restride(flat(), shape, strides))
            else:
                self.allocators.append(
                    self.library.allocator(view.shape, buffer.dtype, self.device)
                )
            given = Operand(buffer.name, next(self.slots), self.library, view)
            self.placements[buffer.name] = self._checked(buffer, given)
        else:
            self.placements[buffer.name] = attrs.evolve(self._checked(buffer, given), is_out=True)
        return given.slot

    def _checked(self, buffer: Buffer, given: Operand) -> Placement:
        view = given.view
        if view is None:
            raise MirgenError(f"{given.name} must be an array, not {given.kind.__name__}")
        if view.dtype != buffer.dtype.name and (buffer.dtype, view.dtype) != (e4m3, "u8"):
            raise MirgenError(f"{given.name} is {view.dtype}, but must be {buffer.dtype}")
        shape = concrete(buffer.shape, self.sizing.sizes)
        if buffer.addressing == "tiled" and buffer.partial:
            return place_grouped(buffer, given, shape)
        wanted = fresh_view(
            output_shape(buffer, self.sizing),
            buffer.dtype,
            buffer.addressing,
            buffer.bank,
            self.device,
        )[0]
        # Rows that span several axes may also come as one, and a lone element in any shape.
        fits = view.shape in (wanted.shape, shape) or (view.size == 1 and not shape)
        if buffer.addressing == "tiled":
            # A bank's tiles may be as many as one matrix's, and still be in another order.
            fits = view.shape == wanted.shape
        if not fits:
            raise MirgenError(f"{given.name} has shape {view.shape}, but must be {wanted.shape}")
        placement = place(buffer, given, shape)
        return attrs.evolve(placement, layout=layout_of(buffer.addressing), bank=buffer.bank)
