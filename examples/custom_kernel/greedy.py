"""A hand-written kernel, for what the language cannot say: the place of a row's maximum.

Run this file, or `mirgen check examples/custom_kernel/greedy.py`.
"""

from typing import Any

import numpy as np

import mirgen as mg

tokens = mg.Dim("tokens")
vocabulary = mg.Dim("vocabulary", static=True)


@mg.kernel(
    template="greedy.cu.j2",
    grid=tokens,
    block=256,
    returns={"token": mg.Tensor(mg.i32, tokens), "logit": mg.Tensor(mg.f32, tokens)},
    logits=mg.Tensor(mg.Choice(mg.bf16, mg.f32), tokens, vocabulary),
    variants=[{"vocabulary": 32_000}, {"vocabulary": 1000, "logits": mg.f32}],
)
def greedy(logits: Any) -> dict[str, Any]:
    """Each row's best token and its logit. The lower token wins a tie, and NaN counts as -inf."""
    scores = np.where(np.isnan(logits), -np.inf, logits.astype(np.float32))
    token = scores.argmax(axis=-1)
    return {"token": token, "logit": scores[np.arange(len(scores)), token]}


if __name__ == "__main__":
    best = greedy(np.array([[0.5, 2.0, 2.0], [np.nan, -1.0, -3.0]], np.float32))
    print("tokens", best.token, "logits", best.logit)
