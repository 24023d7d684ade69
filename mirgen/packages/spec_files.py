"""Loads spec files, and finds the operators that they export."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import attrs

from mirgen.api.decorators import Operator
from mirgen.errors import MirgenError
from mirgen.files import STOCK_SPECS
from mirgen.ir.declaration import Declaration
from mirgen.ir.locations import Location, SpecError, blame
from mirgen.packages.namespaces import Namespace

_STOCK_FOLDER = STOCK_SPECS.resolve()


@attrs.frozen
class Spec:
    path: Path
    module: ModuleType
    # None for a stock spec, which is an ordinary module.
    namespace: Namespace | None

    @property
    def operators(self) -> dict[str, Operator]:
        """The exported ones, by name."""
        found: dict[str, Operator] = {}
        for name, value in vars(self.module).items():
            if isinstance(value, Operator) and self._exports(name, value):
                declaration = declaration_of(value)
                if found.setdefault(declaration.name, value) is not value:
                    raise declaration.location.error(
                        f"two operators are named {declaration.name}; rename one's function"
                    )
        return found

    def _exports(self, name: str, operator: Operator) -> bool:
        # One that another module's function has built for this spec is the spec's own.
        home = sys.modules.get(operator.__module__, self.module)
        imported = home is not self.module and any(one is operator for one in vars(home).values())
        return not (imported or name[0] == "_" or declaration_of(operator).name[0] == "_")


def declaration_of(operator: Operator) -> Declaration:
    return operator._launcher.declaration


def load_specs(paths: Sequence[Path]) -> list[Spec]:
    """Each file once, or the stock specs if there is none."""
    unique = {path.resolve(): path for path in paths}
    return [load_spec(path) for path in unique.values()] or stock_specs()


def stock_specs() -> list[Spec]:
    return [load_spec(path) for path in sorted(_STOCK_FOLDER.glob("[!_]*.py"))]


def load_spec(path: Path) -> Spec:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise MirgenError(f"{path} {problem}; name a Python file that declares operators")
    path = path.resolve()
    namespace = None if path.parent == _STOCK_FOLDER else Namespace(path)
    try:
        if namespace is None:
            return Spec(path, importlib.import_module(f"mirgen.specs.{path.stem}"), None)
        return Spec(path, namespace.import_spec(), namespace)
    except (Exception, SystemExit) as error:  # noqa: BLE001
        raise _restated(error, path, namespace) from None


def _restated(error: BaseException, path: Path, namespace: Namespace | None) -> SpecError:
    """At the last line that it passed in the spec or a neighbour."""
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return Location(error.filename, error.lineno or 1).error(f"SyntaxError: {error.msg}")
    if namespace is None:
        return blame(error, Location(str(path), 1))
    own = {module.__file__ for module in namespace.modules}
    passed = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    file = next((file for file in reversed(passed) if file in own), str(path))
    return SpecError(str(blame(error, Location(file, 1))).replace(f"{namespace.name}.", ""))
