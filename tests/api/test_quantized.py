"""Products of quantised operands. Codes are small integers and scales powers of two, so every sum is exact."""

import logging
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.formats.table import FORMATS, ROWS, int4_key
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from tests.api.test_moe import exact_moe, layer
from tests.backends.hopper.test_schedules import label
from tests.simulator import SimulatedDevice
from tests.support import (
    assert_close_with_gradients,
    assert_guards_intact,
    assert_same,
    ends,
    exact,
    exact_groups,
    meta,
    relative_error,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand(backend, format, *shape, dtype=E4M3):
    """With None for a format, a plain tensor. int4 has the largest group that fits, and zero points."""
    if format is None:
        return backend.integers(*shape)
    own = ROWS[format] if format != "int4" else ROWS[int4_key(math.gcd(128, shape[-1]), torch.float16, True)]
    exponents = torch.randint(-1, 2, own.scales_shape(shape), device=backend.device)
    if own.is_mx:
        exponents[..., :8] -= 1  # A stage with no scale above 1 takes a shorter way.
    scales = (exponents + 127).to(torch.uint8) if own.is_mx else 2.0**exponents
    if own.codes_per_byte == 2:
        codes = torch.randint(0, 256, (*shape[:-1], shape[-1] // 2), device=backend.device).to(torch.uint8)
    else:
        codes = backend.integers(*shape, dtype=torch.float32).to(torch.int8 if own.name == "int8" else dtype)
    further = {"zeros": torch.randint_like(scales, 4, 12).to(torch.uint8)} if own.has_zeros else {}
    for part in own.further_parts:
        further[part.name] = 2.0 ** torch.randint(-1, 2, part.shape_for(shape), device=backend.device)
    scales = scales.to(E4M3 if own.further_parts else own.stored_scales)
    return gs.QuantizedTensor.from_parts(codes, scales, own.name, **further)


def values(tensor):
    return tensor.double() if isinstance(tensor, torch.Tensor) else tensor.dequantize(torch.float64)


def assert_exact_linear(x, weight, **options):
    assert_same(gs.linear(x, weight, out_dtype=torch.float32, **options), exact(values(x), values(weight).mT))


def launches(report):
    return [launch.name for plan in report.plans for launch in plan.launches]


DIRECT = [
    ("fp8", "fp8"),
    ("fp8_row", "fp8_row"),
    ("fp8_group", "fp8_block"),
    ("fp8_group", "fp8_group"),
    ("fp8_block", "fp8_row"),
    (None, "fp8_row"),
    (None, "fp8_block"),
    (None, "mxfp8"),
    (None, "mxfp4"),
    ("mxfp4", None),
    (None, "int4"),
    (None, "int8"),
    (None, "nvfp4"),
    ("nvfp4", None),
    ("int8", "int8"),
    ("fp8_row", "int4"),
    ("fp8_group", "mxfp4"),
]
FOR_WEIGHTS = [(None, "int4"), (None, "nvfp4"), (None, "nvfp4/rows"), ("int8", "int8"), ("fp8_group", "int4")]
LOADED = [("mxfp4", "mxfp4"), ("int4", "nvfp4"), ("int8", "int4")]  # The first is dequantised as it is loaded.


@pytest.mark.parametrize(("first", "second"), [*DIRECT, *LOADED, ("fp8_group", "mxfp8")])
def test_every_pairing_with_partial_blocks(backend, first, second):
    x, weight = operand(backend, first, 2, 70, 352), operand(backend, second, 200, 352, dtype=E5M2)
    assert_exact_linear(x, weight)


@pytest.mark.parametrize(("first", "second"), [*DIRECT, *LOADED])
@pytest.mark.parametrize("m", [1, 4096])
def test_these_pairings_need_no_copy(first, second, m):
    k = 2944 if "int4" in (first, second) else 2880
    x, weight = (
        gs.quantize(meta(rows, k), name) if name else meta(rows, k) for rows, name in ((m, first), (4096, second))
    )
    widened = (
        {"widening of b"} if (first, second) == ("fp8_row", "int4") and m > 512 else set()
    )  # That pass pays for itself.
    assert set(launches(gs.explain(gs.linear, x, weight, gpu="h100"))) - {"finish"} == {"gemm", *widened}


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [*DIRECT, *LOADED])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4104, 2880), (64, 2112, 1024), (2100, 4100, 1056)])
def test_the_planners_tiles(gpu, first, second, m, n, k):
    assert_exact_linear(operand(gpu, first, m, k), operand(gpu, second, n, k))


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(32))
@pytest.mark.parametrize(
    ("first", "second"),
    [(None, None), ("fp8", "fp8"), ("fp8_group", "fp8_block"), (None, "mxfp4"), (None, "mxfp8"), (None, "fp8_block")],
)
def test_every_shortlisted_kernel(hopper, first, second, number):
    """The planner reaches some only on large weights. K is ragged, and deep enough for each ring to wrap."""
    x, weight = operand(hopper, first, 503, 10016), operand(hopper, second, 4136, 10016)
    (plan,) = gs.explain(gs.linear, x, weight, out_dtype=torch.float32).plans
    plans = backends.shortlist(plan, 16384)
    if number >= len(plans):
        pytest.skip("the shortlist is shorter")
    dealt = ("distribution", "blocks", "split_k", "whole_waves", "raster", "swizzle")
    assert_exact_linear(x, weight, schedule=replace(plans[number].schedule, **dict.fromkeys(dealt)))


