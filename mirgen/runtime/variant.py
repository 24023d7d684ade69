"""An operator with its static dims and choices bound."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property

from mirgen.codegen.build import build_plan
from mirgen.codegen.plan import Plan
from mirgen.language.declaration import Declaration, Settings
from mirgen.language.graph import Program
from mirgen.language.tracing import trace


def variant_key(settings: Settings) -> Hashable:
    # With the type and text, so that 1 differs from True, and 0.0 from -0.0.
    return frozenset((name, type(value), value, repr(value)) for name, value in settings.items())


class Variant:
    def __init__(
        self, declaration: Declaration, settings: Settings, stored: Callable[[], Plan] | None = None
    ) -> None:
        self.declaration = declaration
        self.settings = settings
        self.label = declaration.label(settings)
        # The MIRGEN_RECORD that it was last noted in.
        self.recorded_in = ""
        self._stored = stored

    @cached_property
    def program(self) -> Program:
        return trace(self.declaration, self.settings)

    @cached_property
    def plan(self) -> Plan:
        """A generated package's own kernels where it has them, and else newly written ones."""
        return build_plan(self.program) if self._stored is None else self._stored()
