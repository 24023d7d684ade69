"""Dense and grouped matrix products."""

from typing import Any

import mirgen as mg

from .common import FORMATS, activation, any_ids, optional_format, tokens
from .quantization import quantize_rows

in_features = mg.Dim("in_features", static=True)
out_features = mg.Dim("out_features", static=True)
capacity = mg.Dim("capacity")
matrices = mg.Dim("matrices")
group_count = mg.Dim("groups")
max_rows = mg.Dim("max_rows")

per_group = mg.Tensor(any_ids, group_count)
optional_per_group = mg.Tensor(any_ids, group_count, optional=True)
per_matrix = mg.Tensor(mg.f32, matrices, optional=True)


def operand(*dims: Any, optional: bool = False) -> mg.Tensor:
    types = mg.Choice(mg.bf16, mg.f16, *FORMATS, accepts=mg.Format)
    return mg.Tensor(types, *dims, optional=optional)


def biases(*dims: Any) -> mg.Tensor:
    return mg.Tensor(mg.Choice(mg.bf16, mg.f16, mg.f32), *dims, optional=True)


def _result_type(x: mg.Value) -> mg.DType:
    return mg.f16 if x.dtype is mg.f16 else mg.bf16


@mg.operator(
    x=operand(tokens, in_features),
    weight=operand(out_features, in_features),
    bias=biases(out_features),
    variants=[{"in_features": 4096, "out_features": 4096, "weight": mg.nvfp4.packed}],
)
def linear(x: mg.Value, weight: mg.Value, bias: mg.Value | None = None) -> mg.Value:
    """x @ weight.T + bias, in x's type, or in bf16 if x is quantized."""
    y = mg.matmul(x, weight)
    return (y if bias is None else y + bias).to(_result_type(x))


_SCALED: dict[str, Any] = {
    "weight": operand(out_features, in_features),
    "scales": mg.Tensor(mg.f32, out_features, optional=True),
    "bias": biases(out_features),
}


@mg.operator(x=operand(tokens, in_features), dtype=activation, **_SCALED)
def _scale_columns(
    x: mg.Value, weight: mg.Value, scales: mg.Value | None, bias: mg.Value | None, dtype: mg.DType
) -> mg.Value:
    """(x @ weight.T) * scales + bias."""
    y = mg.matmul(x, weight)
    y = y if scales is None else y * scales
    return (y if bias is None else y + bias).to(dtype)


@mg.operator(x=mg.Tensor(activation, tokens, in_features), columns=mg.Tensor(any_ids, in_features))
def _take_columns(x: mg.Value, columns: mg.Value) -> mg.Value:
    """x with its columns in another order."""
    return x[:, columns]


@mg.pipeline(
    x=operand(tokens, in_features),
    input_format=optional_format,
    columns=mg.Tensor(any_ids, in_features, optional=True),
    variants=[
        {"in_features": 4096, "out_features": 4096, "scales": None}
        | {"weight": mg.fp8_block128, "input_format": mg.fp8_group128}
    ],
    **_SCALED,
)
def scaled_linear(
    x: mg.Value, weight: mg.Value, scales: mg.Value | None = None, bias: mg.Value | None = None,
    *, input_format: mg.Format | None = None, columns: mg.Value | None = None,
) -> mg.Value:  # fmt: skip
    """`linear` with a factor for each column of the result.

    x first becomes `x[:, columns]`, and is then quantized to `input_format`.
    """
    rows = x if columns is None else _take_columns(x, columns)
    rows = rows if input_format is None else quantize_rows(rows, input_format)
    y: mg.Value = _scale_columns(rows, weight, scales, bias, _result_type(x))
    return y


def _scaled_product(
    a: mg.Value, b: mg.Value, alphas: mg.Value | None, groups: mg.Groups
) -> mg.Value:
    if alphas is None:
        return mg.matmul(a, b, groups).to(_result_type(a))
    why = "alphas is the only global factor, and the scale would apply twice"
    y = mg.matmul(mg.without_global_scale(a, why), mg.without_global_scale(b, why), groups)
    return (y * alphas[groups.index][:, None]).to(_result_type(a))


