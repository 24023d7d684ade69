"""A stored kernel runs only for the program that it was written for."""

import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from spec_texts import generate, import_package, snapshot, write, write_spec

import mirgen as mg
from mirgen.packages.manifest import MANIFEST, read_manifest

SPEC = """
import own_settings as settings

@mg.operator(x=matrix, variants=[{"width": 8}])
def scale(x):
    y = x[:, : settings.COLUMNS] * settings.K
    return getattr(mg, settings.FUNCTION)(y).to(settings.TYPE)

@mg.kernel(template="shift.cu.j2", grid=rows * settings.BLOCKS, block=8, returns=matrix, x=matrix,
           variants=[{"width": 8}])
def shift(x):
    return x + 1
"""
TEMPLATE = """
{{ signature }} {
  out[blockIdx.x * 8 + threadIdx.x] = x[blockIdx.x * x_stride0 + threadIdx.x] + 1;
}
"""
PRODUCT = """
import own_settings as settings

@mg.operator(x=mg.Tensor(mg.bf16, rows, 64), w=mg.Tensor(mg.nvfp4, 64, 64),
             variants=[{"w": settings.WEIGHT}])
def project(x, w):
    return mg.matmul(x, w)
"""
FP8_ROWS = """
@mg.operator(x=mg.Tensor(mg.fp8_row, rows, 128), w=mg.Tensor(mg.mxfp4, 64, 128),
             variants=[{"w": mg.mxfp4}])
def project(x, w):
    return mg.matmul(x, w)
"""
X = np.full((2, 8), 8, np.float32)
AGAIN = "no longer means what the kernels .* generate the package again"


@pytest.fixture
def settings(monkeypatch):
    """An installed module, which a package does not carry."""
    module = types.ModuleType("own_settings")
    vars(module).update(K=2, TYPE=mg.f32, COLUMNS=8, FUNCTION="sqrt", BLOCKS=1, WEIGHT=mg.nvfp4)
    monkeypatch.setitem(sys.modules, "own_settings", module)
    return module


@pytest.fixture(params=["with digests", "as released"])
def package_of(request, tmp_path, settings):
    def make(text=SPEC):
        write(tmp_path / "shift.cu.j2", TEMPLATE)
        folder = generate(tmp_path / "kernels", write_spec(tmp_path / "spec.py", text))
        if request.param == "as released":
            manifest = read_manifest(folder)
            for operator in manifest.operators.values():
                for variant in operator["variants"]:
                    del variant["meaning"], variant["plan"]["Plan"]["signature"]
            (folder / MANIFEST).write_text(manifest.text())
        return folder

    return make


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    "change", [{"K": 5}, {"K": -2}, {"TYPE": mg.f16}, {"COLUMNS": 4}, {"FUNCTION": "log"}], ids=str
)
def test_a_changed_import_is_noticed_on_every_back_end(package_of, settings, backend, change):
    folder = package_of()
    assert backend.run(import_package(folder).scale, X).tolist() == [[4] * 8] * 2
    vars(settings).update(change)
    with pytest.raises(mg.MirgenError, match=AGAIN):
        backend.run(import_package(folder).scale, X)


def test_so_it_is_by_each_command(package_of, settings, mirgen):
    folder = package_of()
    settings.K = 5
    for command in (f"warm {folder} --arch sm_80", f"check {folder}", f"show {folder} scale"):
        assert "generate the package again" in mirgen(command, 1)


def test_an_edited_spec_or_template_is_noticed(package_of, settings):
    folder = package_of()
    settings.BLOCKS = 2
    with pytest.raises(mg.MirgenError, match=AGAIN):
        import_package(folder).shift(X)
    settings.BLOCKS = 1
    edit(folder / "specs/spec/spec.py", "] * settings.K", "] + settings.K")
    edit(folder / "specs/spec/shift.cu.j2", "+ 1;", "+ 2;")
    for name in ("scale", "shift"):
        with pytest.raises(mg.MirgenError, match=AGAIN):
            getattr(import_package(folder), name)(X)


def test_a_packed_weight_does_not_get_the_kernel_of_a_stored_one(package_of, settings):
    folder = package_of(PRODUCT)
    x = np.ones((1, 64), mg.bf16.numpy)
    weight = mg.ops.quantize(np.full((64, 64), 6, mg.bf16.numpy), mg.nvfp4, 1.0)
    assert import_package(folder).project(x, weight)[0, 0] == 384
    settings.WEIGHT = mg.nvfp4.packed
    with pytest.raises(mg.MirgenError, match=AGAIN):
        import_package(folder).project(x, mg.pack(weight))


