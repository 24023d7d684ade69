"""The entry of every call: finds the plan for the arguments, and runs it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mirgen.api.pytorch import is_compiling, run_while_compiling
from mirgen.api.record import note_use
from mirgen.api.variant import Stored, Variant, variant_key
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.parameters import Choice, Scalar, Tensor
from mirgen.language import builder, tracing
from mirgen.runtime.call import Call
from mirgen.runtime.execution import KernelRunner
from mirgen.runtime.operands import ForeignArrayError, adopted, flatten
from mirgen.runtime.parameters import picker
from mirgen.runtime.shortcut import MISS, Shortcut, write_shortcut

# A server sees every token count in time, so plans are dropped oldest first.
_MAX_CALLS = 1024
# Enough for the shapes that one step of a model gives to one operator.
_MAX_RECENT = 8

# Given as `workspace`, it makes a launcher return the bytes needed, and launch nothing.
SIZE_QUERY: Any = object()


class _Plans(collections.OrderedDict[Hashable, Call]):
    # The shortcuts of the latest plans, which a call tries before it looks for its own plan.
    recent: tuple[Shortcut, ...] = ()

    def add(self, key: Hashable, call: Call) -> None:
        self[key] = call
        if len(self) > _MAX_CALLS:
            self.popitem(last=False)

    def favor(self, shortcut: Shortcut) -> None:
        self.recent = (shortcut, *self.recent[: _MAX_RECENT - 1])

    def clear(self) -> None:
        super().clear()
        self.recent = ()


class Launcher:
    def __init__(
        self,
        declaration: Declaration,
        stored: Mapping[Hashable, Stored] | None = None,
        results: type | None = None,
        package: Path | None = None,
    ) -> None:
        self.declaration = declaration
        self._names = tuple(declaration.signature.parameters)
        # Choices and dims shape the plan by their values; tensors and scalars take slots.
        self._takes_slots = takes_slots = [
            isinstance(declaration.parameters.get(name), Tensor | Scalar) for name in self._names
        ]
        self._operands = picker([place for place, takes in enumerate(takes_slots) if takes])
        self._choices = picker([place for place, takes in enumerate(takes_slots) if not takes])
        # Per parameter, whether a graph of torch.compile must hold its value as a constant.
        self.compiled_in = tuple(
            isinstance(declaration.parameters.get(name), Choice) for name in self._names
        )
        self._stored = stored or {}
        self._package = package
        self.results = results
        self._variants: dict[Hashable, Variant] = {}
        self._calls = _Plans()

    def variant(self, settings: Settings) -> Variant:
        key = variant_key(settings)
        if key not in self._variants:
            self._variants.setdefault(
                key, Variant(self.declaration, settings, self._stored.get(key))
            )
        return self._variants[key]

    @property
    def listed_variants(self) -> list[Variant]:
        return list(dict.fromkeys(map(self.variant, self.declaration.variants)))

    @contextmanager
    def forcing(self, schedule: str | None) -> Iterator[None]:
        """Products take this schedule meanwhile. It is for checks, and not safe among threads."""
        # A planned call holds on to its kernels.
        planned, self._calls = self._calls, _Plans()
        before, KernelRunner.forced_schedule = KernelRunner.forced_schedule, schedule
        try:
            yield
        finally:
            self._calls, KernelRunner.forced_schedule = planned, before

    def __call__(
        self, arguments: tuple[Any, ...], out: Any = None, stream: Any = None, workspace: Any = None
    ) -> Any:
        """`arguments` has a value for each parameter of the declaration's signature, in order."""
        if is_compiling():
            from mirgen.api.pytorch.tracing import call_in_graph

            return call_in_graph(self, arguments, out, stream, workspace)
        if builder.active.get() is not None:
            return self._call_in_trace(arguments, (out, stream, workspace))
        try:
            for shortcut in self._calls.recent:
                result = shortcut(arguments, out, stream, workspace)
                if result is not MISS:
                    return result
            if workspace is SIZE_QUERY:
                return self._plan(self._adopted(arguments), out, None).workspace.size
            return self._launch(arguments, out, stream, workspace)
        except MirgenError as error:
            raise self._named(error) from None

    @run_while_compiling
    def torch_operator(self, form: Any, samples: Any, has_stream: bool) -> tuple[str, Any]:
        """A method, since Dynamo passes no object but `self` to a function that it runs."""
        from mirgen.api.pytorch.operators import operator_for

        try:
            operator = operator_for(self, form, samples, has_stream)
            return operator.name, operator.sources
        except MirgenError as error:
            raise self._named(error) from None

    def _named(self, error: MirgenError) -> MirgenError:
        name = self.declaration.name
        return MirgenError(str(error) if str(error).startswith(f"{name}(") else f"{name}: {error}")

    def _launch(self, arguments: tuple[Any, ...], out: Any, stream: Any, workspace: Any) -> Any:
        choices = self._choices(arguments)
        # With their types, since True equals 1.
        key = [*choices, *map(type, choices)] if choices else []
        numbers: list[Any] = []
        leaves: list[Any] = []
        try:
            flatten(self._operands(arguments), key, numbers, leaves, False)
            if isinstance(out, tuple):
                key.append(len(out))
                flatten(out, key, numbers, leaves, True)
            elif out is not None:
                flatten((out,), key, numbers, leaves, True)
            if workspace is not None:
                key.append("workspace")
                flatten((workspace,), key, numbers, leaves, False)
            call = self._calls.get(tuple(key))
        except ForeignArrayError:
            known = self._adopted(arguments)
            if all(one is other for one, other in zip(known, arguments, strict=True)):
                raise MirgenError(
                    "a DLPack array of another library can only be a tensor that is not written"
                ) from None
            return self._launch(known, out, stream, workspace)
        except (MirgenError, TypeError):
            # Planning meets the same fault, and knows the operand's name.
            self._plan(arguments, out, workspace)
            raise
        if call is None:
            call = self._plan(arguments, out, workspace)
            note_use(call.variant, self._package)
            self._calls.add(tuple(key), call)
        elif (result := self._repeat(call, arguments, out, stream, workspace)) is not MISS:
            return result
        call.run(numbers, leaves, stream)
        return call.assemble(leaves, out)

    def _repeat(
        self, call: Call, arguments: tuple[Any, ...], out: Any, stream: Any, workspace: Any
    ) -> Any:
        """Runs a plan through its shortcut, which is written when the plan is first used again."""
        shortcut = call.shortcut
        result = MISS if shortcut is None else shortcut(arguments, out, stream, workspace)
        # A shortcut may be stricter than its plan: about PyTorch's inference mode, for one.
        if result is MISS and call.lender is None and (runner := call.runner):
            shortcut = call.shortcut = write_shortcut(
                call, runner, self._takes_slots, arguments, out, workspace
            )
            result = shortcut(arguments, out, stream, workspace)
        if shortcut is not None and result is not MISS and shortcut not in self._calls.recent:
            self._calls.favor(shortcut)
        return result

    def _plan(self, arguments: tuple[Any, ...], out: Any, workspace: Any) -> Call:
        given = dict(zip(self._names, arguments, strict=True))
        return Call(self.declaration, self.variant, given, out, workspace, self.results)

    def _adopted(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors = self.declaration.tensors
        return tuple(
            adopted(name, value) if name in tensors and not tensors[name].mutable else value
            for name, value in zip(self._names, arguments, strict=True)
        )

    def _call_in_trace(self, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        if any(option is not None for option in options):
            raise MirgenError(
                f"inside a spec, {self.declaration.name} takes no out, stream or workspace"
            )
        return tracing.call(self.declaration, dict(zip(self._names, arguments, strict=True)))


def workspace_bytes(launcher: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """The size of the `workspace=` that `launcher(*args, **kwargs)` needs. Nothing is launched."""
    return int(launcher(*args, **kwargs, workspace=SIZE_QUERY))
