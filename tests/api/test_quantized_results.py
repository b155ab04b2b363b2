"""Results that an epilogue quantises. They must have the bits of `quantize` on the exact result."""

import math

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.formats.packing import unpack
from gemmsmith.formats.table import FORMATS
from gemmsmith.frontend.calls import call
from gemmsmith.ir.program import Cut, Encoding
from gemmsmith.planning.schedule import (
    ON_CHIP_REDUCTIONS,
    SECOND_KERNEL_REDUCTIONS,
    SPLIT_REDUCTIONS,
    STREAM_REDUCTIONS,
)
from tests.api.test_quantized import launches, operand, values
from tests.backends.hopper.test_schedules import label
from tests.simulator import SimulatedDevice
from tests.support import assert_same, ends, exact, exact_groups, meta

IN_THE_EPILOGUE = ("fp8_group", "fp8_block", "mxfp8", "mxfp4")


def assert_coded(result, expected, format, dtype=None):
    wanted = gs.quantize(expected.cpu(), format, dtype=dtype)
    assert (result.format, result.shape, result.codes.dtype) == (format, wanted.shape, wanted.codes.dtype)
    assert torch.equal(result.scales.cpu(), wanted.scales)
    assert_same(result.dequantize(torch.float64).cpu(), wanted.dequantize(torch.float64))  # A zero may have any sign.


def marked(z):
    """No result is zero or NaN, so a block would have a huge scale if a sum past its edge counted."""
    return torch.where(z.abs() > 0, z, 1e9)


def uneven_bias(backend, n):
    """Its fraction is finer than any product's, so that no result is zero."""
    return (backend.integers(n, dtype=torch.float32) * 8) ** 3 + 2**-5


def assert_coded_linear(backend, x, weight, format, **options):
    bias = uneven_bias(backend, weight.shape[0])
    options = {"activation": marked, "out_dtype": format, **options}
    assert "quantize" not in launches(gs.explain(gs.linear, x, weight, bias, gpu="h100", **options))
    assert_coded(gs.linear(x, weight, bias, **options), exact(values(x), values(weight).mT, bias=bias).float(), format)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(native, format):
    x, weight = operand(native, "fp8_group", 2, 40, 160), operand(native, "fp8_block", 384, 160)
    result = gs.linear(x, weight, activation="relu", out_dtype=format)
    assert_coded(result, exact(values(x), values(weight).T).relu().float(), format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 64, 4096])
@pytest.mark.parametrize(("first", "second"), [(None, None), ("fp8_group", "fp8_block"), (None, "mxfp4")])
def test_only_a_scale_for_a_whole_row_needs_a_second_pass(first, second, m, format):
    x, weight = (
        gs.quantize(meta(rows, 4096), name) if name else meta(rows, 4096) for rows, name in ((m, first), (4096, second))
    )
    names = launches(gs.explain(gs.linear, x, weight, out_dtype=format, gpu="h100"))
    assert ("quantize" in names) == (format not in IN_THE_EPILOGUE)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("format", "n"), [("fp8_group", 203), ("fp8_block", 288), ("mxfp8", 177), ("mxfp4", 160)])
def test_partial_blocks_either_way_round(kernels, format, n, swap):
    schedule = gs.Schedule(tile=(128, 128, 64), swap=swap, blocks=2)
    assert_coded_linear(kernels, kernels.integers(2, 139, 72), kernels.integers(n, 72), format, schedule=schedule)


SHARINGS = [
    *({"reduction": name, "split_k": 3} for name in SPLIT_REDUCTIONS),
    *({"reduction": name, "blocks": 5} for name in STREAM_REDUCTIONS),
    {"reduction": "cluster", "split_k": 4, "on_chip_splits": 2},
    {"pipeline": "pingpong", "cluster": (2, 1), "blocks": 2},
]


