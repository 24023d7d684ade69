"""`mirgen check` passes correct kernels, and catches planted wrong ones."""

import attrs
import numpy as np
import pytest

import mirgen as mg
from mirgen.api.launcher import Launcher
from mirgen.check.cases import check_variant, variants_to_check
from mirgen.check.comparison import MismatchError
from mirgen.check.devices import EMULATOR
from mirgen.check.samples import sample_arguments
from mirgen.cli import main
from mirgen.cli.selection import pick_variant
from mirgen.specs.fusions import qk_norm_rope_cache

pytestmark = [pytest.mark.backends("emulator"), pytest.mark.usefixtures("backend")]

tokens, entries = mg.Dim("tokens"), mg.Dim("entries")


def check(operator, edit=None):
    """`edit` is a piece of the generated CUDA, and what to plant in its place."""
    (variant,) = variants_to_check(operator._launcher)
    if edit:
        (kernel,) = variant.plan.kernels
        assert edit[0] in kernel.source
        wrong = attrs.evolve(kernel, source=kernel.source.replace(*edit))
        variant.plan = attrs.evolve(variant.plan, kernels=(wrong,))
    return check_variant(operator._launcher, variant, EMULATOR)


def row_operator(formula):
    return mg.operator(x=mg.Tensor(mg.f32, tokens, 1000))(formula)


def norm(x):
    return x * mg.rsqrt(mg.mean(x * x) + 1e-3)


def quantized_norm(x):
    return mg.quantize(norm(x), mg.fp8_row)


def cancelling(x):
    return {"zero": mg.sum(x - mg.mean(x)), "noise": mg.sigmoid(x) + mg.sigmoid(-x) - 1}


def absorbed(x):
    return abs(mg.sum(mg.concat([x * 0 + 1e10, x, x * 0 - 1e10])))


def at_a_threshold(x):
    return mg.sigmoid(x) + mg.sigmoid(-x) >= 1


def positive_part(x):
    return mg.where(x > 0, x / 3, 0.0)


@pytest.mark.parametrize("formula", [norm, quantized_norm, cancelling, absorbed, at_a_threshold])
def test_correct_kernels_pass(formula):
    assert check(row_operator(formula)) == 6


@pytest.mark.parametrize(
    ("formula", "edit", "message"),
    [
        (norm, ("/ 1000.0f", "/ 1000.02f"), r"1 row: out\[0, 0\] is .* the reference gives"),
        (quantized_norm, ("/ 1000.0f", "/ 1000.1f"), r"out\.scales\[0, 0\]"),
        (quantized_norm, ("copysignf(times(x, high, low), x)", "x * high * 1.001f"), r"out\.data"),
        (positive_part, ("/ 3.0f", "* 0.33333334f"), "elements differ"),
        (positive_part, (": 0.0f", ": -0.0f"), "is -0.0, but the reference gives 0.0"),
        (positive_part, ("row * step +", "row * 1000 +"), "with row strides"),
        (positive_part, ("<false>(args", "<true>(args"), "with unaligned views"),
        (positive_part, ("store<ALIGNED>(", "if (block < 2) store<ALIGNED>("), "before the call"),
    ],
)
def test_planted_faults_are_caught(formula, edit, message):
    with pytest.raises(MismatchError, match=message):
        check(row_operator(formula), edit)


def test_dropping_nan_is_caught():
    with pytest.raises(MismatchError, match="with extreme values"):
        check(row_operator(largest), ("max_nan(out", "fmaxf(out"))


def largest(x):
    return mg.max(x)


def test_ids_cut_to_32_bits_are_caught():
    ids = mg.Tensor(mg.Choice(mg.i32, mg.u32, mg.i64), tokens, 4)

    @mg.operator(table=mg.Tensor(mg.f32, entries, 8), ids=ids)
    def lookup(table, ids):
        return table[ids]

    with pytest.raises(MismatchError, match="with bad ids"):
        check(lookup, ("u64(id) < u64(size) ? id", "u32(id) < u64(size) ? i64(u32(id))"))


