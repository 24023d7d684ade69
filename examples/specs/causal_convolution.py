"""One step of a short causal convolution, as in Mamba. Each sequence's history shifts in place."""

import mirgen as mg

tokens, slots = mg.Dim("tokens"), mg.Dim("slots")
channels, taps = mg.Dim("channels", static=True), mg.Dim("taps", static=True)


@mg.operator(
    x=mg.Tensor(mg.bf16, tokens, channels),
    weight=mg.Tensor(mg.bf16, taps, channels),
    history=mg.Tensor(mg.bf16, slots, taps - 1, channels, mutable=True),
    ids=mg.Tensor(mg.i32, tokens),
    variants=[{"channels": 8192, "taps": 4}],
)
def causal_convolution(x: mg.Value, weight: mg.Value, history: mg.Value, ids: mg.Value) -> mg.Value:
    window = mg.concat([history[ids], x[:, None]], axis=1)
    history.store(window[:, 1:], at=ids, unique=True)
    return mg.silu(mg.sum(window * weight, axis=1)[:, 0]).to(x.dtype)
