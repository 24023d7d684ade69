"""manifest.json: the files that mirgen wrote into a package, and how to launch its kernels."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.declaration import Settings
from mirgen.ir.types import DType, Format

FORMAT = 1
MANIFEST = "manifest.json"
# If the manifest lists it: the tuning of the package's operators.
TUNING = "tuning.json"

_WIDTH = 100


@attrs.frozen
class Manifest:
    files: list[str]
    # By name: "module" (stock) or "file" (carried) says where it is declared, and "variants" has
    # the "settings", "meaning" and "plan" of each listed variant, in the spec's order.
    operators: dict[str, dict[str, Any]]

    def text(self) -> str:
        contents = attrs.asdict(self, recurse=False)
        return _layout({"format": FORMAT, "checksum": _checksum(contents), **contents}) + "\n"


def plain_settings(settings: Settings) -> dict[str, Any]:
    """As JSON data. Any other object than a type or format is known only by its class."""

    def plain(value: object) -> object:
        if isinstance(value, DType | Format):
            return value.name
        return value if isinstance(value, int | float | str | None) else type(value).__name__

    return {name: plain(value) for name, value in settings.items()}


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
        manifest = Manifest(data["files"], data["operators"])
        for name in manifest.files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise MirgenError(
                    f"{path} names {name!r}, which is outside the package; "
                    "restore it, or generate into an empty folder"
                )
        if data["checksum"] != _checksum(attrs.asdict(manifest, recurse=False)):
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
