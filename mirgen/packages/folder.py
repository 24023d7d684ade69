"""Brings a package's folder up to date, touching only the files that mirgen wrote."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

from mirgen.errors import MirgenError
from mirgen.files import best_effort_lock
from mirgen.packages.carrying import normalized
from mirgen.packages.journal import (
    STAGING_PREFIX,
    is_half_written,
    left_behind,
    remove_staging,
    write_journal,
)
from mirgen.packages.manifest import MANIFEST, read_manifest

Drift: TypeAlias = dict[str, Literal["missing", "changed", "stale"]]


def find_drift(folder: Path, contents: Mapping[str, bytes]) -> Drift:
    """The files in which `folder` differs from `contents`."""
    if folder.exists() and not folder.is_dir():
        raise MirgenError(f"{folder} is a file; name a folder for the package")
    drift: Drift = {
        name: "stale"
        for name in sorted(_written_before(folder) - set(contents))
        if (folder / name).is_file()
    }
    for name, wanted in contents.items():
        path = folder / name
        if not os.path.lexists(path):
            drift[name] = "missing"
        elif not path.is_file() or normalized(path.read_bytes()) != wanted:
            drift[name] = "changed"
    return drift


def update_folder(folder: Path, contents: Mapping[str, bytes]) -> Drift:
    """Makes every change or none, and returns what was different."""
    try:
        drift = find_drift(folder, contents)
        if drift or is_half_written(folder):
            with best_effort_lock(folder / f"{STAGING_PREFIX}lock"):
                # Another run may have held the lock.
                drift = find_drift(folder, contents)
                _require_own(folder, drift)
                with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as staging:
                    _move_all(_stage(folder, contents, drift, Path(staging)))
                remove_staging(folder)
    except OSError as error:
        raise MirgenError(
            f"cannot write the package {folder} ({error.strerror}), so it is left as it was"
        ) from None
    for name in (name for name, state in drift.items() if state == "stale"):
        with suppress(OSError):  # Stops at the first folder that is not empty.
            os.removedirs((folder / name).parent)
    return drift


def _written_before(folder: Path) -> set[str]:
    listed = {MANIFEST, *read_manifest(folder).files} if (folder / MANIFEST).exists() else set()
    return listed | left_behind(folder)


def _require_own(folder: Path, drift: Drift) -> None:
    own = _written_before(folder)
    for name, state in drift.items():
        path = folder / name
        if state == "changed" and (name not in own or not path.is_file()):
            raise MirgenError(f"mirgen did not write {path}; move it, or choose another --out")
        if not path.resolve().is_relative_to(folder.resolve()):
            raise MirgenError(f"{path} leads outside the package through a link; remove the link")


def _stage(
    folder: Path, contents: Mapping[str, bytes], drift: Drift, staging: Path
) -> list[tuple[Path, Path]]:
    """Writes the new files aside, and returns the moves that swap them with the old."""
    old = [name for name in _written_before(folder) if (folder / name).is_file()]
    write_journal(
        staging, [*contents.items(), *((one, (folder / one).read_bytes()) for one in old)]
    )
    moves = []
    for number, (name, state) in enumerate(drift.items()):
        if state != "missing":
            moves.append((folder / name, staging / f"{number}.old"))
        if state != "stale":
            (staging / f"{number}.new").write_bytes(contents[name])
            moves.append((staging / f"{number}.new", folder / name))
    return moves


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            done.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(done):
            if not source.exists():
                target.replace(source)
        raise
