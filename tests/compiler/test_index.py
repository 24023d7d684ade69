"""Index expressions against plain integers."""

import itertools
import operator
import random

import pytest

from mirgen.compiler.lowering.index import Index, abbreviate
from mirgen.compiler.lowering.locals import TOKEN, Locals, Spread
from mirgen.compiler.lowering.positions import Position, windows

NUMBERS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)


class CInt(int):
    """C++ divides toward zero, so generated code must never divide a negative number."""

    def __truediv__(self, other):
        assert self >= 0
        return CInt(self // other)

    def __mod__(self, other):
        assert self >= 0
        return CInt(int(self) % other)

    def __add__(self, other):
        return CInt(int(self) + other)

    def __sub__(self, other):
        return CInt(int(self) - other)

    def __mul__(self, other):
        return CInt(int(self) * other)


class Space:
    """A thread and a step, and every pair of their values."""

    def __init__(self):
        self.locals = Locals()
        self.thread, self.step = self.locals.new("thread", "int"), self.locals.loop("step", 3, True)
        self.thread.size = self.thread.team = 16
        self.thread.spread = Spread(lane=self.thread, lanes=1)
        self.points = [(thread, step) for step, thread in itertools.product(range(3), range(16))]

    def expand(self, code):
        def replace(token):
            local = self.locals.all[int(token[1])]
            return f"({self.expand(local.definition.code)})" if local.definition else local.hint

        return TOKEN.sub(replace, code)

    def values(self, index):
        code = compile(self.expand(str(index)), "index", "eval")
        return [eval(code, {"thread": CInt(t), "step": CInt(s)}) for t, s in self.points]

    def random_indices(self, rng):
        """Each index with the values that it should have."""
        made = [(Index.of(self.thread), [t for t, _ in self.points])]
        made.append((Index.of(self.step), [s for _, s in self.points]))
        for _ in range(25):
            index, values = rng.choice(made[-3:])
            number = rng.choice(NUMBERS)
            if rng.random() < 0.3:
                other, others = rng.choice(made)
                sums = [one * number + two for one, two in zip(values, others, strict=True)]
                made.append((index * number + other, sums))
            else:
                apply = rng.choice((operator.add, operator.mul, operator.floordiv, operator.mod))
                number *= rng.choice((1, -1)) if apply in (operator.add, operator.mul) else 1
                made.append((apply(index, number), [apply(one, number) for one in values]))
        return made


@pytest.mark.parametrize("seed", range(100))
def test_code_range_and_spread_match_plain_integers(seed):
    space = Space()
    for whole, values in space.random_indices(random.Random(seed)):
        for index in (whole, abbreviate(whole, space.locals)) if whole.terms else (whole,):
            assert space.values(index) == values
            assert index.low <= min(values) <= max(values) <= index.high
            lanes = min(index.spread.lanes, 16)
            assert values == [values[at - at % lanes] for at in range(len(values))]
            assert space.step in index.spread.loops or values == values[:16] * 3


@pytest.mark.parametrize("seed", range(20))
def test_windows_are_aligned_in_bounds_and_hold_their_elements(seed):
    space, rng = Space(), random.Random(seed)
    for index, _ in space.random_indices(rng):
        first, stride = index * rng.choice((1, 4, 8)), rng.choice((1, 2, 3, -1))
        wanted = [first + (stride * i + 3 + rng.choice((0, 5)) - first.low) for i in range(4)]
        size = max(one.high for one in wanted) + 1
        found = windows([Position((), one) for one in wanted], size)
        for one, (start, width, place) in zip(wanted, found, strict=True):
            assert start.index + place == one
            assert 0 <= place < width
            assert all(
                at % width == 0 and 0 <= at <= size - width for at in space.values(start.index)
            )


def test_digits_join_again():
    space = Space()
    flat = Index.of(space.step) * 16 + Index.of(space.thread)
    assert flat // 6 * 6 + flat % 6 == flat
    assert flat // 16 == Index.of(space.step)
