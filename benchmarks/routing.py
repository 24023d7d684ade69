"""Random assignments of tokens to experts."""

from functools import cache
from typing import Any

import attrs
import numpy as np
import torch

from benchmarks import inputs


class Routing:
    """`ids`, of shape [tokens, top_k], and what a dispatch would make of them."""

    def __init__(self, ids: torch.Tensor, experts: int) -> None:
        self.ids = ids
        # The expert of each row, once the rows are sorted.
        self.row_experts = ids.flatten().sort().values
        indices = torch.arange(experts + 1, dtype=torch.int32, device=ids.device)
        # Where each expert's rows start, and where the last one's end.
        self.bounds = torch.searchsorted(self.row_experts, indices, out_int32=True)
        self.ends = self.bounds[1:].clone()
        counts = self.bounds.diff()
        # The `indices`, `rows` and `offsets` of a grouped product.
        self.groups = indices[:-1], counts, self.bounds[:-1]
        padded = (counts + 127) // 128 * 128
        self.scale_offsets = padded.cumsum(0, dtype=torch.int32) - padded


@attrs.frozen
class Load:
    """How tokens spread over experts: evenly, or with the n-th as popular as 1/n."""

    tokens: int
    experts: int
    top_k: int
    skewed: bool = False

    @property
    def rows(self) -> int:
        return self.tokens * self.top_k

    @property
    def live_experts(self) -> int:
        return int(_draw(self).max()) + 1

    def routings(self, turns: int) -> list[Routing]:
        """Each turn goes on to the experts that have been idle for longest."""
        cycle = np.random.default_rng(0).permutation(self.experts).astype(np.int32)
        ids = [
            cycle[(_draw(self) + turn * self.live_experts) % self.experts] for turn in range(turns)
        ]
        return [Routing(torch.from_numpy(one).to(inputs.DEVICE), self.experts) for one in ids]


@cache
def _draw(load: Load) -> Any:
    """Distinct experts for each token, with those in use numbered from zero."""
    scores = np.random.default_rng(0).gumbel(size=(load.tokens, load.experts))
    if load.skewed:
        scores -= np.log(np.arange(1, load.experts + 1))
    ids = np.argpartition(scores, -load.top_k)[:, -load.top_k :]
    return np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
