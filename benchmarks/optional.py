"""Parts of mirgen looked up by name, so that the suites also run on a release without them."""

import pkgutil
from typing import Any


def find(name: str) -> Any:
    """The object `mirgen.<name>`, or None."""
    try:
        return pkgutil.resolve_name(f"mirgen.{name}")
    except (AttributeError, ModuleNotFoundError):
        return None