def small_variant(words):
    """In a launcher of its own, so that a fault planted in it stays there."""
    launcher, variant = pick_variant([*words.split(), "in_features=96"])
    launcher = Launcher(launcher.declaration)
    return launcher, launcher.variant(variant.settings)


@pytest.mark.parametrize(
    "words",
    [
        "linear out_features=24 x=f16 weight=mxfp8 bias=f32",
        "linear out_features=24 x=nvfp4 weight=bf16",
        "grouped_matmul out_features=24 a=nvfp4.grouped b=nvfp4.packed scale_offsets=i32",
        "quantize_grouped",
    ],
)
def test_correct_products_pass(words):
    assert check_variant(*small_variant(words), EMULATOR) >= 7


def test_a_product_that_overflows_the_other_way_may_meet_a_tiny_one():
    weight = mg.Tensor(mg.bf16, 3, 384)

    @mg.operator(x=mg.Tensor(mg.bf16, tokens, 384), gate=weight, up=weight)
    def gated(x, gate, up):
        return (mg.silu(mg.matmul(x, gate)) * mg.matmul(x, up)).to(x.dtype)

    assert check(gated) >= 7


@pytest.mark.parametrize(
    "edit", [("* 32.0f", "* 32.032f"), ("i64(tile.matrix)", "i64(tile.group)")]
)
def test_a_fault_in_any_one_schedule_of_a_product_is_caught(edit):
    words = "grouped_matmul out_features=24 b=nvfp4 alphas=f32"
    kernels = small_variant(words)[1].plan.kernels
    assert all(edit[0] in one.source for one in kernels)
    for name in {one.schedule for one in kernels if one.runs_on(EMULATOR.capability)}:
        launcher, variant = small_variant(words)
        planted = [
            attrs.evolve(one, source=one.source.replace(*edit)) if one.schedule == name else one
            for one in kernels
        ]
        variant.plan = attrs.evolve(variant.plan, kernels=tuple(planted))
        with pytest.raises(MismatchError, match="elements differ"):
            check_variant(launcher, variant, EMULATOR)


SPEC = """\
import mirgen as mg
tokens = mg.Dim("tokens")
row = mg.Tensor(mg.f32, tokens, mg.Dim("hidden", static=True))
@mg.kernel(template="half.cu.j2", grid=tokens, block=1, returns=row, x=row, tolerance={tolerance})
def half(x):
    return x / 2
"""
TEMPLATE = """\
{{ signature }} {
  const float* row = x + blockIdx.x * x_stride0;
  for (int i = 0; i < {{ hidden }}; ++i) out[blockIdx.x * {{ hidden }} + i] = row[i] * FACTOR;
}
"""


def run_command(folder, factor, tolerance=0, *options):
    (folder / "spec.py").write_text(SPEC.format(tolerance=tolerance))
    (folder / "half.cu.j2").write_text(TEMPLATE.replace("FACTOR", factor))
    with pytest.raises(SystemExit) as exit:
        main(["check", str(folder / "spec.py"), *options])
    return exit.value.code


@pytest.mark.parametrize(
    ("factor", "tolerance", "code", "printed"),
    [
        ("0.5f", 0, 0, "1 of 1 variants agree"),
        ("0.5000001f", 0, 1, "with 1 row: out[0, 0] is "),
        ("0.5000001f", 1e-6, 0, "1 of 1 variants agree"),
        ("0.50001f", 1e-6, 1, "elements differ"),
    ],
)
def test_the_command_reports_and_exits(tmp_path, capsys, factor, tolerance, code, printed):
    assert run_command(tmp_path, factor, tolerance) == code
    output = capsys.readouterr().out
    assert "on the emulator" in output
    assert printed in output


def test_an_unknown_operator_is_refused(tmp_path, capsys):
    assert run_command(tmp_path, "0.5f", 0, "--operator", "halve") == 1
    assert "no operator is named halve; there are half" in capsys.readouterr().err


class Scribbler(type(EMULATOR)):
    """Changes one byte of every array's memory, as a stray store on a GPU would."""

    def __init__(self, place):
        super().__init__("emulator")
        self.place = place

    def download(self, memory):
        memory[self.place] ^= 1
        return memory


