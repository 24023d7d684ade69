"""An operator with its static dims and choices bound."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from mirgen.api.reference import run_reference
from mirgen.compiler.build import build_plan
from mirgen.compiler.signature import signature_of
from mirgen.compiler.tuning import TUNING_VARIABLE
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.graph import Program
from mirgen.language.surroundings import watching
from mirgen.language.tracing import trace
from mirgen.plan.kernels import Plan
from mirgen.plan.signature import Signature
from mirgen.runtime.placement import Bindings


class Stored(Protocol):
    """A variant's kernels in a generated package."""

    @property
    def decodes_rows(self) -> bool: ...

    def require_written_for(self, program: Program) -> None: ...

    def plan(self, program: Program) -> Plan: ...


class Variant:
    """`tuning` is the tuning file of its package, which a stored plan follows already."""

    def __init__(
        self,
        declaration: Declaration,
        settings: Settings,
        stored: Stored | None = None,
        tuning: Path | None = None,
    ) -> None:
        self.declaration, self.settings = declaration, settings
        self.identity = declaration.identity(settings)
        self.label = self.identity.label
        # The MIRGEN_RECORD that it was last noted in.
        self.recorded_in = ""
        self._stored, self._tuning = stored, tuning

    @cached_property
    def program(self) -> Program:
        decodes_rows = self._stored is not None and self._stored.decodes_rows
        with watching(self.declaration, self.settings):
            program = trace(self.declaration, self.settings, decodes_rows)
        if self._stored is not None:
            self._stored.require_written_for(program)
        return program

    @cached_property
    def signature(self) -> Signature:
        """That of the plan, without the time that its kernels take to write."""
        return signature_of(self.program)

    @cached_property
    def plan(self) -> Plan:
        """Tuned kernels, or else a generated package's own, or else newly written ones."""
        program = self.program
        if os.environ.get(TUNING_VARIABLE) or self._tuning:
            from mirgen.compiler.tuning.plans import tuned_plan  # Few processes need it.

            if plan := tuned_plan(program, self._tuning, is_stored=self._stored is not None):
                return plan
        return build_plan(program) if self._stored is None else self._stored.plan(program)

    def interpret(self, bindings: Bindings, numbers: Sequence[Any], leaves: Sequence[Any]) -> None:
        run_reference(self.program, bindings, numbers, leaves)