SHARINGS = [
    *({"reduction": name, "split_k": 3} for name in SPLIT_REDUCTIONS),
    *({"reduction": name, "blocks": 5} for name in STREAM_REDUCTIONS),
    *({"reduction": name, "split_k": 1} for name in ("buffers", "counted", "last_arrival")),
    {"reduction": "tree", "blocks": 1},
    {"pipeline": "pingpong", "cluster": (2, 2)},
    {"pipeline": "unspecialized"},
]


@pytest.mark.parametrize("fields", SHARINGS, ids=label)
@pytest.mark.parametrize(("first", "second"), [(None, "mxfp4"), ("fp8_group", "fp8_block")])
def test_under_every_reduction(kernels, first, second, fields):
    if kernels.name == "simulated" and (fields.get("reduction"), first) not in (
        ("tree", None),
        ("local", first),
        (None, "fp8_group"),
    ):
        pytest.skip("left to the GPU")
    schedule = gs.Schedule(**{"tile": (16, 64, 128), "cluster": (1, 1), "swap": True} | fields)
    assert_exact_linear(operand(kernels, first, 20, 1696), operand(kernels, second, 72, 1696), schedule=schedule)


GAPS = [
    {"prefetch_gap": 0, "stages": 1},
    {"prefetch_gap": 1, "stages": 2},
    {"prefetch_gap": 1, "stages": 3, "pipeline": "pingpong", "cluster": (1, 2)},
    {"prefetch_gap": 1, "stages": 2, "pipeline": "unspecialized"},
]


@pytest.mark.parametrize("fields", GAPS, ids=label)
@pytest.mark.parametrize("second", ["fp8_block", "fp8_group"])
def test_fp8_promotions_left_in_flight(kernels, second, fields):
    """Whole tiles take their scales by TMA. The last rows, and the last half of a stage, take them by threads."""
    schedule = gs.Schedule(**{"tile": (128, 32, 256), "swap": False, "cluster": (1, 1), "blocks": 2} | fields)
    x, weight = operand(kernels, "fp8_group", 261, 1120), operand(kernels, second, 104, 1120)
    assert_exact_linear(x, weight, schedule=replace(schedule, split_k=1, distribution="persistent"))


@pytest.mark.parametrize("fields", GAPS, ids=label)
def test_a_large_scale_may_come_at_any_step(kernels, fields):
    """Each 64 rows of the weight meet their only scale above 1 at another step, and the last ones never do."""
    scales = torch.randint(125, 128, (6 * 64, 5 * 4), dtype=torch.uint8)
    scales[torch.arange(5) * 65, torch.arange(5) * 4 + 1] = 129
    codes = torch.randint(256, (6 * 64, 5 * 64), dtype=torch.uint8)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "mxfp4").to(kernels.device)
    schedule = gs.Schedule(**{"tile": (16, 64, 128), "cluster": (1, 1), "blocks": 2, "split_k": 1} | fields)
    assert_exact_linear(kernels.integers(11, 5 * 128), weight, schedule=replace(schedule, distribution="persistent"))


