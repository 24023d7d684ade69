"""Imports a spec and its neighbours under a private name, so that no two specs share a module."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import io
import itertools
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

PREFIX = "_mirgen_spec_"

_NEVER_SHADOWED = sys.stdlib_module_names | {"mirgen", "numpy"}
_numbers = itertools.count(1)


def module_path(folder: Path, name: str) -> Path | None:
    """The file that `import name` finds in `folder`, or a folder for a package without one."""
    for path in (folder / name / "__init__.py", folder / f"{name}.py"):
        if path.is_file():
            return path
    return folder / name if (folder / name).is_dir() else None


def is_neighbour(folder: Path, name: str) -> bool:
    path = None if name in _NEVER_SHADOWED else module_path(folder, name)
    if path is None or path.is_file():
        return path is not None
    # As in Python, a folder without an __init__.py gives way to an installed package.
    installed = importlib.util.find_spec(name)
    return any(path.rglob("*.py")) and (installed is None or installed.origin is None)


class Namespace(MetaPathFinder, Loader):
    """A new package over a spec's folder. It runs source text, and never reads or writes a .pyc."""

    def __init__(self, spec_file: Path) -> None:
        self.name = f"{PREFIX}{next(_numbers)}"
        self._spec_file = spec_file
        self._spec_module = f"{self.name}.{spec_file.stem.replace('.', '_')}"
        self.modules: list[ModuleType] = []

    def import_spec(self) -> ModuleType:
        # It stays installed, since a body may import a neighbour when it is first traced.
        sys.meta_path.insert(0, self)
        return importlib.import_module(self._spec_module)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == self.name:
            found: Path | None = self._spec_file.parent
        elif fullname == self._spec_module:
            found = self._spec_file
        elif path and fullname.startswith(f"{self.name}."):
            found = module_path(Path(path[0]), fullname.rpartition(".")[2])
        else:
            return None
        if found is None:
            return None
        spec = ModuleSpec(fullname, self, origin=str(found))
        spec.has_location = found.is_file()
        if not spec.has_location:
            spec.submodule_search_locations = [str(found)]
        elif found.name == "__init__.py":
            spec.submodule_search_locations = [str(found.parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file = getattr(module, "__file__", None)
        if file is None:
            return
        source = Path(file).read_bytes()
        code = compile(source, file, "exec", dont_inherit=True)
        # Generated CUDA quotes these lines, so they must be the ones that ran.
        lines = io.StringIO(importlib.util.decode_source(source)).readlines()
        linecache.cache[file] = (len(source), None, lines, file)
        self.modules.append(module)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(code, vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        first = name.partition(".")[0]
        if level == 0 and is_neighbour(self._spec_file.parent, first):
            globals, level = {"__package__": self.name}, 1
        return builtins.__import__(name, globals, locals, fromlist, level)
