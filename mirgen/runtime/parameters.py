"""A kernel's argument buffer."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mirgen.backends.device import Device
from mirgen.errors import MirgenError
from mirgen.ir.dims import Term, evaluate
from mirgen.plan.abi import ID_TYPES, MAP_BYTES, NUMBER_CODES, STRUCT_CODES
from mirgen.plan.kernels import MULTIPROCESSORS, Field, Kernel
from mirgen.runtime.formulas import Formula
from mirgen.runtime.placement import Bindings

# Layers of one geometry share a plan, so it may meet as many addresses as a model has layers.
_MAPS_KEPT = 256
_LIMITS = {"i32": (-(2**31), 2**31), "u32": (0, 2**32)}


class Slot(NamedTuple):
    """Stands for a member that each call gives anew."""

    number: int


class Store(NamedTuple):
    """`target[place] = value`, for a member that varies."""

    target: Any
    place: int
    value: Slot | Formula


class MapStore(NamedTuple):
    write: Callable[[int, Sequence[int]], None]
    slot: int
    geometry: tuple[Any, ...]


class Parameters:
    """Its constants are written once. `stores` and `maps` say how to write the rest."""

    def __init__(self, kernel: Kernel, bindings: Bindings, device: Device) -> None:
        # Tensor maps lead the fields.
        maps = [field for field in kernel.fields if field.kind == "map"]
        layout, starts, constants, varying = f"@{MAP_BYTES * len(maps)}x", [], [], []
        for field in kernel.fields[len(maps) :]:
            codes = STRUCT_CODES.get(field.kind) or NUMBER_CODES[field.type]
            starts.append(struct.calcsize(f"{layout}0{codes[0]}"))
            for code, member in zip(codes, _members(field, bindings, device), strict=True):
                if varies := isinstance(member, Slot | Formula):
                    place = struct.calcsize(f"{layout}0{code}") // struct.calcsize(code)
                    varying.append((code, place, member))
                layout += code
                constants.append(0 if varies else member)
            # A struct is padded to the alignment of its first member.
            layout += f"0{codes[0]}"
        # With room for the padding that rounds the bundle up to its alignment.
        buffer = (ctypes.c_char * (struct.calcsize(f"{layout}0Q") + 64))()
        struct.pack_into(layout, buffer, 0, *constants)
        raw: Any = memoryview(buffer).cast("B")
        views = {code: raw.cast(code) for code, _, _ in varying}
        self.stores = [Store(views[code], place, member) for code, place, member in varying]
        self.maps = [
            _map_store(field, bindings, device, raw[MAP_BYTES * place : MAP_BYTES * (place + 1)])
            for place, field in enumerate(maps)
            if bindings.placements[str(field.source)].array.size
        ]
        self._buffer, base = buffer, ctypes.addressof(buffer)
        pointers = [base] if kernel.bundled else [base + start for start in starts]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        # What a launch takes as kernelParams.
        self.address = ctypes.addressof(self._pointers)


def _map_store(field: Field, bindings: Bindings, device: Device, target: memoryview) -> MapStore:
    """A tensor map holds an address and sizes, so it is encoded again for new ones."""
    placement = bindings.placements[str(field.source)]
    encode = device.map_encoder(field.box[1])
    latest: Sequence[int] = ()
    by_address: dict[int, bytes] = {}

    def write(address: int, geometry: Sequence[int]) -> None:
        nonlocal latest
        if geometry != latest or len(by_address) > _MAPS_KEPT:
            by_address.clear()
            latest = geometry
        if (encoded := by_address.get(address)) is None:
            encoded = by_address[address] = encode(address, geometry)
        target[:] = encoded

    box_rows = _size(field.box[0], bindings, device)
    return MapStore(
        write, placement.slot, placement.matrices().map_geometry(box_rows, field.box[1])
    )


def _size(term: Term, bindings: Bindings, device: Device) -> Any:
    return evaluate(term, {**bindings.sizes, MULTIPROCESSORS: device.card.multiprocessors})


def _members(field: Field, bindings: Bindings, device: Device) -> Sequence[Any]:
    source: Any = field.source
    match field.kind:
        case "scalar":
            return [Slot(bindings.scalars[source])]
        case "constant":
            return [source]
        case "lockers":
            return [device.lockers(), device.card.multiprocessors]
        case "size":
            size, limits = _size(source, bindings, device), _LIMITS.get(field.type)
            if limits and not limits[0] <= size < limits[1]:
                raise MirgenError(f"a size of {size} is passed as {field.type}, but does not fit")
            return [size]
    placement = bindings.placements[source]
    slot = Slot(placement.slot)
    match field.kind:
        case "pointer":
            return [slot]
        case "ids":
            return [slot, ID_TYPES[placement.array.dtype]]
        case "stride":
            return [placement.stride(field.axis)]
        case "rows":
            return placement.rows()
        case "matrices":
            matrices = placement.matrices()
            return [slot, matrices.matrix_stride, matrices.row_stride]
        case "layout":
            return placement.scale_layout()
    address = 0 if placement.view is None else slot
    return [address, *placement.factor(), slot if placement.is_number else 1.0]
