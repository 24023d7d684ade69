"""Packages that users have generated must keep working.

data/format_1 and data/format_2 are two of them, and are never edited, formatted or generated again.
If a test here fails, the fault is in mirgen. A new format gets a new folder beside them.
"""

import hashlib
import json

import numpy as np
import pytest
from folders import DATA
from spec_texts import import_package, snapshot

import mirgen as mg
from mirgen.check import devices
from mirgen.check.cases import check_variant
from mirgen.packages.loader import Package
from mirgen.packages.meaning import is_comparable, meaning_of

DIGESTS = {
    "format_1": "174665dd100a1100837ad5f3cf28981d1150591d3f82306d2c2d111846102829",
    "format_2": "546869f0457bc3590ff33f8ca4c3188794c77114d1af08e3bc8520e9260ba342",
}
OPERATORS = ["look_up", "two_steps", "two_products"]


@pytest.fixture(params=DIGESTS)
def folder(request):
    return DATA / request.param


def test_it_is_still_frozen(folder):
    contents = b"".join(text for _, text in sorted(snapshot(folder).items()))
    assert hashlib.sha256(contents).hexdigest() == DIGESTS[folder.name]


@pytest.mark.parametrize("name", OPERATORS)
def test_a_spec_keeps_its_digest_until_the_revision_is_raised(name):
    folder = DATA / "format_2"
    [stored] = json.loads((folder / "manifest.json").read_text())["operators"][name]["variants"]
    [variant] = Package(folder).launcher(name).listed_variants
    is_same = meaning_of(variant.program) == stored["meaning"]
    assert is_same == is_comparable(stored["meaning"])


def test_its_launchers_serve_an_unlisted_size(folder):
    module = import_package(folder)
    x = np.ones((1, 3), np.float32)
    assert module.two_steps(x).tolist() == [[3, 1, 1]]
    assert mg.workspace_bytes(module.two_steps, x) > 0


@pytest.mark.backends("emulator", "emulator900", "cupy")
@pytest.mark.parametrize("name", OPERATORS)
def test_its_stored_kernels_agree_with_the_reference(backend, folder, name):
    launcher = Package(folder).launcher(name)
    [variant] = launcher.listed_variants
    stored = snapshot(folder / "kernels").values()
    assert all(kernel.source.encode() in stored for kernel in variant.plan.kernels)
    device = devices.Gpu() if backend.name == "cupy" else devices.EMULATOR
    assert check_variant(launcher, variant, device, 0) > 0
