"""The names that a spec may give to operators, parameters, dims and results."""

import keyword
import unicodedata

from mirgen.ir.locations import mistake

# Launchers take the first three as keywords, and their module needs the last.
_RESERVED = frozenset({"out", "stream", "workspace", "mg"})


def check_name(name: object, what: str, reserved: frozenset[str] = _RESERVED) -> None:
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or keyword.iskeyword(name)
        or unicodedata.normalize("NFKC", name) != name  # Python would read it as another name
    ):
        raise mistake(f"{what} {name!r} must be a Python identifier")
    if name.startswith("_"):
        raise mistake(f"{what} {name!r} starts with an underscore; rename it")
    if name in reserved:
        raise mistake(f"{what} {name!r} has a name that launchers reserve; rename it")
