"""Notes each variant that a run uses in the file that `MIRGEN_RECORD` names.

A record is JSON Lines. Each line stands alone and carries its version, so records can be joined.
`mirgen.packages.records` reads them.
"""

import dataclasses
import enum
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.files import STOCK_PACKAGE, exclusively
from mirgen.ir.formats import Format
from mirgen.ir.identity import STOCK_VALUES
from mirgen.ir.layouts import Layout
from mirgen.ir.types import DType

VERSION_KEY, VERSION = "mirgen_record", 1
STOCK_NAME = "mirgen.ops"


def note_use(variant: Variant, package: Path | None) -> None:
    """`package` is the generated one that the call came through, if any."""
    name = os.environ.get("MIRGEN_RECORD")
    if not name or name == variant.recorded_in:
        return
    try:
        entry = {**_origin(variant, package), "settings": _encode_all(variant.settings)}
    except MirgenError as error:
        # The line stays, so that `warm` cannot report a cache as complete without this variant.
        entry = {"problem": str(error)}
        warnings.warn(f"mirgen cannot record {variant.label}: {error}", RuntimeWarning, 1)
    line = json.dumps({VERSION_KEY: VERSION, "variant": variant.label, **entry})
    try:
        _append_once(Path(name).expanduser(), line.encode())
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise MirgenError(f"cannot write to MIRGEN_RECORD={name} ({reason})") from None
    variant.recorded_in = name


def _append_once(path: Path, line: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A local disk keeps each append whole. NFS does so only under a lock.
    with path.open("ab+") as file, exclusively(file):
        file.seek(0)
        contents = file.read()
        if contents.strip() and not is_record(contents):
            raise MirgenError(f"MIRGEN_RECORD={path} is not a record; name a new file")
        if line not in contents.splitlines():
            # A writer that was killed may have left half a line.
            start = b"\n" if contents and not contents.endswith(b"\n") else b""
            file.write(start + line + b"\n")
            file.flush()


def is_record(contents: bytes) -> bool:
    opening = f'{{"{VERSION_KEY}"'.encode()
    return VERSION_KEY.encode() in contents or opening.startswith(contents.strip())


def _origin(variant: Variant, package: Path | None) -> dict[str, Any]:
    declaration = variant.declaration
    if package is not None:
        is_stock = package.resolve() == STOCK_PACKAGE.resolve()
        return {"package": STOCK_NAME if is_stock else str(package), "operator": declaration.name}

    def is_operator(value: object) -> bool:
        return inspect.getattr_static(value, "__wrapped__", None) is declaration.function

    return {"operator": _global(declaration.function.__globals__, is_operator, declaration.name)}


def _encode_all(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in values.items()}


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is tuple:
        return [_encode(one) for one in value]
    if kind in (DType, Format) and STOCK_VALUES.get(repr(value)) == value:
        return {"type": repr(value)}
    if isinstance(value, Layout):
        return value.name
    if isinstance(value, enum.Enum):
        return {"class": _encode(kind), "member": value.name}
    if attrs.has(kind):
        fields = {one.alias: getattr(value, one.name) for one in attrs.fields(kind) if one.init}
    elif dataclasses.is_dataclass(kind):
        fields = {
            one.name: getattr(value, one.name) for one in dataclasses.fields(kind) if one.init
        }
    else:
        module = sys.modules.get(getattr(value, "__module__", ""))
        namespace = getattr(value, "__globals__", vars(module) if module else {})
        return _global(
            namespace, lambda one: one is value, getattr(value, "__name__", kind.__name__)
        )
    return {"class": _encode(kind), "fields": _encode_all(fields)}


def _global(
    namespace: Mapping[str, Any], matches: Callable[[object], bool], what: str
) -> dict[str, str]:
    """How another process finds the matching global of a module."""
    name = next((name for name, value in list(namespace.items()) if matches(value)), None)
    if name is None:
        raise MirgenError(f"{what} is not a global of its module; declare it at the top level")
    module = str(namespace.get("__name__"))
    if module.partition(".")[0] == "mirgen":
        return {"module": module, "name": name}
    file = Path(namespace.get("__file__") or "")
    if not file.is_file():
        raise MirgenError(f"{what} is not declared in a file; move it into a spec file")
    # Spec files load under names that mean nothing to another process.
    importable = module == "__main__" or import_root(file, module)
    return {"module": module if importable else "", "file": str(file.absolute()), "name": name}


def import_root(file: Path, module: str) -> Path | None:
    """The folder from which `import module` finds `file`."""
    path = file.parent if file.stem == "__init__" else file.with_suffix("")
    names = tuple(module.split("."))
    return path.parents[len(names) - 1] if path.parts[-len(names) :] == names else None
