"""Runs commands and programs beside a private cache."""

import os
import subprocess
import sys

import pytest

from mirgen import cli
from mirgen.backends.cache import cubins as cache
from mirgen.backends.cuda.nvrtc import Cubin


@pytest.fixture
def mirgen(capsys, tmp_path, monkeypatch):
    """Runs a command with an empty cache, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, status=0):
        with pytest.raises(SystemExit) as caught:
            cli.main(command.split())
        out, err = capsys.readouterr()
        assert caught.value.code == status, out + err
        return out + err

    return run


@pytest.fixture
def instant_compiler(monkeypatch):
    """For tests of which kernels are cached, and not of what they hold."""
    monkeypatch.setattr(cache, "compile_cubin", lambda *_: Cubin(b"cubin", (12, 9), {}))


def start_python(*arguments, **variables):
    pipe, environment = subprocess.PIPE, os.environ | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def output_of(child):
    output, errors = child.communicate(timeout=300)
    assert child.returncode == 0, errors
    return output
