"""Says why a contender failed."""

import traceback
from pathlib import Path

_LONGEST_REASON = 160


def describe(error: Exception) -> str:
    """One short line."""
    message = " ".join(str(error).split())[:_LONGEST_REASON]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"