@mg.operator(
    a=operand(capacity, in_features),
    b=operand(matrices, out_features, in_features),
    alphas=per_matrix,
    indices=per_group,
    rows=per_group,
    offsets=per_group,
    max_rows=max_rows,
    scale_offsets=optional_per_group,
    variants=[{"in_features": 2048, "out_features": 1536, "b": mg.mxfp4.packed, "alphas": None}],
)
def grouped_matmul(
    a: mg.Value, b: mg.Value, alphas: mg.Value | None,
    indices: mg.Value, rows: mg.Value, offsets: mg.Value,
    *, max_rows: int | None = None, scale_offsets: mg.Value | None = None,
) -> mg.Value:  # fmt: skip
    """For group j and e = indices[j]: alphas[e] * a[offsets[j]:][:rows[j]] @ b[e].T.

    With `alphas=None`, the operands' own global scales apply. A row in no group keeps what `out`
    held, or else is zero.
    """
    groups = mg.Groups(rows, offsets, indices, max_rows=max_rows, scale_offsets=scale_offsets)
    return _scaled_product(a, b, alphas, groups)


@mg.operator(
    left_a=operand(capacity, in_features),
    left_b=operand(matrices, out_features, in_features),
    left_alphas=per_matrix,
    right_a=operand(capacity, in_features),
    right_b=operand(matrices, out_features, in_features),
    right_alphas=per_matrix,
    indices=per_group,
    rows=per_group,
    offsets=per_group,
    max_rows=max_rows,
    scale_offsets=optional_per_group,
    variants=[
        {"in_features": 2048, "out_features": 768}
        | dict.fromkeys(("left_a", "right_a"), mg.nvfp4.grouped)
        | dict.fromkeys(("left_b", "right_b"), mg.nvfp4)
    ],
)
def paired_grouped_matmul(
    left_a: mg.Value, left_b: mg.Value, left_alphas: mg.Value | None,
    right_a: mg.Value, right_b: mg.Value, right_alphas: mg.Value | None,
    indices: mg.Value, rows: mg.Value, offsets: mg.Value,
    *, max_rows: int | None = None, scale_offsets: mg.Value | None = None,
) -> dict[str, mg.Value]:  # fmt: skip
    """Two `grouped_matmul` products of one shape over the same groups, through one scheduler."""
    groups = mg.Groups(rows, offsets, indices, max_rows=max_rows, scale_offsets=scale_offsets)
    return {
        "left": _scaled_product(left_a, left_b, left_alphas, groups),
        "right": _scaled_product(right_a, right_b, right_alphas, groups),
    }


@mg.operator(
    x=mg.Tensor(activation, capacity, in_features),
    global_scales=mg.Tensor(mg.f32, matrices),
    indices=per_group,
    rows=per_group,
    offsets=per_group,
    max_rows=max_rows,
    scale_offsets=optional_per_group,
    variants=[{"in_features": 2048}, {"in_features": 2048, "scale_offsets": mg.i32}],
    # Left to itself, the model would size each row's block for a whole tile of padding.
    schedule=mg.Schedule(threads_per_row=128),
)
def quantize_grouped(
    x: mg.Value, global_scales: mg.Value, indices: mg.Value, rows: mg.Value, offsets: mg.Value,
    *, max_rows: int | None = None, scale_offsets: mg.Value | None = None,
) -> mg.Value:  # fmt: skip
    """NVFP4 in the grouped layout, with group j under global_scales[indices[j]].

    The result carries no global scale: that belongs in the product's `alphas`.
    """
    groups = mg.Groups(rows, offsets, indices, max_rows=max_rows, scale_offsets=scale_offsets)
    return mg.quantize(x, mg.nvfp4, global_scales, layout="grouped", groups=groups)