@pytest.mark.parametrize("fields", [{"prefetch_gap": 2}, {"prefetch_gap": 1, "reduction": "local"}], ids=label)
def test_a_longer_gap_is_refused(fields):
    with pytest.raises(gs.ScheduleError, match="prefetch_gap must be 0 or 1"):
        gs.explain(
            gs.linear, meta(8, 512), gs.quantize(meta(64, 512), "mxfp4"), schedule=gs.Schedule(**fields), gpu="h100"
        )


def test_scales_of_any_count_of_rows_lie_in_aligned_fours():
    x, weight = gs.quantize(meta(4091, 512), "fp8_group"), gs.quantize(meta(128, 512), "fp8_block")
    assert gs.explain(gs.linear, x, weight, gpu="h100").plans[0].gemm.scales_on("a").layout.column_stride == 4092


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "codes"), [("mxfp4", None), ("mxfp8", E4M3), ("mxfp8", E5M2)])
def test_every_code_under_every_e8m0_scale(backend, format, codes, dtype):
    """Each 64 rows have one scale, and each token picks one code. It is scaled so that the result is finite."""
    limits = [0, 9, 10, 103, 104, 112, 113, 127, 128, 134, 135, 140, 141, 239, 240, 252, 253, 255]
    exponents = torch.tensor(limits) if backend.is_emulated else torch.arange(256)
    scales = exponents.repeat_interleave(64)[:, None].expand(-1, 4).to(backend.device, torch.uint8)
    raw = (torch.arange(len(scales) * 128, device=backend.device) * 7 % 256).to(torch.uint8).view(-1, 128)
    if codes:
        raw = torch.where(raw.view(codes).float().isfinite(), raw, 0).view(codes)
    weight = gs.QuantizedTensor.from_parts(raw if codes else raw[:, :64], scales, format)
    for size in (1.0, 2.0**-14):
        assert_exact_linear(torch.eye(128, device=backend.device)[3::9].to(dtype) * size, weight)


@pytest.mark.parametrize(("dtype", "least", "greatest"), [(torch.bfloat16, 0, 252), (torch.float16, 104, 140)])
def test_one_block_may_have_a_scale_unlike_its_neighbours(backend, dtype, least, greatest):
    odd = torch.tensor([least, 128, greatest, greatest + 1, 255], dtype=torch.uint8).repeat(3)
    scales = torch.randint(110, 128, (64 * len(odd), 8), dtype=torch.uint8)
    scales[torch.arange(len(odd)) * 64 + torch.randint(64, odd.shape), torch.randint(8, odd.shape)] = odd
    codes = torch.randint(256, (len(scales), 128), dtype=torch.uint8)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "mxfp4").to(backend.device)
    tokens = torch.eye(256, device=backend.device)[3::17].to(dtype) * 2.0**-4
    assert_exact_linear(tokens, weight, schedule=gs.Schedule(tile=(16, 128, 256), split_k=1, cluster=(1, 1)))


def test_a_nan_code_stays_nan(backend):
    weight = operand(backend, "fp8_row", 64, 128)
    weight._codes.view(torch.uint8)[5, 77] = 0x7F
    assert_exact_linear(backend.integers(3, 128), weight)


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "fp8_block"])
def test_a_layout_that_fp8_wgmma_cannot_take(backend, format):
    a, b = operand(backend, "fp8", 200, 72).T, operand(backend, format, 200, 136)
    assert_same(gs.matmul(a, b, out_dtype=torch.float32), exact(values(a), values(b)))
    assert {"copy of a", "copy of b", "dequantisation of b"} & set(launches(gs.explain(gs.matmul, a, b, gpu="h100")))


def test_every_term_and_slices_of_a_weight(native):
    x, weight = native.integers(37, 160), operand(native, "mxfp4", 3, 72, 224)[1].narrow(1, 32, 160).narrow(0, 8, 40)
    terms = {"bias": native.integers(40), "c": native.integers(37, 40), "alpha": 2, "beta": 3, "activation": "relu"}
    out = native.poisoned((37, 40))
    assert gs.matmul(x, weight.T, out=out, **terms) is out
    assert_same(out, exact(x, values(weight).T, **terms))
    for result in (
        x @ weight.T,
        F.linear(x, weight),
        (weight @ x.T).T,
        x.mm(weight.T),
        torch.matmul(x, other=weight.T),
    ):
        assert result.dtype == x.dtype
        assert_same(result, exact(x, values(weight).T))


