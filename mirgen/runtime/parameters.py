"""Lays a kernel's fields out in memory, as templates/device/layouts.cuh declares them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from mirgen.backends.cuda.tensor_maps import MAP_BYTES, Matrices
from mirgen.ir.dims import evaluate
from mirgen.plan.kernels import Field, Kernel
from mirgen.runtime.placement import Bindings

MapEncoder = Callable[[int, Matrices, tuple[int, int]], bytes]

_CODES = {"f32": "f", "i32": "i", "u32": "I", "i64": "q"}
_ID_TYPES = {"i32": 0, "u32": 1, "i64": 2}


class _Slot(NamedTuple):
    """Stands for a member that each call gives anew."""

    number: int


class Parameters:
    """A kernel's argument buffer. Its constants are written once, and `fill` writes the rest."""

    def __init__(self, kernel: Kernel, bindings: Bindings, encode: MapEncoder) -> None:
        # Tensor maps lead the fields.
        maps = [field for field in kernel.fields if field.kind == "map"]
        layout, starts, constants = f"@{MAP_BYTES * len(maps)}x", [], []
        # Per member that varies: its `struct` code, its index in that code's view, and its slot.
        self.stores: list[tuple[str, int, int]] = []
        for field in kernel.fields[len(maps) :]:
            codes, members = _members(field, bindings)
            starts.append(struct.calcsize(f"{layout}0{codes[0]}"))
            for code, member in zip(codes, members, strict=True):
                if isinstance(member, _Slot):
                    place = struct.calcsize(f"{layout}0{code}") // struct.calcsize(code)
                    self.stores.append((code, place, member.number))
                layout += code
                constants.append(0 if isinstance(member, _Slot) else member)
            # A struct is padded to the alignment of its first member.
            layout += f"0{codes[0]}"
        # With room for the padding that rounds the bundle up to its alignment.
        buffer = (ctypes.c_char * (struct.calcsize(f"{layout}0Q") + 64))()
        struct.pack_into(layout, buffer, 0, *constants)
        raw: Any = memoryview(buffer).cast("B")
        self.views = {code: raw.cast(code) for code in {code for code, _, _ in self.stores}}
        self.maps = [
            _map_writer(field, bindings, encode, raw[MAP_BYTES * place : MAP_BYTES * (place + 1)])
            for place, field in enumerate(maps)
        ]
        self._buffer, base = buffer, ctypes.addressof(buffer)
        pointers = [base] if kernel.bundled else [base + start for start in starts]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        # What a launch takes as kernelParams.
        self.address = ctypes.addressof(self._pointers)

    def fill(self, numbers: Sequence[Any]) -> None:
        for slot, write in self.maps:
            write(numbers[slot])
        for code, place, slot in self.stores:
            self.views[code][place] = numbers[slot]


def _map_writer(
    field: Field, bindings: Bindings, encode: MapEncoder, target: memoryview
) -> tuple[int, Callable[[int], None]]:
    """A tensor map holds an address, so it is encoded again for a new one."""
    placement = bindings.placements[str(field.source)]
    matrices, box = placement.matrices(), (evaluate(field.box[0], bindings.sizes), field.box[1])

    # Layers of one geometry share a plan, so it may meet as many addresses as a model has layers.
    @lru_cache(maxsize=256)
    def at(address: int) -> bytes:
        encoded = encode(address, matrices, box) if placement.array.size else b""
        return encoded.ljust(MAP_BYTES, b"\0")

    def write(address: int) -> None:
        target[:] = at(address)

    return placement.slot, write


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """An `itemgetter` that gives a sequence for fewer than two places as well."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _members(field: Field, bindings: Bindings) -> tuple[str, Sequence[Any]]:
    """The `struct` codes of a field's members, and the value or slot of each."""
    source: Any = field.source
    match field.kind:
        case "scalar":
            return _CODES[field.type], [_Slot(bindings.scalars[source])]
        case "constant":
            return _CODES[field.type], [source]
        case "size":
            return _CODES[field.type], [evaluate(source, bindings.sizes)]
    placement = bindings.placements[source]
    slot = _Slot(placement.slot)
    match field.kind:
        case "pointer":
            return "Q", [slot]
        case "ids":
            return "Qq", [slot, _ID_TYPES[placement.array.dtype]]
        case "stride":
            return "q", [placement.stride(field.axis)]
        case "rows":
            return "qqq", placement.rows()
        case "matrices":
            matrices = placement.matrices()
            return "Qqq", [slot, matrices.matrix_stride, matrices.row_stride]
        case "layout":
            return "qqqqq", placement.scale_layout()
    address = 0 if placement.view is None else slot
    return "Qqqf", [address, *placement.factor(), slot if placement.is_number else 1.0]
