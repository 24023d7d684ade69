"""Builds a shared library, or finds it on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import json
import platform
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mirgen.backends.cache.cubins import cache_folder
from mirgen.backends.emulator.compiler import Compiler
from mirgen.errors import MirgenError
from mirgen.files import write_atomically

CHECKSUM_BYTES = hashlib.sha256().digest_size


def load_library(
    compiler: Compiler,
    arguments: Sequence[str],
    files: Mapping[str, str],
    mode: int = ctypes.RTLD_LOCAL,
) -> ctypes.CDLL:
    """Load what `compiler` makes of `arguments` in a folder of `files` (name to text)."""
    recipe = [compiler.version, compiler.command[1:], platform.machine(), arguments, {**files}]
    digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
    cached = cache_folder() / "emulator" / f"{digest}.so"
    with contextlib.suppress(OSError):
        if is_intact(cached.read_bytes()):
            return ctypes.CDLL(str(cached), mode)

    with tempfile.TemporaryDirectory(prefix="mirgen-") as name:
        folder = Path(name)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
        built = folder / "library.so"
        compiler.run([*arguments, "-o", built.name], folder)
        with contextlib.suppress(OSError):  # an unwritable cache only costs time
            _publish(built.read_bytes(), cached)
            return ctypes.CDLL(str(cached), mode)
        try:
            return ctypes.CDLL(str(built), mode)
        except OSError as error:
            reason = str(error).removeprefix(f"{built}: ")
            if "undefined symbol" in reason:
                reason += " (in place of an `extern __shared__` array, call dynamic_shared())"
            raise MirgenError(f"the emulator cannot load its build: {reason}") from error


def _publish(library: bytes, path: Path) -> None:
    # The loader crashes on a truncated library, and ignores a checksum at its end.
    write_atomically(path, library + hashlib.sha256(library).digest())


def is_intact(entry: bytes) -> bool:
    return hashlib.sha256(entry[:-CHECKSUM_BYTES]).digest() == entry[-CHECKSUM_BYTES:]