@pytest.mark.parametrize("fields", SHARINGS, ids=label)
def test_under_every_reduction_beside_other_tensors(kernels, fields):
    if kernels.name == "simulated" and fields.get("reduction") not in ("counted", "cluster", "tree"):
        pytest.skip("left to the GPU")
    x, weight, c = kernels.integers(40, 520), kernels.integers(296, 520), kernels.integers(40, 296)

    @gs.fuse(schedule=gs.Schedule(**{"tile": (24, 128, 64), "swap": True, "cluster": (1, 1)} | fields))
    def fused(x, weight, c):
        h = x @ weight.T + c
        return h, gs.quantize(h * c, "fp8_group", dtype=torch.float8_e5m2)

    assert "quantize" not in launches(gs.explain(fused, x, weight, c, gpu="h100"))
    (h, coded), expected = fused(x, weight, c), exact(x, weight.T, c=c)
    assert_same(h, expected)
    assert_coded(coded, (expected * c).bfloat16(), "fp8_group", torch.float8_e5m2)


@pytest.mark.gpu
@pytest.mark.parametrize("format", IN_THE_EPILOGUE)
@pytest.mark.parametrize(("first", "second"), [(None, None), ("fp8_group", "fp8_block"), (None, "mxfp4")])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4128, 2880), (64, 2112, 8192), (2100, 4128, 1056)])
def test_the_planners_tiles(gpu, first, second, format, m, n, k):
    assert_coded_linear(gpu, operand(gpu, first, m, k), operand(gpu, second, n, k), format)


@pytest.mark.parametrize("format", ["fp8_group", "mxfp4"])
def test_nan_infinity_and_blocks_of_zeros(backend, format):
    x, weight, bias = backend.integers(9, 16), backend.integers(384, 16), backend.integers(384, dtype=torch.float32)
    weight[256:], bias[256:], bias[3], bias[140], bias[200] = 0, 0, math.nan, math.inf, 2.0**-140
    assert_coded(gs.linear(x, weight, bias, out_dtype=format), exact(x, weight.T, bias=bias).float(), format)


@pytest.mark.parametrize("format", ["fp8_group", "fp8_block"])
def test_groups(backend, format):
    x, weights, offsets = backend.integers(150, 72), backend.integers(4, 72, 136), ends(backend, 37, 0, 1, 99)
    result = gs.grouped_matmul(x, weights, offsets=offsets, out_dtype=format)
    assert_coded(result, exact_groups(x, weights, offsets).float(), format)
    result = gs.grouped_matmul(x.T, other := backend.integers(150, 136), offsets=offsets, out_dtype=format)
    assert_coded(result, exact_groups(x.T, other, offsets).float(), format)


def test_a_list(backend):
    shapes = (70, 160, 256), (1, 45, 128), (0, 8, 128), (9, 1, 384)
    a = [operand(backend, "fp8_group", m, k) for m, _, k in shapes]
    b = [operand(backend, "fp8_block", n, k).T for _, n, k in shapes]
    assert launches(gs.explain(gs.grouped_matmul, a, b, out_dtype="mxfp8", gpu="h100")) == ["gemm"]
    for result, left, right in zip(gs.grouped_matmul(a, b, out_dtype="mxfp8"), a, b, strict=True):
        assert_coded(result, exact(values(left), values(right)).float(), "mxfp8")


@pytest.mark.parametrize(
    "fields",
    [
        {"tile": (64, 48, 64), "swap": False},
        {"store": "tma"},
        *({"tile": (16, n, 64), "swap": True} for n in (64, 192)),
    ],
    ids=label,
)
def test_a_schedule_that_holds_no_whole_block_gets_a_second_pass(native, fields):
    x, weight, options = native.integers(9, 64), native.integers(160, 64), {"schedule": gs.Schedule(**fields)}
    assert launches(gs.explain(gs.linear, x, weight, out_dtype="fp8_group", gpu="h100", **options))[-1] == "quantize"
    assert_coded(gs.linear(x, weight, out_dtype="fp8_group", **options), exact(x, weight.T).float(), "fp8_group")


def shifted(x, weight, bias):
    return marked(gs.linear(x, weight, bias))


def assert_several(function, tensors, expected, ways, schedule=None, passes=0):
    """Each way is a format, after "T " if it is for the transpose. Every other one is of the negated values."""

    def forms(h):
        for number, way in enumerate(ways):
            own = -h if number % 2 else h
            yield own.mT if way.startswith("T ") else own, way.removeprefix("T ")

    fused = gs.fuse(lambda *tensors: [gs.quantize(*form) for form in forms(function(*tensors))], schedule=schedule)
    report = gs.explain(fused, *tensors, gpu="h100")
    small = [name for name in launches(report) if name in ("quantize", "quantize_columns")]
    assert (len(small), len(report.plans[0].problem.coded)) == (passes, len(ways) - passes)
    for result, form in zip(fused(*tensors), forms(expected.bfloat16()), strict=True):
        assert_coded(result, *form)


