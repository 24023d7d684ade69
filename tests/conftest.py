"""The `backend` fixture, a private cache, and the skipping of GPU tests."""

import functools
import os
import shutil
import tempfile

import pytest

from mirgen.backends.cuda.driver import Gpu, gpu_count
from mirgen.backends.emulator import compiler
from mirgen.backends.emulator.device import Emulator

pytest.register_assert_rewrite("support", "formulas", "product_support", "serving_support")

from product_support import force  # noqa: E402, F401
from serving_support import instant_compiler, mirgen  # noqa: E402, F401
from support import Backend, CuPyBackend, TorchBackend  # noqa: E402

DEFAULT_BACKENDS = ("reference", "emulator", "cupy")
GPU_BACKENDS = ("cupy", "software", "torch")
CLASSES = {
    "cupy": CuPyBackend,
    "software": CuPyBackend,
    "torch": TorchBackend,
    "torch_cpu": TorchBackend,
    "torch_emulator": TorchBackend,
}
EMULATED_ARCHS = {"emulator": 800, "torch_emulator": 800, "emulator900": 900, "emulator1000": 1000}

_gpu_count = functools.cache(gpu_count)


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): the back ends that a test runs on")
    config.addinivalue_line("markers", "sanitize: a short set for compute-sanitizer")
    config.addinivalue_line("markers", "slow: left out by `make test` and `make test-vllm`")
    for name in ("MIRGEN_BACKEND", "MIRGEN_NO_COMPILE", "MIRGEN_RECORD", "MIRGEN_TUNING"):
        os.environ.pop(name, None)
    # An xdist worker inherits the folder. MIRGEN_TEST_CACHE_DIR keeps one between runs.
    if not hasattr(config, "workerinput"):
        folder = os.environ.get("MIRGEN_TEST_CACHE_DIR")
        if not folder:
            folder = tempfile.mkdtemp(prefix="mirgen-tests-")
            config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["MIRGEN_CACHE_DIR"] = folder


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "backend" in metafunc.fixturenames and not any("backend" in one.args[0] for one in marks):
        chosen = metafunc.definition.get_closest_marker("backends")
        cases = [
            pytest.param(name, marks=[pytest.mark.gpu] if name in GPU_BACKENDS else [])
            for name in (chosen.args if chosen else DEFAULT_BACKENDS)
        ]
        metafunc.parametrize("backend", cases, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _gpu_count():
        pytest.skip("needs a GPU")


@pytest.fixture
def backend(request, monkeypatch):
    """Runs a test on DEFAULT_BACKENDS, or on those that its `backends` mark names.

    "software" is CuPy with sm_80's conversions, whatever the GPU. "emulator900" and
    "emulator1000" take the branches for those targets' hardware conversions. "torch_cpu" is
    the reference on PyTorch tensors, and "torch_emulator" the emulator.
    """
    name = request.param
    if name in EMULATED_ARCHS:
        if not compiler.available():
            pytest.skip("the emulator needs a C++ compiler")
        monkeypatch.setenv("MIRGEN_BACKEND", "emulator")
        monkeypatch.setattr(Emulator, "arch", EMULATED_ARCHS[name])
    if name == "software":
        monkeypatch.setattr(Gpu, "options", ("-DSOFTWARE_CVT",))
    return CLASSES.get(name, Backend)(name)
