"""Code that has run on formulas gives the same answer for all sizes that meet its assumptions."""

import operator
import random

import pytest

from mirgen.ir.dims import least
from mirgen.runtime.code import Code, SizedValues
from mirgen.runtime.formulas import Assumptions, variable

ARITHMETIC = (operator.add, operator.sub, operator.mul, least, min, max, lambda a, b: abs(a) - b)
DIVISIONS = (operator.floordiv, operator.mod)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def random_program(seed, sizes):
    """Its steps follow from the seed, and which values they take from its comparisons."""
    rng, values = random.Random(seed), [*sizes, 0, 1, 2, 4, -3]
    for _ in range(8):
        a, b, c = (values[rng.randrange(len(values))] for _ in range(3))
        step = rng.choice(ARITHMETIC + DIVISIONS + COMPARISONS)
        if step in COMPARISONS:
            values.append(a if step(a, b) else c)
        else:
            values.append(step(a, b) if step in ARITHMETIC or b else c)
    return tuple(values)


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_what_is_found_for_other_sizes_is_what_ints_give(first_seed):
    served = refused = 0
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(-seed)
        own, *others = (tuple(rng.randrange(-4, 20) for _ in range(3)) for _ in range(30))
        assumed, code = Assumptions(own), Code("read", ["sized"])
        with assumed.noting():
            sized = SizedValues(code)
            code.add(f"return {sized.of(random_program(seed, map(variable, range(3))))}")
        read, resize = code.function(), sized.finder(assumed)
        assert resize(own) is not None
        for sizes in (own, *others):
            assert (resize(sizes) is not None) == assumed.hold_for(sizes)
            if assumed.hold_for(sizes):
                assert read(resize(sizes)) == random_program(seed, sizes)
            served, refused = (
                served + assumed.hold_for(sizes),
                refused + (not assumed.hold_for(sizes)),
            )
    assert min(served, refused) > 300
