"""Reads the records that `mirgen.api.record` writes, and finds their variants again."""

import enum
import importlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from mirgen.api.decorators import Operator
from mirgen.api.launcher import Launcher
from mirgen.api.record import STOCK_NAME, VERSION, VERSION_KEY, import_root
from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.files import STOCK_PACKAGE
from mirgen.ir.identity import STOCK_VALUES
from mirgen.ir.locations import Location, blame
from mirgen.packages.loader import Package
from mirgen.packages.spec_files import load_spec

# Where older records look for `mg.Format`.
_MOVED = {"mirgen.language.types": "mirgen.ir.formats"}
_MAIN_GUARD = re.compile(rb"^if +__name__ *== *['\"]__main__['\"]", re.MULTILINE)


def read_record(path: Path) -> tuple[list[Variant], list[str]]:
    """The variants that can be found again, and what is wrong with each other line."""
    lines = _lines(path)
    finder = _Finder(path.absolute().parent)
    variants, problems = [], []
    for number, line in enumerate(lines, 1):
        if not line or line.startswith(("#", "//")):
            continue
        try:
            variants.append(finder.variant(json.loads(line)))
        except MirgenError as error:
            problems.append(f"{path}:{number}: {error}")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            # What a killed writer left does no harm if another has written it whole.
            if not any(other != line and other.startswith(line) for other in lines):
                problems.append(
                    f"{path}:{number}: the line is damaged; delete it, and record again"
                )
    return variants, problems


def _lines(path: Path) -> list[str]:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise MirgenError(f"cannot read {path} ({error.strerror})") from None
    text = contents.decode(json.detect_encoding(contents), errors="replace")
    if not text.strip():
        raise MirgenError(f"{path} is empty; run the program with MIRGEN_RECORD set to it")
    if VERSION_KEY not in text:
        raise MirgenError(
            f"{path} is not a record; name a .py spec, a package, a file that MIRGEN_RECORD "
            "wrote, or a model with --model"
        )
    # Joined files have a byte order mark at the start of each part.
    return [line.strip("\ufeff\x1a \t") for line in text.splitlines()]


class _Finder:
    """Loads each file and package once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._packages: dict[str, Package] = {}
        self._modules: dict[tuple[str, str | None], ModuleType] = {}

    def variant(self, entry: dict[str, Any]) -> Variant:
        if entry[VERSION_KEY] > VERSION:
            raise MirgenError(
                f"the line has version {entry[VERSION_KEY]}, but this mirgen reads up to {VERSION}"
            )
        try:
            if "problem" in entry:
                raise MirgenError(entry["problem"])
            launcher = self._launcher(entry)
            settings = launcher.declaration.complete(self._decode_all(entry["settings"]))
            variant = launcher.variant(settings)
            _ = variant.plan
        except MirgenError as error:
            raise MirgenError(f"{entry['variant']}: {error}") from None
        return variant

    def _launcher(self, entry: dict[str, Any]) -> Launcher:
        if name := entry.get("package"):
            if name not in self._packages:
                folder = STOCK_PACKAGE if name == STOCK_NAME else self._locate(name)
                self._packages[name] = Package(folder)
            return self._packages[name].launcher(entry["operator"])
        operator = self._global(entry["operator"])
        if not isinstance(operator, Operator):
            raise MirgenError(f"{entry['operator']['name']} is no longer an operator")
        return operator._launcher

    def _decode_all(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._decode(value) for name, value in values.items()}

    def _decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._decode, value))
        if not isinstance(value, dict):
            return value
        if "type" in value:
            return STOCK_VALUES[value["type"]]
        if "class" not in value:
            return self._global(value)
        kind = self._global(value["class"])
        try:
            if issubclass(kind, enum.Enum):
                return kind[value["member"]]
            if attrs.has(kind) or hasattr(kind, "__dataclass_fields__"):
                return kind(**self._decode_all(value["fields"]))
        except (KeyError, TypeError, ValueError):
            pass
        raise MirgenError(f"{value['class']['name']} has changed; record again")

    def _global(self, reference: dict[str, str]) -> Any:
        place = module, file = (
            _MOVED.get(reference["module"], reference["module"]),
            reference.get("file"),
        )
        if place not in self._modules:
            path = None if file is None else self._locate(file)
            self._modules[place] = _import(module) if path is None else _load(module, path)
        if not hasattr(self._modules[place], reference["name"]):
            raise MirgenError(f"importing {file or module} does not declare {reference['name']}")
        return getattr(self._modules[place], reference["name"])

    def _locate(self, recorded: str) -> Path:
        found = next(filter(Path.exists, self._places(Path(recorded))), None)
        if found is None:
            raise MirgenError(f"cannot find {recorded}; run `warm` in the folder that now holds it")
        return found.absolute()

    def _places(self, recorded: Path) -> Iterator[Path]:
        """A project moves on its way into an image, so the longest end of the path that exists."""
        yield recorded
        for start in range(1, len(recorded.parts)):
            for root in (Path(), self._folder, *map(Path, sys.path)):
                yield root.joinpath(*recorded.parts[start:])


def _load(module: str, file: Path) -> ModuleType:
    if module == "__main__" and not _MAIN_GUARD.search(file.read_bytes()):
        raise MirgenError(
            f"importing {file} would run the whole script; "
            'put its work under `if __name__ == "__main__":`'
        )
    root = import_root(file, module) if module else None
    if root is None:
        return load_spec(file).module
    # As the run did, so that a class is the same one for every module that imports it.
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    imported = _import(module, file)
    return imported if file.samefile(imported.__file__ or root) else load_spec(file).module


def _import(module: str, file: Path | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001
        raise blame(error, Location(str(file or module), 1)) from None
