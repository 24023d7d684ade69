"""Runs a call's arrays through the reference, which takes them as plain rows and columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from mirgen.ir.dims import concrete
from mirgen.ir.graph import Buffer, Program
from mirgen.ir.layouts import FACTOR, IDS, TILED
from mirgen.reference.interpreter import Interpreter, Observer
from mirgen.reference.unpacking import unpack
from mirgen.runtime.arrays import library_of
from mirgen.runtime.placement import Bindings, Placement

# Lets `mirgen check` see, and nudge, what the reference computes.
observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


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
    array = _numpy(value) if buffer.layout is IDS else _numpy(value).view(buffer.dtype.numpy)
    if buffer.layout is FACTOR:
        # An unused `.sole_global_scale` may be given several.
        return (
            np.repeat(array.ravel(), shape[0] // max(array.size, 1))
            if shape
            else array.ravel()[:1].sum()
        )
    if placement.format is not None:
        return unpack(placement.format, buffer.name.rpartition(".")[2], array, shape)
    array = placement.layout.to_linear(array, placement.shape, placement.bank)
    # A copy, so that a failing reference leaves the caller's array as it was.
    return np.array(array.reshape(shape)) if buffer.role != "input" else array.reshape(shape)


def _write(array: np.ndarray, buffer: Buffer, placement: Placement, target: np.ndarray) -> None:
    if placement.layout.is_tiled:
        shape, bank = placement.shape, placement.bank
        target = TILED.in_use(target, shape, bank)
        array = TILED.arrange(array.reshape(shape), bank).reshape(target.shape)
        if buffer.role == "mutable":
            # The kernel leaves the padding of the caller's own tiles alone.
            live = TILED.arrange(np.ones(shape, bool), bank)
            array = np.where(live.reshape(target.shape), array, target)
    elif placement.layout.shared_rows > 1:
        array = placement.layout.arrange(array, placement.bank)
    target.view(array.dtype)[...] = array.reshape(target.shape)
