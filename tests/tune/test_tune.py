"""`mirgen tune`, in the emulator with a clock of its own, and once on a GPU."""

import itertools
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
from spec_texts import write_spec
from support import bf16, normal

import mirgen as mg
from mirgen.backends.cache import cubins as cache
from mirgen.backends.cuda.nvrtc import Cubin, Resources
from mirgen.check import devices
from mirgen.check.closeness import LAUNCH_TOLERANCE, Closeness
from mirgen.check.comparison import MismatchError
from mirgen.check.guarded import Layout
from mirgen.cli.selection import pick_variant
from mirgen.compiler.build import plan_with_sites
from mirgen.compiler.products.kernel import problem_of
from mirgen.compiler.products.tiling import Shape
from mirgen.compiler.tuning import plans, search
from mirgen.compiler.tuning.file import read_tuning
from mirgen.tune import candidates
from mirgen.tune.inputs import Inputs

bench_module, tune_module = sys.modules["mirgen.cli.bench"], sys.modules["mirgen.cli.tune"]
hopper_trials = sys.modules["mirgen.compiler.products.hopper.trials"]

ROW_REQUESTS = [mg.Schedule(threads_per_row=threads, rows_per_block=32) for threads in (1, 2, 8)]
ONE, TWO, EIGHT = (f"rows_{threads}x32_v4" for threads in (1, 2, 8))
DOUBLE = "tune spec.py double width=16 --rows 3 --rows 300"
SMALL_MOE = "moe hidden=128 intermediate=128 top_k=2 gate=bf16 up=bf16 down=bf16"


@pytest.fixture
def times(backend, mirgen, instant_compiler, monkeypatch, tmp_path):
    """Microseconds by schedule, as functions of the rows. Others take 11, and the default 10."""
    times = {}

    def clock(calls, replays):
        kernel = calls[0].func.own.plan.kernels[0]
        own = times.get(kernel.schedule, lambda _: 11) if kernel.tuned_for else lambda _: 10
        return own(len(calls[0].args[0][0])) / 1e6

    write_spec(tmp_path / "spec.py")
    monkeypatch.setattr(bench_module, "Gpu", lambda: devices.EMULATOR)
    monkeypatch.setattr(bench_module, "_l2_bytes", lambda: 1)
    monkeypatch.setattr(tune_module, "seconds_per_call", clock)
    monkeypatch.setattr(candidates, "row_requests", lambda launch: ROW_REQUESTS)
    monkeypatch.setattr(hopper_trials, "WHOLE_TILES", [Shape(16, slots=2, blocks=2)])
    return times


def tuned():
    [targets] = read_tuning(Path("tuning.json")).values()
    [choices] = targets.values()
    return choices


@pytest.mark.backends("emulator")
def test_a_row_kernel_gets_the_best_over_all_sizes(mirgen, times):
    times[ONE] = lambda rows: 4 if rows == 3 else 20
    times[TWO] = lambda rows: 8
    lines = [line.split() for line in mirgen(f"{DOUBLE} --all").splitlines()]
    assert tuned() == {"double": ROW_REQUESTS[1]}
    assert ["300", "10.00", "8.00", "1.25", TWO] in [line[:5] for line in lines]
    assert ["20.00", "0.50", ONE] in lines
    assert not Path("cache").exists()


@pytest.mark.backends("emulator")
def test_the_merge_of_a_span_is_tuned(mirgen, times, tmp_path):
    pool = """
    keys = mg.Dim("keys")

    @mg.operator(stops=mg.Tensor(mg.i32, rows), x=mg.Tensor(mg.f32, keys, 16))
    def pool(stops, x):
        return mg.sum(x[mg.span(stops, at_most=keys)], axis=1)[:, 0]
    """
    write_spec(tmp_path / "pool.py", pool)
    times[TWO] = lambda rows: 8
    mirgen("tune pool.py pool --rows 3")
    assert tuned() == {"pool": ROW_REQUESTS[1]}


@pytest.mark.backends("emulator")
def test_noise_does_not_win(mirgen, times):
    lucky_once = itertools.chain([5, 5], itertools.repeat(10))
    times[ONE] = lambda rows: next(lucky_once)
    times[TWO] = lambda rows: 9.9
    assert "the defaults stay" in mirgen(DOUBLE)
    assert read_tuning(Path("tuning.json")) == {}


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    ("fault", "basis"),
    [
        (lambda kernel: {"source": kernel.source.replace("2.0f", "2.5f")}, "the reference"),
        (lambda kernel: {"grid": ("min", kernel.grid, 4)}, "the default at 300 rows"),
    ],
)
def test_a_wrong_candidate_is_reported_and_loses(mirgen, times, monkeypatch, fault, basis):
    write = plans._row_kernel

    def faulty(*given):
        kernel = write(*given)
        return attrs.evolve(kernel, **fault(kernel)) if kernel.schedule == ONE else kernel

    monkeypatch.setattr(plans, "_row_kernel", faulty)
    times |= {ONE: lambda rows: 1, TWO: lambda rows: 8}
    assert f"WRONG  double, {ONE}, against {basis}" in mirgen(DOUBLE, 1)
    assert tuned() == {"double": ROW_REQUESTS[1]}


