"""Checks `out=`, or plans the arrays to allocate, and puts the result together."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.formats import PARTS
from mirgen.ir.layouts import COLUMN
from mirgen.ir.shapes import Sizing
from mirgen.ir.types import e4m3
from mirgen.plan.signature import Array, QuantizedResult, Signature
from mirgen.runtime.arrays import Library
from mirgen.runtime.code import Code, SizedValues, tuple_of
from mirgen.runtime.inputs import place, place_grouped, shape_of
from mirgen.runtime.operands import Operand, QuantizedOperand
from mirgen.runtime.placement import Placement
from mirgen.runtime.quantized import QuantizedTensor, Traits
from mirgen.runtime.views import View, plain_strides


def fresh_view(array: Array, shape: tuple[Any, ...], device: int) -> View:
    """Of a new array with these rows and columns."""
    stored = array.layout.stored_shape(shape, array.bank)
    strides = plain_strides(stored, array.layout.strides(shape, array.bank))
    return View(stored, strides, array.dtype.name, array.dtype.bits // 8, device)


def output_shape(array: Array, sizing: Sizing) -> tuple[Any, ...]:
    """With a first axis that spans several of the inputs' unfolded again."""
    shape = shape_of(array, sizing.sizes)
    spans: Mapping[Any, tuple[Any, ...]] = sizing.spans
    is_spanned = shape and array.shape[0] in spans and not array.bank
    return (*spans[array.shape[0]], *shape[1:]) if is_spanned else shape


def check_out(keys: tuple[str, ...], out: Any) -> None:
    if out is None:
        return
    if not keys:
        raise MirgenError("returns nothing, so it takes no out")
    if keys == ("",) and isinstance(out, tuple):
        raise MirgenError("out must be an array or an mg.QuantizedTensor, not a tuple")
    if keys != ("",) and (not isinstance(out, tuple) or len(out) != len(keys)):
        raise MirgenError(f"out must be a tuple of ({', '.join(keys)})")


@attrs.frozen
class _QuantizedOutput:
    traits: Traits
    # The code of each part, in which slot 3 is `v3`.
    parts: Mapping[str, str]
    is_given: bool
    borrows_scale: bool


