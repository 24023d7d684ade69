"""What one config's experts and router compute: its family's row, with the config's values."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import attrs

from mirgen.errors import MirgenError
from mirgen.layers.activations import GeGLU, LateClampedSwiGLU, SquaredReLU, SwiGLU
from mirgen.layers.checkpoints.config_keys import keys_of, unknown_keys
from mirgen.layers.checkpoints.families import PLAIN, Family, Refusal, family_of
from mirgen.layers.checkpoints.settings import Settings, flag, get, number, size, word

T = TypeVar("T")
KnownActivation: TypeAlias = SwiGLU | GeGLU | SquaredReLU | LateClampedSwiGLU

_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")
_SILUS = ("silu", "swish")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")


@attrs.frozen(kw_only=True)
class Router:
    """The options of `ops.route`."""

    score: str | Refusal
    groups: int | Refusal
    top_groups: int | Refusal
    renormalize: bool | Refusal
    factor: float | Refusal


@attrs.frozen(kw_only=True)
class Arithmetic:
    family: Family = attrs.field(eq=False, repr=False)
    activation_name: str
    activation: KnownActivation | Refusal
    # What, beside the activation, keeps `MoE` from computing the experts.
    experts_refusal: Refusal | None
    router: Router
    # For each layer, a limit that applies after SiLU, or None.
    late_limits: tuple[float | None, ...]

    def check_experts(self) -> None:
        """Raises unless `MoE` computes them, given the right activation."""
        known(self.experts_refusal, "the experts")

    def expert_activation(self, layer: int) -> KnownActivation:
        self.check_experts()
        activation = known(self.activation, "the experts")
        if not any(self.late_limits):
            return activation
        if activation != SwiGLU() or not 0 <= layer < len(self.late_limits):
            raise MirgenError(
                f"cannot compute the experts: the limit of layer {layer} is not known"
            )
        return LateClampedSwiGLU(limit) if (limit := self.late_limits[layer]) else activation

    def expert_activations(self) -> set[KnownActivation]:
        return {self.expert_activation(layer) for layer in range(len(self.late_limits) or 1)}


def known(value: T | Refusal, what: str) -> T:
    if isinstance(value, Refusal):
        raise MirgenError(f"cannot compute {what}: {value.reason}")
    return value


def read_arithmetic(settings: Settings) -> Arithmetic:
    config = _Statements(settings)
    usual = config.family.defaults.get("activation", "silu")
    name = word(settings, *keys_of("activation")) or usual
    return Arithmetic(
        family=config.family,
        activation_name=name,
        activation=_activation(config, config.family.activation or name),
        experts_refusal=_experts_refusal(config),
        router=_router(config),
        late_limits=config.late_limits,
    )


class _Statements:
    """What a config and its family say about each setting."""

    def __init__(self, settings: Settings) -> None:
        # Gemma's configs keep an older hidden_act beside the key that replaced it.
        self._settings = settings | (
            {"hidden_act": None} if settings.get("hidden_activation") else {}
        )
        self.model_type = word(settings, "model_type")
        self.family = family_of(self.model_type)
        limits = get(settings, list, *_LIMITS_BY_LAYER) if self.family.has_late_limits else None
        self.late_limits = tuple(number({"a limit": one}, "a limit") for one in limits or ())
        if limits:
            settings = settings | dict.fromkeys(_LIMITS_BY_LAYER)
        self._unknown = list(unknown_keys(settings, self.family is PLAIN))

    def value(self, name: str, read: Callable[[Settings, str], Any], otherwise: Any = None) -> Any:
        """A `Refusal` where they disagree."""
        fixed = self.family.fixed
        if isinstance(fixed.get(name), Refusal):
            return self.about_family(fixed[name].reason)
        keys = [key for key in keys_of(name) if self._settings.get(key) is not None]
        if by_layer := [key for key in keys if isinstance(self._settings[key], list)]:
            return Refusal(f"{by_layer[0]} is given by layer")
        claims = {f"{key} is {self._settings[key]!r}": read(self._settings, key) for key in keys}
        if name in fixed:
            claims[f"{self.model_type} always has {name}={fixed[name]!r}"] = fixed[name]
        if len(set(claims.values())) > 1:
            return Refusal(", but ".join(claims))
        return next(iter(claims.values()), self.family.defaults.get(name, otherwise))

    def about_family(self, reason: str) -> Refusal:
        return Refusal(f"model_type is {self.model_type!r}, and {reason}")

    def doubt(self, part: str) -> Refusal | None:
        keys = [key for changed, key in self._unknown if changed == part]
        return Refusal(f"mirgen does not understand {', '.join(keys)}") if keys else None


def _activation(config: _Statements, name: str) -> KnownActivation | Refusal:
    family = config.family
    alpha, limit = config.value("alpha", number), config.value("limit", number)
    for one in (config.doubt("activation"), config.value("activation", word), alpha, limit):
        if isinstance(one, Refusal):
            return one
    if family.has_gate and name == "swigluoai":
        return SwiGLU(alpha or 1.702, limit or 7, 1)
    if alpha not in (None, 1):
        return Refusal(f"swiglu_alpha is given, but not whether {name!r} adds 1 to up")
    if family.has_gate and name in _SILUS:
        return SwiGLU(limit=limit)
    if limit:
        return Refusal(f"swiglu_limit is given, but the activation is {name!r}")
    if family.has_gate and name in _TANH_GELUS:
        return GeGLU()
    if not family.has_gate and name == "relu2":
        return SquaredReLU()
    return Refusal(f"the activation {name!r} is not supported")


def _experts_refusal(config: _Statements) -> Refusal | None:
    if config.family.experts_refusal:
        return config.about_family(config.family.experts_refusal)
    return _identity_experts(config) or config.doubt("experts")


def _identity_experts(config: _Statements) -> Refusal | None:
    if config.value("identity_experts", size):
        return Refusal("zero_expert_num adds experts that return their input")
    return None


def _router(config: _Statements) -> Router:
    doubt = _identity_experts(config) or config.doubt("router")
    if doubt is None:
        try:
            return _stated_router(config)
        except MirgenError as error:
            doubt = Refusal(str(error))
    return Router(score=doubt, groups=doubt, top_groups=doubt, renormalize=doubt, factor=doubt)


def _stated_router(config: _Statements) -> Router:
    # Of the configs that name no score, those with groups follow DeepSeek-V3.
    score = config.value("score", word, "sigmoid" if config.value("groups", size) else "softmax")
    groups, top_groups = _grouping(config)
    unstated = Refusal("the config has no norm_topk_prob, and its model_type is not known")
    return Router(
        score=score,
        groups=groups,
        top_groups=top_groups,
        renormalize=config.value("renormalize", flag, unstated),
        factor=config.value("factor", number) or 1.0,
    )


def _grouping(config: _Statements) -> tuple[int | Refusal, int | Refusal]:
    groups = config.value("groups", _group_count, 1)
    top_groups = config.value("top_groups", _group_count) or groups
    method = config.value("method", word, "noaux_tc")
    if method == "greedy":
        return 1, 1
    if groups != top_groups and method != "noaux_tc" and not isinstance(method, Refusal):
        method = Refusal(f"topk_method is {method!r}, but ops.route ranks groups by their best two")
    for one in (groups, top_groups, method):
        if isinstance(one, Refusal):
            return one, one
    return groups, top_groups


def _group_count(settings: Settings, key: str) -> int:
    return size(settings, key) or 1