@pytest.mark.backends("emulator")
def test_what_spills_or_does_not_compile_is_skipped(mirgen, times, monkeypatch):
    def compile_cubin(source, *_):
        if "THREADS_PER_ROW = 1;" in source:
            raise mg.MirgenError("does not compile")
        spilled = 8 * ("THREADS_PER_ROW = 2;" in source)
        return Cubin(b"", (12, 9), {"double_kernel": Resources(32, spilled, 0, 0)})

    monkeypatch.setattr(cache, "compile_cubin", compile_cubin)
    times |= {ONE: lambda rows: 1, TWO: lambda rows: 1, EIGHT: lambda rows: 9}
    printed = mirgen(f"{DOUBLE} --all")
    assert f"{ONE} does not compile" in printed
    assert f"{TWO} spills 8 bytes" in printed
    assert tuned() == {"double": ROW_REQUESTS[2]}


@pytest.mark.backends("emulator900")
def test_each_launch_of_a_pipeline_is_tuned(mirgen, times):
    times["hopper_16_t1s2k1u1b2"] = lambda rows: 5 if rows == 1 else 12
    printed = mirgen(f"tune {SMALL_MOE} --rows 1 --rows 20 --groups 8")
    assert "moe_combine keeps the schedule" in printed
    spans = {name: [str(span) for span in choice] for name, choice in tuned().items()}
    expected = ["2 to 4 rows for every 8 groups"]
    assert spans == {"_gate_live_rows": expected, "_project_live_rows": expected}


@pytest.mark.parametrize(
    ("words", "cause"),
    [("spec.py double --out spec.py", "not a tuning file"), ("linear --out spec.py/t", "write")],
)
def test_a_bad_out_fails_before_any_work(mirgen, tmp_path, words, cause):
    before = write_spec(tmp_path / "spec.py").read_text()
    assert cause in mirgen(f"tune {words}", 1)
    assert (tmp_path / "spec.py").read_text() == before


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("words", ["linear", "linear weight=bf16", "moe", "paired_grouped_matmul"])
def test_every_size_has_candidates_and_all_make_a_few_dozen(words, capability):
    _, sites = plan_with_sites(pick_variant(words.split())[1].program)
    problem = problem_of(next(site.launch for site in sites if site.multiplies))
    found = [search.product_requests(problem, capability, 4.0**power) for power in range(-2, 8)]
    assert all(found)
    assert len({one.name for requests in found for one in requests}) <= 48


def test_rows_are_routed_anew_for_each_call():
    inputs = Inputs(pick_variant(SMALL_MOE.split())[1], devices.REFERENCE, 64)
    # One token reads two experts' three matrices.
    calls = list(inputs.rotation(inputs.arguments(1), 1, 20 * 2 * 3 * 2 * 128**2))
    ids = np.concat([call["ids"] for call in calls])
    assert len({call["gate"].ctypes.data for call in calls}) == len(ids) == 20
    assert (ids[:, 0] != ids[:, 1]).all()
    assert 20 < len(np.unique(ids)) < ids.max() < 64


def test_groups_are_as_uneven_as_a_routers():
    words = "moe_gated hidden=64 intermediate=64 top_k=8"
    arguments = Inputs(pick_variant(words.split())[1], devices.REFERENCE, 128).arguments(16)
    assert arguments["counts"].sum() == 128
    assert 30 < np.count_nonzero(arguments["counts"] == 0) < 65
    assert sorted(arguments["assignments"]) == list(range(128))


@pytest.mark.parametrize(
    ("place", "factor", "cause"),
    [
        (np.s_[:, ::50], 1 + 2**-7, None),
        (np.s_[:], 1 + 2**-6, "in norm"),
        (np.s_[70, :8], 0, "from row 70"),
        (np.s_[9, 9], np.nan, "from row 9"),
    ],
)
def test_closeness_admits_only_roundings(place, factor, cause):
    values = normal(500, 256)
    array = Layout("dense", blank=True).guard("out", values)
    expected = array.memory.copy()
    array.view(expected)[...] = values
    actual = expected.copy()
    array.view(actual)[place] *= bf16(factor)
    closeness = Closeness(array, expected, LAUNCH_TOLERANCE)
    if cause is None:
        assert not np.array_equal(actual, expected)
        closeness.check(actual)
    else:
        with pytest.raises(MismatchError, match=cause):
            closeness.check(actual)


@pytest.mark.gpu
def test_tune_on_a_gpu(mirgen):
    printed = mirgen("tune linear in_features=1024 out_features=512 --rows 4")
    rows, default, best, *_ = printed.splitlines()[-2].split()
    assert rows == "4"
    assert 0.5 < float(best) <= float(default) < 100
    assert len(read_tuning(Path("tuning.json"))) == (best != default)
