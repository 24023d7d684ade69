"""Which NVRTC loads, among libraries that only tell their version and targets."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from serving_support import output_of, start_python

from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.backends.cuda import libcuda, libnvrtc
from mirgen.backends.cuda.libnvrtc import find_nvrtc
from mirgen.errors import MirgenError
from mirgen.plan.targets import DEFAULT_TARGET, Target

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

NVRTC = """
const char* nvrtcGetErrorString(int status) { return ""; }
int nvrtcVersion(int* major, int* minor) { *major = %d; *minor = %d; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int* all) { all[0] = 90; all[1] = %d; return 0; }
"""
DRIVER = "int cuDriverGetVersion(int* version) { *version = %d; return %d; }"
WHEELS = {12: "site/nvidia/cuda_nvrtc/lib", 13: "site/nvidia/cu13/lib"}


def build(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


class Machine:
    """One with no driver and no NVRTC, until a test gives it some."""

    def __init__(self, root, monkeypatch):
        self.root = root
        for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "MIRGEN_NVRTC"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("MIRGEN_CACHE_DIR", str(root / "cache"))
        monkeypatch.setattr(sys, "path", [str(root / "site"), *sys.path])
        monkeypatch.setattr(libcuda, "LIBRARY", str(root / "libcuda.so.1"))
        paths = libnvrtc._paths
        monkeypatch.setattr(
            libnvrtc, "_paths", lambda major: (p for p in paths(major) if root in Path(p).parents)
        )

    def driver(self, version, status=0):
        build(self.root / "libcuda.so.1", DRIVER % (version, status))

    def nvrtc(self, major, minor, newest=100, folder=None):
        path = self.root / (folder or WHEELS[major]) / f"libnvrtc.so.{major}"
        return build(path, NVRTC % (major, minor, newest))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def refusal(target=DEFAULT_TARGET, driver_version=None):
    with pytest.raises(MirgenError) as caught:
        fetch_cubin("", target, label="kernel", driver_version=driver_version)
    return str(caught.value)


@pytest.mark.parametrize(
    ("driver", "variable", "expected"),
    [
        (None, "", (12, 8)),
        (12040, "", (12, 8)),
        (13000, "", (13, 0)),
        (14000, "", (13, 0)),
        (13000, "12", (12, 8)),
        (None, "13", (13, 0)),
    ],
)
def test_the_driver_or_the_variable_chooses(machine, monkeypatch, driver, variable, expected):
    machine.nvrtc(12, 8)
    machine.nvrtc(13, 0)
    if driver:
        machine.driver(driver)
    monkeypatch.setenv("MIRGEN_NVRTC", variable)
    assert find_nvrtc(DEFAULT_TARGET).version == expected


def test_a_toolkits_stub_is_no_driver(machine):
    machine.nvrtc(12, 8)
    machine.nvrtc(13, 0)
    machine.driver(13000, status=34)
    assert find_nvrtc().version == (12, 8)


@pytest.mark.parametrize(("driver", "major"), [(13000, 12), (12040, 13)])
def test_the_only_one_serves(machine, driver, major):
    machine.driver(driver)
    machine.nvrtc(major, 0)
    assert find_nvrtc().version == (major, 0)


def test_a_target_that_the_first_does_not_know_goes_to_the_next(machine, monkeypatch):
    machine.nvrtc(12, 9)
    assert "12.9 does not know sm_110a" in refusal(Target(110))
    assert "`pip install --upgrade 'nvidia-cuda-nvrtc==13.*'`" in refusal(Target(110))
    machine.nvrtc(13, 0, newest=110)
    assert [find_nvrtc(Target(one)).version for one in (110, 90)] == [(13, 0), (12, 9)]
    monkeypatch.setenv("MIRGEN_NVRTC", "12")
    assert "12.9 does not know sm_110a" in refusal(Target(110))


def test_a_cuda_12_driver_is_never_told_to_install_nvrtc_13(machine, monkeypatch):
    advice = "nvidia-cuda-nvrtc-cu12`"
    machine.driver(12080)
    assert "cannot load NVRTC; install it" in refusal()
    assert advice in refusal()
    machine.nvrtc(12, 4, newest=89)
    assert advice in refusal(Target(100))
    machine.nvrtc(13, 0)
    assert "cannot load code from NVRTC 13.0" in refusal(Target(100), (12, 8))
    assert advice in refusal(Target(100), (12, 8))
    monkeypatch.setenv("MIRGEN_NVRTC", "13")
    assert "unset MIRGEN_NVRTC" in refusal(driver_version=(12, 8))


def test_the_variable_is_never_passed_over(machine, monkeypatch):
    machine.nvrtc(13, 0)
    monkeypatch.setenv("MIRGEN_NVRTC", "12")
    assert "cannot load NVRTC 12, which MIRGEN_NVRTC names" in refusal()
    monkeypatch.setenv("MIRGEN_NVRTC", "12.8")
    assert "MIRGEN_NVRTC must be 12 or 13, not '12.8'" in refusal()


@pytest.mark.parametrize(
    ("variable", "lib"), [("CUDA_HOME", "lib64"), ("CUDA_PATH", "lib64"), ("CONDA_PREFIX", "lib")]
)
def test_a_toolkit_serves_after_the_wheels(machine, monkeypatch, variable, lib):
    monkeypatch.setenv(variable, str(machine.root / "toolkit"))
    machine.nvrtc(12, 6, folder=f"toolkit/{lib}")
    machine.nvrtc(13, 0)
    assert find_nvrtc().version == (12, 6)
    machine.nvrtc(12, 8)
    assert find_nvrtc().version == (12, 8)


def test_the_systems_loader_is_asked(machine):
    folder = machine.nvrtc(12, 6, folder="elsewhere").parent
    script = (
        "import sys, mirgen.backends.cuda.nvrtc as n; sys.path.clear(); print(n.nvrtc_version())"
    )
    child = start_python("-c", script, LD_LIBRARY_PATH=str(folder), MIRGEN_NVRTC="12")
    assert output_of(child) == "(12, 6)\n"


def test_the_builtins_are_loaded_from_beside_it(machine):
    builtins = build(machine.nvrtc(13, 0).with_name("libnvrtc-builtins.so.13.0"), "int unused;")
    find_nvrtc()
    assert str(builtins) in Path("/proc/self/maps").read_text()


def test_a_damaged_library_is_named_or_passed_over(machine):
    damaged = machine.nvrtc(12, 8)
    damaged.write_text("cut short")
    assert str(damaged) in refusal()
    machine.nvrtc(13, 0)
    assert find_nvrtc().version == (13, 0)


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("cupy-cuda12x nvidia-cuda-nvrtc-cu12", "ok       CuPy"),
        ("cupy-cuda13x nvidia-cuda-nvrtc-cu12 nvidia-cuda-nvrtc", "ok       CuPy"),
        ("cupy-cuda12x nvidia-cuda-nvrtc", "`pip uninstall nvidia-cuda-nvrtc`"),
        ("cupy-cuda13x nvidia-cuda-nvrtc-cu12", "`pip install 'nvidia-cuda-nvrtc==13.*'`"),
    ],
)
def test_doctor_notes_a_cupy_that_will_take_the_wrong_one(mirgen, monkeypatch, installed, expected):
    versions = dict.fromkeys(installed.split(), "1")
    monkeypatch.setattr(sys.modules["mirgen.cli.doctor"], "_installed", lambda *names: versions)
    assert expected in mirgen("doctor")
