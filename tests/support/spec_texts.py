"""Small spec files, and a way to import the packages that are generated from them."""

import importlib.util
import textwrap

from mirgen.packages.contents import package_contents
from mirgen.packages.folder import update_folder
from mirgen.packages.spec_files import load_spec, load_specs

HEADER = """\
import mirgen as mg
rows, width = mg.Dim("rows"), mg.Dim("width", static=True)
matrix = mg.Tensor(mg.f32, rows, width)
"""

DOUBLE = """
@mg.operator(x=matrix, variants=[{"width": 8}, {"width": 16}])
def double(x):
    "Twice x."
    return x * 2
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def write_spec(path, text=DOUBLE):
    """The text starts on line 4."""
    return write(path, HEADER + textwrap.dedent(text))


def generate(out, *specs):
    update_folder(out, package_contents(load_specs(specs)))
    return out


def import_package(folder):
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    exec(compile(spec.loader.get_source(spec.name), spec.origin, "exec"), vars(module))
    return module


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def load_operators(path):
    return list(load_spec(path).operators.values())
