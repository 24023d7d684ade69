"""Generated packages, and the spec files that they come from.

Every package ever generated imports `load_package` from here, so that name must stay.
"""

from mirgen.packages.loader import load_package

__all__ = ["load_package"]
