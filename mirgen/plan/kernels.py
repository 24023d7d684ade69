"""Generated kernels and how to launch them, as plain data that a package can store."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from mirgen.ir.dims import Term, evaluate
from mirgen.plan.signature import Array, Signature

# What the host passes for a field, which `mirgen.runtime.parameters` lays out:
#   pointer, ids, factor    a buffer's address: plain, or in the struct of that name
#   stride, rows            an axis's stride in elements: plain, or as a RowStride
#   layout                  a ScaleLayout
#   matrices, map           a buffer as Matrices; as a TensorMap of boxes of `box` rows and bytes
#   scalar                  a Scalar parameter; `type` is the type that it is passed as
#   size, constant          the value of a Term; a number
#   lockers                 the device's Lockers
Kind: TypeAlias = Literal[
    "pointer",
    "ids",
    "factor",
    "stride",
    "rows",
    "layout",
    "matrices",
    "map",
    "scalar",
    "size",
    "constant",
    "lockers",
]

# A field's Term or a limit may name this size, which is the device's. No dim can have its name.
MULTIPROCESSORS = "#multiprocessors"


class Card(NamedTuple):
    """A model of GPU."""

    multiprocessors: int
    # The GB/s at which its memory is rated.
    bandwidth: int


@attrs.frozen
class Field:
    kind: Kind
    # A buffer's or scalar's name, a Term or a number.
    source: Term | float
    axis: int = 0
    type: str = "i64"
    box: tuple[Term, int] = (0, 0)


@attrs.frozen
class Kernel:
    source: str
    entry: str
    grid: Term
    block: tuple[int, int]
    shared_bytes: Term
    fields: tuple[Field, ...]
    # Whether the fields form one struct, and are not parameters of their own.
    bundled: bool
    # The entry for buffers that are not aligned to these many bytes, if `entry` needs that.
    general_entry: str | None = None
    alignments: Mapping[str, int] = attrs.field(factory=dict)
    # Buffers for which it takes no strides.
    contiguous: tuple[str, ...] = ()
    # Buffers that the host zeroes just before it.
    cleared: tuple[str, ...] = ()
    # Buffers that it stores only in part, which the host zeroes unless they came as `out=`.
    partial: tuple[str, ...] = ()
    reason: str = ""
    # Kernels of one step are alternatives. The first runs that is for this GPU, whose `limit` is
    # not negative, and whose `alignments` hold; the last always may.
    step: int = 0
    schedule: str = ""
    limit: Term = 0
    # If not 0, each block takes many tiles, and the grid is cut to this many a multiprocessor.
    blocks_per_sm: int = 0
    # That grid stays a multiple of this.
    grid_step: int = 1
    # By compute capability: the one GPU whose instructions it needs, the one that it was tuned
    # for, and those where other kernels take its place.
    needs: int | None = None
    tuned_for: int | None = None
    replaced_on: tuple[int, ...] = ()
    # If any, it runs only where one of these is the nearest that its step names.
    cards: tuple[Card, ...] = ()
    # What makes it slower than its author may expect.
    notes: tuple[str, ...] = ()
    # A temporary that it only copies. It is not launched where that can be a view instead.
    copies: str = ""

    def runs_on(self, capability: int) -> bool:
        return (
            self.needs in (None, capability)
            and self.tuned_for in (None, capability)
            and capability not in self.replaced_on
        )


def choose(kernels: Sequence[Kernel], own: Card, sizes: Mapping[str, Any]) -> Kernel:
    """Among those of one step that run on a GPU."""

    def distance(card: Card) -> float:
        return sum(abs(math.log(max(a, 1) / b)) for a, b in zip(own, card, strict=True))

    nearest = min((card for one in kernels for card in one.cards), key=distance, default=None)
    known = {**sizes, MULTIPROCESSORS: own.multiprocessors}
    usual = (one for one in kernels if not one.cards or nearest in one.cards)
    return next(one for one in usual if evaluate(one.limit, known) >= 0)


@attrs.frozen
class Plan:
    """Everything that runs for one variant."""

    signature: Signature
    kernels: tuple[Kernel, ...]
    temporaries: tuple[Array, ...]
    # (output, input) pairs that may be the very same array.
    in_place: frozenset[tuple[str, str]]
