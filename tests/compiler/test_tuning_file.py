"""Tuning files, and all that honours them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from folders import DATA
from product_support import chosen
from serving_support import output_of, start_python
from spec_texts import import_package, write_spec

import mirgen as mg
from mirgen.api.variant import Variant
from mirgen.backends.emulator.device import Emulator
from mirgen.cli.selection import pick_variant
from mirgen.compiler.products.hopper import HOPPER
from mirgen.compiler.products.tiling import Shape
from mirgen.compiler.tuning.choices import spans_of
from mirgen.compiler.tuning.file import read_tuning, tuning_text, update_tuning
from mirgen.compiler.tuning.search import Request
from mirgen.ir.dims import evaluate
from mirgen.plan.targets import Target

# Each is as the first release of its version writes it, and must never change.
SAMPLE = DATA / "tuning_1.json"
WITH_CLUSTER = SAMPLE.with_name("tuning_2.json")
WITH_PARTS = SAMPLE.with_name("tuning_3.json")
NORM = "rms_norm_nvfp4 hidden=5120"
TILING = {"rows": [1, 8], "hopper": True, "tokens": 8} | dict.fromkeys(
    ("teams", "slots", "split", "units", "blocks"), 1
)


def plan_of(words):
    """Of a new Variant, since the stock ones keep their first plan."""
    variant = pick_variant(words.split())[1]
    return Variant(variant.declaration, variant.settings).plan


def write_tuning(path, variants):
    path.write_text(json.dumps({"mirgen_tuning": 1, "variants": variants}))
    return path


@pytest.fixture
def sample(monkeypatch):
    monkeypatch.setenv("MIRGEN_TUNING", str(SAMPLE))


@pytest.fixture
def doubling(tmp_path):
    """spec.py lists widths 8 and 16, and t.json tunes 16 and 64 for sm_80."""
    write_spec(tmp_path / "spec.py")
    schedule = {"sm_80": {"double": {"threads_per_row": 2, "rows_per_block": 48}}}
    labels = ("double(width=16)", "double(width=64)", "other()")
    return write_tuning(tmp_path / "t.json", dict.fromkeys(labels, schedule))


@pytest.mark.parametrize("sample", [SAMPLE, WITH_CLUSTER, WITH_PARTS], ids=["1", "2", "3"])
def test_each_version_is_written_as_it_was_read(sample):
    assert tuning_text(read_tuning(sample)) == sample.read_text()


def test_a_tuned_cluster_has_a_block_for_each_part_of_a_tile(monkeypatch):
    monkeypatch.setenv("MIRGEN_TUNING", str(WITH_CLUSTER))
    kernel = chosen(plan_of("linear"), 90, tokens=8)
    assert kernel.schedule == "hopper_8_t1s1k2u2b2c2"
    assert (evaluate(kernel.grid, {"tokens": 8}), kernel.blocks_per_sm) == (2 * 4096 // 64, 0)


def test_tuned_parts_pass_their_sums_through_lockers(monkeypatch):
    monkeypatch.setenv("MIRGEN_TUNING", str(WITH_PARTS))
    kernel = chosen(plan_of("linear"), 90, tokens=200)
    assert kernel.schedule == "hopper_128_t2s1k1u2b1p4"
    assert "lockers" in {one.kind for one in kernel.fields}


def test_a_tuned_tiling_serves_only_its_rows_and_target(monkeypatch):
    default = plan_of("linear")
    monkeypatch.setenv("MIRGEN_TUNING", str(SAMPLE))
    plan = plan_of("linear")
    assert [one for one in plan.kernels if not one.tuned_for] == list(default.kernels)
    assert plan.kernels[-1] == default.kernels[-1]
    for capability, tuned in {90: [9, 32, 513, 2048], 80: [1, 8], 100: []}.items():
        counts = (0, 1, 8, 9, 32, 33, 512, 513, 2048, 2049)
        assert [one for one in counts if chosen(plan, capability, tokens=one).tuned_for] == tuned
    assert chosen(plan, 90, tokens=9).schedule == "hopper_32_t1s1k4u2b1"


@pytest.mark.parametrize(
    ("tokens", "experts", "is_tuned"),
    [(1, 128, True), (2, 128, True), (3, 128, False), (1, 256, False), (4, 256, True)],
)
def test_a_grouped_tiling_goes_by_rows_a_group(sample, tokens, experts, is_tuned):
    plan = plan_of("moe")
    [step] = {one.step for one in plan.kernels if one.tuned_for}
    kernel = chosen(plan, 90, step, tokens=tokens, experts=experts)
    assert (kernel.entry, bool(kernel.tuned_for)) == ("project_live_rows_kernel", is_tuned)


def test_a_tuned_row_kernel_is_the_only_one_on_its_target(sample):
    plan = plan_of(NORM)
    [tuned], [default] = ([one for one in plan.kernels if one.runs_on(gpu)] for gpu in (90, 80))
    assert (tuned.block, tuned.tuned_for, default.tuned_for) == ((320, 1), 90, None)


def test_a_pinned_schedule_stays(tmp_path, monkeypatch):
    variant = pick_variant(["moe_combine"])[1]
    default = plan_of("moe_combine")
    entry = {variant.label: {"sm_90a": {"moe_combine": {"threads_per_row": 32}}}}
    monkeypatch.setenv("MIRGEN_TUNING", str(write_tuning(tmp_path / "t.json", entry)))
    assert plan_of("moe_combine") == default


@pytest.mark.parametrize("label", ["project()", "project(w=nvfp4.packed)"])
def test_a_packed_weight_is_tuned_under_its_released_label_too(tmp_path, monkeypatch, label):
    @mg.operator(x=mg.Tensor(mg.bf16, mg.Dim("rows"), 64), w=mg.Tensor(mg.nvfp4, 64, 64))
    def project(x, w):
        return mg.matmul(x, w)

    path = write_tuning(tmp_path / "t.json", {label: {"sm_90a": {"project": [TILING]}}})
    monkeypatch.setenv("MIRGEN_TUNING", str(path))
    launcher = project._launcher
    plan = launcher.variant(launcher.declaration.complete({"w": mg.nvfp4.packed})).plan
    assert chosen(plan, 90, rows=4).schedule == "hopper_8_t1s1k1u1b1"


def test_a_launch_that_is_gone_only_warns(tmp_path, monkeypatch):
    (tmp_path / "t.json").write_text(SAMPLE.read_text().replace("_project_live_rows", "old"))
    monkeypatch.setenv("MIRGEN_TUNING", str(tmp_path / "t.json"))
    with pytest.warns(RuntimeWarning, match="no launch 'old'"):
        assert not any(one.tuned_for for one in plan_of("moe").kernels)


def test_winners_serve_only_near_their_sizes():
    small, large = Request(HOPPER, Shape(16)), Request(HOPPER, Shape(128, teams=2))
    spans = spans_of({1: small, 4: small, 16: small, 64: None, 4096: large}, None)
    assert [(one.first, one.last, one.request) for one in spans] == [
        (1, 16, small),
        (2049, 8192, large),
    ]
    [grouped] = spans_of({1024: small}, 128)
    assert (grouped.first, grouped.last, grouped.groups) == (513, 1433, 128)


@pytest.mark.parametrize(
    ("words", "target", "choice", "cause"),
    [
        ("linear", "sm_80", [TILING], "hopper needs sm_90a"),
        ("linear x=f16 weight=mxfp8", "sm_90a", [TILING], "e8m0"),
        ("linear in_features=100 weight=bf16", "sm_90a", [TILING], "unaligned"),
        ("linear", "sm_90a", [TILING | {"tokens": 256, "blocks": 3}], "shared memory"),
        ("linear", "sm_90a", [TILING | {"tokens": 256, "slots": 2}], "registers"),
        ("linear", "sm_90a", [TILING | {"teams": 3, "split": 2}], "teams times split"),
        ("linear", "sm_90a", [TILING | {"tokens": 12}], "tokens must be"),
        ("linear", "sm_90a", [TILING | {"cluster": 5}], "cluster must be"),
        ("linear", "sm_80", [TILING | {"hopper": False, "cluster": 2}], "a cluster needs"),
        ("linear in_features=64", "sm_90a", [TILING | {"cluster": 2}], "a cluster needs"),
        (
            "linear",
            "sm_90a",
            [TILING | {"tokens": 128, "split": 2, "slots": 2, "cluster": 4}],
            "sums",
        ),
        ("grouped_matmul", "sm_90a", [TILING | {"groups": 8, "cluster": 2}], "a cluster needs"),
        ("linear", "sm_90a", [TILING | {"parts": 3}], "parts must be"),
        ("linear", "sm_80", [TILING | {"hopper": False, "parts": 2}], "parts need"),
        ("linear", "sm_90a", [TILING | {"parts": 2, "cluster": 2}], "parts need"),
        ("linear", "sm_90a", [TILING | {"parts": 2, "blocks": 2}], "parts need"),
        ("grouped_matmul", "sm_90a", [TILING | {"groups": 8, "parts": 2}], "parts need"),
        ("linear", "sm_90a", [TILING | {"units": True}], "units must be"),
        ("linear", "sm_90a", [TILING | {"stages": 1}], "'stages' is not one of"),
        ("linear", "sm_90a", [TILING | {"rows": [8, 1]}], r"\[first, last\]"),
        ("linear", "sm_90a", [TILING | {"groups": 8}], "for no other"),
        ("linear", "sm_90a", [{"rows": [1, 8]}], "is missing"),
        ("linear", "sm_90a", {"vector": 8}, "takes a list"),
        ("linear", "hopper", [TILING], "not a GPU architecture"),
        (NORM, "sm_90a", [TILING], "takes an object"),
        (NORM, "sm_90a", {"threads_per_row": 48}, "nvfp4: impossible schedule: threads_per_row"),
        (NORM, "sm_90a", {"vector": "8; }"}, "vector must be an integer"),
    ],
)
def test_impossible_contents_are_refused(tmp_path, monkeypatch, words, target, choice, cause):
    entry = {pick_variant(words.split())[1].label: {target: {words.split()[0]: choice}}}
    monkeypatch.setenv("MIRGEN_TUNING", str(write_tuning(tmp_path / "t.json", entry)))
    with pytest.raises(mg.MirgenError, match=rf"t\.json: .*{cause}"):
        plan_of(words)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a tuning file"),
        ('{"format": 1}', "not a tuning file"),
        ('["mirgen_tuning"]', "not a tuning file"),
        (SAMPLE.read_text()[:300], "damaged .*line"),
        ('{"mirgen_tuning": ' + "[" * 10**5, "damaged"),
        ('{"mirgen_tuning": 4, "later": 0}', "version 4"),
        ('{"mirgen_tuning": 1, "variants": {"a": {}, "a": {}}}', "twice"),
        ('{"mirgen_tuning": 1, "variants": {"\\u001b[2J": 0}}', r"'\\x1b\[2J': expected an object"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_and_never_overwritten(tmp_path, text, cause):
    path = tmp_path / "t.json"
    path.write_text(text)
    with pytest.raises(mg.MirgenError, match=rf"t\.json: .*{cause}"):
        update_tuning(path, "a()", Target(90), {"a": mg.Schedule(vector=4)})
    assert (path.read_text(), list(tmp_path.iterdir())) == (text, [path])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    (tmp_path / "t.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert read_tuning(tmp_path / "t.json") == read_tuning(SAMPLE)


def test_an_update_keeps_other_variants_and_targets(tmp_path):
    path, before = Path(shutil.copy(SAMPLE, tmp_path)), read_tuning(SAMPLE)
    linear = next(iter(before))
    update_tuning(path, "a()", Target(90), {"a": mg.Schedule(vector=4)})
    update_tuning(path, linear, Target(90), {})
    assert read_tuning(path) == {
        **before,
        linear: {Target(80): before[linear][Target(80)]},
        "a()": {Target(90): {"a": mg.Schedule(vector=4)}},
    }


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("carried", [True, False])
def test_a_package_runs_the_tuned_kernels(backend, mirgen, doubling, monkeypatch, carried):
    if carried:
        assert "2 of the 3 tuned" in mirgen("generate spec.py --out kernels --tuning t.json")
        mirgen("generate spec.py --out kernels --check", 1)
        doubling.unlink()
    else:
        mirgen("generate spec.py --out kernels")
        monkeypatch.setenv("MIRGEN_TUNING", "t.json")
    blocks, launcher = [], Emulator.launcher
    monkeypatch.setattr(
        Emulator, "launcher", lambda *given: blocks.append(given[2]) or launcher(*given)
    )
    package = import_package(doubling.parent / "kernels")
    for width in (8, 16, 64):
        x = np.arange(50 * width, dtype=np.float32).reshape(50, width)
        assert np.array_equal(package.double(x), 2 * x)
    assert [block == (2, 48) for block in blocks] == [False, True, True]


def test_warm_proves_the_tuned_kernels_cached(mirgen, doubling, instant_compiler, monkeypatch):
    mirgen("generate spec.py --out kernels --tuning t.json")
    mirgen("warm spec.py --arch sm_80")
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    assert "2 of 3 kernels failed" in mirgen("warm spec.py --arch sm_80 --tuning t.json", 1)
    assert "2 of 3 kernels failed" in mirgen("warm kernels --arch sm_80", 1)
    monkeypatch.delenv("MIRGEN_NO_COMPILE")
    assert "Skipped the tuned 'other()'" in mirgen("warm spec.py --arch sm_80 --tuning t.json")
    monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
    assert "0 compiled, 3 already" in mirgen("warm kernels --arch sm_80")


@pytest.mark.parametrize("command", ["generate spec.py", "warm spec.py", "show spec.py double"])
def test_commands_name_a_missing_file(mirgen, doubling, monkeypatch, command):
    monkeypatch.setenv("MIRGEN_TUNING", "lost.json")
    assert "cannot read the tuning file lost.json" in mirgen(command, 1)


@pytest.mark.parametrize(("file", "expected"), [(str(SAMPLE), "3 True"), ("", "0 False")])
def test_stock_launchers_load_tuning_only_when_it_is_set(file, expected):
    program = """if True:
        import sys
        from mirgen.packages.loader import Package
        from mirgen.api.record import STOCK_PACKAGE
        plan = Package(STOCK_PACKAGE).launcher("linear").listed_variants[0].plan
        tuned = sum(bool(one.tuned_for) for one in plan.kernels)
        print(tuned, "mirgen.compiler.tuning.file" in sys.modules)
    """
    assert output_of(start_python("-c", program, MIRGEN_TUNING=file)).strip() == expected


@pytest.mark.parametrize(("cache", "is_tuned"), [("e4m3", True), ("bf16", False)])
def test_an_entry_outlasts_an_option_that_its_operator_gains(
    tmp_path, monkeypatch, cache, is_tuned
):
    tensors = "q=bf16, k=bf16, v=bf16, q_weight=bf16, k_weight=bf16, cos_sin=f32"
    released = f"qk_norm_rope_cache(heads=32, head_dim=128, kv_heads=8, {tensors})"
    rows = mg.Schedule(threads_per_row=64, rows_per_block=2, vector=8)
    path = tmp_path / "tuning.json"
    path.write_text(tuning_text({released: {Target(90): {"qk_norm_rope_cache": rows}}}))
    monkeypatch.setenv("MIRGEN_TUNING", str(path))
    stock = pick_variant(["qk_norm_rope_cache", f"k_cache={cache}", f"v_cache={cache}"])[1]
    plan = Variant(stock.declaration, stock.settings).plan
    assert any(kernel.tuned_for for kernel in plan.kernels) == is_tuned
