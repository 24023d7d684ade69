"""Runs one call on a device and in the reference, and compares all the memory that it was given."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mirgen.api import reference as cpu
from mirgen.api.launcher import SIZE_QUERY, Launcher
from mirgen.api.variant import Variant
from mirgen.check.devices import REFERENCE, Device
from mirgen.check.envelope import Envelope
from mirgen.check.guarded import Arrangement, Guarded, Layout, arrays_in, realize
from mirgen.check.nudges import nudges
from mirgen.errors import MirgenError
from mirgen.ir.declaration import is_present
from mirgen.ir.dims import Extent
from mirgen.ir.types import ID_TYPES
from mirgen.reference.interpreter import Observer

# Two nudged runs usually explain a correct kernel. More follow for as long as they help.
_MAX_NUDGES = 258
_PATIENCE = 50

Memories = dict[Guarded, np.ndarray]


class MismatchError(MirgenError):
    """A kernel did something that the reference does not."""


class RefusedError(MirgenError):
    """The reference does not take these arguments."""


@attrs.frozen
class GuardedCall:
    launcher: Launcher
    arguments: tuple[Any, ...]
    out: Any
    workspace: Any

    def run(self, device: Device, observer: Observer | None = None) -> Memories:
        given = (self.arguments, self.out, self.workspace)
        memories = {one: device.upload(one.memory) for one in arrays_in(given)}
        views = {one: one.view(memory, device) for one, memory in memories.items()}
        arguments, out, workspace = realize(given, views)
        token = cpu.observer.set(observer)
        try:
            with device.selected():
                self.launcher(arguments, out, None, workspace)
        finally:
            cpu.observer.reset(token)
        return {one: device.download(memory) for one, memory in memories.items()}


def compare(
    launcher: Launcher,
    variant: Variant,
    arguments: Mapping[str, Any],
    device: Device,
    arrangement: Arrangement = "dense",
) -> float:
    """Raises a MismatchError unless the device and the reference agree on these NumPy arguments.

    Returns the seconds that the reference computed for.
    """
    call = _arrange(launcher, variant, arguments, arrangement)
    started = time.thread_time()
    expected = call.run(REFERENCE)
    seconds = time.thread_time() - started
    actual = call.run(device)
    for one, memory in actual.items():
        refuse_stray_writes(one, memory)
    mutable = {name for name, tensor in variant.declaration.tensors.items() if tensor.mutable}
    written = [*arrays_in(call.out)]
    for one in arrays_in(call.arguments):
        if one.name.partition(".")[0] in mutable:
            written.append(one)
        elif not np.array_equal(actual[one], one.memory):
            raise MismatchError(f"changed its input {one.name}")
    _compare_results(call, written, expected, actual)
    return seconds


def refuse_stray_writes(array: Guarded, memory: np.ndarray) -> None:
    if (offset := array.first_stray_write(memory)) is not None:
        raise MismatchError(f"wrote outside {array.name}, {offset} bytes from its start")


def _arrange(
    launcher: Launcher, variant: Variant, arguments: Mapping[str, Any], arrangement: Arrangement
) -> GuardedCall:
    declaration, settings = variant.declaration, variant.settings
    spaced = {
        name
        for name, tensor in declaration.tensors.items()
        if is_present(settings[name]) and settings[name] in ID_TYPES
        if any(isinstance(size, Extent) and not size.dims[0].static for size in tensor.dims[-1:])
    }
    guarded = tuple(
        Layout(arrangement, elements_apart=name in spaced).guard(name, arguments.get(name))
        for name in declaration.signature.parameters
    )
    # A first run on copies gives the shapes of the results.
    views = {one: one.view(one.memory.copy()) for one in arrays_in(guarded)}
    with REFERENCE.selected():
        try:
            results = launcher(realize(guarded, views))
        except MirgenError as error:
            raise RefusedError(str(error)) from None
        scratch = launcher(realize(guarded, views), None, None, SIZE_QUERY)
    contiguous = {name for kernel in variant.plan.kernels for name in kernel.contiguous}
    keys = tuple(variant.program.results)
    names = [f"out.{key}".rstrip(".") for key in keys]
    outs = tuple(
        Layout(arrangement, rows_apart=name not in contiguous, blank=True).guard(name, result)
        for name, result in zip(names, [results] if keys == ("",) else results or (), strict=True)
    )
    workspace = Layout(arrangement, blank=True).guard("workspace", np.empty(scratch, np.uint8))
    out = outs[0] if keys == ("",) else outs or None
    return GuardedCall(launcher, guarded, out, workspace if scratch else None)


def _compare_results(
    call: GuardedCall, written: list[Guarded], expected: Memories, actual: Memories
) -> None:
    envelopes = {one: Envelope(one.elements(expected[one]), one.dtype) for one in written}

    def count_unexplained() -> dict[Guarded, int]:
        counts = {one: envelopes[one].outside(one.elements(actual[one])).sum() for one in written}
        return {one: count for one, count in counts.items() if count}

    unexplained, useless_runs = count_unexplained(), 0
    for nudge in itertools.islice(nudges(), _MAX_NUDGES):
        if not unexplained or useless_runs == _PATIENCE:
            break
        nudged = call.run(REFERENCE, nudge)
        if not nudge.used:
            break
        for one in unexplained:
            envelopes[one].widen(one.elements(nudged[one]))
        before, unexplained = unexplained, count_unexplained()
        useless_runs = useless_runs + 1 if unexplained == before else 0
    for one in unexplained:
        got, wanted = one.elements(actual[one]), one.elements(expected[one])
        wrong = envelopes[one].outside(got)
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        is_poison = got[first].tobytes() == one.elements(one.memory)[first].tobytes()
        raise MismatchError(
            f"{one.name}[{', '.join(map(str, first))}] is {_show(got[first])}"
            f"{' (as before the call)' * is_poison}, but the reference gives "
            f"{_show(wanted[first])}; {wrong.sum()} of {wrong.size} elements differ"
        )


def _show(element: Any) -> str:
    return str(element if isinstance(element, np.integer) else np.float32(element))
