"""A paged cache with NaN in every unused slot, and attention over it in float64."""

import attrs
import numpy as np
from support import bf16, normal


@attrs.frozen
class Paged:
    q: np.ndarray
    k_cache: np.ndarray
    v_cache: np.ndarray
    table: np.ndarray
    lengths: np.ndarray

    @property
    def arguments(self):
        return attrs.astuple(self, recurse=False)

    def rows(self, cache, token, window=None):
        """[keys, kv_heads, dim]"""
        page, stop = cache.shape[1], int(self.lengths[token])
        j = np.arange(max(stop - window, 0) if window is not None else 0, stop)
        return cache[self.table[token, j // page], j % page].astype(np.float64)

    def attend(self, scale=None, window=None, soft_cap=None, sinks=None, k_scale=1, v_scale=1):
        out = np.zeros(self.q.shape)
        for token, q in enumerate(self.q.astype(np.float64)):
            k, v = (self.rows(one, token, window) for one in (self.k_cache, self.v_cache))
            if not len(k):
                continue
            s = q.reshape(k.shape[1], -1, q.shape[-1]) @ k.transpose(1, 2, 0)
            s *= k_scale * (scale or q.shape[-1] ** -0.5)
            s = s if soft_cap is None else soft_cap * np.tanh(s / soft_cap)
            sink = -np.inf if sinks is None else sinks.astype(np.float64).reshape(*s.shape[:2], 1)
            peak = np.maximum(s.max(-1, keepdims=True), sink)
            p = np.exp(s - peak)
            p /= p.sum(-1, keepdims=True) + np.exp(sink - peak)
            out[token] = v_scale * (p @ v.transpose(1, 0, 2)).reshape(q.shape)
        return out


def paged(lengths, heads=8, kv_heads=2, dim=64, page=16, dtype=bf16, cache=None):
    rng = np.random.default_rng(0)
    counts = [-(-length // page) for length in lengths]
    order = rng.permutation(sum(counts) + 2).astype(np.int32)
    table = np.full((len(lengths), max(*counts, 1) + 1), order[-1])
    used = np.zeros((len(order), page), bool)
    for token, (length, end) in enumerate(zip(lengths, np.cumsum(counts), strict=True)):
        table[token, : counts[token]] = order[end - counts[token] : end]
        j = np.arange(length)
        used[table[token, j // page], j % page] = True
    k, v = (normal(*used.shape, kv_heads, dim, dtype=cache or dtype, seed=one) for one in (1, 2))
    k[~used] = v[~used] = np.nan
    # Wide scores, so that the maximum moves from piece to piece.
    q = (3 * normal(len(lengths), heads, dim, dtype=np.float32)).astype(dtype)
    return Paged(q, k, v, table, np.array(lengths, np.int32))


def assert_attends(actual, expected, tolerance=5e-3):
    """Each head by itself, in norm. Rounding the weights and the result to bf16 costs 2^-9 each."""
    errors = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    assert (errors <= tolerance * np.linalg.norm(expected, axis=-1)).all(), errors.max()
