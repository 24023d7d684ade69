"""Checks `out=`, or plans the arrays to allocate, and puts the result together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from mirgen.errors import MirgenError
from mirgen.language.dims import concrete, term_of
from mirgen.language.graph import Buffer, Program, QuantizedBuffers, Result
from mirgen.language.sizing import Sizing
from mirgen.language.types import DType, e4m3
from mirgen.runtime import scale_layouts
from mirgen.runtime.arrays import Library
from mirgen.runtime.binding import place
from mirgen.runtime.operands import Operand, QuantizedOperand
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


def layout_of(addressing: str) -> str:
    return _LAYOUTS.get(addressing, "linear")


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
    # Global scales that pass from an input into an array of `out`: (target, source).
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
        data = self._array(result.data, given and given.data)
        scales = self._array(result.scales, given and given.scales)
        own = given.global_scale if given and given.global_scale.view else None
        is_number = False
        if result.global_scale is None:
            factor = None
        elif result.global_scale.role == "output":
            factor = self._array(result.global_scale, own)
        else:
            source = self.placements[result.global_scale.name]
            factor, is_number = source.slot, source.is_number and own is None
            if own is not None:
                target = attrs.evolve(result.global_scale, role="output")
                self.copies.append((self._checked(target, own), source))
                factor = own.slot

        def assemble(leaves: Sequence[Any], out: Any) -> Any:
            scale = None if factor is None else leaves[factor]
            if out is not None and out._global_scale is scale:
                return out
            scale = float(scale) if is_number else scale
            return QuantizedTensor._trusted(
                format, leaves[data], leaves[scales], scale, layout, bank
            )

        return assemble

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        """With a first axis that spans several of the inputs' unfolded again."""
        shape = concrete(buffer.shape, self.sizing.sizes)
        first = term_of(buffer.shape[0]) if shape else None
        spans: Mapping[Any, tuple[int, ...]] = self.sizing.spans
        return (*spans[first], *shape[1:]) if first in spans and not buffer.bank else shape

    def _array(self, buffer: Buffer, given: Operand | None) -> int:
        if given is None:
            shape = self._shape(buffer)
            view, size = fresh_view(
                shape, buffer.dtype, buffer.addressing, buffer.bank, self.device
            )
            if buffer.addressing == "scales":
                flat = self.library.allocator((size,), buffer.dtype, self.device)
                strides, restride = (
                    scale_layouts.column_strides(shape, buffer.bank)[0],
                    self.library.restride,
                )
                self.allocators.append(lambda: restride(flat(), shape, strides))
            else:
                self.allocators.append(
                    self.library.allocator(view.shape, buffer.dtype, self.device)
                )
            given = Operand(buffer.name, next(self.slots), self.library, view)
        self.placements[buffer.name] = self._checked(buffer, given)
        return given.slot

    def _checked(self, buffer: Buffer, given: Operand) -> Placement:
        view = given.view
        if view is None:
            raise MirgenError(f"{given.name} must be an array, not {given.kind.__name__}")
        if view.dtype != buffer.dtype.name and (buffer.dtype, view.dtype) != (e4m3, "u8"):
            raise MirgenError(f"{given.name} is {view.dtype}, but must be {buffer.dtype}")
        shape = concrete(buffer.shape, self.sizing.sizes)
        wanted = fresh_view(
            self._shape(buffer), buffer.dtype, buffer.addressing, buffer.bank, self.device
        )[0]
        # Rows that span several axes may also come as one, and a lone element in any shape.
        fits = view.shape in (wanted.shape, shape) or (view.size == 1 and not shape)
        if buffer.addressing == "tiled":
            fits = (
                view.size == wanted.size
                and view.is_contiguous
                and (view.shape == wanted.shape or buffer.bank)
            )
        if not fits:
            raise MirgenError(f"{given.name} has shape {view.shape}, but must be {wanted.shape}")
        placement = place(buffer, given, shape)
        return attrs.evolve(placement, layout=layout_of(buffer.addressing), bank=buffer.bank)
