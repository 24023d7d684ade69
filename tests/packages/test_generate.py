import hashlib
import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
from folders import ROOT
from spec_texts import DOUBLE, generate, import_package, snapshot, write, write_spec

import mirgen as mg
from mirgen.packages.contents import exported_launchers, package_contents
from mirgen.packages.folder import find_drift
from mirgen.packages.loader import Package
from mirgen.packages.manifest import read_manifest
from mirgen.packages.spec_files import stock_specs
from mirgen.plan import kernels as plan
from mirgen.plan import storage
from mirgen.plan.storage import from_data, to_data

ONES = np.ones((2, 8), np.float32)

AWKWARD = r'''
own = mg.Format("own", mg.e4m3, 8, mg.f32)
TEXTS = ('*/ """ \\ {{ x }}', "it's\n", "größe", *(f"long option {n}" for n in range(6)))

@mg.operator(
    int=matrix, float=mg.Scalar(mg.f32), größe=mg.Choice(*TEXTS), format=mg.Choice(own, mg.mxfp8),
    variants=[{"width": 8}],
)
def größe(int, /, float=1e20, *, größe=TEXTS[0], format=own):
    """"Quotes" \"\"\" */ \\N{x} {{ y }} {% z %} \x00
        indented \\"""
    return {"int": int * float, "float": mg.quantize(int, format)}

@mg.operator(x=mg.Tensor(mg.f32, rows, width, mutable=True))
def an_operator_with_a_name_that_is_long_enough_to_break_lines(x):
    x.store(x + 1)

@mg.operator(x=matrix, packed=mg.Choice(False, True))
def either(x, packed=False):
    return mg.quantize(x, mg.mxfp8) if packed else x
'''

WITH_TEMPLATE = """
@mg.kernel(template="cuda/fill.cu.j2", grid=rows, block=32, returns=matrix, x=matrix)
def _fill(x):
    return x * 0 + 4

@mg.pipeline(x=matrix, variants=[{"width": 8}])
def scaled_fill(x):
    if width == 4:
        from lib.late import FACTOR
    else:
        from helpers import FACTOR
    return _fill(x) * FACTOR
"""
FILL = """
{{ signature }} {
  if (threadIdx.x < {{ width }}) out[blockIdx.x * {{ width }} + threadIdx.x] = 4;
}
"""


@pytest.fixture
def spec(tmp_path):
    return write_spec(tmp_path / "spec.py")


@pytest.fixture
def package(tmp_path, spec):
    return generate(tmp_path / "kernels", spec)


def tool(*arguments, **options):
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_stock_package_is_up_to_date():
    contents = package_contents(stock_specs(), pins_products=True)
    assert find_drift(ROOT / "generated", contents) == {}, "make generate"


def test_the_stock_package_pins_every_kernel_that_a_users_would_hold():
    whole = package_contents(stock_specs())
    entries = [
        one
        for own in read_manifest(ROOT / "generated").operators.values()
        for one in own["variants"]
    ]
    pinned = {name: digest for one in entries for name, digest in one.get("digests", {}).items()}
    shipped = {
        f"kernels/{name}": text for name, text in snapshot(ROOT / "generated/kernels").items()
    }
    assert {*pinned, *shipped} == {name for name in whole if name.startswith("kernels/")}
    assert shipped.items() <= whole.items()
    assert len(shipped) < len(pinned)
    assert all(hashlib.sha256(whole[name]).hexdigest()[:16] == one for name, one in pinned.items())


def test_stored_plans_equal_new_ones():
    fresh = exported_launchers(stock_specs())
    for launcher in Package(ROOT / "generated").launchers:
        expected = [variant.plan for variant in fresh[launcher.declaration.name].listed_variants]
        assert [variant.plan for variant in launcher.listed_variants] == expected


def test_a_plan_may_gain_fields(monkeypatch):
    old = to_data(plan.Field("size", ("*", 2, "rows")))

    @attrs.frozen
    class Field(plan.Field):
        later: tuple[int, ...] = ()

    new = to_data(Field("size", 1, later=(8, 64)))
    with pytest.raises(mg.MirgenError, match="upgrade mirgen"):
        from_data(new)
    monkeypatch.setitem(storage._MAKERS, "Field", Field)
    assert from_data(old) == Field("size", ("*", 2, "rows"))
    assert from_data(new).later == (8, 64)


