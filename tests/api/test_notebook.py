"""What an operator shows in a notebook."""

import subprocess
import sys
import warnings
from html.parser import HTMLParser

import numpy as np
import pytest
from folders import ROOT
from spec_texts import generate, import_package, load_operators, write_spec

import mirgen as mg
from mirgen import ops

tokens, hidden = mg.Dim("tokens"), mg.Dim("hidden", static=True)
matrix = mg.Tensor(mg.f32, tokens, hidden)
STOCK = [name for name in ops.__all__ if name.islower()]


class Page(HTMLParser):
    """An operator's HTML as a browser reads it."""

    def __init__(self, operator):
        super().__init__()
        self.text, self.tags, self.sections = "", set(), {}
        self._open, self._titles = [], []
        self.feed(operator._repr_html_())
        assert not self._open

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        if tag == "details":
            self._titles.pop()

    def handle_data(self, data):
        self.text += data
        for title in self._titles:
            self.sections[title] += data
        if self._open[-1] == "summary":
            self._titles.append(data)
            self.sections[data] = ""


def centering(**options):
    @mg.operator(x=matrix, **options)
    def center(x):
        """Subtracts each row's mean."""
        average = mg.mean(x)
        return (x - average).to(mg.f16)

    return center


def test_an_operator_shows_its_cuda_its_graph_and_its_launch():
    center = centering(variants=[{"hidden": 64}, {"hidden": 96}])
    page = Page(center)
    [kernel] = center._launcher.listed_variants[0].plan.kernels
    assert "Subtracts each row's mean." in page.text
    assert page.sections["CUDA"] == kernel.source
    assert f"Block:  {kernel.block[0]} x {kernel.block[1]} threads" in page.sections["Launches"]
    for line in ("%0 = load(x): f32[tokens, hidden]", "sum(%0, axis 1)", "average%", "in out: f16"):
        assert line in page.sections["Graph"]
    assert page.sections["Listed variants (2)"] == "center(hidden=64)\ncenter(hidden=96)"


def test_with_no_listed_variant_sizes_are_guessed_until_a_call_gives_some():
    center = centering()
    assert "a guess: center(hidden=384)" in Page(center).text
    for width in (24, 40):
        center(np.ones((2, width), np.float32))
        assert f"was called is center(hidden={width})" in Page(center).text


def test_of_many_variants_only_one_is_traced():
    widths = []

    @mg.operator(x=matrix, variants=[{"hidden": width} for width in range(8, 1208)])
    def double(x):
        widths.append(int(x.shape[-1]))
        return x * 2

    assert Page(double).sections["Listed variants (1200)"].endswith("\n... and 200 more")
    assert widths == [8]


def test_showing_an_operator_does_not_fix_the_values_that_it_reads():
    factor = 2

    @mg.operator(x=matrix, variants=[{"hidden": 8}])
    def scale(x):
        return x * factor

    assert "constant(2.0)" in Page(scale).sections["Graph"]
    factor = 3
    with warnings.catch_warnings(action="error"):
        assert (scale(np.ones((1, 8), np.float32)) == 3).all()


def test_text_from_a_spec_stays_text():
    markup = "</pre><b>a & b</b>"

    @mg.operator(x=matrix, mode=mg.Choice(markup), variants=[{"hidden": 8}])
    def double(x, mode=markup):
        """Has <i>tags</i>."""
        return x * 2  # <u>and here</u>

    @mg.operator(x=matrix, variants=[{"hidden": 8}])
    def broken(x):
        raise ValueError(markup)

    for operator in (double, broken):
        page = Page(operator)
        assert markup in page.text
        assert page.tags <= {"div", "p", "code", "pre", "details", "summary"}
    assert "Has <i>tags</i>." in Page(double).text
    assert "It has no kernel to show: test_notebook.py:" in Page(broken).text


def test_a_kernel_shows_its_template():
    [greedy] = load_operators(ROOT / "examples/custom_kernel/greedy.py")
    page = Page(greedy)
    assert "written by hand in greedy.cu.j2" in page.sections["Graph"]
    assert "__global__" in page.sections["CUDA"]


def test_a_pipeline_shows_each_step_and_a_product_each_schedule():
    page = Page(ops.moe)
    assert "moe_combine:" in page.sections["Graph"]
    for title in ("kernel 1 of 6", "kernel 4 of 6, schedule unaligned_64x32", "kernel 6 of 6"):
        assert f"{title}\n  Grid:" in page.sections["Launches"]
        assert "__global__" in page.sections[title]
    assert "For:    sm_90a\n" in page.sections["Launches"]


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_launcher_shows_its_kernels(name):
    assert "__global__" in Page(getattr(ops, name)).sections["CUDA"]


def test_a_package_shows_the_text_that_it_ships(tmp_path):
    folder = generate(tmp_path / "out", write_spec(tmp_path / "spec.py"))
    file = folder / "kernels/double-width8.cu"
    file.write_text(file.read_text("utf-8") + "// Edited.\n", "utf-8")
    assert Page(import_package(folder).double).sections["CUDA"] == file.read_text("utf-8")


def test_it_loads_on_demand_and_needs_neither_nvrtc_nor_a_driver():
    code = """
import ctypes, sys
from mirgen import ops
assert "mirgen.api.display" not in sys.modules
ctypes.CDLL.__init__ = lambda *_, **__: sys.exit("a library was loaded")
print("__global__" in ops.linear._repr_html_(), {"torch", "cupy", "IPython"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.stdout == "True set()\n", done.stderr
