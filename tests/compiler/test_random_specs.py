"""Random specs: whatever the language can say, the kernel must compute as the reference does."""

import os

import numpy as np
import pytest
from random_specs import random_operator

from mirgen.check import hardships
from mirgen.check.comparison import compare
from mirgen.check.devices import EMULATOR, Gpu
from mirgen.check.samples import sample_arguments

# MIRGEN_TEST_SEEDS=1000 searches further.
SEEDS = range(int(os.environ.get("MIRGEN_TEST_SEEDS", "60")))


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize(
    "seed", [pytest.param(one, marks=[pytest.mark.slow] * (one >= 12)) for one in SEEDS]
)
def test_kernel_agrees_with_reference(backend, seed):
    device = EMULATOR if backend.name == "emulator" else Gpu()
    launcher = random_operator(seed)._launcher
    (variant,) = launcher.listed_variants
    rng = np.random.default_rng(seed)

    plain = sample_arguments(variant, 5, rng)
    compare(launcher, variant, plain, device, "strided" if seed % 2 else "dense")

    awkward = hardships.with_extreme_values(variant, sample_arguments(variant, 7, rng), rng)
    awkward = hardships.with_other_layouts(hardships.with_bad_ids(variant, awkward, seed, rng))
    compare(launcher, variant, awkward, device, "unaligned" if seed % 3 else "dense")
