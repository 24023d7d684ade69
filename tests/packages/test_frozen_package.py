"""Packages that users have generated must keep working.

data/format_1 is one of them, and is never edited, formatted or generated again. If a test here
fails, the fault is in mirgen. A new format gets a new folder beside it.
"""

import hashlib

import numpy as np
import pytest
from folders import DATA
from spec_texts import import_package, snapshot

import mirgen as mg
from mirgen.check import devices
from mirgen.check.cases import check_variant
from mirgen.packages.loader import Package

FOLDER = DATA / "format_1"
DIGEST = "174665dd100a1100837ad5f3cf28981d1150591d3f82306d2c2d111846102829"


def test_it_is_still_frozen():
    contents = b"".join(text for _, text in sorted(snapshot(FOLDER).items()))
    assert hashlib.sha256(contents).hexdigest() == DIGEST


def test_its_launchers_serve_an_unlisted_size():
    module = import_package(FOLDER)
    x = np.ones((1, 3), np.float32)
    assert module.two_steps(x).tolist() == [[3, 1, 1]]
    assert mg.workspace_bytes(module.two_steps, x) > 0


@pytest.mark.backends("emulator", "emulator900", "cupy")
@pytest.mark.parametrize("name", ["look_up", "two_steps", "two_products"])
def test_its_stored_kernels_agree_with_the_reference(backend, name):
    launcher = Package(FOLDER).launcher(name)
    [variant] = launcher.listed_variants
    stored = snapshot(FOLDER / "kernels").values()
    assert all(kernel.source.encode() in stored for kernel in variant.plan.kernels)
    device = devices.Gpu() if backend.name == "cupy" else devices.EMULATOR
    assert check_variant(launcher, variant, device, 0) > 0