def test_both_ways_from_one_kernel(backend):
    x, weight, bias = backend.integers(139, 40), backend.integers(139, 40), uneven_bias(backend, 139)
    ways, schedule = ("fp8_group", "T fp8_group"), gs.Schedule(tile=(128, 128, 64), swap=False, blocks=2)
    assert_several(shifted, (x, weight, bias), exact(x, weight.T, bias=bias), ways, schedule)


@pytest.mark.parametrize(
    ("ways", "m", "n", "fields"),
    [
        (("T fp8_block", "fp8_block"), 139, 203, {"tile": (128, 128, 64), "swap": True, "blocks": 2}),
        (("T mxfp4", "mxfp8", "T mxfp8"), 96, 41, {"tile": (32, 64, 64), "split_k": 2, "reduction": "buffers"}),
    ],
    ids=["two maxima", "three"],
)
def test_several_results_of_a_batch(thorough, ways, m, n, fields):
    x, weight, bias = thorough.integers(2, m, 72), thorough.integers(n, 72), uneven_bias(thorough, n)
    assert_several(shifted, (x, weight, bias), exact(x, weight.T, bias=bias), ways, gs.Schedule(**fields))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ways", [("fp8_group", "T fp8_group"), ("mxfp8", "T mxfp8"), ("T fp8_block", "mxfp4")], ids=str
)
@pytest.mark.parametrize(("first", "second"), [(None, None), ("fp8_group", "fp8_block"), (None, "mxfp4")])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4128, 2880), (2100, 4128, 1056)])
def test_the_planners_tiles_for_several(gpu, first, second, ways, m, n, k):
    x, weight, bias = operand(gpu, first, m, k), operand(gpu, second, n, k), uneven_bias(gpu, n)
    assert_several(shifted, (x, weight, bias), exact(values(x), values(weight).T, bias=bias), ways)


def test_only_the_result_whose_blocks_are_cut_gets_a_second_pass(native):
    x, weight, offsets = native.integers(150, 72), native.integers(2, 72, 136), ends(native, 37, 113)
    ways, schedule = ("T fp8_group", "fp8_group"), gs.Schedule(tile=(64, 128, 64), swap=False)
    assert_several(torch.matmul, (x, weight[0]), exact(x, weight[0]), ways, schedule, passes=1)

    def ragged(x, weight, offsets):
        return gs.grouped_matmul(x, weight, offsets=offsets)

    assert_several(ragged, (x, weight, offsets), exact_groups(x, weight, offsets), ways, passes=1)


def test_a_list_with_several_results(native):
    a, b = [native.integers(m, 64) for m in (70, 1)], [native.integers(64, n) for n in (1, 45)]
    fused = gs.fuse(lambda a, b: [gs.quantize(own, "mxfp8") for h in gs.grouped_matmul(a, b) for own in (h, h.T)])
    assert launches(gs.explain(fused, a, b, gpu="h100")) == ["gemm"]
    for result, expected in zip(fused(a, b), (own for h in map(exact, a, b) for own in (h, h.T)), strict=True):
        assert_coded(result, expected.bfloat16(), "mxfp8")


def gated(x, weight, bias):
    g, u = gs.linear(x, weight, bias, out_dtype=torch.float32).chunk(2, -1)
    return gs.quantize(marked(g * u), "fp8_block")


def ungated(x, weight, bias):
    return gs.linear(x, weight, bias, activation=marked, out_dtype="fp8_block")


def assert_shared_blocks(backend, function, formats, m, n, k, schedule=None, passes=0):
    """Two warpgroups hold each block, unless it takes a pass."""
    rows, fused = 2 * n if function is gated else n, gs.fuse(function, schedule=schedule)
    x, weight = operand(backend, formats[0], m, k), operand(backend, formats[1], rows, k)
    bias = backend.integers(rows, dtype=torch.float32) + 2**-5
    report = gs.explain(fused, x, weight, bias, gpu="h100")
    assert launches(report).count("quantize") == passes
    assert passes or (launches(report).count("gemm"), report.plans[0].config.shared.crew) == (1, 2)
    h = exact(values(x), values(weight).T, bias=bias).float()
    assert_coded(fused(x, weight, bias), torch.mul(*h.chunk(2, -1)) if function is gated else h, "fp8_block")


