import runpy

import formulas
import numpy as np
import pytest
from folders import ROOT
from moe_support import EXPERTS, INTERMEDIATE, TOP_K, random_experts, random_inputs
from product_support import assert_product, product
from support import f32

import mirgen as mg

EXAMPLES = ROOT / "examples" / "moe"
GATE, UP, _ = random_experts("nvfp4").values()
INPUT_SCALES = np.linspace(2e-3, 9e-3, EXPERTS, dtype=f32)


def exact_product(row, bank, expert):
    return product(formulas.quantize(row, mg.nvfp4, INPUT_SCALES[expert]), bank[expert])


def test_the_fp4_by_fp4_chain(backend):
    gate_and_up = runpy.run_path(EXAMPLES / "fp4_chain.py")["gate_and_up"]
    x, ids, _ = random_inputs(9)
    ids[4, 1] = -1
    *products, order = backend.run(gate_and_up, x, ids, GATE, UP, INPUT_SCALES, np.arange(EXPERTS))
    assert sorted(order) == [-1, *np.flatnonzero(ids >= 0)]
    for actual, bank in zip(products, (GATE, UP), strict=True):
        rows = [exact_product(x[None, a // TOP_K], bank, ids.flat[a]) for a in order[:-1]]
        assert_product(actual, np.concatenate([*rows, np.zeros((1, INTERMEDIATE))]))


def test_the_one_token_chain(backend):
    through_expert = runpy.run_path(EXAMPLES / "one_token.py")["through_expert"]
    x, selected = random_inputs(1)[0], np.array([3, 0, -1], np.int32)
    for rank, expert in enumerate(selected):
        y = backend.run(through_expert, x, GATE, INPUT_SCALES, selected, rank)
        assert_product(y, exact_product(x, GATE, expert) * (expert >= 0))


@pytest.mark.parametrize(
    ("example", "printed"), [("fp4_chain.py", "gate (12, 64)"), ("one_token.py", "gives (1, 64)")]
)
def test_the_examples_run(capsys, example, printed):
    runpy.run_path(EXAMPLES / example, run_name="__main__")
    assert printed in capsys.readouterr().out