@pytest.mark.parametrize(
    ("first", "second"), [("fp8_group", "fp8_block"), ("fp8_row", "fp8"), (None, "mxfp4"), *FOR_WEIGHTS]
)
def test_groups(backend, first, second):
    x, weights, offsets = (
        operand(backend, first, 140, 288),
        operand(backend, second, 4, 136, 288),
        ends(backend, 37, 0, 1, 99),
    )
    result = gs.grouped_matmul(x, weights.mT, offsets=offsets, out_dtype=torch.float32)
    assert_same(result, exact_groups(values(x), values(weights).mT, offsets))


def test_groups_along_k(native):
    x, y = operand(native, "fp8_group", 40, 288), operand(native, "fp8_group", 24, 288)
    offsets = ends(native, 37, 0, 200)
    result = gs.grouped_matmul(x, y.T, offsets=offsets, out_dtype=torch.float32)
    assert_same(result, exact_groups(values(x), values(y).T, offsets))


@pytest.mark.parametrize(
    ("first", "second"),
    [("fp8_group", "fp8_block"), ("fp8_row", "fp8"), (None, "mxfp4"), ("mxfp4", "mxfp4"), *FOR_WEIGHTS],
)
def test_a_list_is_one_launch(backend, first, second):
    shapes = (70, 136, 288), (1, 200, 32), (130, 8, 160)
    a = [operand(backend, first, m, k) for m, _, k in shapes]
    b = [operand(backend, second, n, k).T for _, n, k in shapes]
    out = [backend.poisoned((m, n)) for m, n, _ in shapes]
    assert launches(gs.explain(gs.grouped_matmul, a, b, out=out, gpu="h100")) == ["gemm"]
    gs.grouped_matmul(a, b, out=out)
    for result, left, right in zip(out, a, b, strict=True):
        assert_same(result, exact(values(left), values(right)))
        assert_guards_intact(result)


def test_a_group_that_needs_a_copy_leaves_its_list(native):
    a, b = ([operand(native, "fp8_row", rows, k) for k in (64, 37, 160)] for rows in (9, 24))
    b = [weight.T for weight in b]
    assert launches(gs.explain(gs.grouped_matmul, a, b, gpu="h100")).count("gemm") == 2
    for result, left, right in zip(gs.grouped_matmul(a, b, out_dtype=torch.float32), a, b, strict=True):
        assert_same(result, exact(values(left), values(right)))


def test_it_accumulates_into_out_with_no_copy(backend):
    x, y = operand(backend, "fp8_group", 40, 288), operand(backend, "fp8_group", 24, 288)
    out = backend.poisoned((40, 24), row_major=False).copy_(backend.integers(40, 24))
    expected, version = exact(values(x), values(y).T, c=out), out._version
    assert launches(gs.explain(gs.matmul, x, y.T, c=out, out=out, gpu="h100")) == ["gemm"]
    assert gs.matmul(x, y.T, c=out, out=out) is out and out._version > version
    assert_same(out, expected)
    assert_guards_intact(out)


def test_a_bad_out_is_named_and_left_alone(reference):
    x, weight = reference.integers(64, 64), operand(reference, "mxfp4", 64, 64).T
    before = x.clone()
    for out, message in (
        (x, "out overlaps a"),
        (x[:1].clone().expand(64, 64), "out overlaps itself"),
        (before[:8], "out has shape"),
        (x.clone().requires_grad_(), "out cannot be differentiated"),
    ):
        with pytest.raises(ValueError, match=message):
            gs.matmul(x, weight, out=out)
    with pytest.raises(ValueError, match="out cannot take a 'mxfp8' result"):
        gs.matmul(x, weight, out=before, out_dtype="mxfp8")
    assert torch.equal(x, before)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("format", "half"),
    [("mxfp4", 40), ("fp8_block", 128), ("fp8_block", 72), ("fp8_row", 40), ("int4", 41), ("nvfp4/rows", 40)],
)
def test_a_gate_over_one_weight_is_one_kernel(backend, format, half, interleaved):
    if backend.name == "simulated" and not interleaved:
        pytest.skip("left to the GPU")
    x, weight = backend.integers(19, 160), operand(backend, format, 2 * half, 160)

    def gate(h):
        g, u = (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, -1)
        return torch.maximum(g, 2 * u)

    fused = gs.fuse(lambda x, weight: gate(x @ weight.T))
    assert launches(gs.explain(fused, x, weight, gpu="h100")).count("gemm") == 1
    assert_same(fused(x, weight), gate(exact(x, values(weight).T)))


