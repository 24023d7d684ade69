"""Files that several processes share, and the folders that mirgen ships with.

Its locks only save duplicate work, so they may always give up.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PACKAGE = Path(__file__).parent
# In a checkout these are links, to `templates/`, `specs/` and `generated/`.
TEMPLATES, STOCK_SPECS, STOCK_PACKAGE = (_PACKAGE / name for name in ("templates", "specs", "ops"))

# Far longer than a compile: a holder that takes this long is stopped, or on a node that is gone.
PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.02


def write_atomically(path: Path, contents: bytes) -> None:
    # Not `tempfile`, whose files only their owner can read: a server often runs as another user.
    draft = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(contents)
        draft.replace(path)  # No fsync: the checksum catches what a power cut leaves.
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def best_effort_lock(path: Path) -> Iterator[None]:
    """A lock on a file that exists only meanwhile."""
    with ExitStack() as cleanup:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(exclusively(cleanup.enter_context(path.open("ab"))))
            # Also after giving up, so that nobody else waits for the same stuck holder.
            cleanup.callback(_remove, path)
        yield


@contextmanager
def exclusively(file: BinaryIO) -> Iterator[None]:
    """Exclude other threads and processes if the file system allows it, and go on if not.

    The operating system releases the lock of a holder that dies.
    """
    with suppress(OSError):
        _acquire(file)
    try:
        yield
    finally:
        # Closing is not enough: a child forked meanwhile shares the lock.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def _acquire(file: BinaryIO) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_POLL_SECONDS)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