def test_the_text_depends_on_the_spec_alone(tmp_path):
    for seed, newline in (("1", "\n"), ("2", "\r\n")):
        spec = write_spec(tmp_path / seed / "spec.py", AWKWARD)
        spec.write_text(spec.read_text("utf-8"), "utf-8", newline=newline)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        tool(
            "mirgen", "generate", spec, ROOT / "specs/fusions.py", cwd=spec.parent, env=environment
        )
    assert snapshot(tmp_path / "1/generated") == snapshot(tmp_path / "2/generated") != {}


def test_awkward_names_and_texts_survive(tmp_path):
    folder = generate(tmp_path / "awkward", write_spec(tmp_path / "spec.py", AWKWARD))
    module = import_package(folder)
    result = module.größe(ONES, 3.0)
    assert type(result) is module.GrößeResult
    assert (result.int == 3).all()
    assert result.float.format.name == "own"
    assert inspect.getdoc(module.größe).startswith('"Quotes" """ */ \\N{x} {{ y }} {% z %} \0\n')
    assert inspect.signature(module.größe).parameters["größe"].default == '*/ """ \\ {{ x }}'
    assert ") -> Array | mg.QuantizedTensor[Array]:" in (folder / "__init__.py").read_text("utf-8")
    tool("ruff", "format", "--diff", "--no-cache", "--line-length=100", folder / "__init__.py")


def test_launchers_are_typed(tmp_path):
    generate(tmp_path / "awkward", write_spec(tmp_path / "spec.py", AWKWARD))
    text = """
    from typing import assert_type
    import numpy as np
    import mirgen as mg
    from awkward import größe

    def use(x: np.ndarray) -> None:
        assert_type(größe(x).float, mg.QuantizedTensor[np.ndarray])
        größe(x, größe="unlisted")  # type: ignore[arg-type]
    """
    write(tmp_path / "user.py", text)
    files = ("user.py", "awkward/__init__.py")
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    tool("mypy", "--strict", "--follow-imports=silent", *files, cwd=tmp_path, env=environment)


@pytest.mark.parametrize("name", ["int", "Literal", "load_package"])
def test_a_name_that_the_package_needs_is_refused(tmp_path, name):
    spec = write_spec(tmp_path / "spec.py", DOUBLE.replace("double", name))
    with pytest.raises(mg.MirgenError, match=f"spec.py:5: operator '{name}'"):
        generate(tmp_path / "out", spec)


def test_two_specs_may_share_a_file_name_but_not_an_operator(tmp_path, spec):
    other = write_spec(tmp_path / "b/spec.py")
    with pytest.raises(mg.MirgenError, match="double is also declared"):
        generate(tmp_path / "out", spec, other)
    write_spec(other, DOUBLE.replace("double", "triple").replace("* 2", "* 3"))
    module = import_package(generate(tmp_path / "out", spec, other))
    assert (module.triple(module.double(ONES)) == 6).all()


@pytest.mark.backends("reference", "emulator")
def test_a_moved_package_serves_unlisted_sizes_without_its_spec(tmp_path, backend):
    write(tmp_path / "src/helpers.py", "FACTOR = 2")
    write(tmp_path / "src/lib/late.py", "FACTOR = 3")
    write(tmp_path / "src/unrelated.py", "")
    write(tmp_path / "src/cuda/fill.cu.j2", FILL)
    generate(tmp_path / "out", write_spec(tmp_path / "src/my-spec.py", WITH_TEMPLATE))
    shutil.rmtree(tmp_path / "src")
    module = import_package((tmp_path / "out").rename(tmp_path / "moved"))
    assert (module.scaled_fill(ONES) == 8).all()
    assert (module.scaled_fill(ONES[:, :4]) == 12).all()
    assert mg.workspace_bytes(module.scaled_fill, ONES) >= ONES.nbytes
    assert not list(tmp_path.rglob("unrelated.py"))


def test_a_spec_that_reads_a_data_file_is_refused(tmp_path):
    write(tmp_path / "sizes.txt", "8")
    reading = 'import pathlib; pathlib.Path(__file__).with_name("sizes.txt").read_text()'
    with pytest.raises(mg.MirgenError, match="carries only"):
        generate(tmp_path / "out", write_spec(tmp_path / "spec.py", reading + DOUBLE))


@pytest.mark.backends("emulator")
def test_listed_variants_run_the_stored_text(package, backend):
    path = package / "kernels/double-width8.cu"
    path.write_text(path.read_text().replace("2.0f", "5.0f"))
    assert (import_package(package).double(ONES) == 5).all()