@pytest.mark.parametrize("format", FORMATS)
def test_a_gradient_flows_through_a_quantised_weight(native, format):
    weight = gs.quantize(native.normal(200, 256) / 8, format)
    assert_close_with_gradients(
        lambda x, bias: gs.linear(x, weight, bias, activation="gelu"),
        lambda x, bias: F.gelu(F.linear(x, values(weight), bias)),
        (native.normal(3, 7, 256), native.normal(200)),
        2**-7,
    )


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_quantised_experts(backend, format):
    x, gate_up, down, ids, weights = layer(backend, 30, 160, 128, 3, 2)
    gate_up, down = gs.quantize(gate_up, format), gs.quantize(down, format)
    ours, reference = (gs.moe, gate_up, down), (exact_moe, values(gate_up), values(down))
    assert_close_with_gradients(
        *(lambda x, weights, own=own: own[0](x, *own[1:], ids, weights) for own in (ours, reference)),
        (x, weights),
        2**-6,
    )


@pytest.mark.parametrize(
    ("activations", "format"), [("fp8_group", "fp8_block"), ("fp8_row", "fp8_row"), ("mxfp8", "mxfp4")]
)
def test_experts_with_quantised_activations(backend, activations, format):
    if backend.name == "simulated" and activations != "fp8_group":
        pytest.skip("left to the GPU")
    x, gate_up, down, ids, weights = layer(backend, 30, 160, 128, 3, 2)
    gate_up, down = gs.quantize(gate_up, format), gs.quantize(down, format)
    result = gs.moe(x, gate_up, down, ids, weights, activation_format=activations)

    def gate(g, u):
        return values(gs.quantize((F.silu(g) * u).to(x.dtype), activations))

    expected = exact_moe(values(gs.quantize(x, activations)), values(gate_up), values(down), ids, weights, gate)
    assert relative_error(result, expected) < 2**-7 < relative_error(gs.moe(x, gate_up, down, ids, weights), expected)


def test_a_gradient_passes_the_quantising_of_activations(native):
    x, gate_up, down, ids, weights = layer(native, 30, 160, 128, 3, 2)
    assert_close_with_gradients(
        lambda *t: gs.moe(*t[:3], ids, t[3], activation_format="fp8_group"),
        lambda *t: exact_moe(*t[:3], ids, t[3]),
        (x, gate_up, down, weights),
        2**-3,  # E4M3 keeps three bits of mantissa.
    )


def test_it_compiles_with_dynamic_shapes(native):
    first, second = operand(native, "fp8_block", 256, 160), operand(native, "mxfp4", 40, 256)

    def model(x, weight):
        hidden = gs.linear(gs.quantize(x, "fp8_group"), weight, activation="relu")
        return gs.linear(hidden, second, out_dtype="fp8_row").dequantize()

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (7, 33):
        assert torch.equal(compiled(x := native.normal(rows, 160), first), model(x, first))


@pytest.mark.parametrize(("first", "second"), [(None, "mxfp4"), (None, "fp8_block"), ("fp8_group", "fp8_block")])
def test_batch_invariance(native, first, second):
    x, weight = native.normal(700, 1024), gs.quantize(native.normal(264, 1024), second)
    x = gs.quantize(x, first) if first else x
    with gs.batch_invariant():
        whole = gs.linear(x, weight, out_dtype=torch.float32)
        for rows in (slice(5, 6), slice(100, 164)):
            assert torch.equal(gs.linear(x[rows], weight, out_dtype=torch.float32), whole[rows])


