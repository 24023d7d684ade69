"""A lock that saves duplicate compiles. Nothing else depends on it, so it may always give up."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

# Far longer than a compile: a holder that takes this long is stopped, or on a node that is gone.
PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.02


@contextmanager
def best_effort_lock(path: Path) -> Iterator[None]:
    """Exclude other threads and processes if the file system allows it, and go on if not.

    The operating system releases the lock of a holder that dies.
    """
    with ExitStack() as cleanup:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = cleanup.enter_context(FileIO(path, "a"))
            cleanup.callback(_release, file, path)
            _acquire(file)
        yield


def _acquire(file: FileIO) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_POLL_SECONDS)


def _release(file: FileIO, path: Path) -> None:
    # Also after giving up, so that nobody else waits for the same stuck holder.
    with suppress(OSError):
        path.unlink()
    # Closing is not enough: a child forked meanwhile shares the lock.
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)
