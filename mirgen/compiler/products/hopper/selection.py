"""Picks the few tilings that serve every row count on every card nearly as well as all would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mirgen.compiler.products.tiling import Tiling

# Each tiling is a kernel to compile, so it must save more than this somewhere.
_WORTHWHILE = 1.06
# Each change of tiling is a rule, and the model cannot tell less than this apart.
_NOTICEABLE = 1.01


def cheapest(
    costs: Mapping[Tiling, Sequence[Sequence[float]]], weights: Sequence[float] = (1,)
) -> list[list[Tiling]]:
    """From each tiling's cost by card and row count, a tiling for each card and count."""
    tilings, table = [*costs], np.array([*costs.values()])
    losses = table / table.min(axis=0)
    # The fewest rows and the most are so common that any loss there is too much.
    losses[:, :, [0, -1]] **= 6

    def loss_without(dropped: int) -> tuple[float, float]:
        least = losses[[one for one in kept if one != dropped]].min(axis=0).T ** np.array(weights)
        return round(least.max(), 2), round(least.sum(), 6)

    kept = [*range(len(tilings))]
    while len(kept) > 1 and loss_without(spare := min(kept, key=loss_without))[0] < _WORTHWHILE:
        kept.remove(spare)
    chosen = []
    for card in losses[kept].transpose(1, 2, 0):
        places = [card[0].argmin()]
        for own in card[1:]:
            places.append(places[-1] if own[places[-1]] < _NOTICEABLE * own.min() else own.argmin())
        chosen.append([tilings[kept[place]] for place in places])
    return chosen
