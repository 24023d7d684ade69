"""Rotary positions with no table: each thread works out its own sines."""

import mirgen as mg

tokens = mg.Dim("tokens")
heads, dim = mg.Dim("heads", static=True), mg.Dim("dim", static=True, multiple_of=2)


@mg.operator(
    x=mg.Tensor(mg.bf16, tokens, heads, dim),
    positions=mg.Tensor(mg.i32, tokens, check_range=(0, 2**20)),
    frequencies=mg.Tensor(mg.f32, dim // 2),
    variants=[{"heads": 32, "dim": 128}],
)
def rope(x: mg.Value, positions: mg.Value, frequencies: mg.Value) -> mg.Value:
    angles = positions[:, None, None] * frequencies
    cos, sin = mg.cos(angles), mg.sin(angles)
    first, second = x[..., : dim // 2], x[..., dim // 2 :]
    return mg.concat([first * cos - second * sin, second * cos + first * sin]).to(x.dtype)