def with_each_lagging(backend, monkeypatch):
    for warpgroup in range(2 if backend.name == "simulated" else 1):
        monkeypatch.setattr(SimulatedDevice, "laggards", 1 << warpgroup)
        yield


def test_two_warpgroups_share_a_block_under_a_gate(kernels, monkeypatch):
    """They must finish in the same block, whichever lags. In the last row of tiles, one of them has nothing."""
    schedule = gs.Schedule(reduction="last_arrival", split_k=2, blocks=2)
    for _ in with_each_lagging(kernels, monkeypatch):
        assert_shared_blocks(kernels, gated, ("fp8_group", "fp8_block"), 139, 128, 160, schedule)


def test_and_among_groups_of_16_bit_by_quantised_operands(thorough, monkeypatch):
    """Where a member ends in the first of the two, the second must still come to the barriers."""
    a, b = [thorough.integers(m, 128) for m in (139, 1)], [operand(thorough, "fp8_block", n, 128).T for n in (136, 72)]
    options = {"out_dtype": "fp8_block", "schedule": gs.Schedule(blocks=1)}
    report = gs.explain(gs.grouped_matmul, a, b, gpu="h100", **options)
    assert (launches(report), report.plans[0].config.shared.crew) == (["gemm"], 2)
    for _ in with_each_lagging(thorough, monkeypatch):
        for result, left, right in zip(gs.grouped_matmul(a, b, **options), a, b, strict=True):
            assert_coded(result, exact(left, values(right)).float(), "fp8_block")


TOO_MUCH_FOR_ONE_WARPGROUP = [
    pytest.param(function, formats, id=f"{function.__name__} {formats[0]} by {formats[1]}")
    for function, formats in (
        (gated, (None, None)),
        (gated, ("fp8_group", "fp8_block")),
        (gated, (None, "mxfp4")),
        (gated, (None, "mxfp8")),
        (ungated, (None, "fp8_block")),
        (ungated, ("fp8_group", None)),
    )
]


@pytest.mark.parametrize(("function", "formats"), TOO_MUCH_FOR_ONE_WARPGROUP)
def test_shared_blocks_from_each_step(thorough, function, formats):
    n = 256 if formats[1] == "fp8_block" and function is gated else 203  # The halves of a weight are whole blocks.
    assert_shared_blocks(thorough, function, formats, 139, n, 160, gs.Schedule(blocks=2))


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "formats"), TOO_MUCH_FOR_ONE_WARPGROUP)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 2176, 2880), (100, 1152, 8192), (2100, 4224, 1056)])
def test_the_planners_tiles_for_shared_blocks(gpu, function, formats, m, n, k):
    assert_shared_blocks(gpu, function, formats, m, n, k)


@pytest.mark.parametrize(("function", "formats"), TOO_MUCH_FOR_ONE_WARPGROUP)
def test_those_take_one_launch_on_either_back_end(function, formats):
    x, weight = (gs.quantize(meta(4096, 4096), name) if name else meta(4096, 4096) for name in formats)
    fused = gs.fuse(function)
    for chip in ("h100", "a100", "b200"):
        assert launches(gs.explain(fused, x, weight, meta(4096), gpu=chip)) == ["gemm"]


PAIRED = {"tile": (128, 128, 64), "warp_tile": (64, 128), "swap": False, "cluster": (1, 1)}
PAIRED_SHARINGS = [
    *(fields for fields in SHARINGS if fields.get("reduction") not in SECOND_KERNEL_REDUCTIONS + ON_CHIP_REDUCTIONS),
    {"reduction": "cluster", "split_k": 4, "on_chip_splits": 2},
    {"tile": (256, 128, 64), "reduction": "last_arrival", "split_k": 2},
    {"pipeline": "unspecialized", "swap": True, "warp_tile": (128, 64), "blocks": 1},
]


