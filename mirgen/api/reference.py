"""Chooses how arrays on the CPU are run, and runs them through the reference."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from mirgen.errors import MirgenError
from mirgen.ir.dims import concrete
from mirgen.ir.graph import Buffer, Program
from mirgen.reference.interpreter import Interpreter, Observer
from mirgen.runtime import scale_layouts
from mirgen.runtime.arrays import library_of
from mirgen.runtime.packed_layout import unpack_data, unpack_scales
from mirgen.runtime.placement import Bindings, Placement

# Lets `mirgen check` see, and nudge, what the reference computes.
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def cpu_backend() -> str:
    backend = os.environ.get("MIRGEN_BACKEND") or "reference"
    if backend not in ("reference", "emulator"):
        raise MirgenError(f"MIRGEN_BACKEND must be reference or emulator, not {backend!r}")
    return backend


def run_reference(
    program: Program, bindings: Bindings, numbers: Sequence[Any], leaves: Sequence[Any]
) -> None:
    placements, sizes = bindings.placements, bindings.sizes
    scalars = {name: numbers[slot] for name, slot in bindings.scalars.items()}
    arrays = {}
    for buffer in program.buffers:
        shape = concrete(buffer.shape, sizes)
        kept = buffer.partial and buffer.role == "output" and placements[buffer.name].is_out
        if buffer.role in ("output", "temporary") and not kept:
            arrays[buffer] = np.zeros(shape, buffer.dtype.numpy)
        else:
            placement = placements[buffer.name]
            arrays[buffer] = _read(buffer, shape, placement, leaves[placement.slot])
    Interpreter(arrays, scalars, sizes, observer.get()).run(program)
    for buffer, array in arrays.items():
        if buffer.role in ("output", "mutable"):
            placement = placements[buffer.name]
            _write(array, buffer, placement, _numpy(leaves[placement.slot]))
    for target, source in bindings.copies:
        array, value = _numpy(leaves[target.slot]), leaves[source.slot]
        array[...] = value if source.view is None else _numpy(value).reshape(array.shape)


def _numpy(array: Any) -> np.ndarray:
    library = library_of(type(array))
    assert library is not None
    return library.to_numpy(array)


def _read(buffer: Buffer, shape: tuple[int, ...], placement: Placement, value: Any) -> np.ndarray:
    if placement.view is None:
        return np.broadcast_to(np.float32(1 if value is None else value), shape)
    array = _numpy(value) if buffer.addressing == "ids" else _numpy(value).view(buffer.dtype.numpy)
    if buffer.addressing == "factor":
        # An unused `.sole_global_scale` may be given several.
        return (
            np.repeat(array.ravel(), shape[0] // max(array.size, 1))
            if shape
            else array.ravel()[:1].sum()
        )
    if placement.layout == "packed":
        is_data = buffer.name.endswith(".data")
        return (
            unpack_data(array, shape) if is_data else unpack_scales(array, shape, placement.block)
        )
    if placement.layout == "tiled":
        array = scale_layouts.untile(_in_use(array, placement), placement.shape, placement.bank)
    # A copy, so that a failing reference leaves the caller's array as it was.
    return np.array(array.reshape(shape)) if buffer.role != "input" else array.reshape(shape)


def _in_use(tiles: np.ndarray, placement: Placement) -> np.ndarray:
    """Without the spare room that scales in the grouped layout may have."""
    return tiles[..., : scale_layouts.tiled_shape(placement.shape, placement.bank)[-1]]


def _write(array: np.ndarray, buffer: Buffer, placement: Placement, target: np.ndarray) -> None:
    if placement.layout == "tiled":
        target = _in_use(target, placement)
        tiled = scale_layouts.tile(array.reshape(placement.shape), placement.bank).reshape(
            target.shape
        )
        if buffer.role == "mutable":
            # The kernel leaves the padding of the caller's own tiles alone.
            live = scale_layouts.tile(np.ones(placement.shape, bool), placement.bank)
            tiled = np.where(live.reshape(target.shape), tiled, target)
        array = tiled
    target.view(array.dtype)[...] = array.reshape(target.shape)
