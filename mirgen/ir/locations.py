"""Finds the line of a spec that is being run, for errors and for comments in generated code."""

import linecache
import sys
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

import attrs

from mirgen.errors import MirgenError


class SpecError(MirgenError):
    """An error whose message already names the spec's line."""


@attrs.frozen
class Location:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def error(self, message: str) -> SpecError:
        return SpecError(f"{self}: {message}")


# While a body is traced: the tracer's frame, and the declaration to blame when no body is running.
tracer: ContextVar[tuple[FrameType, Location] | None] = ContextVar("tracer", default=None)


def _is_ours(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    # A call may reach us through a library, whose lines are not the spec's either.
    passing = module.partition(".")[0] in ("mirgen", "attr", "numpy", "functools")
    return passing and not module.startswith("mirgen.specs")


def is_called_by_spec() -> bool:
    """Whether the function that asks was called by the user's own code."""
    return not _is_ours(sys._getframe(2))


def spec_frame() -> FrameType | None:
    """The innermost frame of the user's code, short of whoever started the trace."""
    boundary = tracer.get()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_ours(frame):
        if boundary is not None and frame is boundary[0]:
            return None
        frame = frame.f_back
    return frame


def location_of(frame: FrameType | None) -> Location:
    if frame is not None:
        return Location(frame.f_code.co_filename, frame.f_lineno)
    boundary = tracer.get()
    return boundary[1] if boundary else Location("<unknown>", 0)


def mistake(message: str) -> SpecError:
    """An error at the spec's current line."""
    return location_of(spec_frame()).error(message)


def blame(error: BaseException, fallback: Location) -> SpecError:
    """Restates any exception as an error at the last line that it passed in `fallback`'s file."""
    if isinstance(error, SpecError):
        return error
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == fallback.file
    ]
    kind = "" if isinstance(error, MirgenError) else f"{type(error).__name__}: "
    return Location(fallback.file, lines[-1] if lines else fallback.line).error(f"{kind}{error}")