@pytest.mark.gpu
def test_a_graph_sees_a_weight_reloaded_in_place(gpu):
    x, weight = gpu.integers(4, 256), operand(gpu, "mxfp4", 128, 256)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = gs.linear(x, weight, out_dtype=torch.float32)
    weight.copy_(operand(gpu, "mxfp4", 128, 256))
    graph.replay()
    assert_same(result, exact(x, values(weight).T))


def test_bad_input(reference):
    x, weight = reference.integers(4, 64), operand(reference, "mxfp4", 64, 64)
    with pytest.raises(ValueError, match="b has 1x32 blocks that do not run along K"):
        gs.matmul(x, weight)
    with pytest.raises(ValueError, match="inner sizes, 32 and 64"):
        gs.linear(x[:, :32], weight)
    with pytest.raises(ValueError, match="out_dtype='fp4' is unknown"):
        gs.linear(x, weight, out_dtype="fp4")
    with pytest.raises(ValueError, match=r"out_dtype='mxfp4', the result has shape \(4, 8\)"):
        gs.linear(x, weight[:8], out_dtype="mxfp4")
    with pytest.raises(TypeError, match=r"x is torch\.float8_e4m3fn; beside a quantised"):
        gs.linear(x.to(E4M3), weight)
    experts, choices = gs.QuantizedTensor.stack([weight]), (torch.zeros(4, 1).long(), torch.ones(4, 1))
    with pytest.raises(ValueError, match="down has 1x32 blocks"):
        gs.moe(x, experts, experts.narrow(1, 0, 32).mT, *choices)
    with pytest.raises(gs.ScheduleError, match="swap=False"):
        gs.explain(gs.linear, x, weight, schedule=gs.Schedule(swap=False), gpu="h100")


@pytest.mark.parametrize("tile", [(128, 192, 128), (256, 128, 128), (128, 40, 256)], ids=str)
def test_fp8_tiles_that_cut_across_blocks(kernels, tile):
    schedule = gs.Schedule(tile=tile, swap=False, blocks=2)
    assert_exact_linear(
        operand(kernels, "fp8_group", 140, 288), operand(kernels, "fp8_block", 392, 288), schedule=schedule
    )


@pytest.mark.parametrize(
    "format", ["fp8_row", "fp8_group", "mxfp4", "int8", "int4", "int4/32/float32/zeros", "nvfp4", "nvfp4/rows"]
)
def test_a_gradient_across_the_blocks_is_exact_and_copies_no_weight(backend, format, monkeypatch):
    x, weight, grad = (
        backend.integers(70, 288).requires_grad_(),
        operand(backend, format, 200, 288),
        backend.integers(70, 200),
    )
    expected = exact(grad, values(weight))
    if backend.name != "reference":
        monkeypatch.setattr("gemmsmith.formats.codec.dequantized", None)
    gs.linear(x, weight).backward(grad)
    assert_same(x.grad, expected)


@pytest.mark.parametrize("format", ["fp8_row", "fp8_group", "mxfp8"])
def test_codes_whose_lines_run_across_their_blocks(backend, format):
    weight = operand(backend, format, 64, 160)
    weight = gs.QuantizedTensor.from_parts(weight.codes.T.contiguous().T, weight.scales, format)
    x, grad = backend.integers(8, 160).requires_grad_(), backend.integers(8, 64)
    (result := gs.linear(x, weight)).backward(grad)
    assert_same(result, exact(x.detach(), values(weight).T))
    assert_same(x.grad, exact(grad, values(weight)))


def test_a_single_column_has_a_scale_for_each_row(backend):
    assert_exact_linear(backend.integers(8, 64), operand(backend, "fp8_row", 64, 1).T)


def test_no_code_past_a_single_row_is_read(simulated, monkeypatch):
    x, weight = operand(simulated, "mxfp8", 1, 40), operand(simulated, "mxfp8", 64, 40)
    monkeypatch.setattr(SimulatedDevice, "forbidden_address", x.codes.data_ptr() + 40)
    assert_exact_linear(x, weight)


@pytest.mark.parametrize(
    "fields",
    [{"tile": (256, 128, 128), "swap": False}, {"tile": (64, 64, 256), "swap": True}],
    ids=["by warps of their own", "by the producer"],
)
def test_scales_are_loaded_in_fours_only_where_aligned(kernels, fields):
    x, weight = operand(kernels, "fp8_group", 268, 384), operand(kernels, "fp8_block", 24, 384)
    for rows in (x, x[4:267], x[1:], operand(kernels, "fp8_group", 265, 384)):
        assert_exact_linear(rows, weight, schedule=gs.Schedule(**fields, cluster=(1, 1), blocks=1))


