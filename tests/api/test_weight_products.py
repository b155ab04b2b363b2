"""What is particular to products of int4, int8 and nvfp4, and of FP8 by four bits. test_quantized.py has the rest."""

import itertools
from dataclasses import replace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.api.epilogues import rounded
from gemmsmith.backends.hopper.planning.widening import MOST_DECODED_ROWS
from gemmsmith.frontend.calls import call
from tests.api.test_moe import exact_moe, layer
from tests.api.test_quantized import GAPS, SHARINGS, assert_exact_linear, operand, values
from tests.backends.hopper.test_schedules import label
from tests.formats.test_quantize import awkward, bits
from tests.support import assert_close_with_gradients, assert_same, meta, relative_error

E4M3 = torch.float8_e4m3fn
PAIRS = [(None, "int4"), (None, "nvfp4"), ("int8", "int8"), ("fp8_group", "int4"), ("fp8_row", "mxfp4")]


def picking(backend, width, dtype):
    """Tokens that each pick one column."""
    return torch.eye(width, device=backend.device)[3::9].to(dtype)


@pytest.mark.parametrize("first", [torch.bfloat16, torch.float16, "fp8_group"])
@pytest.mark.parametrize(
    ("group", "dtype"), [(32, torch.float16), (64, torch.float32), (128, torch.float16), (384, torch.bfloat16)]
)
def test_int4_keeps_every_bit_of_a_scale_under_every_zero(backend, group, dtype, first):
    codes = torch.randint(256, (136, 192), dtype=torch.uint8)
    scales = torch.randn(136, 384 // group).to(dtype)
    zeros = (torch.arange(scales.numel()) % 17).to(torch.uint8).view(scales.shape)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "int4", zeros=zeros).to(backend.device)
    if first == "fp8_group":
        x = gs.QuantizedTensor.from_parts(
            picking(backend, 384, E4M3), picking(backend, 384, torch.float32)[:, :3] + 1, first
        )
    else:
        x = picking(backend, 384, first)
    assert_exact_linear(x, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_nvfp4_is_exact_under_every_scale(backend, dtype):
    scales = (torch.arange(256)[:, None] + torch.arange(8) * (torch.arange(256)[:, None] % 128 < 119)).to(torch.uint8)
    codes = (torch.arange(256 * 64) * 7 % 256).to(torch.uint8).view(256, 64)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "nvfp4", global_scale=torch.tensor(0.3)).to(backend.device)
    assert_exact_linear(picking(backend, 128, dtype), weight)


