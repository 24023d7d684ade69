"""The GPU architectures that kernels are compiled for."""

import re

import attrs

from mirgen.errors import MirgenError

_OLDEST = 80
_FIRST_WITH_SUFFIX = {"": _OLDEST, "a": 90, "f": 100}
_SPELLING = re.compile(
    r"(?:sm_?|compute_)?(?P<major>[0-9]{1,2})\.?(?P<minor>[0-9])(?P<suffix>[af]?)"
)


@attrs.frozen(order=True)
class Target:
    """One architecture, by its compute capability: 90 for 9.0."""

    capability: int

    def __attrs_post_init__(self) -> None:
        if self.capability < _OLDEST:
            raise MirgenError(
                f"{self.name} is too old: mirgen needs sm_{_OLDEST} (Ampere) or later"
            )

    @property
    def name(self) -> str:
        """NVRTC's name for it. Where there is an `a` target, only that has every instruction."""
        suffix = "a" if self.capability >= _FIRST_WITH_SUFFIX["a"] else ""
        return f"sm_{self.capability}{suffix}"

    def __str__(self) -> str:
        return self.name


TARGETS = (Target(80), Target(89), Target(90), Target(100), Target(120))
DEFAULT_TARGET = Target(90)


def target_of(major: int, minor: int) -> Target:
    """The target for a device of this compute capability."""
    return Target(10 * major + minor)


def parse_target(text: str) -> Target:
    """The target that `text` names.

    `sm_100`, `sm_100a`, `sm_100f` and `10.0` are all `sm_100a`, since that is what the device will
    look for in the cache.
    """
    if match := _SPELLING.fullmatch(text.strip().lower()):
        target = target_of(int(match["major"]), int(match["minor"]))
        if target.capability >= _FIRST_WITH_SUFFIX[match["suffix"]]:
            return target
    examples = ", ".join(target.name for target in TARGETS)
    raise MirgenError(f"{text!r} is not a GPU architecture; name one such as {examples}")
