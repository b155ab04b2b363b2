import json
import re

import pytest
import torch

import gemmsmith as gs
from gemmsmith.cli import doctor, main
from gemmsmith.cli.bench import measure, overlap, reserved
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.reductions import SWEEPS
from tests.support import meta


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_bench_without_a_gpu_says_so_and_prints_plans_for_an_h100(no_gpu, tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("k,n,m\n8,16,24\n")
    files = [
        f"--{flag}={tmp_path / name}"
        for flag, name in [("json", "r.json"), ("plot", "r.png"), ("shapes", "shapes.csv")]
    ]
    assert main(["bench", "medium", "fused", "16x32x64:NT", *files]) == 0
    printed = capsys.readouterr().out
    assert "No GPU found" in printed
    plans = printed.split("The plans at full size, for an H100")[1]
    assert re.search(r"1152x4096x8192 TN +hopper +1 +\d+x\d+x64 ", plans) and len(plans.splitlines()) < 35
    cases = json.loads((tmp_path / "r.json").read_text())["suites"]["shapes"]["cases"]
    assert [case["case"] for case in cases] == ["16x32x64 NT", "24x16x8 TN"]
    assert all(case["ratio"] == case["rival_us"] / case["us"] and 0 < case["error"] < 4e-3 for case in cases)
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_the_reductions_suite_draws_a_line_for_each(no_gpu, tmp_path):
    assert main(["bench", "reductions", "--plot", str(tmp_path / "r.svg")]) == 0
    assert all(name in (tmp_path / "r.svg").read_text() for name in ("last_arrival", "tree", "atomic, acq_rel"))


def test_the_mxfp4_sweep_has_plans_with_the_splits_that_it_names(no_gpu, tmp_path):
    assert main(["bench", "mxfp4-reductions", "--json", str(tmp_path / "r.json")]) == 0
    assert {"1", "3", "14"} <= set(json.loads((tmp_path / "r.json").read_text())["mxfp4-reductions"])
    for splits, case, schedules in SWEEPS["mxfp4-reductions"](False).points:
        for name in ("buffers", "counted", "last_arrival", "tree"):
            config, _, grid, _ = case.explained(case.operands("meta"), schedules[name], "h100").plans[0].choice
            assert (config.reduction, grid.workers // grid.tiles if name == "tree" else grid.splits) == (name, splits)


def test_quantised_experts_are_summed_up_for_each_format(no_gpu, tmp_path):
    assert main(["bench", "quantized-moe", "--json", str(tmp_path / "r.json")]) == 0
    suite = json.loads((tmp_path / "r.json").read_text())["suites"]["quantized-moe"]
    for format in ("fp8_block", "mxfp4"):
        cases = [case for case in suite["cases"] if case["case"].endswith(f", {format}")]
        assert suite["families"][format]["worst"] == min(case["ratio"] for case in cases)
        assert all(case["error"] < 0.01 for case in cases)
    (training,) = (case for case in suite["cases"] if "recipe" in case["case"])
    assert training["rival_error"] < 0.01 < training["error"] < 0.1


def test_the_quantize_suite_counts_every_pass(no_gpu, tmp_path):
    assert main(["bench", "quantize", "--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]) == 0
    moved = {row["format"]: row["bytes"] for row in json.loads((tmp_path / "r.json").read_text())["quantize"]}
    assert (moved["fp8"], moved["mxfp4"]) == (128 * 128 * 5 + 4, 128 * (256 + 64 + 4))
    assert "fp8_block" in (tmp_path / "r.svg").read_text()


def test_a_long_list_is_summed_up_by_its_fifth_percentile(no_gpu, tmp_path):
    assert main(["bench", *(f"{m}x8x8" for m in range(1, 22)), "--json", str(tmp_path / "r.json")]) == 0
    suite = json.loads((tmp_path / "r.json").read_text())["suites"]["shapes"]
    assert suite["summary"]["5th percentile"] == pytest.approx(sorted(case["ratio"] for case in suite["cases"])[1])
    assert all(case["planning_us"] > 0 for case in suite["cases"])


def test_the_reserved_suite_compares_two_times(no_gpu, tmp_path):
    assert main(["bench", "reserved", "--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["reserved"]
    assert rows and all(row["ratio"] == row["held_us"] / row["alone_us"] for row in rows)
    assert rows[0]["case"] in (tmp_path / "r.svg").read_text()


def test_the_overlap_suite_says_what_it_needs(no_gpu, capsys):
    assert main(["bench", "overlap"]) != 0
    assert "needs a Hopper GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_overlap_suite_feeds_and_drains_the_kernels(hopper, tmp_path, monkeypatch):
    for name in ("TOKENS", "HIDDEN", "INNER"):
        monkeypatch.setattr(overlap, name, 2048)
    monkeypatch.setattr(overlap, "_TRIAL_BYTES", 1 << 16)
    assert main(["bench", "overlap", "--seconds=0", "--json", str(tmp_path / "r.json")]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["overlap"]
    assert [row["transfer_us"] > 0 for row in rows] == [False, True, True, True] * 3


def test_the_kernel_that_holds_sms_leaves_no_room_on_them():
    (plan,) = gs.explain(gs.matmul, *reserved.holding_operands("meta"), schedule=reserved.HOLDING, gpu="h100").plans
    (launch,) = plan.launches
    assert launch.blocks == 16 and launch.shared_bytes > 0.9 * plan.gpu.shared_bytes
    assert plan.estimated_us > 50_000


@pytest.mark.every_case
def test_the_model_suite_races_torch_compile(no_gpu, tmp_path):
    pytest.importorskip("transformers")
    assert main(["bench", "model", "--json", str(tmp_path / "r.json")]) == 0
    rows = {row["case"]: row for row in json.loads((tmp_path / "r.json").read_text())["model"]}
    assert list(rows) == ["GPT-2 block: training, 2x8 tokens", "Llama-3-8B in int4: decode, batch 2"]
    assert all(row["setting"] in ("torch.compile", "eager") and row["ratio"] > 0 for row in rows.values())


def test_the_head_suite_checks_the_loss_and_both_gradients(no_gpu, tmp_path):
    assert main(["bench", "head", "--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.png")]) == 0
    (row,) = json.loads((tmp_path / "r.json").read_text())["head"]
    assert row["case"] == "128x127x64" and len(row["error_ratios"]) == 3 and max(row["error_ratios"]) < 1.25


@pytest.mark.gpu
def test_bench_on_a_gpu(gpu, tmp_path):
    assert main(["bench", "16x1024x1024", "--seconds=0", "--json", str(tmp_path / "r.json")]) == 0
    (case,) = json.loads((tmp_path / "r.json").read_text())["suites"]["shapes"]["cases"]
    assert f"backend='{gpu.name}'" in case["schedule"]
    assert 0 < case["floor_us"] < case["us"]


def test_a_wrong_result_is_never_timed():
    case = Case(8, 8, 8)
    out = case.contenders("cpu", None)["rival"](*(operands := case.operands("cpu")))

    def lazy(a, b):
        out[:7] = a[:7] @ b
        return out

    with pytest.raises(measure.WrongResultError, match="lazy is wrong"):
        measure.errors(case, {"lazy": lazy}, *operands)


def test_explain_prints_a_plan(capsys):
    assert (
        main(["explain", "512x512x4096", "--gpu", "H200", "--schedule", "tile=(128, 96, 64), reduction='serial'"]) == 0
    )
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("H200", "tile=(128, 96, 64)", "reduction='serial'", "µs"))


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        ("16x256x256 --format mxfp4", "TN, bfloat16 by float4_e2m1fn_x2"),
        ("16x256x576 --format int4", "TN, bfloat16 by uint4"),
        ("16x256x256:TT --format fp8_block", "TT, bfloat16 by float8_e4m3fn"),
        ("16x256x256 --format fp8_block --activation-format fp8_group", "TN, float8_e4m3fn -> bfloat16"),
    ],
)
def test_explain_takes_formats(arguments, title, capsys):
    assert main(["explain", *arguments.split(), "--gpu", "h100"]) == 0
    assert title in capsys.readouterr().out


def test_tune_with_a_format_compiles_what_a_quantised_layer_launches(no_gpu, idle_gpu):
    assert main(["tune", "16x256x512", "--format", "mxfp4"]) == 0
    weight = gs.quantize(meta(256, 512), "mxfp4")
    idle_gpu.needed.clear()
    gs.linear(meta(16, 512), weight)
    assert not idle_gpu.missed() and "e2m1" in idle_gpu.compiled[0].name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "huge"], "'huge' is neither a suite"),
        (["bench", "--json", "no/such/folder.json"], "--json no/such/folder.json cannot be written"),
        (["bench", "--plot", "plot.doc"], "--plot plot.doc must end in"),
        (["bench", "--shapes", "missing.csv"], "missing.csv"),
        (["bench", "reductions", "large"], "runs by itself"),
        (["bench", "fused", "--seed", "0"], "--seed draws nothing for fused"),
        (["explain", "1x2x3", "--format", "mxfp4"], "a multiple of 32"),
        (["explain", "1x2"], "is not a shape"),
        (["explain", "1x2x3", "--schedule", "tiles=3"], "no field 'tiles'"),
        (["explain", "1x2x3", "--schedule", "print(1)"], "must read like"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_doctor_passes(no_gpu, capsys):
    assert main(["doctor"]) == 0
    assert "self-test  passed" in capsys.readouterr().out


@pytest.mark.gpu
def test_doctor_passes_on_a_gpu(gpu, capsys):
    assert main(["doctor"]) == 0
    assert f"on the {gpu.name} back end" in capsys.readouterr().out


def test_doctor_names_a_feature_that_fails(no_gpu, monkeypatch, capsys):
    monkeypatch.setattr("gemmsmith.moe", lambda x, *args, **kwargs: x.float())
    assert main(["doctor"]) == 1
    assert "self-test  FAILED: moe on" in capsys.readouterr().out


def test_bench_takes_a_back_end(no_gpu, capsys):
    assert main(["bench", "16x32x64", "--backend", "triton"]) == 0
    assert " triton " in capsys.readouterr().out.split("for an H100")[1]


def test_doctor_says_what_to_install(no_gpu, monkeypatch, capsys):
    def missing(name):
        raise doctor.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(doctor.metadata, "version", missing)
    main(["doctor"])
    assert 'pip install "cuda-bindings==' in capsys.readouterr().out
