"""The benchmark's report, page and chart, from made-up figures."""

import json
import subprocess
import sys

import pytest
from folders import ROOT

BEFORE, AFTER = "# Speed\n\n## Method\n\nMedians.\n\n", "\n## Losses\n\nSome \\1.\n"

SAVE = """
import sys
from pathlib import Path
from benchmarks.cases import Mean
from benchmarks.results import HOST, Heading, Results, Row

def product(tokens, ours, theirs):
    times = {"floor": 5, "mirgen": ours, "Humming": theirs}
    return Row(f"dense nvfp4 T={tokens}", times, table="Products")

names = ["dense nvfp4 T=1", "dense nvfp4 T=16", "dense nvfp4 T=256"]
means = [Mean(names[:2], " at few tokens"), Mean(names)]
rows = [product(1, 10, 25), product(16, 20, 18)] + [
    Row("launch: torch.add", {HOST: 10}, table="Host"),
    Row("launch: quick", {HOST: 12}, table="Host"),
]
tables = [Heading("Products", ["mirgen", "Humming"], "Humming", means), Heading("Host", [HOST])]
limits = {"bytes_per_microsecond": 4e6, "flops_per_microsecond": 8e8}
Results("Made-up card", {"torch": "2"}, limits, tables, rows).save(Path(sys.argv[1]))
"""

SECTION = """## Results

Made-up card, torch 2.
Limits: copy 4.00 TB/s, bf16 800 TFLOP/s.

![The results against token count](performance.svg)

### Products (µs)

| Case | mirgen | Humming | Speed / Humming | Of limit |
|-|-|-|-|-|
| dense nvfp4 T=1 | 10.0 | 25.0 | 2.50 | 50% |
| dense nvfp4 T=16 | 20.0 | 18.0 | 0.90 | 25% |

Geometric mean of 2 at few tokens: 1.50x Humming

Geometric mean of 2 of 3: 1.50x Humming

### Host (µs)

| Case | Time |
|-|-|
| launch: torch.add | 10.0 |
| launch: quick | 12.0 |
"""


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def benchmarks(*arguments, without=("torch",)):
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({without}))"
    return python(f"{hide}; runpy.run_module('benchmarks', run_name='__main__')", *arguments)


@pytest.fixture
def saved(tmp_path):
    python(SAVE, tmp_path / "run.json").check_returncode()
    return tmp_path / "run.json"


def test_only_the_results_section_is_rewritten(saved, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(f"{BEFORE}## Results\n\n### Old\n\nFigures.\n{AFTER}")
    for source in (saved, page.with_suffix(".json")):
        run = benchmarks("--from", source, "--publish", tmp_path, without=("torch", "matplotlib"))
        assert run.returncode == 1
        assert "a chart needs matplotlib" in run.stderr
        assert page.read_text(encoding="utf-8") == BEFORE + SECTION + AFTER
        assert page.with_suffix(".json").read_text() == saved.read_text()


def test_a_new_folder_gets_a_page_and_a_chart(saved, tmp_path):
    pytest.importorskip("matplotlib")
    run = benchmarks("--from", saved, "--publish", tmp_path / "new")
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "new/performance.md").read_text("utf-8") == f"# Performance\n\n{SECTION}"
    chart = (tmp_path / "new/performance.svg").read_text("utf-8")
    for label in ("Made-up card", "Linear, NVFP4", "Humming", "limit"):
        assert label in chart


def test_a_sweep_is_drawn_as_speeds_against_its_peer(saved, tmp_path):
    pytest.importorskip("matplotlib")
    saved.write_text(saved.read_text().replace("dense nvfp4", "sweep 64x64 nvfp4"))
    benchmarks("--from", saved, "--publish", tmp_path).check_returncode()
    chart = (tmp_path / "performance.svg").read_text("utf-8")
    assert ">Products<" in chart
    assert ">against Humming<" in chart


def test_a_failure_is_named_under_its_table(saved):
    results = json.loads(saved.read_text())
    results["rows"][-1] |= {"times": {}, "failures": {"host": "no result"}}
    saved.write_text(json.dumps(results))
    run = benchmarks("--from", saved)
    assert run.returncode == 1
    assert run.stdout.endswith("| launch: quick | - |\n\nFAILED launch: quick, host: no result\n")


def test_a_rival_of_two_columns_is_the_better_in_each_case(saved):
    results = json.loads(saved.read_text())
    results["tables"][0] |= {"columns": ["mirgen", "Humming", "torch"], "rival": "torch or Humming"}
    results["rows"][0]["times"]["torch"] = 15
    saved.write_text(json.dumps(results))
    report = benchmarks("--from", saved).stdout
    assert "| dense nvfp4 T=1 | 10.0 | 25.0 | 15.0 | 1.50 | 50% |" in report
    assert "| dense nvfp4 T=16 | 20.0 | 18.0 | - | 0.90 | 25% |" in report


def test_a_run_that_an_earlier_release_saved_gives_the_same_report(saved):
    expected = benchmarks("--from", saved).stdout
    results = json.loads(saved.read_text())
    for row in results["rows"]:
        row["targets"] = [{"rival": "Humming", "ratio": 1, "column": "mirgen"}]
    for mean in results["tables"][0]["means"]:
        mean |= {"ratio": 1, "levels": dict.fromkeys(mean.pop("cases"), 1), "against": ""}
    saved.write_text(json.dumps(results))
    assert "Geometric mean" in expected
    assert benchmarks("--from", saved).stdout == expected


def test_the_manual_shows_the_run_that_is_saved_beside_it(tmp_path):
    pages = {page.name: page.read_bytes() for page in ROOT.glob("docs/performance*.md")}
    saved = ROOT / "docs/performance.json"
    benchmarks("--from", saved, "--publish", tmp_path, without=("torch", "matplotlib"))
    assert {page.name for page in tmp_path.glob("*.md")} == set(pages)
    for name, text in pages.items():
        assert (tmp_path / name).read_bytes().removeprefix(b"# Performance\n") in text


def test_a_part_of_a_run_does_not_replace_a_whole_one(saved, tmp_path):
    whole = (ROOT / "docs/performance.json").read_bytes()
    (tmp_path / "performance.json").write_bytes(whole)
    run = benchmarks("--from", saved, "--publish", tmp_path)
    assert run.returncode == 1
    assert "also holds decode, everyday" in run.stderr
    assert (tmp_path / "performance.json").read_bytes() == whole


@pytest.mark.parametrize("text", ["{", "[]", '{"card": "", "versions": {}, "rows": []}'])
def test_a_file_that_is_no_run_leaves_the_page_alone(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    run = benchmarks("--from", tmp_path / "run.json", "--publish", tmp_path)
    assert run.returncode == 1
    assert "run.json" in run.stderr
    assert "Traceback" not in run.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["run.json"]
