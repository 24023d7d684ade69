"""Each thread waits for the kernel before, and only then touches an array."""

import re

import numpy as np
import pytest
from product_support import random_weight
from spec_support import operator
from support import normal

import mirgen as mg
from mirgen.backends.emulator import device
from mirgen.backends.emulator.kernel import EmulatedKernel
from mirgen.cli.selection import launchers_in
from mirgen.files import TEMPLATES

WAIT = re.compile(r"^ +wait_for_earlier_kernel\(\);$", re.MULTILINE)
tokens = mg.Dim("tokens")
ROWS, PER_GROUP = mg.Tensor(mg.bf16, tokens, 64), mg.Tensor(mg.i32, 2)
X, SIZES = normal(2, 64), np.ones(2, np.int32)


def row_kernel(_):
    @mg.operator(x=ROWS)
    def tiled(x):
        return mg.quantize(x, mg.mxfp8, layout="tiled")

    tiled(X)


def template_kernel(folder):
    (folder / "first.cu.j2").write_text("{{ signature }} { out[0] = x[0]; }")
    one = mg.Tensor(mg.i32, 1)

    @mg.kernel(template=str(folder / "first.cu.j2"), grid=1, block=1, returns=one, x=PER_GROUP)
    def first(x):
        return x[:1]

    first(SIZES)


def row_body(body):
    return lambda _: operator(body, x=ROWS)(X)


def dense_product(_):
    @mg.operator(x=ROWS, weight=mg.Tensor(mg.bf16, 2, 64))
    def dense(x, weight):
        return mg.matmul(x, weight)

    dense(X, X)


def grouped_product(bank):
    @mg.operator(x=ROWS, bank=mg.Tensor(mg.mxfp4, 2, 64, 64), sizes=PER_GROUP)
    def grouped(x, bank, sizes):
        return mg.matmul(x, bank, mg.Groups(sizes, sizes))

    grouped(X, bank, SIZES)


def late_product(_):
    grouped_product(random_weight("mxfp4", 2, 64, 64))


def guessing_product(_):
    grouped_product(mg.pack(random_weight("mxfp4", 2, 64, 64)))


@pytest.fixture
def touched_early(backend, monkeypatch, tmp_path):
    """Gives the addresses of those arrays, after a call whose last kernel may lack one wait."""
    launch, early, left_out = EmulatedKernel.launch, set(), []

    def watched(self, grid, block, shared_bytes, parameters, arrays):
        early.clear()
        places = launch(self, grid, block, shared_bytes, parameters, arrays)
        early.update(arrays[place][0] for place in places)

    def emulated(source, entry, arch):
        if left_out and not entry.startswith("pack"):
            wait = [*WAIT.finditer(source)][left_out[0]]
            source = source[: wait.start()] + source[wait.end() :]
        return EmulatedKernel(source, entry, arch)

    def run(call, *without):
        left_out[:] = without
        call(tmp_path)
        return set(early)

    monkeypatch.setattr(EmulatedKernel, "launch", watched)
    monkeypatch.setattr(device, "_emulated", emulated)
    return run


# With each of the waits that the kernel reaches. Only a guess may read the groups before them.
CASES = [
    (80, row_kernel, [0, 1], ()),
    (80, template_kernel, [0], ()),
    (80, row_body(mg.cumsum), [0], ()),
    (80, row_body(lambda x: mg.top_k(x, 40)[1]), [0], ()),
    (80, dense_product, [0], ()),
    (90, dense_product, [0, 1], ()),
    (90, late_product, [0, 2], ()),
    (90, guessing_product, [0, 1], [SIZES.ctypes.data]),
]


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(("capability", "call", "waits", "allowed"), CASES)
def test_no_wait_is_missing_and_none_could_be(
    touched_early, monkeypatch, capability, call, waits, allowed
):
    monkeypatch.setattr(device.Emulator, "arch", 10 * capability)
    assert touched_early(call) == set(allowed)
    for wait in waits:
        assert touched_early(call, wait) - set(allowed), wait


def test_those_are_all_the_waits_that_the_templates_have():
    found = {
        path.name: len(WAIT.findall(text))
        for path in TEMPLATES.rglob("*.j2")
        if WAIT.search(text := path.read_text("utf-8"))
    }
    expected = {"kernel_signature.cu.j2": 1, "portable.cu.j2": 1, "hopper.cu.j2": 3}
    expected |= {"base.cu.j2": 1, "cumsum.cu.j2": 1, "top_k.cu.j2": 1}
    assert found == expected


def test_no_stock_kernel_lets_a_load_move_above_its_wait():
    variants = [variant for one in launchers_in(None) for variant in one.listed_variants]
    sources = {kernel.source for variant in variants for kernel in variant.plan.kernels}
    assert sources
    for source in sources:
        assert WAIT.search(source)
        assert "__restrict__ " not in source.replace("must not be __restrict__", "")
