import json
from dataclasses import replace

import pytest
import torch

from gemmsmith.cli.bench import command, draws


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the benchmark on the CPU, and returns what it writes as JSON."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*targets, shapes=None, seed=None, plot=None):
        if shapes:
            (tmp_path / "shapes.csv").write_text(shapes)
        file = tmp_path / "results.json"
        command.run(command.Request(targets, shapes and tmp_path / "shapes.csv", file, plot, None, False, 0.0, seed))
        return json.loads(file.read_text())

    return run


def test_a_seed_draws_the_suites_that_have_ranges(bench, capsys):
    suites = bench("medium", "16x32x64", seed=5)["suites"]
    assert (suites["medium"]["seed"], suites["shapes"]["seed"]) == (5, None)
    printed = capsys.readouterr().out
    assert "medium, seed 5" in printed and all(str(case) in printed for case in draws.drawn("medium", 5))


def test_a_seed_that_would_draw_nothing_is_refused(bench):
    with pytest.raises(ValueError, match="--seed draws nothing for fused; it serves large, medium"):
        bench("fused", seed=0)


@pytest.fixture
def few_cases(monkeypatch):
    for suite in ("fp32", "tf32", "tiny", "survey"):
        monkeypatch.setitem(draws.RANGES, suite, tuple(part._replace(shape_count=3) for part in draws.RANGES[suite]))


def test_a_suite_with_no_shapes_of_its_own_is_drawn_by_seed_0(bench, few_cases, capsys):
    suites = bench("fp32", "tiny", "survey")["suites"]
    assert {name: (suite["seed"], list(suite["families"])) for name, suite in suites.items()} == {
        "fp32": (0, ["M, N, K ≥ 1024", "M from 1 to 1023"]),
        "tiny": (0, ["bf16", "fp32"]),
        "survey": (0, ["bf16", "fp16", "fp32"]),
    }
    worst = max(case["error"] / case["rival_error"] for case in suites["fp32"]["cases"])
    assert suites["fp32"]["our error over the rival's"]["worst"] == worst
    printed = capsys.readouterr().out
    assert "survey, seed 0" in printed and "The plans at full size" in printed


@pytest.mark.parametrize(("suite", "precision"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_both_sides_run_at_the_suites_precision(bench, few_cases, monkeypatch, suite, precision):
    settings, seen = torch.backends.cuda.matmul, set()

    def product(a, b):
        seen.add(settings.fp32_precision)
        return a @ b

    before = settings.fp32_precision
    monkeypatch.setattr(draws.GeneralCase, "contenders", lambda *_: {"rival": product, "gemmsmith": product})
    assert bench(suite, seed=4)["suites"][suite]["seed"] == 4
    assert seen == {precision} and settings.fp32_precision == before


def test_the_kernels_that_are_compiled_ahead_are_those_of_the_precision():
    case = draws.GeneralCase(1024, 1024, 1024, dtype=torch.float32)
    ieee, tf32 = (command._kernels_of(one, None, "h100") for one in (case, replace(case, tf32=True)))
    assert ieee != tf32 and ieee == command._kernels_of(case, None, "h100")


def test_the_aligned_rows_of_a_list_are_summed_up_by_themselves(bench, capsys):
    rows = ["3,16,32,TN", "3,16,24,TN", "3,16,32,NT", "16,16,5,NT", "16,12,16,TT", "40000,40000,8,TN"]
    suite = bench(shapes="\n".join(["M,N,K,layout", *rows]))["suites"]["shapes"]
    ratios = [case["ratio"] for case in suite["cases"]]
    assert {name: (part["cases"], part["worst"]) for name, part in suite["families"].items()} == {
        "aligned to 16 bytes": (3, min(ratios[0], ratios[1], ratios[3])),
        "aligned to 32 bytes": (2, min(ratios[0], ratios[3])),
    }
    assert len(ratios) == 5 and "skipped 1 of 6 rows" in capsys.readouterr().err


def test_grouped_fp8_is_checked_though_its_rival_computes_something_else(bench, capsys):
    (case,) = bench("grouped-fp8")["suites"]["grouped-fp8"]["cases"]
    assert 0 < case["error"] < 4e-3 and case["rival_error"] is None
    printed = capsys.readouterr().out
    assert all(str(case) in printed.split("for an H100")[1] for case in command.SUITES["grouped-fp8"])


def test_finished_suites_outlive_a_failure(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(command.quantized.GroupedFp8Case, "exact", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bench("16x32x64", "grouped-fp8")
    assert list(json.loads((tmp_path / "results.json").read_text())["suites"]) == ["shapes"]


def test_requests_are_served_cold_and_warmed_in_each_format(bench, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(command.serving, "_NEW_COUNTS", 2)
    rows = {row["case"]: row for row in bench("requests", seed=3, plot=tmp_path / "requests.svg")["requests"]}
    assert list(rows) == ["stock", "bf16, warmed", "bf16, cold", "mxfp4, warmed", "mxfp4, cold"]
    stock, warmed, cold = rows["stock"], rows["mxfp4, warmed"], rows["mxfp4, cold"]
    assert warmed["worst_ratio"] == max(warmed["seconds"]) / max(stock["seconds"])
    assert cold["waiting_seconds"] == cold["total_seconds"] - warmed["total_seconds"]
    assert warmed["warm_seconds"] > 0 and cold["warm_seconds"] is None and min(warmed["new_count_us"].values()) > 0
    assert "mxfp4, cold" in (tmp_path / "requests.svg").read_text()