@pytest.mark.parametrize(("format", "count", "nan"), [("mxfp4", 253, 255), ("nvfp4", 127, 127)])
def test_a_gradient_is_exact_under_every_scale(backend, format, count, nan):
    """The last block has a NaN. The least scale's codes are large, so that no value is subnormal."""
    width = 128 if format == "mxfp4" else 64
    scales = ((torch.arange(128)[:, None] * 3 + torch.arange(4)) % count).to(torch.uint8)
    scales[5, 3] = nan
    codes = torch.randint(256, (128, width // 2), dtype=torch.uint8) | 0x44
    weight = gs.QuantizedTensor.from_parts(codes, scales, format).to(backend.device)
    x, grad = backend.integers(128, width).requires_grad_(), torch.eye(128, device=backend.device).bfloat16()
    (result,) = torch.autograd.grad(gs.linear(x, weight), x, grad)
    torch.testing.assert_close(result.double(), grad.double() @ values(weight), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_int8_code(backend, dtype):
    codes = ((torch.arange(256)[:, None] + torch.arange(128)) % 256 - 128).to(torch.int8)
    weight = gs.QuantizedTensor.from_parts(codes, torch.randn(256, 1), "int8").to(backend.device)
    assert_exact_linear(picking(backend, 128, dtype), weight)


@pytest.mark.parametrize(("first", "group"), [(None, 128), (None, 32), ("int8", 64), ("fp8_row", 128)])
def test_int8_in_groups(backend, first, group):
    assert_exact_linear(operand(backend, first, 21, 384), operand(backend, f"int8/{group}", 136, 384))


@pytest.mark.parametrize("group", [32, 128])
def test_int8_in_groups_passes_a_gradient(backend, group):
    x, weight = operand(backend, None, 21, 384).requires_grad_(), operand(backend, f"int8/{group}", 136, 384)
    grad = backend.integers(21, 136)
    assert_same(torch.autograd.grad(gs.linear(x, weight), x, grad)[0], grad.double() @ values(weight))


def test_int8_in_groups_stays_apart_from_int8_by_rows(reference):
    groups, rows = (operand(reference, format, 8, 256) for format in ("int8/64", "int8"))
    with pytest.raises(ValueError, match="as its group"):
        gs.QuantizedTensor.cat([groups, rows])
    layer = gs.nn.Linear(256, 8, bias=False)
    layer.weight = groups
    layer.load_state_dict({"weight": (plain := torch.randn(8, 256))})
    assert layer.weight.scales.shape == (8, 4) and relative_error(layer.weight.dequantize(), plain.double()) < 0.007


def test_int8_sums_are_exact_past_what_fp32_holds(backend):
    """The sum climbs to 2^25 in odd steps, and comes back down."""
    x = torch.randint(120, 128, (3, 2304), dtype=torch.int8).repeat(1, 2)
    half = torch.randint(120, 128, (8, 2304), dtype=torch.int8)
    weight = torch.cat([half, -half], 1)
    weight[:, -1] += 1
    x, weight = (
        gs.QuantizedTensor.from_parts(codes, torch.ones(len(codes), 1), "int8").to(backend.device)
        for codes in (x, weight)
    )
    assert_exact_linear(x, weight, schedule=gs.Schedule(split_k=1, distribution="tile"))


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_int8_sums_that_could_overflow_are_made_in_floats(gpu):
    def instruction(k):
        config = gs.explain(gs.linear, *(gs.quantize(meta(64, k), "int8"),) * 2, gpu=gpu).plans[0].config
        return config.main_loop if gpu == "h100" else config.traits.dtype

    assert instruction(2**17 - 128) == "int8" != instruction(2**17)


@pytest.mark.parametrize("formats", [("int8", "int8"), ("fp8_row", "int4")], ids=str)
def test_the_floor_is_that_of_the_8_bit_tensor_cores(formats):
    plain = meta(8192, 8192)
    operands = [gs.quantize(plain, format) for format in formats]
    floors = [gs.explain(gs.linear, *given, gpu="h100").plans[0].floor_us for given in (operands, (plain, plain))]
    assert 2 * floors[0] == floors[1]


@pytest.mark.parametrize("second", ["int4", "mxfp4"])
def test_fp8_by_four_bits_runs_on_the_fp8_tensor_cores(second):
    x, weight = gs.quantize(meta(2048, 4096), "fp8_row"), gs.quantize(meta(4096, 4096), second)
    assert "k32.f32.e4m3.e4m3" in gs.explain(gs.linear, x, weight, gpu="h100").source


@pytest.mark.parametrize(
    ("k", "group", "dtype"), [(256, 128, torch.float16), (384, 128, torch.float32), (160, 160, torch.bfloat16)]
)
@pytest.mark.parametrize("first", ["fp8_row", "fp8_group"])
def test_int4_that_is_widened_for_many_rows_keeps_every_bit(backend, first, k, group, dtype):
    rows, codes = MOST_DECODED_ROWS + 3, torch.randint(256, (78, k // 2), dtype=torch.uint8)
    scales = torch.randn(78, k // group).to(dtype)
    zeros = (torch.arange(scales.numel()) % 17).to(torch.uint8).view(scales.shape)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "int4", zeros=zeros).to(backend.device)
    picks = torch.eye(k, device=backend.device)[torch.arange(rows) % k]
    ones = picks.new_ones(rows, 1 if first == "fp8_row" else -(-k // 128))
    assert_exact_linear(gs.QuantizedTensor.from_parts(picks.to(E4M3), ones, first), weight[5:75])


def test_both_weights_of_a_gate_are_widened(backend):
    x = operand(backend, "fp8_row", MOST_DECODED_ROWS + 1, 256)
    gate, up = (operand(backend, "int4", 72, 256) for _ in range(2))
    both = gs.fuse(lambda x, gate, up: (x @ gate.T).float() - 2 * (x @ up.T).float())
    assert_same(both(x, gate, up), values(x) @ (values(gate) - 2 * values(up)).T)


@pytest.mark.parametrize(
    ("rows", "group", "invariant", "widens"),
    [(513, 128, False, True), (512, 128, False, False), (4096, 64, False, False), (4096, 128, True, False)],
)
def test_when_int4_is_widened(rows, group, invariant, widens):
    x, weight = gs.quantize(meta(rows, 4096), "fp8_row"), gs.quantize(meta(1024, 4096), "int4", group_size=group)
    with gs.batch_invariant(invariant):
        (plan,) = gs.explain(gs.linear, x, weight, gpu="h100").plans
    assert (plan.launches[0].name == "widening of b") == widens
    assert not widens or plan.workspace_bytes >= 1024 * 4096


@pytest.mark.parametrize("fields", GAPS[:2], ids=label)
def test_fp8_by_mxfp4_is_exact_however_far_apart_the_scales_are(backend, fields):
    """Each 64 rows have one block whose scale lies this far below the others, at a step of their own."""
    distances = torch.tensor([0, 13, 14, 15, 100, 130, -125])
    scales = torch.full((64 * len(distances), 12), 130, dtype=torch.uint8)
    rows, blocks = torch.arange(len(distances)) * 65, torch.arange(len(distances)) * 5 % 12
    scales[rows, blocks] = (130 - distances).to(torch.uint8)
    codes = torch.randint(256, (len(scales), 192), dtype=torch.uint8)
    weight = gs.QuantizedTensor.from_parts(codes, scales, "mxfp4").to(backend.device)
    x = gs.QuantizedTensor.from_parts(picking(backend, 384, E4M3), torch.ones((), device=backend.device), "fp8")
    fields = {
        "tile": (48, 64, 128),
        "cluster": (1, 1),
        "blocks": 2,
        "split_k": 1,
        "distribution": "persistent",
    } | fields
    assert_exact_linear(x, weight, schedule=None if backend.name == "interpreted" else gs.Schedule(**fields))


@pytest.mark.parametrize("fields", SHARINGS, ids=label)
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_under_every_reduction(kernels, first, second, fields):
    if (kernels.is_emulated and fields.get("reduction") not in ("tree", "local")) or fields.get("blocks") == 1:
        pytest.skip("left to the GPU")
    depth = 32 if kernels.name in ("interpreted", "triton") and second == "mxfp4" else 128
    schedule = gs.Schedule(**{"tile": (16, 64, depth), "cluster": (1, 1), "swap": True} | fields)
    assert_exact_linear(operand(kernels, first, 20, 1664), operand(kernels, second, 72, 1664), schedule=schedule)


@pytest.mark.parametrize("fields", GAPS, ids=label)
@pytest.mark.parametrize(("first", "second"), [(None, "int4/64/float32/zeros"), ("fp8_group", "int4")])
def test_promotions_left_in_flight(kernels, first, second, fields):
    """Whole tiles take their scales by TMA. The last rows, and the last half of a stage, take them by threads."""
    schedule = gs.Schedule(**{"tile": (16, 128, 256), "warp_tile": (16, 128), "cluster": (1, 1), "blocks": 2} | fields)
    x, weight = operand(kernels, first, 37, 1152), operand(kernels, second, 300, 1152)
    assert_exact_linear(x, weight, schedule=replace(schedule, split_k=1, distribution="persistent"))


@pytest.mark.parametrize("fields", GAPS[:2], ids=label)
@pytest.mark.parametrize("first", [None, "fp8_row"])
def test_one_warpgroup_of_three_takes_the_slower_way(kernels, first, fields):
    """The second of three warpgroups meets an extreme scale, and the last tile has rows for the first alone."""
    if kernels.name in ("interpreted", "triton"):
        pytest.skip("only Hopper has two ways")
    x, weight = operand(kernels, first, 100, 384), operand(kernels, "mxfp4", 200, 384)
    codes, scales = weight.codes, weight.scales
    codes[70, 80:96], scales[70, 5] = 0, 254
    weight = gs.QuantizedTensor.from_parts(codes, scales, "mxfp4")
    fields = {"tile": (96, 192, 128), "cluster": (1, 1), "blocks": 2, "split_k": 1, "stages": 3} | fields
    assert_exact_linear(x, weight, schedule=gs.Schedule(**fields))
    offsets = torch.tensor([3, 100], device=kernels.device)
    experts = gs.QuantizedTensor.stack([weight, weight]).mT
    result = gs.grouped_matmul(x, experts, offsets=offsets, out_dtype=torch.float32, schedule=gs.Schedule(**fields))
    assert_same(result, values(x) @ values(weight).T)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(16))
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_the_shortlisted_kernels(hopper, first, second, number):
    few, many, weight = (
        operand(hopper, name, rows, 9856) for name, rows in ((first, 503), (first, 519), (second, 4136))
    )
    (plan,) = gs.explain(gs.linear, few, weight, out_dtype=torch.float32).plans
    for own in itertools.islice(backends.shortlist(plan, 16384), number, None, 16):
        x = many if own.config.widens(plan.gemm) else few
        dealt = ("distribution", "blocks", "split_k", "whole_waves", "raster", "swizzle")
        assert_exact_linear(x, weight, schedule=replace(own.schedule, **dict.fromkeys(dealt)))


@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_experts_and_their_gradients(backend, format):
    x, gate_up, down, ids, weights = layer(backend, 30, 256, 128, 3, 2)
    halves = [gs.quantize(half, format) for half in gate_up.chunk(2, 1)]
    gate_up, down = gs.QuantizedTensor.cat(halves, 1), gs.quantize(down, format)
    ours, reference = (gs.moe, gate_up, down), (exact_moe, values(gate_up), values(down))
    assert_close_with_gradients(
        *(lambda x, weights, own=own: own[0](x, *own[1:], ids, weights) for own in (ours, reference)),
        (x, weights),
        2**-6,
    )


@pytest.mark.parametrize(("activations", "format"), [("int8", "int8"), ("fp8_group", "int4"), ("fp8_row", "mxfp4")])
def test_experts_with_quantised_activations(backend, activations, format):
    x, gate_up, down, ids, weights = layer(backend, 30, 256, 128, 3, 2)
    x, gate_up, down = gs.quantize(x, activations), gs.quantize(gate_up, format), gs.quantize(down, format)
    result = gs.moe(x, gate_up, down, ids, weights, activation_format=activations)
    expected = exact_moe(values(x), values(gate_up), values(down), ids, weights)
    assert relative_error(result, expected) < (0.015 if activations == "int8" else 0.04)  # The hidden values' rounding.


def _under_a_fixed_scale(recording, tensor, scale):
    return rounded(recording, "tensor", tensor, "fp8", scale).arguments[0]


def test_a_fixed_scale_saturates(backend):
    given, scale = awkward(9, 131), torch.tensor([0.01])
    result = call(_under_a_fixed_scale, (given.to(backend.device), scale.to(backend.device)))
    expected = torch.where(given.isfinite(), (given.float() / scale).clamp(-448, 448), torch.nan).to(E4M3)
    assert torch.equal(bits(result.codes), bits(expected))
    assert_same(result.scales.cpu(), scale[None])
