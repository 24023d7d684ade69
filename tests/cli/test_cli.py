import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from folders import ROOT
from spec_texts import DOUBLE, write, write_spec

from mirgen import cli
from mirgen.backends.cuda.driver import gpu_count
from mirgen.backends.emulator import compiler
from mirgen.check import devices
from mirgen.check.samples import sample_arguments, sample_sizes
from mirgen.cli import selection, workloads

bench_module = sys.modules["mirgen.cli.bench"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command beside spec.py with an empty cache, and returns the stream that matters."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIRGEN_CACHE_DIR", str(tmp_path / "cache"))
    write_spec(tmp_path / "spec.py")

    def run(command, status=0):
        with pytest.raises(SystemExit) as caught:
            cli.main(command.split())
        out, err = capsys.readouterr()
        assert caught.value.code == status, out + err
        return err if status else out

    return run


def test_generate_and_check(run):
    assert "missing: __init__.py" in run("generate spec.py --out k --check", 1)
    assert not Path("k").exists()
    assert "5 written" in run("generate spec.py --out k")
    assert "up to date" in run("generate spec.py --out k --check")
    write(Path("k/kernels/double-width8.cu"), "edited")
    assert "changed: kernels/double-width8.cu" in run("generate spec.py --out k --check", 1)
    assert "1 written" in run("generate spec.py --out k")


def test_a_package_does_not_hide_its_spec(run):
    assert "would hide spec.py" in run("generate spec.py --out spec", 1)
    assert not Path("spec").exists()


def test_a_spec_does_not_replace_the_stock_package(run, monkeypatch):
    monkeypatch.setattr(sys.modules["mirgen.cli.generate"], "STOCK_PACKAGE", Path("generated"))
    assert "holds the stock operators" in run("generate spec.py", 1)


def test_warm_compiles_each_kernel_once(run):
    assert "sm_80, sm_90a: 4 compiled, 0 already" in run("warm spec.py --arch 80 --arch sm_90 -j2")
    run("generate spec.py --out k")
    assert "0 compiled, 2 already" in run("warm k spec.py --arch sm_90a")
    assert "2 compiled, 0 already" in run("warm k --arch sm_90a --force")


def test_warm_says_which_target_it_chose(run, monkeypatch):
    monkeypatch.setattr(selection, "gpu_count", lambda: 0)
    assert "Target: sm_90a, the default, as there is no GPU" in run("warm spec.py")


def test_warm_proves_a_cache_complete(run, monkeypatch):
    run("warm spec.py --arch sm_80")
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    assert "0 compiled" in run("warm spec.py --arch sm_80")
    errors = run("warm spec.py --arch sm_89", 1)
    assert "double(width=8): MIRGEN_NO_COMPILE" in errors
    assert "double(width=16): MIRGEN_NO_COMPILE" in errors


def test_warm_fails_if_it_cannot_store(run):
    write(Path("cache"), "a file, which not even root can put entries in")
    assert "cannot write to the cache" in run("warm spec.py --arch sm_80", 1)


def test_show_prints_the_compiled_text_and_its_resources(run):
    run("generate spec.py --out k")
    shown = run("show k double width=16 --arch sm_80")
    assert shown.startswith(Path("k/kernels/double-width16.cu").read_text())
    assert re.search(r"sm_80 double_kernel: [1-9]\d* registers; bytes: 0 spilled", shown)
    assert "// Why:" in run("show spec.py double width=24 --summary --arch sm_80")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("quantize", "format=nvfp4, global_scale=f32, layout='linear'"),
        ("quantize format=mxfp8 layout=tiled", "format=mxfp8, global_scale=None, layout='tiled'"),
        ("quantize global_scale=amax bank=true hidden=64", "hidden=64, x=bf16, format=nvfp4"),
        ("embedding table=f16", "table=f16"),
    ],
)
def test_settings_start_from_the_nearest_listed_variant(words, expected):
    assert expected in selection.pick_variant(words.split())[1].label


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate absent.py", "absent.py does not exist"),
        ("generate broken.py", "broken.py:4: NameError"),
        ("generate empty.py", "no operator is exported"),
        ("generate spec.py --out spec.py", "is a file"),
        ("generate spec.py --out spec.py/k", "cannot write"),
        ("warm spec.py --arch hopper", "not a GPU architecture"),
        ("warm unlisted.py", "no operator has a variant"),
        ("warm .", "manifest.json"),
        ("show spec.py", "name an operator; choose double"),
        ("show absent", "there is no operator 'absent'"),
        ("show unlisted.py double", "width needs a size"),
        ("show spec.py double width=wide", "width must be an int"),
        ("show spec.py double depth=3", "'depth' is not a static dim"),
        ("show spec.py double 8", "write name=value"),
        ("show quantize layout=round", "layout must be 'linear'"),
    ],
)
def test_an_error_is_one_line(run, command, message):
    write_spec(Path("broken.py"), "undefined")
    write_spec(Path("empty.py"), "")
    write_spec(Path("unlisted.py"), re.sub(r", variants=.*]", "", DOUBLE))
    [line] = run(command, 1).splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.skipif(sys.flags.dev_mode, reason="development mode shows tracebacks")
