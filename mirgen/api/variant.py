"""An operator with its static dims and choices bound."""

from __future__ import annotations

import os
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import Protocol

from mirgen.compiler.build import build_plan
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.graph import Program
from mirgen.language.surroundings import watching
from mirgen.language.tracing import trace
from mirgen.plan.kernels import Plan

TUNING_VARIABLE = "MIRGEN_TUNING"


def variant_key(settings: Settings) -> Hashable:
    # With the type and text, so that 1 differs from True, and 0.0 from -0.0.
    return frozenset((name, type(value), value, repr(value)) for name, value in settings.items())


class Stored(Protocol):
    """A variant's kernels in a generated package."""

    @property
    def plan(self) -> Plan: ...

    def require_written_for(self, program: Program) -> None: ...


class Variant:
    def __init__(
        self, declaration: Declaration, settings: Settings, stored: Stored | None = None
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
            program = trace(self.declaration, self.settings)
        if self._stored is not None:
            self._stored.require_written_for(program)
        return program

    @cached_property
    def plan(self) -> Plan:
        """Tuned kernels, or else a generated package's own, or else newly written ones."""
        program = self.program
        if os.environ.get(TUNING_VARIABLE) or self.packaged_tuning:
            from mirgen.compiler.tuning.plans import tuned_plan

            if plan := tuned_plan(self, is_stored=self._stored is not None):
                return plan
        return build_plan(program) if self._stored is None else self._stored.plan
