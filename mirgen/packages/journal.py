"""Says which files are mirgen's while `generate` swaps them, so that it may be killed at any point.

Each run works in a hidden folder of the package. Before it moves anything it writes a journal
there, with the digest of every file that it may leave behind.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from mirgen.errors import MirgenError
from mirgen.files import write_atomically

STAGING_PREFIX = ".mirgen-"
_JOURNAL = "journal.json"


def write_journal(staging: Path, files: Iterable[tuple[str, bytes]]) -> None:
    entries = [[name, _digest(contents)] for name, contents in files]
    write_atomically(staging / _JOURNAL, json.dumps(entries).encode())


def is_half_written(folder: Path) -> bool:
    return bool(_journals(folder))


def left_behind(folder: Path) -> set[str]:
    """The files of interrupted runs that are still as mirgen had them."""
    names = set()
    for journal in _journals(folder):
        try:
            for name, digest in json.loads(journal.read_bytes()):
                path = folder / name
                if path.is_file() and _digest(path.read_bytes()) == digest:
                    names.add(name)
        except (TypeError, ValueError):
            raise MirgenError(f"{journal} is damaged; generate into an empty folder") from None
    return names


def remove_staging(folder: Path) -> None:
    # A run may have been killed while it wrote its journal.
    for journal in folder.glob(f"{STAGING_PREFIX}*/journal.*"):
        shutil.rmtree(journal.parent)


def _journals(folder: Path) -> list[Path]:
    return list(folder.glob(f"{STAGING_PREFIX}*/{_JOURNAL}"))


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
