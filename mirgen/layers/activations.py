"""Gated activations. Equal ones share their kernels, whose text shows their repr."""

import math
from typing import Any

import attrs

import mirgen as mg
from mirgen.ir.parameters import is_number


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
    """`max(up, 0) ** 2`, for experts with no gate. Nothing reads it, so `up` may stand in."""

    def __call__(self, gate: mg.Value, up: mg.Value) -> mg.Value:
        positive = mg.maximum(up, 0)
        return positive * positive
