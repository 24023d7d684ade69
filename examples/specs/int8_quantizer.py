"""Quantizes each row to INT8 with a zero point: a value is (code - zero) * scale."""

import mirgen as mg

tokens, hidden = mg.Dim("tokens"), mg.Dim("hidden", static=True)


@mg.operator(x=mg.Tensor(mg.bf16, tokens, hidden), variants=[{"hidden": 4096}])
def quantize_int8(x: mg.Value) -> dict[str, mg.Value]:
    # Zero must be among the values, so that padding stays exact.
    low, high = mg.minimum(mg.min(x), 0), mg.maximum(mg.max(x), 0)
    scale = mg.where(high > low, (high - low) / 255, 1)
    zero = mg.round(-128 - low / scale)
    codes = (mg.round(x / scale) + zero).to(mg.i8)
    return {"codes": codes, "scale": scale, "zero": zero.to(mg.i32)}
