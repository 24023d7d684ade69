"""Which scheme each module of a checkpoint has."""

import re
from collections.abc import Iterable, Sequence

import attrs

from mirgen.errors import MirgenError
from mirgen.layers.checkpoints.schemes import Headers, Scheme

# Quantizers pass over these unless they are told otherwise, and some do not say so.
_SPARED = re.compile(r"(.*\.)?(lm_head|head|\w*embed\w*|gate|router|shared_expert_gate)$")
_ROUTED = re.compile(r"\b(experts|switch_mlp)\b")


def _as_set(names: Iterable[str]) -> frozenset[str]:
    return frozenset(names)


@attrs.frozen
class Rule:
    """Gives its scheme, or plain weights, to the modules that it covers."""

    scheme: Scheme | None
    # Each may be any run of the parts of a module's dotted name.
    names: frozenset[str] = attrs.field(default=frozenset(), converter=_as_set)
    patterns: tuple[re.Pattern[str], ...] = ()

    def covers(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return not self.names.isdisjoint(runs) or any(one.match(module) for one in self.patterns)

    def may_cover(self, routed: bool) -> bool:
        """Some routed experts, or else some other module, as far as its own words tell."""
        words = [*self.names, *(one.pattern for one in self.patterns)]
        return any(bool(_ROUTED.search(one)) == routed for one in words)


def patterns(texts: Iterable[str], key: str) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(map(re.compile, texts))
    except re.error as error:
        raise MirgenError(f"{key} has the bad pattern {error.pattern!r}: {error}") from None


@attrs.frozen
class Quantization:
    method: str | None = None
    # The first that covers a module decides.
    rules: Sequence[Rule] = attrs.field(default=(), hash=False)
    default: Scheme | None = None

    @property
    def schemes(self) -> list[Scheme]:
        return [*filter(None, dict.fromkeys([self.default, *(one.scheme for one in self.rules)]))]

    @property
    def leaves_layers_plain(self) -> bool:
        """Whether it may pass over more than the head, the table and the routers."""
        plain = [one for one in self.rules if one.scheme is None]
        is_named = any(one.patterns or not all(map(_SPARED.match, one.names)) for one in plain)
        return is_named or self.default is None

    def stated(self, module: str) -> Scheme | None:
        """What the config says of a module."""
        for rule in self.rules:
            if rule.covers(module):
                return rule.scheme
        return None if _SPARED.match(module) else self.default

    def likely(self, routed: bool) -> list[Scheme | None]:
        """Those of routed experts, or of other layers, for a model whose names are not known."""
        named = [one.scheme for one in self.rules if one.scheme and one.may_cover(routed)]
        if routed:
            named = named or ([self.default] if self.default else [*self.schemes])
        elif self.default:
            named.append(self.default)
        return [*dict.fromkeys(named)] or [None]

    def stored(self, module: str, headers: Headers) -> Scheme | None:
        """What the module's tensors show. The config only chooses among those that fit."""
        marked = [one for one in self.schemes if one.marks(module, headers)]
        if len(marked) < 2:
            return next(iter(marked), None)
        fitting = [one for one in marked if one.fits(module, headers)] or marked
        if (stated := self.stated(module)) in fitting:
            return stated
        weights = {attrs.evolve(one, input_format=None) for one in fitting}
        if len(weights) > 1:
            formats = " or ".join(sorted(str(one.format) for one in weights))
            raise MirgenError(f"neither the config nor its tensors say if {module} is {formats}")
        return fitting[0] if len(fitting) == 1 else weights.pop()
