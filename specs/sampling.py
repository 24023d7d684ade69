"""Draws a token from each row of logits, with no sort."""

import math
from typing import Any

import numpy as np

import mirgen as mg

from .common import any_ids, tokens

vocabulary = mg.Dim("vocabulary", static=True, max=2**24)
# Each run of `chunk` logits has a maximum, by which most are never read again.
chunk, chunks = mg.Dim("chunk", static=True), mg.Dim("chunks", static=True)
logit = mg.Choice(mg.bf16, mg.f16, mg.f32)

_CHUNK, _MOST_CHUNKS = 128, 4096
# A token that weighs less than this share of the best one is never drawn.
_NEGLIGIBLE = 2.0**-40
_GOLDEN = 0x9E3779B97F4A7C15

_OPTIONS: dict[str, Any] = {
    "temperature": mg.Tensor(mg.f32, tokens),
    "top_k": mg.Tensor(mg.i32, tokens),
    "top_p": mg.Tensor(mg.f32, tokens),
    "min_p": mg.Tensor(mg.f32, tokens),
}


@mg.operator(logits=mg.Tensor(logit, tokens, vocabulary), chunk=chunk, **_OPTIONS)
def _survey(
    logits: mg.Value, chunk: int,
    temperature: mg.Value, top_k: mg.Value, top_p: mg.Value, min_p: mg.Value,
) -> dict[str, mg.Value]:  # fmt: skip
    """The largest logit of each chunk, where NaN counts as -infinity; and each row's options."""
    numbers = mg.where(logits > -math.inf, logits, -math.inf)
    whole = vocabulary // chunk * chunk
    maxima = [mg.max(numbers[:, :whole].reshape(tokens, -1, chunk))[..., 0]] if whole else []
    maxima += [mg.max(numbers[:, whole:])] if whole < vocabulary else []
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return {"maxima": mg.concat(maxima).to(logits.dtype), **options}


def _mixed(bits: Any) -> Any:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def _race(weights: Any, seed: Any, first: int) -> int:
    """An index, as likely as its weight: each has a waiting time, from `mg.uniform`'s numbers."""
    counters = np.arange(first, first + len(weights), dtype=np.uint64)
    bits = _mixed(_mixed(np.array([seed]).astype(np.uint64) + _GOLDEN) + counters * _GOLDEN)
    uniform = np.minimum((bits >> 1 | 1).astype(np.float32) * 2.0**-63, 1 - 2.0**-24)
    return int(np.argmax(weights / -np.log1p(-uniform.astype(np.float64))))


def _kept_weights(row: Any, temperature: float, top_k: int, top_p: float, min_p: float) -> Any:
    weights = np.where(row == row.max(), 1, np.exp((row - row.max()) / temperature))
    weights[~(weights >= _NEGLIGIBLE)] = 0
    order = np.argsort(-row)
    if 0 < top_k < len(row):
        weights[row < row[order[top_k - 1]]] = 0
    if top_p < 1:
        masses = weights[order].cumsum()
        weights[row < row[order[np.argmax(masses >= top_p * masses[-1])]]] = 0
    return np.where(weights < min(min_p, 1), 0, weights)


@mg.kernel(
    template="sample.cu.j2",
    grid=tokens,
    block=512,
    returns=mg.Tensor(mg.i32, tokens),
    logits=mg.Tensor(logit, tokens, vocabulary),
    seeds=mg.Tensor(any_ids, tokens),
    chunk=chunk,
    maxima=mg.Tensor(logit, tokens, chunks),
    **_OPTIONS,
)
def _draw(
    logits: Any, seeds: Any, chunk: int, maxima: Any,
    temperature: Any, top_k: Any, top_p: Any, min_p: Any,
) -> Any:  # fmt: skip
    """Cuts each row, and draws one of its chunks and then a token of that."""
    rows = np.fmax(logits.astype(np.float64), -np.inf)
    drawn = rows.argmax(-1).astype(np.int32)
    for t in np.flatnonzero((temperature > 0) & (rows.max(-1) > -np.inf)):
        weights = _kept_weights(rows[t], temperature[t], top_k[t], top_p[t], min_p[t])
        weights = np.pad(weights, (0, -len(weights) % chunk)).reshape(maxima.shape[-1], chunk)
        chosen = _race(weights.sum(-1), seeds[t], 0)
        drawn[t] = chosen * chunk + _race(weights[chosen], seeds[t], _MOST_CHUNKS)
    return drawn


@mg.pipeline(
    logits=mg.Tensor(logit, tokens, vocabulary),
    seeds=mg.Tensor(any_ids, tokens),
    temperature=mg.Tensor(mg.f32, tokens, or_number=mg.Scalar(mg.f32, min=0)),
    top_k=mg.Tensor(any_ids, tokens, optional=True, or_number=mg.Scalar(mg.i64)),
    top_p=mg.Tensor(mg.f32, tokens, optional=True, or_number=mg.Scalar(mg.f32, min=0, max=1)),
    min_p=mg.Tensor(mg.f32, tokens, optional=True, or_number=mg.Scalar(mg.f32, min=0, max=1)),
    variants=[{"vocabulary": 151_936, "top_k": "number", "top_p": "number"}],
)
def sample(
    logits: mg.Value, seeds: mg.Value, *, temperature: mg.Value | float = 1.0,
    top_k: mg.Value | int | None = None, top_p: mg.Value | float | None = None,
    min_p: mg.Value | float | None = None,
) -> mg.Value:  # fmt: skip
    """A token for each row, which depends only on its logits, options and seed.

    Each option is a number or has an entry for each row. Top-k comes first, then top-p, then
    min-p, and ties at a cut are kept. A temperature of 0 is argmax, and a top_k below 1 no cut.
    """

    def each_row(option: mg.Value | float | None, default: float, type: mg.DType) -> mg.Value:
        return mg.where(mg.arange(tokens) >= 0, default if option is None else option, 0).to(type)

    size = _CHUNK * math.ceil(vocabulary / (_CHUNK * _MOST_CHUNKS))
    survey = _survey(
        logits,
        size,
        each_row(temperature, 1, mg.f32),
        each_row(None if top_k is None else mg.clip(top_k, 0, vocabulary), 0, mg.i32),
        each_row(top_p, 1, mg.f32),
        each_row(min_p, 0, mg.f32),
    )
    drawn: mg.Value = _draw(logits, seeds, size, **survey)
    return drawn
