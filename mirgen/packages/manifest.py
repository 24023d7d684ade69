"""manifest.json: the files that mirgen wrote into a package, and how to launch its kernels."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.formats import Format
from mirgen.ir.layouts import GROUPED, PACKED
from mirgen.ir.types import DType

FORMAT = 2
MANIFEST = "manifest.json"
# If the manifest lists it: the tuning of the package's operators.
TUNING = "tuning.json"

_WIDTH = 100
_ARRANGEMENT = re.compile(rf"\.({PACKED}|{GROUPED})$")


@attrs.frozen
class Manifest:
    files: list[str]
    # By name: "module" (stock) or "file" (carried) says where it is declared, and "variants" has
    # the "settings", "meaning" and "plan" of each listed variant, in the spec's order. The stock
    # package has "digests" in place of the last two where a variant has products.
    operators: dict[str, dict[str, Any]]
    format: int = FORMAT

    @property
    def contents(self) -> dict[str, Any]:
        return {"files": self.files, "operators": self.operators}

    def text(self) -> str:
        head = {"format": self.format, "checksum": _checksum(self.contents)}
        return _layout(head | self.contents) + "\n"


def stands_for(
    stored: Mapping[str, Any], format: int, declaration: Declaration, settings: Settings
) -> bool:
    """Whether an entry's "settings" are those of the variant that is now listed in its place.

    A weight that has since been packed counts as the same, so that the package is found stale.
    """
    if format == 1:
        return stored.items() <= {name: _in_format_1(one) for name, one in settings.items()}.items()
    words = declaration.identity(settings).words
    return all(
        _ARRANGEMENT.sub("", word) == _ARRANGEMENT.sub("", words.get(name, word))
        for name, word in stored.items()
    )


def _in_format_1(value: object) -> object:
    if isinstance(value, DType | Format):
        return value.name
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    damaged = MirgenError(
        f"{path} is damaged, or is not mirgen's; restore it, or generate into an empty folder"
    )
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise MirgenError(
                f"{path} has format {data['format']}, but this mirgen reads up to {FORMAT}; "
                "upgrade mirgen, or generate into an empty folder"
            )
        manifest = Manifest(data["files"], data["operators"], data["format"])
        for name in manifest.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise MirgenError(
                    f"{path} names {name!r}, which is outside the package; "
                    "restore it, or generate into an empty folder"
                )
        if data["checksum"] != _checksum(manifest.contents):
            raise damaged
    except OSError as error:
        raise MirgenError(
            f"cannot read {path} ({error.strerror}); a generated package needs all of its files"
        ) from None
    except (KeyError, RecursionError, TypeError, ValueError):
        raise damaged from None
    return manifest


def _checksum(contents: dict[str, Any]) -> str:
    """Of the data and not the text, so that line endings and formatters do no harm."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _layout(data: Any, indent: str = "", key: str = "") -> str:
    """JSON that keeps whatever fits on one line."""
    line = f"{indent}{key}{json.dumps(data)}"
    if len(line) < _WIDTH or not isinstance(data, dict | list) or not data:
        return line
    if isinstance(data, dict):
        parts = [_layout(one, indent + "  ", f"{json.dumps(name)}: ") for name, one in data.items()]
    else:
        parts = [_layout(one, indent + "  ") for one in data]
    opening, closing = "{}" if isinstance(data, dict) else "[]"
    return f"{indent}{key}{opening}\n" + ",\n".join(parts) + f"\n{indent}{closing}"
