"""Times candidates against the default schedule, and decides which of them wins."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mirgen.api.launcher import SIZE_QUERY
from mirgen.tune.candidates import Candidate, PlanLauncher
from mirgen.tune.checks import in_order
from mirgen.tune.inputs import Inputs

# Takes calls that allocate nothing and a number of replays, and gives the seconds per call.
Clock: TypeAlias = Callable[[Sequence[Callable[[], Any]], int], float]
# The arguments, out, stream and workspace of each call.
Rotation: TypeAlias = list[tuple[Any, ...]]

_HEAT_REPLAYS = 5
_FINAL_REPLAYS = 7
_FINALISTS = 3
_ROUNDS = 3
# Less than this is noise, even if every round shows it.
_MARGIN = 0.02


@attrs.frozen
class Timing:
    """The seconds of one launch at one size."""

    default: float
    candidates: Mapping[Candidate, float]
    winner: Candidate | None

    @property
    def best(self) -> float:
        return self.candidates[self.winner] if self.winner else self.default


def rotation_of(
    default: PlanLauncher, inputs: Inputs, arguments: Mapping[str, Any], rows: int, footprint: int
) -> Rotation:
    """Each call has run whole, so its workspace holds what any one step reads."""
    rotation: Rotation = []
    for copy in inputs.rotation(arguments, rows, footprint):
        given = in_order(default.own, copy)
        if not rotation:
            scratch = np.empty(default(given, None, None, SIZE_QUERY), np.uint8)
        workspace = inputs.device.upload(scratch) if scratch.size else None
        rotation.append((given, default(given, None, None, workspace), None, workspace))
    return rotation


def hold_contest(
    default: PlanLauncher,
    candidates: Sequence[Candidate],
    step: int,
    rotations: Sequence[Rotation],
    clock: Clock,
) -> list[Timing]:
    """One winner for all of these sizes, by the geometric mean of its times."""
    launchers: dict[Candidate | None, PlanLauncher] = {None: default.only(step)}
    launchers |= {one: one.launcher.only(step) for one in candidates}

    def times(entrant: Candidate | None, replays: int) -> list[float]:
        return [_seconds(launchers[entrant], one, clock, replays) for one in rotations]

    score = statistics.geometric_mean
    seconds = {entrant: times(entrant, _HEAT_REPLAYS) for entrant in launchers}
    finalists = sorted(candidates, key=lambda one: score(seconds[one]))[:_FINALISTS]
    # In turns, so that a drifting clock rate favours nobody.
    rounds = [
        {entrant: times(entrant, _FINAL_REPLAYS) for entrant in (None, *finalists)}
        for _ in range(_ROUNDS)
    ]
    for entrant in (None, *finalists):
        by_size = zip(*(one[entrant] for one in rounds), strict=True)
        seconds[entrant] = list(map(statistics.median, by_size))
    clear = [
        entrant
        for entrant in finalists
        if score(seconds[entrant]) < (1 - _MARGIN) * score(seconds[None])
        and all(score(one[entrant]) < score(one[None]) for one in rounds)
    ]
    winner = min(clear, key=lambda one: score(seconds[one]), default=None)
    return [
        Timing(seconds[None][size], {one: seconds[one][size] for one in candidates}, winner)
        for size in range(len(rotations))
    ]


def _seconds(launcher: PlanLauncher, rotation: Rotation, clock: Clock, replays: int) -> float:
    calls = [functools.partial(launcher, *call) for call in rotation]
    # The first two calls plan and load.
    for call in calls[:2]:
        call()
    return clock(calls, replays)
