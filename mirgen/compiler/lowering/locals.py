"""The variables of a kernel, before they have names and an order.

Code is text in which a token stands for another local, so the text itself says what it needs:

    «7»      local 7 as a whole              «7:a:b»  its element a*i + b
    «7[]»    local 7 as an array             «i:a:b»  the number a*i + b
    «7!»     its name, inside its own definition

No text of the user's ever goes into code.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import attrs

from mirgen.ir.requests import MAX_THREADS
from mirgen.ir.types import DType

TOKEN = re.compile(r"«(\d+|i)(?::(-?\d+):(-?\d+)|(\[\]|!))?»")
ELEMENT_NUMBER = "«i:1:0»"


@attrs.frozen
class Spread:
    """How a value differs between the threads of a row, and between turns of a loop."""

    loops: frozenset[Local] = frozenset()
    # The variable that counts threads, and how many aligned neighbours hold the same value.
    lane: Local | None = None
    lanes: int = MAX_THREADS


UNIFORM = Spread()


def merge(spreads: Iterable[Spread]) -> Spread:
    merged = UNIFORM
    for spread in spreads:
        merged = Spread(
            merged.loops | spread.loops, merged.lane or spread.lane, min(merged.lanes, spread.lanes)
        )
    return merged


@attrs.frozen
class Formula:
    """The code of element `i`. A `simple` one needs no brackets around it."""

    code: str
    simple: bool = True


@attrs.frozen
class Listed:
    """The code of each element in turn."""

    codes: tuple[str, ...]


@attrs.frozen
class Routine:
    """Statements: `head`, then `body` for each value of `variable`, then `tail`.

    It is the local's own declaration that `head` follows, if the local has a type.
    """

    head: tuple[str, ...] = ()
    variable: Local | None = None
    body: tuple[str, ...] = ()
    tail: tuple[str, ...] = ()
    # Locals that must exist by then, though no statement names them.
    needs: tuple[Local, ...] = ()
    # Whether the whole block meets at a barrier in it.
    waits: bool = False
    # Whether `body` only stores, and so may wait until later turns have loaded.
    defers: bool = False


@attrs.define(eq=False, repr=False)
class Local:
    number: int
    hint: str
    type: str
    width: int = 1
    spread: Spread = UNIFORM
    # None for a loop's variable, and for one that the template declares.
    definition: Formula | Listed | Routine | None = None
    comment: str = ""
    # Whether it stays a variable even where it could be written into its one use.
    named: bool = False

    # For an index variable: its range, and how many neighbours count on through it together.
    size: int = 0
    team: int = 1
    # For a loop's variable: whether the loop is unrolled, so that values can outlive it.
    unrolled: bool = True
    # For a loop that runs a number of times known only at run time: the code of that number.
    bound: str = ""
    # For a loop that is not unrolled: how many turns to write out together. 0 lets NVRTC choose.
    batch: int = 0
    # Whether `in_batches` runs that loop, and so the variable is a BatchedStep.
    is_batched: bool = False
    # For a row number from ids: -1 says that the id was out of range.
    checked: bool = False
    # For a load: the registers that it fills.
    words: int = 0
    # For a load: the code of its address, and of the test without which it gives zeros.
    address: str = ""
    guard: str = ""
    # The same elements as stored bits, and the values before the rounding that made them.
    packed: Local | None = None
    unrounded: tuple[Local, DType] | None = None
    # Whether it only indexes a Vector, and so is written out wherever it is used.
    is_alias: bool = False

    def __str__(self) -> str:
        return f"«{self.number}»"

    @property
    def order(self) -> tuple[int, ...]:
        return (self.number,)

    @property
    def each(self) -> str:
        """Element `i`."""
        return self.at(0, 1)

    @property
    def array(self) -> str:
        return f"«{self.number}[]»"

    @property
    def itself(self) -> str:
        return f"«{self.number}!»"

    def at(self, offset: int, stride: int = 0) -> str:
        return str(self) if self.width == 1 else f"«{self.number}:{stride}:{offset}»"

    def codes(self) -> Sequence[str]:
        match self.definition:
            case Formula(code):
                return [code]
            case Listed(codes):
                return codes
            case Routine(head, _, body, tail, needs):
                return [*head, *map(str, needs), *body, *tail]
        return []


class Locals:
    """Makes the locals of one function."""

    def __init__(self) -> None:
        self.all: list[Local] = []
        self._shared: dict[tuple[str, str], Local] = {}

    def new(self, hint: str, type: str, width: int = 1, spread: Spread = UNIFORM) -> Local:
        self.all.append(Local(len(self.all), hint, type, width, spread))
        return self.all[-1]

    def scalar(self, hint: str, type: str, code: str, spread: Spread = UNIFORM) -> Local:
        """A named constant. The same code always gives the same one."""
        if (type, code) not in self._shared:
            local = self._shared[type, code] = self.new(hint, type, 1, spread)
            local.definition, local.named = Formula(code, simple=False), True
        return self._shared[type, code]

    def routine(self, definition: Routine) -> Local:
        """Statements that define no value."""
        local = self.new("", "")
        local.definition = definition
        return local

    def loop(self, hint: str, size: int, unrolled: bool) -> Local:
        variable = self.new(hint, "int")
        variable.spread = Spread(loops=frozenset({variable}))
        variable.size, variable.unrolled = size, unrolled
        return variable

    def original(self, local: Local) -> Local:
        """The local that `local` is only another name for."""
        while isinstance(local.definition, Formula):
            token = TOKEN.fullmatch(local.definition.code)
            if token is None or token[1] == "i":
                break
            source = self.all[int(token[1])]
            if (source.width, source.type, source.each) != (local.width, local.type, token[0]):
                break
            local = source
        return local


def affine(elements: Sequence[tuple[Local, int]]) -> str | None:
    """The code of element `i`, if the elements are evenly spaced in one local."""
    source, first = elements[0]
    stride = elements[1][1] - first if len(elements) > 1 else 0
    if all(one is source and at == first + stride * i for i, (one, at) in enumerate(elements)):
        return source.at(first, stride)
    return None