@pytest.mark.parametrize("fields", PAIRED_SHARINGS, ids=label)
def test_shared_blocks_under_each_reduction(thorough, fields, monkeypatch):
    for _ in with_each_lagging(thorough, monkeypatch):
        assert_shared_blocks(thorough, ungated, (None, None), 139, 136, 200, gs.Schedule(**PAIRED | fields))


@pytest.mark.parametrize("reduction", SECOND_KERNEL_REDUCTIONS)
def test_a_second_kernel_cannot_share_a_block(native, reduction):
    for function, fields in ((gated, {}), (ungated, PAIRED)):
        schedule = gs.Schedule(reduction=reduction, split_k=2, **fields)
        assert_shared_blocks(native, function, (None, None), 139, 136, 200, schedule, passes=1)


def test_the_teams_of_a_local_split_are_each_a_crew(thorough, monkeypatch):
    x, weight, bias = thorough.integers(139, 200), thorough.integers(72, 200), uneven_bias(thorough, 72)
    schedule = gs.Schedule(tile=(128, 64, 64), warp_tile=(64, 64), swap=False, reduction="local", split_k=2)
    for _ in with_each_lagging(thorough, monkeypatch):
        assert_several(shifted, (x, weight, bias), exact(x, weight.T, bias=bias), ("T fp8_group",), schedule)


def gated_experts(x, weights, offsets):
    g, u = gs.grouped_matmul(x, weights.mT, offsets=offsets, out_dtype=torch.float32).chunk(2, -1)
    return gs.quantize(g * u, "fp8_group")


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_expanded_weights_keep_a_wide_tile_beside_groups_of_128(format):
    weights, offsets = gs.quantize(meta(8, 4096, 4096), format), meta(8, dtype=torch.int32)
    (plan,) = gs.explain(gs.fuse(gated_experts), meta(16384, 4096), weights, offsets, gpu="h100").plans
    assert plan.config.shared.crew == 2 and plan.config.tile[1] >= 64


@pytest.mark.parametrize(("format", "rows"), [("mxfp4", 128), ("fp8_block", 64)])
def test_a_crew_shares_groups_of_128_in_ragged_rows(thorough, format, rows, monkeypatch):
    x, weights, offsets = thorough.integers(150, 160), operand(thorough, format, 3, 512, 160), ends(thorough, 7, 0, 140)
    fused = gs.fuse(gated_experts, schedule=gs.Schedule(tile=(rows, 128, 128), blocks=2))
    report = gs.explain(fused, x, weights, offsets, gpu="h100")
    assert (launches(report), report.plans[0].config.shared.crew) == (["gemm"], 2)
    expected = torch.mul(*exact_groups(x, values(weights).mT, offsets).float().chunk(2, -1))
    for _ in with_each_lagging(thorough, monkeypatch):
        assert_coded(fused(x, weights, offsets), expected, "fp8_group")


def test_a_gate_that_both_expands_and_promotes_has_no_registers_for_a_block(native):
    assert_shared_blocks(native, gated, (None, "fp8_block"), 139, 128, 160, passes=1)


@gs.fuse
def mlp(x, gate_up, down):
    g, u = (x @ gate_up.T).chunk(2, -1)
    return gs.quantize((g.relu() * u).flatten(0, 1), "fp8_group") @ down.T


def test_an_fp8_mlp_has_no_pass_between_its_products(backend):
    x, gate_up = operand(backend, "fp8_group", 2, 9, 160), operand(backend, "fp8_block", 512, 160)
    down = gs.QuantizedTensor.from_parts(*parts_of_identity(backend, 256), "fp8_block")
    assert set(launches(gs.explain(mlp, x, gate_up, down, gpu="h100"))) <= {"gemm", "finish"}
    g, u = exact(values(x), values(gate_up).T).flatten(0, 1).chunk(2, -1)
    assert_same(mlp(x, gate_up, down), gs.quantize((g.relu() * u).bfloat16(), "fp8_group").dequantize())


def parts_of_identity(backend, size):
    return torch.eye(size, device=backend.device).to(torch.float8_e4m3fn), torch.ones(2, 2, device=backend.device)


