"""The layout that serves any fold: each lane holds a few neighbouring elements of the result."""

from __future__ import annotations

import math

from mirgen.compiler.callbacks import Callback, Callbacks
from mirgen.compiler.cuda.code_size import code_size
from mirgen.compiler.folds.grouping import Fold
from mirgen.compiler.folds.layout import THREADS, Layout
from mirgen.compiler.folds.terms import Terms
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local, Spread
from mirgen.ir.dims import static_size
from mirgen.ir.graph import Node
from mirgen.ir.requests import WARP

_VECTOR = 8
_TURNS_A_PIECE = 4
# In instructions. Longer terms keep enough loads in flight, and copies would only slow NVRTC.
_LONGEST_TURN = 8000


def lanes_layout(kernel: Callbacks, fold: Fold, widest: int = _VECTOR) -> Layout:
    terms, width = Terms(kernel, fold), fold.size // fold.heads
    vector = math.gcd(widest, width)
    chunks = fold.size // fold.spans // vector
    lanes = min(WARP, 1 << (chunks - 1).bit_length())

    def callback() -> tuple[Callback, Local, Index]:
        own, j = terms.callback()
        chunk = own.parameter("chunk", size=chunks * fold.spans)
        chunk.team, chunk.spread = math.gcd(chunks, lanes), Spread(lane=chunk, lanes=1)
        j.spread = Spread(lane=chunk, lanes=chunk.team)
        return own, j, Index.of(chunk) * vector

    def of_member(member: Node) -> list[str]:
        own, j, index = callback()
        if static_size(member.shape) == fold.size:
            return terms.of_member(own, member, j, index, vector)
        return terms.of_member(own, member, j, index // width, 1)

    score = None
    if fold.scores:
        own, j, index = callback()
        score = terms.at_head(own, fold.scores, j, index // width)
    members = {member: of_member(member) for member in fold.members}
    size = sum(code_size(lines) for lines in (score or [], *members.values()))
    if size > _LONGEST_TURN and vector > 1:
        return lanes_layout(kernel, fold, vector // 2)
    entries = 4 if vector >= 4 else 8
    while entries > 1 and entries * size > _LONGEST_TURN:
        entries //= 2
    turn = entries * THREADS // lanes
    return Layout(
        "fold/lanes.cu.j2",
        tiles=math.ceil(chunks / lanes),
        heads=fold.heads,
        turn=turn,
        shortest_piece=_TURNS_A_PIECE * turn,
        enough_blocks=512,
        blocks_per_sm=8,
        reason=f"{lanes} lanes share an entry, with {vector} of its values each",
        score=score,
        terms=members,
        context={"vector": vector, "lanes": lanes, "entries": entries, "bounds": terms.bounds()},
    )
