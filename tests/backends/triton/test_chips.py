"""Each chip's own path, in the interpreter, and on a GPU the Triton back end by name."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gemmsmith as gs
from gemmsmith.cli.selftest import Checks, verify
from gemmsmith.planning.gpus import GPUS, model_for
from tests import interpreter
from tests.api.test_quantized import E4M3, E5M2, assert_exact_linear, operand
from tests.api.test_quantized_results import assert_coded
from tests.backends.hopper.test_schedules import label
from tests.backends.test_groups import COUNTS, SIZES, assert_exact_list, rows_form
from tests.support import (
    LAYOUTS,
    assert_exact_groups,
    assert_exact_product,
    assert_same,
    ends,
    exact,
    meta,
    relative_error,
)


def triton(**fields):
    return gs.Schedule(backend="triton", **fields)


def gated(x, first, second):
    return (x @ first) * (x @ second)


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def chip(request, monkeypatch):
    """One that has descriptors."""
    backend = request.getfixturevalue(request.param)
    if backend.name == "interpreted":
        monkeypatch.setattr("gemmsmith.backends.gpu_of", lambda _: interpreter.like("h100"))
    elif not gs.backends.gpu_of(torch.device("cuda", 0)).features.descriptors:
        pytest.skip("needs descriptors")
    return backend


FIELDS = [
    {"tile": (128, 144, 64), "load": "tma"},
    {"tile": (64, 96, 64), "load": "threads"},
    {"tile": (16, 32, 16), "warps": 2, "stages": 1},
    {"tile": (256, 128, 32), "load": "tma", "distribution": "persistent", "blocks": 2},
    {"tile": (64, 64, 128), "load": "tma", "distribution": "tile", "swap": True},
    {"tile": (64, 64, 64), "raster": "column", "swizzle": 2, "pipeline": "unspecialized", "store": "threads"},
    {"tile": (64, 64, 64), "raster": "row", "swizzle": 9, "load": "threads", "blocks": 5},
    *(
        {"tile": (64, 64, 64), "split_k": 3, "reduction": name, "blocks": 9}
        for name in ("serial", "last_arrival", "counted")
    ),
    {"tile": (64, 128, 64), "reduction": "linear", "blocks": 4, "load": "tma", "swap": True},
]


@pytest.mark.parametrize("fields", FIELDS, ids=label)
def test_a_field_is_kept_and_the_result_is_exact(chip, fields):
    a, b = chip.operands(*((40, 72, 40) if fields["tile"][0] == 16 else (140, 200, 200)))
    assert_exact_product(chip, a, b, schedule=triton(**fields), dtype=torch.bfloat16, bias=chip.integers(b.shape[1]))
    schedule = gs.explain(gs.matmul, a, b, schedule=triton(**fields)).plans[0].schedule
    assert dataclasses.asdict(schedule).items() >= fields.items()
    assert gs.explain(gs.matmul, a, b, schedule=schedule).plans[0].schedule == schedule


@pytest.mark.parametrize("layout", LAYOUTS)
def test_descriptors_read_every_layout_of_batches_and_groups(chip, layout):
    schedule = triton(tile=(64, 64, 64), load="tma")
    assert_exact_product(chip, *chip.operands(70, 72, 100, layout, batch=(2,)), schedule=schedule)
    assert_exact_groups(chip, *rows_form(chip, COUNTS, 72, 80, layout, 3), schedule=schedule)
    if layout != "TN":  # There groups cut the lines of both.
        assert_exact_groups(
            chip, *chip.operands(72, 40, sum(COUNTS) + 5, layout), ends(chip, *COUNTS), schedule=schedule
        )
    assert_exact_list(chip, [chip.operands(*sizes, layout) for sizes in (SIZES[0], SIZES[4])], schedule)


@pytest.mark.parametrize(
    "fields",
    [
        {"warp_tile": (64, 64)},
        {"prefetch_gap": 0},
        {"cluster": (2, 1)},
        {"pipeline": "pingpong"},
        {"pipeline": "cooperative"},
        {"load": "tma"},
        {"store": "tma"},
        {"reduction": "cluster"},
        {"reduction": "local"},
        {"tile": (64, 112, 64)},
        {"warps": 3},
        {"stages": 99},
    ],
    ids=label,
)
def test_a_field_that_cannot_be_honoured_raises(fields):
    with pytest.raises(gs.ScheduleError, match=next(iter(fields))):
        gs.explain(gs.matmul, meta(256, 256), meta(256, 256), gpu="a100", schedule=gs.Schedule(**fields))


@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        *((name, torch.bfloat16, "hopper" if name.startswith("h") else "triton") for name in GPUS),
        ("h100", torch.float32, "hopper"),
        ("a100", torch.float32, "triton"),
        ("a100", torch.float64, "reference"),
    ],
)
def test_the_back_end_is_chosen_by_chip_and_dtype(name, dtype, backend):
    for m in (1, 200, 8192):
        (plan,) = gs.explain(gs.matmul, meta(m, 8192, dtype=dtype), meta(8192, 256, dtype=dtype), gpu=name).plans
        assert plan.schedule.backend == backend
        assert plan.workspace_bytes < 64 * 2**20 and plan.schedule.reduction != "atomic"


def test_an_architecture_takes_its_relative_s_kernels_or_none():
    assert model_for("sm_86", "RTX 3090").features == GPUS["a100"].features
    assert model_for("sm_75", "T4").backends == ()


def test_reserved_sms_stay_free():
    with gs.reserve_sms(20):
        for m in (1, 300, 8192):
            (plan,) = gs.explain(gs.matmul, meta(m, 4096), meta(4096, 4096), gpu="a100").plans
            assert max(launch.blocks for launch in plan.launches) <= 88


@pytest.mark.parametrize("name", GPUS)
def test_the_invariant_tile_fits_every_chip_with_fp32_sums(name):
    with gs.batch_invariant():
        report = gs.explain(gs.matmul, meta(300, 8192), meta(8192, 128), gpu=name, schedule=triton())
    assert report.plans[0].schedule.split_k > 1


def test_cdna4_never_gets_four_stages_for_two_fp8_products():
    operands = gs.quantize(meta(4096, 1024), "fp8_row"), *(gs.quantize(meta(4096, 1024), "fp8_block").T for _ in "ab")
    assert gs.explain(gs.fuse(gated), *operands, gpu="mi355").plans[0].schedule.stages < 4
    with pytest.raises(gs.ScheduleError, match="stages=4"):
        gs.explain(gs.fuse(gated, schedule=triton(stages=4)), *operands, gpu="mi355")


def test_the_scales_of_a_second_product_are_not_taken_to_be_aligned_as_the_first_s():
    weight = gs.quantize(torch.ones(260, 64, dtype=torch.bfloat16), "fp8_row")
    operands = torch.ones(8, 128, dtype=torch.bfloat16), weight.narrow(0, 0, 128), weight.narrow(0, 129, 128)
    traits = gs.explain(gs.fuse(gated), *operands, gpu="a100").plans[0].config.traits
    assert [traits.tensors[operand.scales].line_multiple for operand in traits.operands[1:]] == [4, 1]


def test_a_schedule_sends_cpu_tensors_to_the_interpreter_backward_too(monkeypatch):
    device, kernels = interpreter.open_interpreter(), []
    bind = device.kernel
    monkeypatch.setattr(device, "kernel", lambda kernel, *rest: kernels.append(kernel) or bind(kernel, *rest))
    for feature in ("gradients", "moe"):
        verify(Checks("cpu", "triton").features()[feature])
    assert [kernel.function.__name__ for kernel in kernels].count("gemm") >= 5
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(gs.ScheduleError, match="TRITON_INTERPRET=1"):
        gs.matmul(torch.ones(3, 3), torch.ones(3, 3), schedule=triton())


def test_without_triton_the_others_run():
    script = (
        "import sys; sys.modules['triton'] = None; import torch, gemmsmith as gs; a = torch.ones(8, 8)\n"
        "assert gs.matmul(a, a)[0, 0] == 8; print(gs.explain(gs.matmul, a.half(), a.half(), gpu='h100'))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(gs.__file__).parents[1])}
    assert "hopper back end" in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


@pytest.mark.parametrize("interpreted", ["b200", "mi355"], indirect=True)
@pytest.mark.parametrize(("first", "second"), [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp8", "mxfp4")])
def test_block_scaled_instructions_take_mx_operands(interpreted, first, second):
    interpreter.skip_if_old()
    x, weight = operand(interpreted, first, 70, 352), operand(interpreted, second, 200, 352, dtype=E5M2)
    assert gs.explain(gs.linear, x, weight).plans[0].config.traits.dtype == "mx"
    assert_exact_linear(x, weight)


@pytest.mark.parametrize("interpreted", ["b200"], indirect=True)
@pytest.mark.parametrize("format", ["mxfp8", "fp8_row"])
def test_two_products_share_a_quantised_operand_on_blackwell(interpreted, format):
    if format == "mxfp8":
        interpreter.skip_if_old()
    x, weight = operand(interpreted, format, 20, 160), operand(interpreted, "mxfp4", 64, 160)

    @gs.fuse
    def larger(x, weight):
        return torch.maximum(*gs.linear(x, weight, out_dtype=torch.float32).chunk(2, -1))

    both = exact(x.dequantize(torch.float32), weight.dequantize(torch.float32).T)
    assert_same(larger(x, weight), torch.maximum(*both.chunk(2, -1)))


@pytest.mark.parametrize("interpreted", ["mi355"], indirect=True)
@pytest.mark.parametrize("reduction", ["buffers", "last_arrival", "counted", "tree"])
def test_cdna4_shares_k_of_mxfp4_in_four_ways(interpreted, reduction):
    interpreter.skip_if_old()
    x, weight = operand(interpreted, "mxfp4", 20, 1696), operand(interpreted, "mxfp4", 72, 1696)
    count = {"blocks": 5} if reduction == "tree" else {"split_k": 3}
    assert_exact_linear(x, weight, schedule=gs.Schedule(tile=(32, 64, 128), reduction=reduction, **count))


@pytest.mark.parametrize("interpreted", ["a100", "l40s", "mi300"], indirect=True)
def test_every_fp8_code_keeps_its_value_in_every_encoding(interpreted):
    if gs.backends.gpu_of(None).architecture == "gfx942":
        interpreter.skip_if_old()
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    if gs.backends.gpu_of(None).features.fp8:
        codes[[0x7F, 0xFF]] = 0  # The interpreter's own FP8 has no NaN.
    weight = gs.QuantizedTensor.from_parts(codes.view(E4M3), torch.ones(()), "fp8")
    assert_exact_linear(gs.QuantizedTensor.from_parts(torch.ones(3, 32).to(E4M3), torch.ones(()), "fp8"), weight)
    assert_exact_linear(operand(interpreted, "fp8_group", 20, 300), operand(interpreted, "fp8_block", 136, 300))


def test_cdna3_gets_its_own_nan_and_no_negative_zero():
    interpreter.skip_if_old()
    interpreter.open_interpreter()
    import triton as compiler
    import triton.language as tl

    from gemmsmith.backends.triton.kernel import numbers

    def recode(codes):
        tl.store(
            codes + tl.arange(0, 256), numbers.as_fnuz(tl.load(codes + tl.arange(0, 256))).to(tl.uint8, bitcast=True)
        )

    recode.__globals__.update(tl=tl, numbers=numbers)
    codes = torch.arange(256).to(torch.uint8)
    expected = codes.view(E4M3).double()
    compiler.jit(recode)[(1,)](codes)
    assert_same(codes.view(torch.float8_e4m3fnuz).double() * 2, expected)


@pytest.mark.parametrize("reduction", ["counted", "serial", "tree"])
def test_two_products_and_a_quantised_result_under_a_reduction(chip, reduction):
    x, first, second = chip.integers(40, 300), chip.integers(160, 300), chip.integers(160, 300)
    count = {"blocks": 5} if reduction == "tree" else {"split_k": 3}

    @gs.fuse(schedule=triton(tile=(32, 128, 64), reduction=reduction, **count))
    def fused(x, first, second):
        both = torch.maximum(
            gs.linear(x, first, out_dtype=torch.float32), gs.linear(x, second, out_dtype=torch.float32)
        )
        return gs.quantize(both, "fp8_group"), both.sum(0)

    (coded, sums), expected = fused(x, first, second), torch.maximum(exact(x, first.T), exact(x, second.T))
    assert_coded(coded, expected.float(), "fp8_group")
    assert_same(sums, expected.sum(0))


def test_fp32_takes_tf32_only_while_pytorch_allows_it(chip):
    a, b = chip.normal(70, 300, dtype=torch.float32), chip.normal(300, 72, dtype=torch.float32)
    try:
        for precision, least, most in (("highest", 0, 1e-6), ("high", 1e-4, 4e-4), ("highest", 0, 1e-6)):
            torch.set_float32_matmul_precision(precision)
            assert least < relative_error(gs.matmul(a, b), exact(a, b)) < most
    finally:
        torch.set_float32_matmul_precision("highest")
