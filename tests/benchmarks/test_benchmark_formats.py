"""The benchmark's own decoder and its checks, on the CPU at small sizes."""

import importlib

import pytest

import mirgen as mg
from mirgen import ops

torch = pytest.importorskip("torch")

INT4 = mg.Format("int4", mg.i4, 128, mg.bf16)
INT4_ZERO = mg.Format("int4_zero", mg.u4, 128, mg.bf16, zero="integer")
PAIRINGS = [
    (mg.fp8_block128, mg.fp8_group128),
    (mg.fp8_row, mg.fp8_row),
    (mg.int8_row, mg.int8_row),
    (INT4_ZERO, None),
    (INT4, mg.fp8_row),
    (mg.mxfp4, mg.fp8_row),
    (mg.nvfp4, None),
]


@pytest.fixture
def module(monkeypatch):
    """Imports a module of the benchmark, which then makes its operands on the CPU."""
    monkeypatch.setattr("benchmarks.inputs.DEVICE", "cpu")
    torch.manual_seed(0)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def passes_its_check_and_a_wrong_result_fails(trial, module):
    with pytest.raises(module("checking").WrongResultError):
        trial.check(1.1 * trial.call(0))
    trial.check(trial.call(0))


@pytest.mark.parametrize("format", [*dict(PAIRINGS), mg.fp8_tensor, mg.mxfp8], ids=str)
def test_the_decoder_agrees_with_dequantize(module, format):
    bank = module("inputs").weights(2, 256, 256, format=format)
    values = module("checking").values
    expected = ops.dequantize(bank).float()
    torch.testing.assert_close(values(bank[1]), expected[1], rtol=2**-8, atol=0)
    assert torch.equal(values(bank[1], [200, 3]), values(bank[1])[[200, 3]])


@pytest.mark.parametrize("formats", PAIRINGS, ids=str)
def test_products_are_checked(module, formats):
    cases = module("product_cases")
    pairing, load = cases.Pairing(*formats), module("routing").Load(3, experts=4, top_k=2)
    for operands in cases.Dense(3, 256, 256, pairing, 1), cases.Grouped(load, 256, 256, pairing, 1):
        trial = operands.ours(packed=True, tolerance=module("checking").FORMAT_TOLERANCE)
        passes_its_check_and_a_wrong_result_fails(trial, module)


def test_a_layer_that_quantizes_is_checked(module):
    moe = module("suites.moe")
    model = moe.Model("small", experts=4, top_k=2, hidden=256, intermediate=128)
    case = moe.quantizing_layer(model, mg.fp8_block128, mg.fp8_group128, tokens=5)
    operands = case.make_operands(1)
    for contender in case.contenders:
        passes_its_check_and_a_wrong_result_fails(contender.prepare(operands), module)


def test_no_two_cases_share_a_name(module):
    suites = [
        module(f"suites.{name}")
        for name in ("products", "moe", "formats", "decode", "everyday", "sweep")
    ]
    names = [case.name for suite in suites for table in suite.tables() for case in table.cases]
    assert len(set(names)) == len(names)


def test_a_plain_product_is_checked(module):
    cases = module("product_cases")
    operands = cases.Dense(3, 256, 256, cases.Pairing(None), 1)
    for trial in operands.ours(True, module("checking").PRODUCT_TOLERANCE), operands.bf16():
        passes_its_check_and_a_wrong_result_fails(trial, module)


@pytest.mark.parametrize("window", [None, 20])
def test_attention_is_checked(module, window):
    keys = module("suites.decode").Keys(batch=2, context=48, turns=1)
    passes_its_check_and_a_wrong_result_fails(keys.paged(window=window), module)


def test_the_sweep_draws_other_cases_from_another_seed(module, monkeypatch):
    sweep, drawn = module("suites.sweep"), []
    for seed in (0, 0, 1):
        monkeypatch.setattr(sweep, "SEED", seed)
        drawn.append({case.name for table in sweep.tables() for case in table.cases})
    assert drawn[0] == drawn[1]
    assert len(drawn[0] - drawn[2]) >= 40
    counts = [int(name.rpartition("=")[2]) for name in drawn[0] | drawn[2]]
    assert all(one < 8192 and one.bit_count() > 1 for one in counts)
