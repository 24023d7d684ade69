"""Four fusions, each a single kernel. Try them with `mirgen check examples/fusions.py`."""

import mirgen as mg

tokens = mg.Dim("tokens")
batch = mg.Dim("batch")
hidden = mg.Dim("hidden", static=True)
top_k = mg.Dim("top_k", static=True)
vocabulary = mg.Dim("vocabulary", static=True)


@mg.operator(
    x=mg.Tensor(mg.bf16, tokens, hidden),
    block=mg.Choice(32, 16, 64, 128),
    # With 32 values a thread, the first five stages need no exchange between threads.
    schedule=mg.Schedule(vector=32),
    variants=[{"hidden": 4096, "block": block} for block in (16, 32, 128)],
)
def hadamard_mxfp4(x: mg.Value, block: int = 32) -> mg.Value:
    """Rotate each run of `block` values by the orthonormal Hadamard matrix, then quantize."""
    for stage in range(block.bit_length() - 1):
        pairs = x.reshape(tokens, -1, 2, 2**stage)
        first, second = pairs[:, :, 0], pairs[:, :, 1]
        x = mg.stack([first + second, first - second], axis=2)
    return mg.quantize(x.reshape(tokens, hidden) * block**-0.5, mg.mxfp4)


@mg.operator(
    expert_outputs=mg.Tensor(mg.bf16, tokens, top_k, hidden),
    routing=mg.Tensor(mg.f32, tokens, top_k),
    shared=mg.Tensor(mg.bf16, tokens, hidden),
    shared_gate=mg.Tensor(mg.bf16, tokens, 1),
    residual=mg.Tensor(mg.bf16, tokens, hidden, mutable=True),
    weight=mg.Tensor(mg.bf16, hidden),
    eps=mg.Scalar(mg.f32, min=0),
    variants=[{"top_k": 10, "hidden": 2048}],
)
def combine_add_rms_norm(
    expert_outputs: mg.Value,
    routing: mg.Value,
    shared: mg.Value,
    shared_gate: mg.Value,
    residual: mg.Value,
    weight: mg.Value,
    eps: mg.Value | float = 1e-6,
) -> mg.Value:
    """Add the routed experts and a gated shared one to the residual, in place, and normalize it."""
    routed = mg.sum(expert_outputs * routing[:, :, None], axis=1)[:, 0]
    total = residual.store(residual + (routed + mg.sigmoid(shared_gate) * shared))
    return (total * mg.rsqrt(mg.mean(total * total) + eps) * weight).to(mg.bf16)


@mg.operator(
    x=mg.Tensor(mg.bf16, batch, tokens, hidden),
    scale=mg.Tensor(mg.bf16, batch, hidden),
    shift=mg.Tensor(mg.bf16, batch, hidden),
    global_scale=mg.Tensor(mg.f32),
    eps=mg.Scalar(mg.f32, min=0),
    variants=[{"hidden": 3072}],
)
def ada_layer_norm_nvfp4(
    x: mg.Value,
    scale: mg.Value,
    shift: mg.Value,
    global_scale: mg.Value,
    eps: mg.Value | float = 1e-6,
) -> mg.Value:
    """LayerNorm with a scale and shift for each batch item, then tiled NVFP4."""
    centred = x - mg.mean(x)
    normal = centred * mg.rsqrt(mg.mean(centred * centred) + eps)
    y = (normal * (1 + scale[:, None]) + shift[:, None]).to(mg.bf16)
    return mg.quantize(y, mg.nvfp4, global_scale, layout="tiled")


@mg.operator(
    logits=mg.Tensor(mg.bf16, tokens, vocabulary),
    cap=mg.Scalar(mg.f32, min=1),
    variants=[{"vocabulary": 151_936}],
)
def soft_capped_softmax(logits: mg.Value, cap: mg.Value | float = 30.0) -> mg.Value:
    """The softmax of cap * tanh(logits / cap), in f32."""
    capped = cap * mg.tanh(logits * (1 / cap))
    # tanh never falls, so the largest logit gives the largest capped one.
    largest = cap * mg.tanh(mg.max(logits) * (1 / cap))
    weights = mg.exp(capped - largest)
    return weights * (1 / mg.sum(weights))