def test_any_warpgroup_may_lag_behind_the_scales(simulated, monkeypatch):
    x, weight = operand(simulated, "fp8_group", 130, 256), operand(simulated, "fp8_block", 136, 256)
    for warpgroup in range(3):
        monkeypatch.setattr(SimulatedDevice, "laggards", 1 << warpgroup)
        assert_exact_linear(x, weight, schedule=gs.Schedule(tile=(128, 32, 128), swap=False, cluster=(1, 1), blocks=1))


def test_a_bad_term_logs_nothing(reference, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handle", (records := []).append)
    with pytest.raises(TypeError, match="bias"):
        gs.linear(reference.integers(2, 64), operand(reference, "mxfp4", 8, 64), reference.integers(8).half())
    assert records == []


def test_compiled_operands_keep_their_order(native):
    weight, x = operand(native, "fp8_block", 64, 64), native.integers(64, 64)
    results = torch.compile(lambda x: (weight @ x, x @ weight, weight.T @ x), fullgraph=True, backend="aot_eager")
    for result, pair in zip(results(x), ((weight, x), (x, weight), (weight.T, x)), strict=True):
        assert_same(result, exact(*map(values, pair)))


def test_swap_changes_no_bit(kernels):
    x, weight = gs.quantize(kernels.normal(64, 256), "fp8_group"), gs.quantize(kernels.normal(64, 256), "fp8_block")
    schedules = (gs.Schedule(tile=(64, 64, 128), split_k=1, cluster=(1, 1), swap=swap) for swap in (False, True))
    assert torch.equal(*(gs.linear(x, weight, out_dtype=torch.float32, schedule=own) for own in schedules))


def test_the_scales_of_one_token_change_no_bit_of_another(backend):
    x, weight = backend.normal(64, 256), backend.normal(24, 256)
    x[9] *= 2.0**-120
    x = gs.quantize(x, "mxfp8")
    with gs.batch_invariant():
        alone, among_others = (gs.linear(own, weight, out_dtype=torch.float32) for own in (x[5:6], x))
    assert torch.equal(alone, among_others[5:6])


def test_an_invariant_split_has_one_depth():
    weight, schedule = gs.quantize(meta(64, 1024), "mxfp4"), gs.Schedule(split_k=2)
    with gs.batch_invariant():
        plans = [gs.explain(gs.linear, meta(m, 1024), weight, schedule=schedule, gpu="h100").plans[0] for m in (1, 999)]
    assert [(plan.schedule.split_k, plan.schedule.tile[2]) for plan in plans] == [(2, 128)] * 2


def test_autocast_leaves_the_codes_alone(native):
    x, weight, bias = native.integers(16, 256), operand(native, "mxfp4", 64, 256), native.integers(64)
    fused, codes = gs.fuse(lambda x, weight: x @ weight.T), operand(native, "fp8_row", 16, 256)
    with torch.autocast(native.device, torch.float16):
        assert "dequantisation" not in launches(gs.explain(fused, x.float(), weight, gpu="h100"))
        results = fused(x.float(), weight), gs.linear(codes, weight, bias)
    assert [result.dtype for result in results] == [torch.float16, torch.bfloat16]
    assert_same(results[0], exact(x, values(weight).T))
    assert_same(results[1], exact(values(codes), values(weight).T, bias=bias))


@pytest.mark.parametrize("format", ["fp8_row", "mxfp4"])
def test_views_inside_a_fused_function(native, format):
    x, experts = native.integers(2, 32), operand(native, format, 3, 8, 64)
    result = gs.fuse(lambda x, experts: x @ experts[1][:4].narrow(1, 32, 32).T)(x, experts)
    assert_same(result, exact(x, values(experts)[1, :4, 32:].T))


@pytest.mark.parametrize(("first", "second"), [("mxfp4", "fp8_group"), (None, "mxfp4")])
def test_no_k(native, first, second):
    for n in (1, 5):
        assert_exact_linear(operand(native, first, 2, 0), operand(native, second, n, 0))
