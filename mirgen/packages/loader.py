"""What a generated package calls when it is imported."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import attrs

from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant, variant_key
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.graph import Program
from mirgen.packages.evidence import differences
from mirgen.packages.journal import is_half_written
from mirgen.packages.manifest import TUNING, plain_settings, read_manifest
from mirgen.packages.meaning import is_comparable, meaning_of
from mirgen.packages.spec_files import Spec, declaration_of, load_spec
from mirgen.plan.kernels import Plan
from mirgen.plan.storage import from_data


class _TunedLauncher(Launcher):
    tuning: Path

    def variant(self, settings: Settings) -> Variant:
        variant = super().variant(settings)
        variant.packaged_tuning = self.tuning
        return variant


class Package:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        if is_half_written(folder):
            raise MirgenError(f"generating {folder} has not finished; generate the package again")
        manifest = read_manifest(folder)
        self._entries = manifest.operators
        self.tuning = self._folder / TUNING if TUNING in manifest.files else None
        self._specs: dict[str, Spec] = {}

    @property
    def launchers(self) -> list[Launcher]:
        return [self.launcher(name) for name in self._entries]

    def launcher(self, name: str, results: type | None = None) -> Launcher:
        declaration = self._declaration(name)
        stored: dict[Hashable, _StoredVariant] = {}
        entries = self._entries[name]["variants"]
        for settings, entry in zip(declaration.variants, entries, strict=False):
            # A spec may list other variants today, say from an environment variable.
            if entry["settings"].items() <= plain_settings(settings).items():
                stored[variant_key(settings)] = _StoredVariant(self._folder, entry)
        if self.tuning is None:
            return Launcher(declaration, stored, results, self._folder)
        launcher = _TunedLauncher(declaration, stored, results, self._folder)
        launcher.tuning = self.tuning
        return launcher

    def default(self, name: str, parameter: str) -> Any:
        """For a default that has no literal, such as a format of the spec's own."""
        return self._declaration(name).signature.parameters[parameter].default

    def _declaration(self, name: str) -> Declaration:
        operators = self._spec(self._entries[name]).operators if name in self._entries else {}
        if name not in operators:
            raise MirgenError(f"{self._folder} no longer declares {name}; generate it again")
        return declaration_of(operators[name])

    def _spec(self, entry: dict[str, Any]) -> Spec:
        if "module" in entry:
            module = importlib.import_module(entry["module"])
            return Spec(Path(str(module.__file__)), module, None)
        if entry["file"] not in self._specs:
            self._specs[entry["file"]] = load_spec(_existing(self._folder / entry["file"]))
        return self._specs[entry["file"]]


class _StoredVariant:
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._folder, self._entry = folder, entry

    @functools.cached_property
    def plan(self) -> Plan:
        plan: Plan = from_data(self._entry["plan"])
        # Several rules may share a kernel's file.
        text = functools.cache(self._text)
        kernels = [attrs.evolve(one, source=text(one.source)) for one in plan.kernels]
        return attrs.evolve(plan, kernels=tuple(kernels))

    def require_written_for(self, program: Program) -> None:
        if is_comparable(meaning := self._entry.get("meaning")):
            sign = None if meaning == meaning_of(program) else ""
        else:
            sign = next((f" ({one})" for one in differences(program, self.plan)), None)
        if sign is not None:
            raise MirgenError(
                f"{program.label} no longer means what the kernels in {self._folder} were written "
                f"for{sign}, since its spec or something that it imports has changed; "
                "generate the package again"
            )

    def _text(self, name: str) -> str:
        try:
            return _existing(self._folder / name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise MirgenError(f"cannot read {name} ({error}); generate the package again") from None


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise MirgenError(f"{path} is missing; ship the whole package, or generate it again")
    return path


def load_package(init_file: str) -> Package:
    return Package(Path(init_file).parent)
