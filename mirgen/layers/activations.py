"""The activations of experts. Equal ones share their kernels, whose text shows their repr."""

import math
from collections.abc import Callable
from typing import Any

import attrs

import mirgen as mg
from mirgen.ir.parameters import is_number
from mirgen.specs.moe import Activation


def _finite(value: Any) -> float:
    if not is_number(value) or not math.isfinite(value):
        raise mg.MirgenError(f"SwiGLU takes finite numbers, not {value!r}")
    return float(value)


@attrs.frozen
class SwiGLU:
    """`gate * sigmoid(alpha * gate) * (up + up_shift)`.

    A `limit` first caps gate, and clips up on both sides. gpt-oss has `SwiGLU(1.702, 7, 1)`.
    """

    alpha: float = attrs.field(default=1.0, converter=_finite)
    limit: float | None = attrs.field(default=None, converter=attrs.converters.optional(_finite))
    up_shift: float = attrs.field(default=0.0, converter=_finite)

    def __attrs_post_init__(self) -> None:
        if self.limit is not None and self.limit <= 0:
            raise mg.MirgenError(f"SwiGLU: limit must be positive or None, not {self.limit}")

    def __call__(self, gate: mg.Value, up: mg.Value) -> mg.Value:
        if self.limit is not None:
            gate, up = mg.clip(gate, None, self.limit), mg.clip(up, -self.limit, self.limit)
        swish = mg.silu(gate) if self.alpha == 1 else gate * mg.sigmoid(self.alpha * gate)
        return swish * (up + self.up_shift if self.up_shift else up)


@attrs.frozen
class GeGLU:
    """`gelu_tanh(gate) * up`."""

    def __call__(self, gate: mg.Value, up: mg.Value) -> mg.Value:
        return mg.gelu_tanh(gate) * up


@attrs.frozen
class SquaredReLU:
    """`max(up, 0) ** 2`, for experts with no gate."""

    def __call__(self, up: mg.Value) -> mg.Value:
        positive = mg.maximum(up, 0)
        return positive * positive


@attrs.frozen
class LateClampedSwiGLU:
    """`min(silu(gate), limit) * clip(up, -limit, limit)`, as in Step 3.5 and Ling."""

    limit: float = attrs.field(converter=_finite)

    def __call__(self, gate: mg.Value, up: mg.Value) -> mg.Value:
        return mg.clip(mg.silu(gate), None, self.limit) * mg.clip(up, -self.limit, self.limit)


@attrs.frozen
class Ungated:
    """A function of up alone. Nothing reads the gate, so its product is never computed."""

    function: Callable[[mg.Value], mg.Value]

    def __call__(self, gate: mg.Value, up: mg.Value) -> mg.Value:
        return self.function(up)


PLAIN_SWIGLU = SwiGLU()


def for_operators(activation: Callable[..., mg.Value], has_gate: bool) -> Activation | None:
    """As the stock operators take it. None is their own SwiGLU, which `mirgen warm` compiles."""
    if not has_gate:
        return Ungated(activation)
    return None if activation == PLAIN_SWIGLU else activation
