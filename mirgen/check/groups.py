"""Finds the parameters that describe a program's groups, and makes values for them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mirgen.check.roles import integer_parameters
from mirgen.ir.dims import concrete, dims_in, evaluate, term_of
from mirgen.ir.graph import Program
from mirgen.ir.layouts import TILED

_USUAL_TOP_K = 8


def extent_parameters(program: Program) -> set[str]:
    """Those that place rows or scales. With arbitrary values, groups would overlap."""
    return {
        name
        for one in program.groupings
        for node in (one.given.rows, one.offsets, one.given.scale_offsets)
        if node is not None
        for name in integer_parameters(node)
    }


def group_sizes(program: Program, groups: int, rows: int) -> dict[str, int]:
    """Sizes for the dims that count groups and matrices, or that limit a group's rows."""
    sizes: dict[str, int] = {}
    for one in program.groupings:
        sizes |= dict.fromkeys(dims_in(one.given.max_rows), rows)
        for term in (term_of(one.rows.shape[0]), one.given.matrices):
            sizes |= dict.fromkeys(dims_in(term), groups)
    return sizes


def sample_groups(
    program: Program, sizes: Mapping[str, int], rng: np.random.Generator, routed: bool = False
) -> dict[str, np.ndarray]:
    """By parameter. The groups cover all rows, in no order.

    As few as can be are empty, unless the rows are `routed`, as `routed_ids` would send them.
    """
    sampled: dict[str, np.ndarray] = {}
    for one in program.groupings:
        count, capacity = concrete((*one.rows.shape, *one.group.shape), sizes)
        owners = np.append(rng.permutation(count), rng.integers(count, size=capacity))
        if routed:
            owners = routed_ids((-(-capacity // _USUAL_TOP_K), _USUAL_TOP_K), count, rng).ravel()
        rows = np.bincount(owners[:capacity], minlength=count)
        matrices = evaluate(one.given.matrices, sizes)
        vectors = {
            one.given.rows: rows,
            one.offsets: _shuffled_starts(rows, rng),
            one.indices: rng.permutation(count) % matrices,
            one.given.scale_offsets: _shuffled_starts(rows + -rows % TILED.ROWS, rng),
        }
        for node, values in vectors.items():
            sampled |= dict.fromkeys(integer_parameters(node) if node else (), values)
    return sampled


def routed_ids(shape: tuple[int, ...], groups: int, rng: np.random.Generator) -> np.ndarray:
    """As a router picks them: at random, and distinct along the last axis where they can be."""
    *tokens, slots = shape
    return rng.random((*tokens, max(groups, slots))).argsort()[..., :slots] % groups


def _shuffled_starts(lengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    order, starts = rng.permutation(len(lengths)), np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]
    return starts
