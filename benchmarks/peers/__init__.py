"""What mirgen is measured against."""

import importlib.util


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
