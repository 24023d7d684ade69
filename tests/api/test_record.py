import codecs
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from folders import DATA
from moe_support import random_experts, random_inputs
from serving_support import output_of, start_python
from spec_texts import DOUBLE, generate, import_package, load_operators, write, write_spec
from support import normal

import mirgen as mg
from mirgen import ops
from mirgen.api import launcher, record
from mirgen.backends.cache.cubins import is_cached
from mirgen.layers import GeGLU, MoE, SwiGLU
from mirgen.packages.records import read_record
from mirgen.plan.targets import DEFAULT_TARGET

pytestmark = pytest.mark.usefixtures("mirgen", "instant_compiler")

RECORD = Path("run.jsonl")
WARM = "warm run.jsonl --arch sm_90a"
CALL = "double(__import__('numpy').ones((2, 24), 'f4'))"


@pytest.fixture
def used(tmp_path, monkeypatch):
    """Turns recording on, and lists the variants that this process then runs."""
    variants = []

    def note_use(variant, package):
        variants.append(variant)
        record.note_use(variant, package)

    monkeypatch.setenv("MIRGEN_RECORD", str(tmp_path / RECORD))
    monkeypatch.setattr(launcher, "note_use", note_use)
    for one in vars(ops).values():
        if isinstance(one, launcher.Launcher):
            one._calls.clear()
    return variants


def run_double(spec, *widths):
    [double] = load_operators(write_spec(Path(spec)))
    for width in widths:
        double(np.ones((2, width), np.float32))


def assert_warm(variants):
    kernels = [one for variant in variants for one in variant.plan.kernels if one.runs_on(90)]
    assert kernels
    assert all(is_cached(one.source, DEFAULT_TARGET) for one in kernels)


def reglu(gate, up):
    return mg.maximum(gate, 0) * up


@pytest.mark.parametrize("activation", [SwiGLU(1.702, 7, 1), GeGLU(), reglu])
def test_a_layer_round_trips(activation, used, mirgen):
    layer = MoE(**random_experts("nvfp4"), activation=activation)
    for tokens in (1, 2, 3):
        layer(*random_inputs(tokens))
    mirgen(WARM)
    assert_warm(used)
    assert RECORD.read_text().count('"moe"') == 1


@pytest.mark.parametrize("name", ["mine", "mxfp4"])
def test_a_users_format_round_trips_whatever_its_name(name, used):
    format = mg.Format(name, mg.e2m1, 8, mg.e8m0, "floor")
    ops.dequantize(ops.quantize(normal(2, 32), format))
    variants, problems = read_record(RECORD)
    assert ([one.settings for one in variants], problems) == ([one.settings for one in used], [])


def test_a_record_of_the_first_release_opens_whole():
    lines = (DATA / "record_1.jsonl").read_text().splitlines()
    variants, problems = read_record(DATA / "record_1.jsonl")
    assert problems == []
    assert [one.label for one in variants] == [json.loads(line)["variant"] for line in lines]
    assert variants[0].settings["format"] == mg.Format("own", mg.e4m3, 16, mg.f32)
    assert variants[-2].settings["activation"] == SwiGLU(1.702, 7, 1)


def test_a_package_is_warmed_from_its_own_text(used, mirgen):
    folder = generate(Path("kernels"), write_spec(Path("spec.py")))
    source = folder / "kernels/double-width8.cu"
    write(source, source.read_text() + "// As another release wrote it.\n")
    for width in (8, 24):
        import_package(folder.absolute()).double(np.ones((2, width), np.float32))
    assert "2 compiled" in mirgen(WARM)
    assert_warm(used)


def test_a_project_that_has_moved_is_found(used, monkeypatch):
    run_double("laptop/app/spec.py", 24)
    shutil.move("laptop", "image")
    assert "cannot find" in read_record(RECORD)[1][0]
    monkeypatch.chdir("image")
    assert [one.label for one in read_record(".." / RECORD)[0]] == ["double(width=24)"]


def test_what_cannot_be_recorded_is_named_and_the_rest_is_warmed(used, mirgen):
    layer = MoE(**random_experts("nvfp4"), activation=lambda gate, up: gate * up)
    with pytest.warns(RuntimeWarning, match=r"cannot record moe\(.*<lambda> is not a global"):
        layer(*random_inputs(1))
    assert "activation=<lambda>" in mirgen(WARM, 1)
    assert_warm(used[:-1])


def test_processes_share_a_record_and_scripts_are_not_run_again():
    write_spec(Path("own_kernels.py"))
    write(Path("user.py"), f"from own_kernels import double\n{CALL}")
    write_spec(Path("guarded.py"), f"{DOUBLE}\nif __name__ == '__main__':\n    {CALL}")
    write_spec(Path("unguarded.py"), f"{DOUBLE}\n{CALL}")
    scripts = ["user.py", "guarded.py", "unguarded.py", "user.py"]
    for child in [start_python(one, MIRGEN_RECORD=str(RECORD)) for one in scripts]:
        output_of(child)
    variants, [problem] = read_record(RECORD)
    assert [one.label for one in variants] == ["double(width=24)"] * 2
    assert "unguarded.py would run the whole script" in problem


def test_half_a_line_is_an_error_until_it_is_written_whole(used):
    run_double("spec.py", 8, 16)
    os.truncate(RECORD, RECORD.stat().st_size - 5)
    assert "run.jsonl:2: the line is damaged" in read_record(RECORD)[1][0]
    run_double("spec.py", 16)
    variants, problems = read_record(RECORD)
    assert (len(variants), problems) == (2, [])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: (codecs.BOM_UTF8 + text.encode()) * 2,
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-16"),
        lambda text: f"# Recorded in staging\n// on Monday\n{text.rstrip()}".encode(),
    ],
)
def test_a_record_survives_editors(save, used):
    run_double("spec.py", 8)
    RECORD.write_bytes(save(RECORD.read_text()))
    variants, problems = read_record(RECORD)
    assert ({one.label for one in variants}, problems) == ({"double(width=8)"}, [])


def test_an_empty_record_proves_nothing(mirgen):
    RECORD.touch()
    assert "run.jsonl is empty" in mirgen(WARM, 1)


def test_a_later_version_is_named():
    write(RECORD, '{"mirgen_record": 2}')
    assert "version 2, but this mirgen reads up to 1" in read_record(RECORD)[1][0]


def test_another_file_is_neither_appended_to_nor_read(used):
    write(RECORD, "notes")
    with pytest.raises(mg.MirgenError, match="is not a record"):
        run_double("spec.py", 8)
    with pytest.raises(mg.MirgenError, match="is not a record"):
        read_record(RECORD)
    assert RECORD.read_text() == "notes"


def test_a_record_that_cannot_be_written_is_an_error(used):
    RECORD.mkdir()
    with pytest.raises(mg.MirgenError, match=r"cannot write to MIRGEN_RECORD=.*directory"):
        run_double("spec.py", 8)