@pytest.mark.parametrize("tokens", [1, 4096])
def test_nor_has_an_fp8_layer_of_experts(tokens):
    gate_up, down = (gs.quantize(meta(16, *shape), "fp8_block") for shape in ((1536, 2048), (2048, 768)))
    choices = meta(tokens, 4, dtype=torch.int32), meta(tokens, 4)
    report = gs.explain(gs.moe, meta(tokens, 2048), gate_up, down, *choices, activation_format="fp8_group", gpu="h100")
    assert launches(report).count("quantize") == 1  # Of x.
    assert [len(plan.gemm.outputs) for plan in report.plans] == [1, 1]


def test_a_batch_of_quantised_rows_is_one_matrix():
    x, weight = gs.quantize(meta(8, 4, 512), "fp8_group"), gs.quantize(meta(256, 512), "fp8_block")
    assert gs.explain(gs.linear, x, weight, out_dtype="fp8_group", gpu="h100").plans[0].gemm.m == 32


@pytest.mark.parametrize("format", ["fp8_group", "mxfp4"])
def test_it_compiles_with_dynamic_shapes(native, format):
    def model(x, weight):
        return gs.linear(x, weight, out_dtype=format)

    compiled, weight = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), native.integers(160, 24)
    for rows in (7, 33):
        assert_coded(compiled(x := native.integers(3, rows, 24), weight), exact(x, weight.T).float(), format)


def test_batch_invariance(native):
    x, weight = native.normal(700, 2048), native.normal(256, 2048)
    with gs.batch_invariant():
        whole = gs.linear(x, weight, out_dtype=torch.float32)
        for rows in (slice(5, 6), slice(0, 700)):
            assert_coded(gs.linear(x[rows], weight, out_dtype="fp8_group"), whole[rows], "fp8_group")


def test_beside_a_sum(backend):
    x, weight = backend.integers(140, 64), backend.integers(136, 64)
    total, coded = gs.fuse(lambda x, w: ((h := x @ w.T).float().sum(0), gs.quantize(h, "fp8_block")))(x, weight)
    expected = exact(x, weight.T).bfloat16()
    assert_same(total, expected.double().sum(0))
    assert_coded(coded, expected, "fp8_block")


@pytest.mark.no_launch
def test_of_float64(backend):
    x, weight = backend.integers(8, 64), backend.integers(128, 64)
    result = gs.fuse(lambda x, weight: gs.quantize((x @ weight.T).double(), "fp8_group"))(x, weight)
    assert_coded(result, exact(x, weight.T), "fp8_group")


def side_by_side(recording, x, weight, c, format, whole_too):
    """It has the form of a gate's gradients, coded both ways round."""
    h, (rows, width) = recording.product(x, recording.transpose(weight), c.dtype), c.shape
    halves = [recording.apply(name, h, c) for name in ("add", "mul")]
    cuts = Cut(-1, 0, width), Cut(-1, width, 2 * width)
    whole = recording.assemble(halves, cuts, (rows, 2 * width), c.dtype)
    encoding = Encoding(format, FORMATS[format].code_dtypes[0])
    ways = whole, recording.transpose(whole)
    return [part for lines in ways for part in recording.quantize(lines, encoding)] + [whole] * whole_too


@pytest.mark.parametrize(
    ("format", "width", "whole_too"),
    [("fp8_group", 256, False), ("fp8_group", 128, True), ("fp8_group", 96, False), ("fp8_block", 128, False),
     ("mxfp8", 96, False), ("mxfp4", 32, False)],
)  # fmt: skip
def test_halves_that_share_no_block_are_coded_where_they_are_made(kernels, monkeypatch, format, width, whole_too):
    x, weight, c = kernels.integers(160, 24), kernels.integers(width, 24), kernels.integers(160, width)
    small, bind = [], backends.bind_kernel
    monkeypatch.setattr(backends, "bind_kernel", lambda node, *rest: small.append(node) or bind(node, *rest))
    results = call(side_by_side, (x, weight, c, format, whole_too))
    assert bool(small) == (width % max(FORMATS[format].block) != 0)
    h, c = exact(x, weight.T).cpu(), c.cpu()
    whole = torch.cat([h + c, h * c], 1).bfloat16()
    for (codes, scales), expected in ((results[:2], whole), (results[2:4], whole.T)):
        assert_coded(gs.QuantizedTensor.from_parts(unpack(codes, FORMATS[format]), scales, format), expected, format)
    assert [torch.equal(one.cpu(), whole) for one in results[4:]] == [True] * whole_too
