"""An operator with its static dims and choices bound."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path

from mirgen.codegen.build import build_plan
from mirgen.codegen.plan import Plan
from mirgen.language.declaration import Declaration, Settings
from mirgen.language.graph import Program
from mirgen.language.surroundings import watching
from mirgen.language.tracing import trace

TUNING_VARIABLE = "MIRGEN_TUNING"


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
        # The tuning file of its package, which a stored plan follows already.
        self.packaged_tuning: Path | None = None
        self._stored = stored

    @cached_property
    def program(self) -> Program:
        with watching(self.declaration, self.settings):
            return trace(self.declaration, self.settings)

    @cached_property
    def plan(self) -> Plan:
        """Tuned kernels, or else a generated package's own, or else newly written ones."""
        if os.environ.get(TUNING_VARIABLE) or self.packaged_tuning:
            from mirgen.tuning.plans import tuned_plan

            if plan := tuned_plan(self, is_stored=self._stored is not None):
                return plan
        return build_plan(self.program) if self._stored is None else self._stored()
