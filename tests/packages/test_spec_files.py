import os
import sys
from pathlib import Path

import numpy as np
import pytest
from spec_texts import DOUBLE, HEADER, load_operators, snapshot, write, write_spec

import mirgen as mg
from mirgen.packages.spec_files import stock_specs
from mirgen.specs import norms

ONES = np.ones((1, 8), np.float32)


def names(path):
    return [operator.__name__ for operator in load_operators(path)]


def scaling_spec(folder, factor, top="", body=""):
    write(folder / "helpers.py", f"FACTOR = {factor}")
    text = f"{top}\n@mg.operator(x=matrix)\ndef scale(x):\n    {body}\n    return x * FACTOR\n"
    return write_spec(folder / "spec.py", text)


@pytest.mark.parametrize("name", ["my specs/a-b.py", "v1.2.py", "größe.py", "math.py", "spec"])
def test_any_file_name_with_a_bom_and_crlf(tmp_path, name):
    path = write(tmp_path / name, "")
    path.write_text(f"import math\nmath.pi\n{HEADER}{DOUBLE}", "utf-8-sig", newline="\r\n")
    [double] = load_operators(path)
    assert (double(ONES) == 2).all()


@pytest.mark.parametrize("place", ["top", "body"])
@pytest.mark.parametrize(
    "statement",
    [
        "from helpers import FACTOR",
        "from .helpers import FACTOR",
        "import helpers; FACTOR = helpers.FACTOR",
        "from . import helpers; FACTOR = helpers.FACTOR",
    ],
)
def test_neighbours_of_one_name_do_not_collide(tmp_path, monkeypatch, place, statement):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    paths = [scaling_spec(tmp_path / str(n), n, **{place: statement}) for n in (3, 5)]
    before = snapshot(tmp_path)
    [three], [five] = map(load_operators, paths)
    assert (three(ONES)[0, 0], five(ONES)[0, 0]) == (3, 5)
    assert "helpers" not in sys.modules
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("has_init", [False, True])
def test_a_neighbouring_package(tmp_path, has_init):
    write(tmp_path / "lib/numbers.py", "from helpers import FACTOR")
    if has_init:
        write(tmp_path / "lib/__init__.py", "")
    [scale] = load_operators(
        scaling_spec(tmp_path, 7, top="import lib.numbers; FACTOR = lib.numbers.FACTOR")
    )
    assert scale(ONES)[0, 0] == 7


def test_an_edit_of_the_same_size_and_time_is_seen(tmp_path):
    for factor in (3, 5):
        path = scaling_spec(tmp_path, factor, top="from helpers import FACTOR")
        os.utime(tmp_path / "helpers.py", (1, 1))
        assert load_operators(path)[0](ONES)[0, 0] == factor


def test_a_neighbour_never_shadows_mirgen(tmp_path):
    write(tmp_path / "mirgen.py", "raise RuntimeError")
    assert names(write_spec(tmp_path / "spec.py")) == ["double"]


def test_only_its_own_public_operators_are_exported(tmp_path):
    write_spec(tmp_path / "other.py", DOUBLE + "make = lambda f: mg.operator(x=matrix)(f)")
    text = """
    from other import double, make
    from mirgen.specs.norms import rms_inverse

    @make
    def _private(x): return x

    @make
    def public(x): return x

    alias = public
    """
    assert names(write_spec(tmp_path / "spec.py", text)) == ["public"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:", "spec.py:4: SyntaxError"),
        ("1 / 0", "spec.py:4: ZeroDivisionError"),
        ("import absent", "spec.py:4: ModuleNotFoundError: No module named 'absent'"),
        ("from .absent import x", "spec.py:4: ModuleNotFoundError: No module named 'absent'"),
        ("raise SystemExit(3)", "spec.py:4: SystemExit"),
        ("mg.Tensor(3)", "spec.py:4: a Tensor's type"),
        ("import faulty", "faulty.py:2: NameError"),
        ("\0", "spec.py:"),
        (DOUBLE + "first = double" + DOUBLE, "spec.py:5: two operators are named double"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, text, message):
    write(tmp_path / "faulty.py", "\nundefined")
    with pytest.raises(mg.MirgenError) as caught:
        load_operators(write_spec(tmp_path / "spec.py", text))
    assert str(caught.value).startswith(message)


def test_a_path_that_is_no_spec(tmp_path):
    with pytest.raises(mg.MirgenError, match="does not exist"):
        load_operators(tmp_path / "absent.py")
    with pytest.raises(mg.MirgenError, match="is a folder"):
        load_operators(tmp_path)


def test_stock_specs_are_ordinary_modules():
    assert any(norms.rms_inverse in spec.operators.values() for spec in stock_specs())
    assert norms.rms_inverse in load_operators(Path(norms.__file__))
