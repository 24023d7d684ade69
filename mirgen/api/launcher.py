"""The entry of every call: inside a spec, under torch.compile, or on arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs

from mirgen.api.pytorch import is_compiling, run_while_compiling
from mirgen.api.record import note_use
from mirgen.api.selection import roles_of, settings_for
from mirgen.api.variant import Stored, Variant
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.identity import Identity
from mirgen.ir.parameters import Choice
from mirgen.language import builder, tracing
from mirgen.runtime.calls import Calls
from mirgen.runtime.code import MISS
from mirgen.runtime.operands import ForeignArrayError, adopted

# Given as `workspace`, it makes a launcher return the bytes needed, and launch nothing.
SIZE_QUERY: Any = object()


class Launcher:
    """A generated package gives it stored plans, a class for its results, and a tuning file."""

    def __init__(
        self,
        declaration: Declaration,
        stored: Mapping[Identity, Stored] | None = None,
        results: type | None = None,
        package: Path | None = None,
        tuning: Path | None = None,
    ) -> None:
        self.declaration, self.results = declaration, results
        self._stored, self._package, self._tuning = stored or {}, package, tuning
        self._names = tuple(declaration.signature.parameters)
        # Per parameter, whether a graph of torch.compile must hold its value as a constant.
        self.compiled_in = tuple(
            isinstance(declaration.parameters.get(name), Choice) for name in self._names
        )
        self._variants: dict[Identity, Variant] = {}
        # The variants that calls have asked for, in the order of their first calls.
        self.called: dict[Variant, None] = {}
        self._calls = Calls(roles_of(declaration), results)

    def unused_copy(self) -> Launcher:
        """It shares no trace with this one."""
        declaration = attrs.evolve(self.declaration)
        return Launcher(declaration, self._stored, self.results, self._package, self._tuning)

    def html(self) -> str:
        from mirgen.api.display.notebook import operator_html  # Few processes need it.

        return operator_html(self)

    def variant(self, settings: Settings) -> Variant:
        key = self.declaration.identity(settings)
        if key not in self._variants:
            variant = Variant(self.declaration, settings, self._stored.get(key), self._tuning)
            self._variants.setdefault(key, variant)
        return self._variants[key]

    def variant_for(self, arguments: tuple[Any, ...]) -> Variant:
        given = dict(zip(self._names, arguments, strict=True))
        return self.variant(settings_for(self.declaration, given))

    @property
    def listed_variants(self) -> list[Variant]:
        return list(dict.fromkeys(map(self.variant, self.declaration.variants)))

    @contextmanager
    def forcing(self, schedule: str | None) -> Iterator[None]:
        """Products take this schedule meanwhile. It is for checks, and not safe among threads."""
        usual, self._calls = self._calls, Calls(roles_of(self.declaration), self.results, schedule)
        try:
            yield
        finally:
            self._calls = usual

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
            for recognize in self._calls.recent:
                result = recognize(arguments, out, stream, workspace)
                if result is not MISS:
                    return result
            if workspace is SIZE_QUERY:
                known = self._adopted(arguments)
                return self._calls.workspace_bytes(self.variant_for(known), known, out)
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
        try:
            return self._calls.run(self._used_variant, arguments, out, stream, workspace)
        except ForeignArrayError:
            known = self._adopted(arguments)
        if all(one is other for one, other in zip(known, arguments, strict=True)):
            raise MirgenError(
                "a DLPack array of another library can only be a tensor that is not written"
            )
        return self._launch(known, out, stream, workspace)

    def _used_variant(self, arguments: tuple[Any, ...]) -> Variant:
        variant = self.variant_for(arguments)
        _ = variant.signature
        note_use(variant, self._package)
        self.called.setdefault(variant)
        return variant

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