def test_even_a_bug_gives_no_traceback(run, monkeypatch):
    monkeypatch.setattr(selection, "load_specs", lambda paths: 1 / 0)
    assert run("warm", 1).startswith("error: unexpected ZeroDivisionError")


def test_bench_without_a_gpu(run):
    if gpu_count():
        pytest.skip("there is a GPU")
    assert "bench needs a GPU" in run("bench spec.py double", 1)


@pytest.mark.skipif(not compiler.available(), reason="the emulator needs a C++ compiler")
def test_bench_reports_against_the_copy_limit(run, monkeypatch):
    monkeypatch.setattr(bench_module, "Gpu", lambda: devices.EMULATOR)
    monkeypatch.setattr(bench_module, "_l2_bytes", lambda: 1 << 16)
    monkeypatch.setattr(bench_module, "_COPY_BYTES", 1 << 16)
    monkeypatch.setattr(bench_module, "seconds_per_call", lambda calls: 1e-6)
    row = run("bench spec.py double --rows 1024").splitlines()[-1]
    assert row.split() == ["1024", "1.00", "0.50", "66", "50%"]


@pytest.mark.gpu
def test_bench_on_a_gpu(run):
    share = run("bench quantize format=mxfp8 --rows 8192").split()[-1]
    assert 10 < int(share.removesuffix("%")) < 120


@pytest.mark.backends("emulator", "cupy")
def test_the_plain_copy_copies(backend):
    device = devices.EMULATOR if backend.name == "emulator" else devices.Gpu()
    call = workloads.copying(1 << 15, device).calls[0]
    (x,), out, *_ = call.args
    out[...] = 0
    call()
    assert np.array_equal(device.download(out), device.download(x))


@pytest.mark.parametrize(
    ("words", "row_bytes"),
    [
        ("rms_inverse hidden=256", 512 + 4),
        ("embedding table=bf16 hidden=256", 512 + 8 + 512),
        ("add_rms_norm_quantize format=mxfp8 hidden=256", 512 + 2 * 512 + 256 + 8),
        ("select_expert hidden=256", 2 * (128 + 16)),
    ],
)
def test_bench_counts_the_bytes_that_must_move(words, row_bytes):
    launcher, variant = selection.pick_variant(words.split())
    arguments = sample_arguments(variant, 128, np.random.default_rng(0))
    workload = workloads.rotating(launcher, arguments, devices.REFERENCE, 0)
    moved = workloads.bytes_moved(variant, sample_sizes(variant, 128), workload)
    assert moved == pytest.approx(128 * row_bytes, rel=0.01)


@pytest.mark.parametrize("rows", [2, 50])
def test_bench_counts_a_products_live_matrices_and_operations(rows):
    words = "grouped_matmul in_features=256 out_features=512 b=nvfp4.packed"
    launcher, variant = selection.pick_variant(words.split())
    arguments = sample_arguments(variant, rows, np.random.default_rng(0), groups=8)
    sizes, live = sample_sizes(variant, rows, groups=8), min(rows, 8)
    assert (arguments["rows"].sum(), np.count_nonzero(arguments["rows"])) == (rows, live)
    workload = workloads.rotating(launcher, arguments, devices.REFERENCE, 0)
    expected = live * 512 * (128 + 16) + rows * 2 * (256 + 512)
    assert workloads.bytes_moved(variant, sizes, workload) == pytest.approx(expected, rel=0.01)
    assert workloads.operations(variant, sizes) == 2 * rows * 256 * 512


def test_the_demo_checks_a_call_and_leaves_nothing(tmp_path):
    demo = ROOT / "examples/demo.py"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    out = subprocess.check_output([sys.executable, demo], cwd=tmp_path, env=environment, text=True)
    assert re.search(r"on the (CPU|GPU).*\nOK", out)
    assert list(tmp_path.iterdir()) == []


def test_the_commands_start_without_the_stock_package_which_may_be_out_of_date():
    script = "import sys, mirgen.cli; sys.exit('mirgen.ops' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