@pytest.mark.parametrize(
    ("place", "message"), [(255, "wrote outside x, -1 bytes"), (256, "changed its input x")]
)
def test_stray_writes_are_caught(place, message):
    @mg.operator(x=mg.Tensor(mg.f32, 8))
    def double(x):
        return x * 2

    with pytest.raises(MismatchError, match=message):
        check_variant(double._launcher, *variants_to_check(double._launcher), Scribbler(place))


def test_sample_ids_are_in_range_and_distinct_where_they_scatter():
    variant = qk_norm_rope_cache._launcher.listed_variants[0]
    arguments = sample_arguments(variant, 50, np.random.default_rng(0))
    assert len(arguments["q"]) == len(set(arguments["slots"])) == 50
    assert set(arguments["slots"]) <= set(range(len(arguments["k_cache"])))
    assert set(arguments["positions"]) <= set(range(len(arguments["cos_sin"])))


LENGTHS = """
import numpy as np, mirgen as mg
rows, pages = mg.Dim("rows"), mg.Dim("pages")

@mg.kernel(template="total.cu.j2", grid=rows, block=1, returns=mg.Tensor(mg.i64, rows),
           table=mg.Tensor(mg.u8, rows, pages), lengths=mg.Tensor(mg.i32, rows{options}))
def total(table, lengths):
    {check}
    used = np.clip(lengths[:, None].astype(np.int64) - 16 * np.arange(table.shape[1]), 0, 16)
    return (table * used).sum(-1)
{more}
"""
PAGED_TOTAL = """
{{{{ signature }}}} {{
  i64 sum = 0;
  const i64 length = min(i64({length}(lengths[blockIdx.x * lengths_stride0])), pages * 16);
  for (int j = 0; j < length; ++j)
    sum += table[blockIdx.x * table_stride0 + {page} * table_stride1];
  out[blockIdx.x] = sum;
}}
"""


@pytest.fixture
def check_lengths(tmp_path, mirgen):
    def check(status, page="j / 16", length="i64", options="", check="pass", more=""):
        (tmp_path / "total.cu.j2").write_text(PAGED_TOTAL.format(page=page, length=length))
        (tmp_path / "total.py").write_text(LENGTHS.format(options=options, check=check, more=more))
        return mirgen(f"check {tmp_path / 'total.py'}", status)

    return check


@pytest.mark.parametrize(
    "fault", [{"page": "0"}, {"page": "j % 512 / 16"}, {"length": "u8"}, {"length": "u16"}], ids=str
)
def test_lengths_cross_pages_and_take_every_magnitude(check_lengths, fault):
    assert "with lengths up to 2^" in check_lengths(1, **fault)


def test_a_right_paged_kernel_passes(check_lengths):
    assert "note" not in check_lengths(0)


def test_it_says_where_the_reference_refuses_to_go(check_lengths):
    printed = check_lengths(0, check="assert (lengths < 200).all()")
    assert "note: the reference refuses lengths up to 2^9" in printed


def test_an_author_may_give_a_range(check_lengths):
    within = "assert ((3 <= lengths) & (lengths <= 16 * table.shape[1] + 3)).all()"
    options = ", check_range=(3, 16 * pages + 3)"
    assert "note" not in check_lengths(0, options=options, check=within)
    assert "FAILED" in check_lengths(1, page="0", options=options, check=within)
    check_lengths(0, page="0", options=", check_range=(0, 16)")


def test_an_author_may_give_inputs(check_lengths):
    more = "@total.check_inputs\ndef own(arguments, rng):\n    return {}"
    only_777 = {"page": "(length == 777 ? 0 : j / 16)"}
    check_lengths(0, **only_777, more=more.format("{}"), options=", check_range=(0, 700)")
    lengths = "{'lengths': np.full_like(arguments['lengths'], 777)}"
    assert "FAILED" in check_lengths(1, **only_777, more=more.format(lengths))
    assert "'length', which is none of" in check_lengths(1, more=more.format("{'length': 1}"))
    assert "as list, not an array" in check_lengths(1, more=more.format("{'lengths': [1]}"))
