"""One step of a gated delta rule, as in Qwen3-Next. Each sequence's state changes in place."""

import mirgen as mg

tokens, slots = mg.Dim("tokens"), mg.Dim("slots")
heads, key_dim, value_dim = (mg.Dim(one, static=True) for one in ("heads", "key_dim", "value_dim"))


@mg.operator(
    q=mg.Tensor(mg.bf16, tokens, heads, key_dim),
    k=mg.Tensor(mg.bf16, tokens, heads, key_dim),
    v=mg.Tensor(mg.bf16, tokens, heads, value_dim),
    log_decay=mg.Tensor(mg.f32, tokens, heads, check_range=(-4, 0)),
    beta=mg.Tensor(mg.f32, tokens, heads),
    state=mg.Tensor(mg.f32, slots, heads, key_dim, value_dim, mutable=True),
    ids=mg.Tensor(mg.i32, tokens),
    variants=[{"heads": 4, "key_dim": 128, "value_dim": 128}],
)
def delta_rule(
    q: mg.Value, k: mg.Value, v: mg.Value, log_decay: mg.Value, beta: mg.Value,
    state: mg.Value, ids: mg.Value,
) -> mg.Value:  # fmt: skip
    decayed = state[ids] * mg.exp(log_decay)[..., None, None]
    error = (v - mg.einsum("thk,thkv->thv", k, decayed)) * beta[..., None]
    updated = state.store(decayed + k[..., None] * error[:, :, None], at=ids, unique=True)
    return (mg.einsum("thk,thkv->thv", q, updated) / mg.sqrt(key_dim)).to(q.dtype)
