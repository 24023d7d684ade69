"""Finds a model's files, and names the usual mistakes in fetching them."""

import os
from pathlib import Path

from mirgen.errors import MirgenError

_LFS_POINTER = b"version https://git-lfs"


def model_path(given: str | os.PathLike[str]) -> Path:
    """The folder or config that `given` names."""
    # Path.expanduser raises for an unknown user, where this leaves a path that is not found.
    path = Path(os.path.expanduser(given))  # noqa: PTH111
    snapshots = sorted(path.glob("snapshots/*/"))
    if snapshots and not (path / "config.json").exists():
        raise MirgenError(
            f"{path} is the root of a Hugging Face cache entry; "
            f"name one of its snapshots: {', '.join(map(str, snapshots))}"
        )
    return path


def unreadable(file: Path, problem: str) -> MirgenError:
    """The error for a file that does not parse. `problem` ends a sentence about it."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            problem = "is a Git LFS pointer, and not the file itself; run `git lfs pull`"
    return MirgenError(f"{file} {problem}")
