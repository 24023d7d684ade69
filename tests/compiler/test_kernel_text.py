"""Generated CUDA is read, and pasted into other programs."""

import random
import re
import shutil
import subprocess

import pytest
from product_support import N, plan_of, random_weight
from support import normal

import mirgen as mg
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.cli.selection import launchers_in, pick_variant
from mirgen.compiler.cuda.wrapping import wrap
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.compiler.products.portable import PortableTiling
from mirgen.files import STOCK_SPECS
from mirgen.plan.targets import Target


def source_of(words, place=0):
    return pick_variant(words.split())[1].plan.kernels[place].source


def body_of(source):
    line = int(re.search(r"^// Body: +from line (\d+)", source, re.MULTILINE)[1])
    return "\n".join(source.split("\n")[line - 1 :])


def test_the_files_of_two_operators_compile_as_one():
    both = source_of("rms_norm_nvfp4") + source_of("linear") + source_of("route")
    entries = compile_cubin(both, Target(90)).resources
    assert {"rms_norm_nvfp4_kernel", "linear_kernel", "route_kernel"} <= set(entries)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_variants_link_together_once_their_entries_are_renamed(tmp_path):
    def nvcc(*arguments):
        subprocess.run(["nvcc", "-arch=sm_80", *arguments], cwd=tmp_path, check=True)

    sources = [source_of("route"), source_of("route groups=8"), source_of("rms_inverse")]
    assert len(set(sources)) == 3
    for number, source in enumerate(sources):
        (tmp_path / f"{number}.cu").write_text(source)
        nvcc("-std=c++17", "-dc", f"-Droute_kernel=route_{number}", f"{number}.cu")
    nvcc("-dlink", "0.o", "1.o", "2.o", "-o", "linked.o")
    linked = (tmp_path / "linked.o").read_bytes()
    assert all(name in linked for name in (b"route_0", b"route_1", b"rms_inverse_kernel"))


@pytest.mark.parametrize(
    ("words", "opening"),
    [
        ("rms_norm_nvfp4", "constexpr int THREADS_PER_ROW"),
        ("linear", "using Activation"),
        ("route", '#line 2 "route.cu.j2"'),
    ],
)
def test_the_header_says_where_the_body_starts(words, opening):
    assert body_of(source_of(words)).startswith(opening)


def test_values_take_the_names_of_the_spec_and_its_tensors():
    declared = set(re.findall(r"[\w>] (\w+)(?:\[\d+\])?(?: =|;)", source_of("qk_norm_rope_cache")))
    assert {"q_inverse", "k_inverse", "k_normalized", "signs", "v_cache_values"} <= declared
    assert not [name for name in declared if re.fullmatch(r"(x|multiply|divide|where)_\d+", name)]


def test_comments_quote_the_spec_and_no_library():
    source = source_of("quantize_grouped")
    quoted = re.findall(r"^ +// (\w+ = .*)$", body_of(source), re.MULTILINE)
    specs = "".join(path.read_text("utf-8") for path in STOCK_SPECS.glob("*.py"))
    assert "// return " in source
    assert [line for line in quoted if line not in specs] == []


def test_no_stock_line_breaks_inside_template_arguments_or_an_index():
    variants = [variant for one in launchers_in(None) for variant in one.listed_variants]
    rows = [one for variant in variants for one in variant.plan.kernels if one.general_entry]
    assert rows
    for kernel in rows:
        code = re.sub(r" *//.*", "", body_of(kernel.source))
        assert not re.search(r"\w<[\w, ]*,\n|\n +[*/%] \d+\b", code)
        assert max(map(len, code.split("\n"))) <= 100


def test_wrapping_changes_only_the_layout():
    rng = random.Random(0)

    def term(depth):
        if depth == 0:
            return rng.choice(["thread", "args.x_stride0", "1e-05f", "(-1.0f)", "row[i]"])
        forms = ["({} + {})", "{} * {}", "load<8, ALIGNED>({}, {})", "a < b ? {} : {}", "{} >> {}"]
        return rng.choice(forms).format(term(depth - 1), term(depth - 1))

    for depth in [3, 4, 5, 6] * 20:
        head = rng.choice(["", "if (live && (id >= 0)) ", "UNROLL for (int i = 0; i < 8; ++i) "])
        statement = f"value = {term(depth)};"
        lines = wrap(head + statement, 2)
        expected = f"{head}{{{statement}}}" if head and len(lines) > 1 else head + statement
        assert "".join("".join(lines).split()) == "".join(expected.split())
        assert max(map(len, lines)) <= 98


@pytest.mark.parametrize("family", [HopperTiling, PortableTiling])
@pytest.mark.parametrize("size", ["stage_bytes", "shared_bytes"])
def test_a_kernel_whose_layout_outgrows_its_shared_memory_does_not_compile(
    monkeypatch, family, size
):
    usual = getattr(family, size)
    monkeypatch.setattr(family, size, lambda self, problem: usual(self, problem) - 1024)

    @mg.operator(x=mg.Tensor(mg.bf16, mg.Dim("tokens"), 64), w=mg.Tensor(mg.nvfp4, N, 64))
    def project(x, w):
        return mg.matmul(x, w)

    kernels = plan_of(project, normal(1, 64), random_weight("nvfp4", N, 64)).kernels
    kernel = next(one for one in kernels if one.needs == family.capability)
    with pytest.raises(mg.MirgenError, match="static assertion failed"):
        compile_cubin(kernel.source, Target(90))
