"""The code of the tutorial, the language reference and the worked examples."""

import hashlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from folders import ROOT
from product_support import plan_of
from spec_texts import load_operators

import mirgen as mg
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.backends.emulator.device import Emulator
from mirgen.check.cases import check_variant, variants_to_check
from mirgen.check.devices import EMULATOR, Gpu
from mirgen.compiler.cuda.exported import EXPORTED
from mirgen.compiler.cuda.library import helper_names
from mirgen.plan.targets import Target

EXAMPLES = ["custom_kernel/greedy.py", "pipeline/dynamic_nvfp4.py", "custom_epilogue.py"]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def write_named(folder, texts):
    """Each text opens with a comment that names its file."""
    for text in texts:
        (folder / text.split()[1]).write_text(text)


def python(*arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_file(path, backend):
    device = EMULATOR if backend.name == "emulator" else Gpu()
    launchers = [operator._launcher for operator in load_operators(path)]
    return [check_variant(one, v, device) for one in launchers for v in variants_to_check(one)]


@pytest.fixture
def reference_spec(tmp_path):
    write_named(tmp_path, blocks("language.md", "jinja"))
    (tmp_path / "manual.py").write_text("\n\n".join(blocks("language.md", "python")))
    return tmp_path / "manual.py"


@pytest.mark.slow
@pytest.mark.backends("emulator")
def test_tutorial_commands_run(backend, tmp_path):
    write_named(tmp_path, blocks("tutorial.md", "python"))
    printed = ""
    for line in "".join(blocks("tutorial.md", "console")).splitlines():
        program, *arguments = shlex.split(line.removeprefix("$ "))
        printed += python(*(["-m", program] * (program != "python")), *arguments, cwd=tmp_path)
    assert "1 of 1 variants agree" in printed
    assert "relu2_norm_mxfp8_kernel" in printed
    assert printed.count("1 of 1 variants agree") == 2
    assert "one pass finds the maximum" in printed
    assert "Slow:" not in printed


@pytest.mark.parametrize("page", ["formats.md", "operators.md", "products.md"])
def test_the_examples_of_a_page_run(page, tmp_path):
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page, "python")))
    python("page.py", cwd=tmp_path)


def test_tutorial_quotes_the_real_error(tmp_path):
    write_named(
        tmp_path, [blocks("tutorial.md", "python")[0].replace("* weight", "* weight[:1024]")]
    )
    (operator,) = load_operators(tmp_path / "my_specs.py")
    with pytest.raises(mg.MirgenError, match=re.escape(blocks("tutorial.md", "text")[0].strip())):
        _ = operator._launcher.listed_variants[0].program


@pytest.mark.backends("emulator", "cupy")
def test_language_reference_examples_agree_with_their_references(backend, reference_spec):
    assert len(check_file(reference_spec, backend)) >= 6


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("page", ["products.md", "reductions.md"])
def test_the_specs_of_a_page_agree_with_their_references(backend, page, tmp_path):
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page, "python")))
    assert check_file(tmp_path / "page.py", backend)


def test_templates_see_the_helpers_that_they_saw_in_every_release():
    """Another name would break the templates that define it, and one less those that call it."""
    digest = hashlib.sha256(" ".join(sorted(EXPORTED)).encode()).hexdigest()
    assert digest.startswith("9eb82807f7f85360")
    assert helper_names() >= EXPORTED


OWN_NAMES = """
__device__ inline bool elect_one() { return threadIdx.x == 0; }
__device__ inline unsigned cvt_e4m3x4(const float* values) { return values[0]; }
typedef unsigned int u32;
struct Cluster { float value; };
__device__ inline float to_float(Cluster own) { return own.value; }
__device__ inline float max(Cluster a, Cluster b) { return max(to_float(a), to_float(b)); }
{{ signature }} {
  const float three = max(Cluster{to_float(from_float<bf16>(3))}, Cluster{u32(1)});
  if (elect_one()) out[0] = evict_first * cvt_e4m3x4(&three) + e4m3::LARGEST;
}
"""


@pytest.mark.backends("emulator", "emulator900")
def test_a_template_keeps_the_names_that_later_helpers_took(backend, tmp_path):
    (tmp_path / "own.cu.j2").write_text(OWN_NAMES)

    @mg.kernel(
        template=str(tmp_path / "own.cu.j2"),
        grid=1,
        block=32,
        returns=mg.Tensor(mg.f32, 1),
        x=mg.Tensor(mg.f32, 1),
        evict_first=mg.Scalar(mg.f32),
    )
    def own(x, evict_first):
        return x

    x = np.zeros(1, np.float32)
    assert backend.run(own, x, 2.0).tolist() == [2 * 3 + 448]
    [kernel] = plan_of(own, x, 2.0).kernels
    assert kernel.entry in compile_cubin(kernel.source, Target(Emulator.arch // 10)).resources


def test_promised_helpers_exist():
    text = (ROOT / "docs" / "language.md").read_text(encoding="utf-8")
    rows = text.partition("| Helper | Meaning |")[2].partition("\n\n")[0].splitlines()[2:]
    promised = {name for row in rows for name in re.findall(r"`(\w+)[^`]*`", row.split("|")[1])}
    assert len(promised) > 15
    assert promised <= EXPORTED


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize("example", EXAMPLES)
def test_worked_examples_agree_with_their_references(backend, example):
    assert check_file(ROOT / "examples" / example, backend)


@pytest.mark.parametrize(
    ("example", "printed"),
    list(zip(EXAMPLES, ["tokens [1 1]", "shape=(8, 1024)", "from -30.0 to 30.0"], strict=True)),
)
def test_worked_examples_run(example, printed):
    assert printed in python(ROOT / "examples" / example)


def test_spec_files_pass_strict_mypy(reference_spec, tmp_path):
    pytest.importorskip("mypy")
    write_named(tmp_path, blocks("tutorial.md", "python")[:1])
    files = [ROOT / "examples" / name for name in (*EXAMPLES, "fusions.py")]
    files += [reference_spec, tmp_path / "my_specs.py"]
    assert "Success" in python("-m", "mypy", "--strict", "--follow-imports=silent", *files)
