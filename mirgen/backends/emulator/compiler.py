"""Finds and runs the host's C++ compiler."""

import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import attrs

from mirgen.errors import MirgenError

MAX_DIAGNOSTICS = 5


@attrs.frozen
class Compiler:
    """A GCC or Clang command, and what it prints for `--version`."""

    command: tuple[str, ...]
    version: str

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        """Compile in `folder`, so that diagnostics name files without a path."""
        result = _run([*self.command, *arguments], folder)
        if result.returncode:
            lines = result.stderr.splitlines()
            errors = [line for line in lines if "error: " in line] or lines
            shown = "\n".join(errors[:MAX_DIAGNOSTICS])
            raise MirgenError(f"the emulator's C++ compiler failed:\n{shown}")


def available() -> bool:
    """Whether this machine has the C++ compiler that the emulator needs."""
    return _find_command() is not None


def find_compiler() -> Compiler:
    """The compiler that `CXX` names, or else the first usual one on the path."""
    command = _find_command()
    if command is None:
        chosen = os.environ.get("CXX")
        problem = f"CXX={chosen} was not found" if chosen else "none was found"
        raise MirgenError(
            f"the emulator needs a C++ compiler, but {problem}; "
            "install g++ or clang++, or set CXX to one"
        )
    return _identify(command)


def _find_command() -> tuple[str, ...] | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for program, *options in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(program):
            return (str(Path(path).absolute()), *options)
    return None


@functools.cache
def _identify(command: tuple[str, ...]) -> Compiler:
    return Compiler(command, _run([*command, "--version"]).stdout)


def _run(command: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},  # diagnostics are picked by the word "error"
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise MirgenError(f"the emulator cannot run {command[0]}: {error.strerror}") from error
