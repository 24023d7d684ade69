"""mirgen as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from folders import ROOT
from packaging.requirements import Requirement
from spec_texts import snapshot

SOURCES = ("mirgen", "specs", "templates", "generated", "pyproject.toml", "README.md")
# The dependencies and setuptools come from this environment, so no network is needed.
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet")

CALL = """
import numpy as np, mirgen as mg
from my_kernels import norm_to_nvfp4
q = norm_to_nvfp4(np.ones((2, 4096), np.float16), np.full(4096, 6, np.float16), 1.0)
print(mg.ops.dequantize(q, mg.f32).mean(), mg.__file__)
"""


def run(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE)


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source / "dist")
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    # A hook that runs the tests sets GIT_DIR, which would point these at the real repository.
    plain = {"PATH": os.environ["PATH"]}
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Test")):
        run("git", *command, cwd=source, env=plain)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("publish", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_an_installed_copy_does_the_main_job(tmp_path, publish):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            litter = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=litter)
        else:
            shutil.copy(ROOT / name, source)
    pip("install", publish(source), "--target", site, "--no-compile")
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "mirgen"}
    for own, installed in (("templates", "templates"), ("generated", "ops")):
        assert snapshot(site / "mirgen" / installed) == snapshot(source / own)
    shutil.rmtree(source)

    variables = {"PYTHONPATH": str(site), "MIRGEN_CACHE_DIR": str(tmp_path / "cache")}
    user = {"cwd": tmp_path, "env": os.environ | variables}
    mirgen = (sys.executable, site / "bin/mirgen")
    run(*mirgen, "generate", ROOT / "examples/norm_spec.py", "--out", "my_kernels", **user)
    assert "2 compiled" in run(*mirgen, "warm", "my_kernels", "--arch", "sm_80", **user)
    assert run(sys.executable, "-c", CALL, **user) == f"6.0 {site / 'mirgen/__init__.py'}\n"


def requirements_with(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [Requirement(line) for line in project["dependencies"] + optional]


def test_a_plain_install_takes_only_nvrtc_12_from_nvidia():
    names = [one.name for one in requirements_with() if one.name.startswith(("nvidia", "cuda"))]
    assert names == ["nvidia-cuda-nvrtc-cu12"]


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("nvidia-cuda-nvrtc-cu12", "12.8.93"),  # PyTorch 2.9.1
        ("nvidia-cuda-runtime-cu12", "12.8.90"),
        ("nvidia-cuda-nvrtc", "13.0.88"),  # PyTorch 2.14.1
        ("nvidia-cuda-runtime", "13.0.96"),
        ("cuda-bindings", "13.0.3"),
    ],
)
def test_no_extra_excludes_what_pytorch_pins(package, version):
    every = requirements_with("cu12", "cu13", "torch", "checkpoints", "transformers", "dev")
    assert all(version in one.specifier for one in every if one.name == package)
