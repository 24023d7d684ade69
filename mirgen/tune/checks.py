"""What a candidate must pass before it is timed. Each check raises a MirgenError if it fails."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from mirgen.api.launcher import SIZE_QUERY
from mirgen.api.variant import Variant
from mirgen.check.closeness import LAUNCH_TOLERANCE, PIPELINE_TOLERANCE, Closeness
from mirgen.check.comparison import GuardedCall, compare
from mirgen.check.devices import REFERENCE, Device
from mirgen.check.guarded import POISON, Layout
from mirgen.ir.dims import static_size
from mirgen.runtime.quantized import QuantizedTensor
from mirgen.tune.candidates import PlanLauncher
from mirgen.tune.inputs import Inputs

Check: TypeAlias = Callable[[PlanLauncher], object]

_GROUPS = 3
# More than one batch of a product's epilogue, and no whole number of tiles or blocks.
_ROWS = 67
_FEWEST_ROWS = 5
# Up to so many elements, the reference is quick enough to run again for each candidate.
_ELEMENTS_FOR_BOUNDS = 2**16
# One run over so many weights takes it two seconds.
_MAX_WEIGHT_ELEMENTS = 2**27


def against_reference(default: PlanLauncher, device: Device) -> Check | None:
    """None if the reference would take too long."""
    inputs = Inputs(default.own, device, _GROUPS)
    weights = inputs.weight_elements(_ROWS)
    if weights > _MAX_WEIGHT_ELEMENTS:
        return None
    if weights > _ELEMENTS_FOR_BOUNDS:
        return against_result(default, inputs, inputs.arguments(_ROWS), of_reference=True)
    widest = max(static_size(buffer.shape) for buffer in default.own.program.buffers)
    rows = _ROWS if weights else min(_ROWS, max(_FEWEST_ROWS, _ELEMENTS_FOR_BOUNDS // widest | 1))
    arguments = inputs.arguments(rows)
    return lambda launcher: compare(launcher, launcher.own, arguments, device)


def against_result(
    default: PlanLauncher, inputs: Inputs, arguments: Mapping[str, Any], of_reference: bool = False
) -> Check:
    """That of the default schedule or the reference, for the latest `arguments` of `inputs`."""
    variant, device = default.own, inputs.device
    on_device = inputs.on_device(arguments)
    results = default(in_order(variant, on_device))
    out = _blank(results, list(variant.program.results))
    poison = np.full(default(in_order(variant, on_device), None, None, SIZE_QUERY), POISON, "u1")
    mutable = {
        name: Layout("dense").guard(name, arguments[name])
        for name, tensor in variant.declaration.tensors.items()
        if tensor.mutable
    }

    def run(launcher: PlanLauncher, given: Mapping[str, Any], on: Device) -> Any:
        workspace = on.upload(poison) if poison.size else None
        return GuardedCall(launcher, in_order(variant, {**given, **mutable}), out, workspace).run(
            on
        )

    expected = run(default, *((arguments, REFERENCE) if of_reference else (on_device, device)))
    tolerance = PIPELINE_TOLERANCE if variant.plan.kernels[-1].step else LAUNCH_TOLERANCE
    judges = {array: Closeness(array, memory, tolerance) for array, memory in expected.items()}

    def check(launcher: PlanLauncher) -> None:
        for array, memory in run(launcher, on_device, device).items():
            judges[array].check(memory)

    return check


def in_order(variant: Variant, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(arguments.get(name) for name in variant.declaration.signature.parameters)


def _blank(results: Any, keys: list[str]) -> Any:
    """An `out` of poison, since fresh memory may still hold an earlier call's right results."""
    layout = Layout("dense", blank=True)
    if keys == [""]:
        return layout.guard("out", _outline(results))
    named = zip(keys, results or (), strict=True)
    return tuple(layout.guard(f"out.{key}", _outline(one)) for key, one in named) or None


def _outline(value: Any) -> Any:
    """NumPy arrays with the geometry of a result, and no memory behind it."""
    if isinstance(value, QuantizedTensor):
        return value._with_arrays(*map(_outline, value._parts))
    if isinstance(value, float | None):
        return value
    return np.lib.stride_tricks.as_strided(np.zeros(1, value.dtype), value.shape, value.strides)
