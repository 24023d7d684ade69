"""A planned call written out as one function with no loops, for the calls that repeat it.

It only recognizes the arguments and takes the common case. An address that looks wrong, or a
context that is not current, goes to the same methods that the general path uses.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from mirgen.compiler.cuda.rendering import render
from mirgen.errors import MirgenError
from mirgen.runtime.arrays import library_of, stream_on
from mirgen.runtime.call import Call
from mirgen.runtime.execution import KernelRunner, Step
from mirgen.runtime.matching import matchers
from mirgen.runtime.operands import plain_number
from mirgen.runtime.quantized import QuantizedTensor
from mirgen.runtime.views import CPU
from mirgen.runtime.workspace import aligned

# Takes a launcher's arguments, out, stream and workspace.
Shortcut: TypeAlias = Callable[[tuple[Any, ...], Any, Any, Any], Any]

# What a shortcut returns, having done nothing, for arguments that are not those of its plan.
MISS: Any = object()


class _StepOutline(NamedTuple):
    clears: tuple[int, ...]
    maps: tuple[int, ...] = ()
    stores: tuple[tuple[str, int, int], ...] = ()
    launches: bool = False


class _Recognizer:
    """Collects what tells these arguments from others, taking slots in the order of `flatten`."""

    def __init__(self) -> None:
        # A variable, the expression that it takes, and which test it must pass.
        self.guards: list[tuple[str, str, str]] = []
        # Per slot, the expression for its address or number.
        self.numbers: list[str] = []
        self.names: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}

    def constant(self, name: str, source: str, value: Any) -> None:
        self._guard(name, source, "none" if value is None else "constant", value)
        self.names[f"same_{name}"] = value

    def operand(self, source: str, value: Any, is_out: bool = False) -> None:
        name = f"v{len(self.numbers)}"
        if library := library_of(type(value)):
            self._guard(name, source, "array", value)
            self.arrays[name] = value
            self.numbers.append(f"{name}.{library.address_attribute}")
        elif isinstance(value, QuantizedTensor):
            name = f"quantized{len(self.numbers)}"
            self._guard(name, source, "quantized", value)
            self.names[f"same_{name}"] = value._traits
            for part in ("_data", "_scales", "_scale_target" if is_out else "_global_scale"):
                self.operand(f"{name}.{part}", getattr(value, part))
        elif isinstance(value, str | None):
            self.constant(name, source, value)
            self.numbers.append("0")
        else:
            self._guard(name, source, "number", value)
            is_plain = type(value) in (int, float)
            self.numbers.append(name if is_plain else f"plain_number({name})")

    def options(self, out: Any, workspace: Any) -> None:
        if isinstance(out, tuple):
            self._guard("outs", "out", "tuple", out)
            for place, one in enumerate(out):
                self.operand(f"outs[{place}]", one, is_out=True)
        elif out is None:
            self.constant("unused", "out", None)
        else:
            self.operand("out", out, is_out=True)
        if workspace is None:
            self.constant("unused", "workspace", None)
        else:
            self.operand("workspace", workspace)

    def match_arrays(self) -> tuple[tuple[str, ...], ...]:
        """The variables that each test of arrays takes."""
        tests = matchers(self.arrays)
        self.names |= {f"matches{place}": test for place, test in enumerate(tests.values())}
        return tuple(tests)

    def _guard(self, name: str, source: str, role: str, value: Any) -> None:
        self.guards.append((name, source, role))
        self.names[f"type_{name}"] = type(value)


def write_shortcut(
    call: Call,
    runner: KernelRunner,
    takes_slots: Sequence[bool],
    arguments: tuple[Any, ...],
    out: Any,
    workspace: Any,
) -> Shortcut:
    """The shortcut for arguments like these, for which `call` was planned. It holds no array."""
    seen = _Recognizer()
    for place, (value, takes) in enumerate(zip(arguments, takes_slots, strict=True)):
        if takes:
            seen.operand(f"arguments[{place}]", value)
        else:
            seen.constant(f"choice{place}", f"arguments[{place}]", value)
    seen.options(out, workspace)
    groups = seen.match_arrays()
    names = seen.names | _globals(call, runner)
    steps = tuple(_outline(step, index, names) for index, step in enumerate(runner.steps))
    code = _compiled(
        guards=tuple(seen.guards),
        groups=groups,
        given=tuple(seen.numbers),
        results=len(call.keys),
        emulated=call.device == CPU,
        element_masks=tuple(one[:2] for one in call.checks.element_masks),
        ranges=tuple(one.slot for one in call.checks.ranges),
        pairs=tuple(one[:2] for one in call.checks.overlaps.pairs),
        allocations=len(call.allocators),
        allocates_scratch=workspace is None and call.workspace.size > 0,
        address=call.library.address_attribute,
        temporaries=len(call.workspace.offsets),
        vector_masks=tuple(sorted({mask for step in runner.steps for mask in step.masks})),
        steps=steps,
        copies=bool(call.bindings.copies),
        floors=tuple(
            (slot, own.suspect_below) for slot, own in call.arrays.items() if own.suspect_below
        ),
        counted=tuple(map(tuple, call.counted.values())),
    )
    # A copy of the code, in which the interpreter caches the places of one set of globals.
    return FunctionType(code.replace(), names)


def _globals(call: Call, runner: KernelRunner) -> dict[str, Any]:
    numbered: Mapping[str, Sequence[Any]] = {
        "least": [one.low for one in call.checks.ranges],
        "most": [one.high for one in call.checks.ranges],
        "before": [one.low for one in call.checks.overlaps.pairs],
        "after": [one.high for one in call.checks.overlaps.pairs],
        "allocate": call.allocators,
        "note_writes": list(call.counted),
        "offset": call.workspace.offsets,
    }
    return {
        **{f"{name}{i}": one for name, values in numbered.items() for i, one in enumerate(values)},
        "__builtins__": __builtins__,
        "MISS": MISS,
        "aligned": aligned,
        "allocate_scratch": call.workspace.allocate,
        "allocating": call.library.allocating,
        "assemble": call.assemble,
        "check": call.checks.run,
        "checked": None,
        "current_stream": call.library.current_stream,
        "device": runner.device,
        "hold_data": _hold_data,
        "is_current": runner.device.context_test(),
        "lock": runner.lock,
        "options": runner.device.options,
        "ordinal": call.device,
        "plain_number": plain_number,
        "runner": runner,
        "stream_on": stream_on,
    }


def _hold_data(*arrays: Any) -> bool:
    try:
        for array in arrays:
            if library := library_of(type(array)):
                library.address(array)
    except MirgenError:
        return False
    return True


def _outline(step: Step, index: int, names: dict[str, Any]) -> _StepOutline:
    """What the text needs to know of a step. The rest goes into `names`."""
    names |= {f"cleared{index}_{i}": size for i, (_, size) in enumerate(step.clears)}
    clears = tuple(slot for slot, _ in step.clears)
    if step.launch is None:
        return _StepOutline(clears)
    parameters = step.launch.parameters
    names[f"launch{index}"] = step.launch.run
    names |= {f"map{index}_{i}": store for i, (_, store) in enumerate(parameters.maps)}
    names |= {f"buffer{index}_{code}": view for code, view in parameters.views.items()}
    maps = tuple(slot for slot, _ in parameters.maps)
    return _StepOutline(clears, maps, tuple(parameters.stores), launches=True)


@lru_cache(maxsize=1024)
def _compiled(**outline: Any) -> CodeType:
    module = compile(render("shortcut.py.j2", **outline), "<mirgen shortcut>", "exec")
    return next(one for one in module.co_consts if isinstance(one, CodeType))