@pytest.mark.backends("emulator")
def test_a_variant_never_gets_the_kernel_of_another(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("WIDTH", "4")
    text = "import os" + DOUBLE.replace("8", 'int(os.environ["WIDTH"])')
    folder = generate(tmp_path / "out", write_spec(tmp_path / "spec.py", text))
    monkeypatch.setenv("WIDTH", "8")
    assert (import_package(folder).double(ONES) == 2).all()


def test_identical_text_is_stored_once(tmp_path):
    spec = write_spec(tmp_path / "spec.py", DOUBLE.replace("16", "8"))
    assert len(list(generate(tmp_path / "out", spec).rglob("*.cu"))) == 1


def test_a_launcher_fuses_into_another_spec(package):
    double = import_package(package).double

    @mg.operator(x=mg.Tensor(mg.f32, mg.Dim("rows"), 8))
    def quadruple(x):
        return double(double(x))

    assert (quadruple(ONES) == 4).all()


def test_stale_files_go_and_other_files_stay(package, spec):
    write(package / "kernels/mine.cu", "mine")
    generate(package, write_spec(spec.with_name("new.py"), DOUBLE.replace("16", "32")))
    kernels = {path.name for path in (package / "kernels").iterdir()}
    assert kernels == {"double-width8.cu", "double-width32.cu", "mine.cu"}
    assert [path.name for path in (package / "specs").iterdir()] == ["new"]


@pytest.mark.parametrize("name", ["__init__.py", "manifest.json", "kernels/double-width8.cu"])
def test_a_file_that_it_did_not_write_is_never_overwritten(tmp_path, spec, name):
    write(tmp_path / "out" / name, "{}")
    with pytest.raises(mg.MirgenError, match=name):
        generate(tmp_path / "out", spec)
    assert snapshot(tmp_path / "out") == {name: b"{}"}


def test_it_does_not_write_through_a_link(tmp_path, package, spec):
    (package / "kernels").symlink_to((package / "kernels").rename(tmp_path / "elsewhere"))
    before = snapshot(tmp_path / "elsewhere")
    with pytest.raises(mg.MirgenError, match="outside the package"):
        generate(package, write_spec(spec, DOUBLE.replace("16", "32")))
    assert snapshot(tmp_path / "elsewhere") == before


@pytest.mark.parametrize("failing_move", range(6))
def test_a_failure_midway_loses_nothing(package, spec, monkeypatch, failing_move):
    before, replace, moves = snapshot(package), Path.replace, iter(range(100))

    def unreliable(source, target):
        if next(moves) == failing_move:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(mg.MirgenError, match="No space left"):
        generate(package, write_spec(spec, DOUBLE.replace("16", "32")))
    assert snapshot(package) == before


def test_a_checkout_with_boms_and_crlf_is_the_same_package(package, spec):
    sources = [variant.plan for variant in Package(package).launchers[0].listed_variants]
    for name, contents in snapshot(package).items():
        (package / name).write_text(contents.decode(), "utf-8-sig", newline="\r\n")
    before = snapshot(package)
    assert [variant.plan for variant in Package(package).launchers[0].listed_variants] == sources
    assert snapshot(generate(package, spec)) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: json.dumps(data)[:-9], "damaged"),
        (lambda data: json.dumps(data).replace('"width": 8', '"width": 9'), "damaged"),
        (lambda data: "[]", "damaged"),
        (lambda data: json.dumps(data | {"files": [3]}), "damaged"),
        (lambda data: json.dumps(data | {"files": ["../spec.py"]}), "outside the package"),
        (lambda data: json.dumps(data | {"files": ["/spec.py"]}), "outside the package"),
        (lambda data: json.dumps({"format": 3}), "upgrade mirgen"),
    ],
)
def test_a_bad_manifest_is_explained(tmp_path, package, spec, change, message):
    path = package / "manifest.json"
    path.write_text(change(json.loads(path.read_text())))
    before = snapshot(tmp_path)
    with pytest.raises(mg.MirgenError, match=message):
        import_package(package)
    with pytest.raises(mg.MirgenError, match=message):
        generate(package, spec)
    assert snapshot(tmp_path) == before


def test_a_missing_kernel_is_named(package):
    (package / "kernels/double-width8.cu").unlink()
    with pytest.raises(mg.MirgenError, match=r"double-width8\.cu is missing"):
        _ = Package(package).launchers[0].listed_variants[0].plan