@attrs.define
class Outputs:
    signature: Signature
    sizing: Sizing
    library: Library
    device: int
    slots: Iterator[int]
    placements: dict[str, Placement]
    # Each new array's slot and rows and columns, in order.
    fresh: list[tuple[int, Array, tuple[Any, ...]]] = attrs.field(factory=list)
    # Global scales that pass from an input into an array of `out`: (target, source).
    copies: list[tuple[Placement, Placement]] = attrs.field(factory=list)
    _results: list[str | _QuantizedOutput] = attrs.field(factory=list)

    def plan(self, outs: Sequence[Operand | QuantizedOperand | None]) -> None:
        for (_, result), given in zip(self.signature.results, outs, strict=True):
            if isinstance(result, QuantizedResult):
                if isinstance(given, Operand):
                    raise MirgenError(f"{given.name} must be an mg.QuantizedTensor")
                self._results.append(self._quantized(result, given))
            elif isinstance(given, QuantizedOperand):
                raise MirgenError(f"{given.name} must be an array, not an mg.QuantizedTensor")
            else:
                self._results.append(self._array(self.signature.array(result), given))

    def write_allocations(self, code: Code, sized: SizedValues) -> None:
        library = self.library
        for slot, array, shape in self.fresh:
            layout, bank = array.layout, array.bank
            geometry = (
                sized.of(layout.stored_shape(shape, bank)),
                sized.of(layout.strides(shape, bank)),
            )
            if layout is COLUMN and (size := layout.elements(shape, bank)):
                # Its last column has padding too.
                flat = library.allocation(code, sized.of((size,)), "(1,)", array.dtype, self.device)
                new = f"{code.name(library.restride, 'restride')}({flat}, {', '.join(geometry)})"
            else:
                new = library.allocation(code, *geometry, array.dtype, self.device)
            code.add(f"v{slot} = {new}", f"n{slot} = v{slot}.{library.address_attribute}")

    def result_code(self, code: Code, declared: type | None) -> str:
        """The call's whole result: one value, a named tuple, or None."""
        keys, results = self.signature.keys, []
        for index, result in enumerate(self._results):
            if isinstance(result, str):
                results.append(result)
            elif result.is_given:
                out, factor = "out" if keys == ("",) else f"out[{index}]", result.parts[PARTS[-1]]
                results.append(f"{out}._take_global_scale({factor}, {result.borrows_scale})")
            else:
                make, traits = (
                    code.name(QuantizedTensor._trusted, "quantized"),
                    code.name(result.traits),
                )
                parts = tuple_of([*result.parts.values()])
                results.append(f"{make}({traits}, {parts}, {result.borrows_scale})")
        if keys in ((), ("",)):
            return results[0] if keys else "None"
        return code.name(results_type(keys, declared), "results") + tuple_of(results)

    def _quantized(
        self, result: QuantizedResult, given: QuantizedOperand | None
    ) -> _QuantizedOutput:
        traits = Traits(result.format, result.layout, result.bank)
        if given is not None and not (
            given.traits.layout is result.layout and result.format._is_like(given.traits.format)
        ):
            raise MirgenError(
                f"{given.name} is {given.traits.layout} {given.traits.format}, "
                f"but must be {result.layout} {result.format}"
            )
        parts, borrows = dict.fromkeys(PARTS, "None"), False
        for part in (part for part in PARTS if part in result.parts):
            array = self.signature.array(result.parts[part])
            own = given.parts[part] if given and given.parts[part].view else None
            if array.role == "output":
                parts[part] = self._array(array, own)
            else:
                parts[part], borrows = self._passed_on(array, own), own is None
        return _QuantizedOutput(traits, parts, given is not None, borrows)

    def _passed_on(self, array: Array, given: Operand | None) -> str:
        """An input that is the result's global scale."""
        source = self.placements[array.name]
        if given is None:
            return f"float(v{source.slot})" if source.is_number else f"v{source.slot}"
        target = self._checked(attrs.evolve(array, role="output"), given)
        if not target.array.is_contiguous or (source.view and not source.view.is_contiguous):
            raise MirgenError(f"{target.name} and {source.name} must be contiguous")
        self.copies.append((target, source))
        return f"v{given.slot}"

    def _array(self, array: Array, given: Operand | None) -> str:
        own = given
        if own is None:
            shape = output_shape(array, self.sizing)
            view = fresh_view(array, shape, self.device)
            own = Operand(array.name, next(self.slots), self.library, view)
            self.fresh.append((own.slot, array, shape))
        self.placements[array.name] = attrs.evolve(self._checked(array, own), is_out=own is given)
        return f"v{own.slot}"

    def _checked(self, array: Array, given: Operand) -> Placement:
        view = given.view
        if view is None:
            raise MirgenError(f"{given.name} must be an array, not {given.kind.__name__}")
        if view.dtype != array.dtype.name and (array.dtype, view.dtype) != (e4m3, "u8"):
            raise MirgenError(f"{given.name} is {view.dtype}, but must be {array.dtype}")
        shape = shape_of(array, self.sizing.sizes)
        if array.layout.is_tiled and array.partial:
            return place_grouped(array, given, shape)
        wanted = array.layout.stored_shape(output_shape(array, self.sizing), array.bank)
        # Rows that span several axes may also come as one, and a lone element in any shape. But a
        # bank's tiles may be as many as one matrix's, and still be in another order.
        is_plain = not array.layout.is_tiled and array.layout.shared_rows == 1
        fits = view.shape == wanted or (
            is_plain and (view.shape == shape or (not shape and view.size == 1))
        )
        if not fits:
            raise MirgenError(f"{given.name} has shape {view.shape}, but must be {wanted}")
        return attrs.evolve(place(array, given, shape), layout=array.layout, bank=array.bank)


def results_type(keys: tuple[str, ...], declared: type | None) -> Any:
    """A generated package's own class for these results, if it has one."""
    return declared if getattr(declared, "_fields", None) == keys else _named_tuple(keys)


@cache
def _named_tuple(keys: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    kind = make("Results", keys)
    # No module holds the class, so pickle could not find it.
    kind.__reduce__ = lambda results: (_results, (keys, *results))
    return kind


def _results(keys: tuple[str, ...], *values: Any) -> Any:
    return _named_tuple(keys)(*values)
