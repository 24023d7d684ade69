"""Lays a kernel's fields out in memory, as templates/device/layouts.cuh declares them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from mirgen.codegen.plan import Field, Kernel
from mirgen.language.dims import evaluate
from mirgen.runtime.placement import Bindings
from mirgen.runtime.tensor_maps import Matrices

MapEncoder = Callable[[int, Matrices, tuple[int, int]], bytes]

_CODES = {"f32": "f", "i32": "i", "u32": "I", "i64": "q"}
_ID_TYPES = {"i32": 0, "u32": 1, "i64": 2}


class Slots:
    """Per call, a list holds each address and number. Constants follow at its end."""

    def __init__(self, first_free: int) -> None:
        self._first = first_free
        self.constants: list[Any] = []

    def constant(self, value: Any) -> int:
        self.constants.append(value)
        return self._first + len(self.constants) - 1


class Parameters:
    """A kernel's argument buffer. `fill` writes one call's values into it."""

    def __init__(
        self, kernel: Kernel, bindings: Bindings, slots: Slots, encode: MapEncoder
    ) -> None:
        # Tensor maps lead the fields. Each holds an address, so it is encoded again for a new one.
        maps = [field for field in kernel.fields if field.kind == "map"]
        self._maps = [_map_source(field, bindings, encode) for field in maps]
        layout, starts, sources = "@" + "128s" * len(maps), [], []
        for field in kernel.fields[len(maps) :]:
            codes, own = _members(field, bindings, slots)
            starts.append(struct.calcsize(f"{layout}0{codes[0]}"))
            layout += codes
            sources += own
        self._struct = struct.Struct(layout)
        self._pick = picker(sources)
        # With room for the padding that rounds a struct up to its alignment.
        self._buffer = (ctypes.c_uint64 * (self._struct.size // 8 + 8))()
        base = ctypes.addressof(self._buffer)
        pointers = [base] if kernel.bundled else [base + start for start in starts]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        # What cuLaunchKernel takes as kernelParams.
        self.address = ctypes.addressof(self._pointers)

    def fill(self, numbers: Sequence[Any]) -> None:
        maps = [encode(numbers[slot]) for slot, encode in self._maps] if self._maps else ()
        self._struct.pack_into(self._buffer, 0, *maps, *self._pick(numbers))


def _map_source(
    field: Field, bindings: Bindings, encode: MapEncoder
) -> tuple[int, Callable[[int], bytes]]:
    placement = bindings.placements[str(field.source)]
    matrices = placement.matrices()

    # Layers of one geometry share a plan, so it may meet as many addresses as a model has layers.
    @lru_cache(maxsize=256)
    def at(address: int) -> bytes:
        return encode(address, matrices, field.box) if placement.array.size else b""

    return placement.slot, at


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """An `itemgetter` that gives a sequence for fewer than two places as well."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _members(field: Field, bindings: Bindings, slots: Slots) -> tuple[str, list[int]]:
    """The `struct` codes of a field's members, and the slot that each comes from."""
    constant = slots.constant
    source: Any = field.source
    match field.kind:
        case "scalar":
            return _CODES[field.type], [bindings.scalars[source]]
        case "constant":
            return _CODES[field.type], [constant(source)]
        case "size":
            return _CODES[field.type], [constant(evaluate(source, bindings.sizes))]
    placement = bindings.placements[source]
    match field.kind:
        case "pointer":
            return "Q", [placement.slot]
        case "ids":
            return "Qq", [placement.slot, constant(_ID_TYPES[placement.array.dtype])]
        case "stride":
            return "q", [constant(placement.stride(field.axis))]
        case "rows":
            return "qqq", [*map(constant, placement.rows())]
        case "matrices":
            matrices = placement.matrices()
            return "Qqq", [
                placement.slot,
                *map(constant, (matrices.matrix_stride, matrices.row_stride)),
            ]
        case "layout":
            return "qqqqq", [*map(constant, placement.scale_layout())]
    address = constant(0) if placement.view is None else placement.slot
    value = placement.slot if placement.is_number else constant(1.0)
    return "Qqqf4x", [address, *map(constant, placement.factor()), value]
