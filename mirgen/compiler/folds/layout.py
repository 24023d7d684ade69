"""What a fold's kernel needs to know of how its threads share a piece."""

from __future__ import annotations

from typing import Any

import attrs

from mirgen.ir.graph import Node

THREADS = 128


@attrs.frozen
class Layout:
    template: str
    # A block takes one tile of a span's elements over one piece.
    tiles: int
    heads: int
    # The entries that a block takes in each turn, and the fewest that are worth a piece.
    turn: int
    shortest_piece: int
    # The blocks that fill a GPU, and those that a multiprocessor holds.
    enough_blocks: int
    blocks_per_sm: int
    reason: str
    # The statements of the functions that give the score and each member's terms.
    score: list[str] | None
    terms: dict[Node, list[str]]
    context: dict[str, Any]