def test_an_equal_copy_of_a_format_means_the_same(package_of, settings):
    folder = package_of(PRODUCT)
    settings.WEIGHT = copy = mg.Format("nvfp4", mg.e2m1, 16, mg.e4m3, "nearest", True, 1e-4)
    weight = mg.ops.quantize(np.full((64, 64), 6, mg.bf16.numpy), mg.nvfp4, 1.0)
    weight = mg.QuantizedTensor(copy, weight.data, weight.scales, weight.global_scale)
    assert import_package(folder).project(np.ones((1, 64), mg.bf16.numpy), weight)[0, 0] == 384


@pytest.mark.parametrize("package_of", ["as released"], indirect=True)
def test_an_older_product_of_fp8_rows_keeps_its_rounding(package_of, mirgen, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("mirgen.language.products.byte_obstacle", lambda *_: "none existed")
        folder = package_of(FP8_ROWS)
    assert "1 of 1 variants agree" in mirgen(f"check {folder}")
    third = np.full((1, 1), 1 / 3, np.float32)
    x = mg.QuantizedTensor(mg.fp8_row, np.ones((1, 128), mg.e4m3.numpy), third)
    weight = mg.ops.quantize(np.ones((64, 128), mg.bf16.numpy), mg.mxfp4)
    assert import_package(folder).project(x, weight)[0, 0] == 128 * third.astype(mg.bf16.numpy)


def test_comments_and_layout_change_nothing(package_of, backend):
    folder = package_of()
    edit(
        folder / "specs/spec/spec.py",
        "    y = x[:, : settings.COLUMNS] *",
        "    # Scaled.\n    y = x[:,:settings.COLUMNS]*",
    )
    edit(folder / "specs/spec/shift.cu.j2", "  out[", "  // One more.\n    out[")
    module = import_package(folder)
    assert [backend.run(one, X)[0, 0] for one in (module.scale, module.shift)] == [4, 9]


def test_check_runs_the_shipped_text(package_of, mirgen):
    folder = package_of()
    assert "2 of 2 variants agree" in mirgen(f"check {folder}")
    edit(folder / "kernels/scale-width8.cu", "2.0f", "2.0f * 2.0f")
    assert "FAILED  scale" in mirgen(f"check {folder}", 1)


def test_check_runs_the_kernels_of_other_gpus_too(tmp_path, settings, mirgen, monkeypatch):
    monkeypatch.setenv("MIRGEN_BACKEND", "emulator")
    text = PRODUCT.replace("variants=", "schedule=mg.Schedule(tile=(8, 64)), variants=")
    folder = generate(tmp_path / "kernels", write_spec(tmp_path / "spec.py", text))
    [for_hopper] = (folder / "kernels").glob("*.tma_*.cu")
    edit(for_hopper, "* 32.0f", "* 16.0f")
    assert "with schedule tma_" in mirgen(f"check {folder}", 1)


KILLED = """
import os, pathlib, sys
from mirgen.cli import main
replace, left = pathlib.Path.replace, int(sys.argv[1])
def dying(source, target):
    global left
    if (left := left - 1) < 0:
        os._exit(9)
    return replace(source, target)
pathlib.Path.replace = dying
main(sys.argv[2:])
"""


def listing(width):
    return (
        f'@mg.operator(x=matrix, variants=[{{"width": {width}}}])\ndef f(x):\n return x * {width}'
    )


@pytest.mark.slow
@pytest.mark.parametrize("existed", [False, True])
def test_a_killed_generate_never_blocks_the_next(tmp_path, existed):
    spec, folder = tmp_path / "spec.py", tmp_path / "kernels"
    wanted = snapshot(generate(tmp_path / "clean", write_spec(spec, listing(4))))
    for moves in range(20):
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            generate(folder, write_spec(spec, listing(2)))
        write_spec(spec, listing(3))
        command = [sys.executable, "-c", KILLED, str(moves), "generate", spec, "--out", folder]
        if not subprocess.run(command, check=False, capture_output=True).returncode:
            break
        if moves and (folder / "__init__.py").exists():
            with pytest.raises(mg.MirgenError, match="has not finished; generate"):
                import_package(folder)
        assert snapshot(generate(folder, write_spec(spec, listing(4)))) == wanted
    assert 4 < moves < 19
