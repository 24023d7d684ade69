"""Tells the files that mirgen wrote in its cache folder from all others, by their names."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

import attrs

from mirgen.backends.cache.entry import decode_entry, is_other_format
from mirgen.backends.emulator.cache import is_intact

State: TypeAlias = Literal["sound", "damaged", "unreadable", "other release", "temporary"]

_FOLDER = re.compile(r"sm_\d+a?|emulator")
_FILE = re.compile(r"[0-9a-f]{64}\.(entry|so|lock|[0-9a-f]{16}\.tmp)")


@attrs.frozen
class CacheFile:
    path: Path
    size: int
    age_seconds: float
    state: State
    nvrtc_version: tuple[int, int] | None = None


def own_folders(cache: Path) -> list[Path]:
    folders = sorted(cache.iterdir()) if cache.exists() else []
    return [one for one in folders if _FOLDER.fullmatch(one.name) and one.is_dir()]


def own_files(cache: Path) -> list[CacheFile]:
    files = []
    for folder in own_folders(cache):
        for path in sorted(folder.iterdir()):
            if _FILE.fullmatch(path.name) and path.is_file():
                with suppress(FileNotFoundError):  # Other processes go on working.
                    files.append(_examine(path))
    return files


def _examine(path: Path) -> CacheFile:
    status = path.stat()
    file = CacheFile(path, status.st_size, time.time() - status.st_mtime, "temporary")
    if path.suffix in (".lock", ".tmp"):
        return file
    try:
        contents = path.read_bytes()
    except PermissionError:
        return attrs.evolve(file, state="unreadable")
    if path.suffix == ".so":
        return attrs.evolve(file, state="sound" if is_intact(contents) else "damaged")
    if cubin := decode_entry(path.stem, contents):
        return attrs.evolve(file, state="sound", nvrtc_version=cubin.nvrtc_version)
    return attrs.evolve(file, state="other release" if is_other_format(contents) else "damaged")
