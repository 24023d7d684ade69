"""Adds a low-rank update to a layer's output, with an adapter for each token."""

import mirgen as mg

tokens, adapters = mg.Dim("tokens"), mg.Dim("adapters")
inputs, outputs, rank = (mg.Dim(name, static=True) for name in ("inputs", "outputs", "rank"))


@mg.operator(
    y=mg.Tensor(mg.bf16, tokens, outputs, mutable=True),
    x=mg.Tensor(mg.bf16, tokens, inputs),
    down=mg.Tensor(mg.bf16, adapters, rank, inputs),
    up=mg.Tensor(mg.bf16, adapters, outputs, rank),
    ids=mg.Tensor(mg.i32, tokens),
    scale=mg.Scalar(mg.f32),
    variants=[{"inputs": 2048, "outputs": 2048, "rank": 16}],
)
def add_lora(
    y: mg.Value, x: mg.Value, down: mg.Value, up: mg.Value, ids: mg.Value, scale: mg.Value
) -> None:
    """A token whose id is -1 reads zeros for its adapter, and so keeps its y."""
    low = mg.einsum("ti,tri->tr", x, down[ids])
    y.store(y + scale * mg.einsum("tr,tor->to", low, up[ids]))
