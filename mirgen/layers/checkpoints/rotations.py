"""The modules whose input or output compressed-tensors transforms at run time."""

import re

import attrs

from mirgen.errors import MirgenError
from mirgen.layers.checkpoints.settings import Settings, get, word

# The first two are already in the stored weights, and the others cancel within attention.
_HARMLESS_LOCATIONS = ("weight_input", "weight_output", "q_attn", "k_cache")


@attrs.frozen
class Rotation:
    name: str
    location: str
    targets: tuple[re.Pattern[str], ...]
    ignored: tuple[re.Pattern[str], ...]

    def touches(self, module: str) -> bool:
        is_target = any(one.match(module) for one in self.targets)
        return is_target and not any(one.match(module) for one in self.ignored)

    def refusal(self, what: str) -> MirgenError:
        return MirgenError(
            f"{what} is not supported: transform_config applies {self.name!r} to its "
            f"{self.location} at run time"
        )


def read_rotations(stated: Settings) -> tuple[Rotation, ...]:
    groups = get(get(stated, dict, "transform_config") or {}, dict, "config_groups") or {}
    rotations = []
    for name in groups:
        for step in get(get(groups, dict, name) or {}, list, "apply") or ():
            if not isinstance(step, dict):
                raise MirgenError(f"each step of transform_config must be an object, not {step!r}")
            if (location := word(step, "location")) not in _HARMLESS_LOCATIONS:
                targets = _patterns(step, "targets", any_class=True)
                rotations.append(Rotation(name, location, targets, _patterns(step, "ignore")))
    return tuple(rotations)


def _patterns(step: Settings, key: str, any_class: bool = False) -> tuple[re.Pattern[str], ...]:
    """An entry is a regular expression, a module's name or a class, which files do not record."""
    entries = step.get(key) or []
    patterns = []
    for entry in map(str, entries if isinstance(entries, list) else [entries]):
        if entry.startswith("re:"):
            pattern = entry.removeprefix("re:")
        else:
            pattern = "" if any_class and entry[:1].isupper() else rf"(.*\.)?{re.escape(entry)}$"
        try:
            patterns.append(re.compile(pattern))
        except re.error as error:
            raise MirgenError(f"transform_config has the bad pattern {entry!r}: {error}") from None
    return tuple(patterns)
