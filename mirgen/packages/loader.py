"""What a generated package calls when it is imported."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mirgen.api.launcher import Launcher
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration
from mirgen.packages.journal import is_half_written
from mirgen.packages.manifest import TUNING, read_manifest, stands_for
from mirgen.packages.spec_files import Spec, declaration_of, load_spec
from mirgen.packages.stored import StoredVariant, existing


class Package:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        if is_half_written(folder):
            raise MirgenError(f"generating {folder} has not finished; generate the package again")
        manifest = read_manifest(folder)
        self._entries, self._format = manifest.operators, manifest.format
        self.tuning = self._folder / TUNING if TUNING in manifest.files else None
        self._specs: dict[str, Spec] = {}

    @property
    def launchers(self) -> list[Launcher]:
        return [self.launcher(name) for name in self._entries]

    def launcher(
        self, name: str, results: type | None = None, function: Callable[..., Any] | None = None
    ) -> Launcher:
        """`function` is the package's own for it, which a notebook then shows as the operator."""
        declaration = self._declaration(name)
        stored = {
            declaration.identity(settings): StoredVariant(self._folder, entry)
            for settings, entry in zip(
                declaration.variants, self._entries[name]["variants"], strict=False
            )
            # A spec may list other variants today, say from an environment variable.
            if stands_for(entry["settings"], self._format, declaration, settings)
            and "plan" in entry
        }
        launcher = Launcher(declaration, stored, results, self._folder, self.tuning)
        if function is not None:
            vars(function)["_repr_html_"] = launcher.html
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
            self._specs[entry["file"]] = load_spec(existing(self._folder / entry["file"]))
        return self._specs[entry["file"]]


def load_package(init_file: str) -> Package:
    return Package(Path(init_file).parent)
