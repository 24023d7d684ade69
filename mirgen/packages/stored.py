"""A listed variant as a package holds it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import attrs

from mirgen.compiler.signature import signature_of
from mirgen.errors import MirgenError
from mirgen.ir.graph import Program
from mirgen.packages.meaning import is_comparable, meaning_of
from mirgen.plan.kernels import Plan
from mirgen.plan.storage import plan_from_data


class StoredVariant:
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._folder, self._entry = folder, entry

    @property
    def decodes_rows(self) -> bool:
        """Kernels without a digest round a quantized x to bf16, and their reference must too."""
        return "meaning" not in self._entry

    def plan(self, program: Program) -> Plan:
        # The spec says what a call must meet, even if a bound has changed since.
        plan = plan_from_data(self._entry["plan"], signature_of(program))
        # Several rules may share a kernel's file.
        text = functools.cache(self._text)
        kernels = [attrs.evolve(one, source=text(one.source)) for one in plan.kernels]
        return attrs.evolve(plan, kernels=tuple(kernels))

    def require_written_for(self, program: Program) -> None:
        if is_comparable(meaning := self._entry.get("meaning")):
            sign = None if meaning == meaning_of(program) else ""
        else:
            from mirgen.packages.evidence import differences  # Only older packages need it.

            sign = next((f" ({one})" for one in differences(program, self.plan(program))), None)
        if sign is not None:
            raise MirgenError(
                f"{program.label} no longer means what the kernels in {self._folder} were written "
                f"for{sign}, since its spec or something that it imports has changed; "
                "generate the package again"
            )

    def _text(self, name: str) -> str:
        try:
            return existing(self._folder / name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise MirgenError(f"cannot read {name} ({error}); generate the package again") from None


def existing(path: Path) -> Path:
    if not path.is_file():
        raise MirgenError(f"{path} is missing; ship the whole package, or generate it again")
    return path
