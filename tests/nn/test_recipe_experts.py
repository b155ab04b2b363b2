"""Experts under `recipe="fp8_block"`: padded groups, and weight gradients in FP8 that are ragged along K."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.frontend.calls import call
from gemmsmith.ir.program import ProductOptions
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime import executable
from tests.compiling import compiled_for
from tests.support import assert_same, ends, meta, relative_error


def summed_by_group(recording, a, b, offsets, schedule):
    recording.use_schedule(schedule)
    options = ProductOptions(group_multiple=128)
    return recording.product(a, recording.transpose(b), torch.float32, offsets, options=options)


def coded(backend, rows, depth):
    """Small integers, with a power of two for each scale."""
    codes = backend.integers(rows, depth, dtype=torch.float32).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(3, (rows, depth // 128), device=backend.device)
    return gs.QuantizedTensor.from_parts(codes, scales, "fp8_group")


SCHEDULES = [
    gs.Schedule(tile=(128, 128, 128), cluster=(2, 1)),
    gs.Schedule(tile=(64, 64, 128), swap=True, pipeline="pingpong"),
    gs.Schedule(tile=(64, 64, 128), split_k=2),
    gs.Schedule(tile=(64, 64, 128), distribution="stream_k"),
]


def test_groups_of_whole_blocks_are_summed_exactly_and_apart(backend):
    assert_exact_and_apart(backend, None)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_under_any_schedule(kernels, schedule):
    assert_exact_and_apart(kernels, schedule)


def test_a_tile_that_would_reach_into_the_next_group_is_refused(simulated):
    assert_exact_and_apart(simulated, gs.Schedule(tile=(64, 64, 128)))
    with pytest.raises(gs.ScheduleError, match="must be 128 deep"):
        assert_exact_and_apart(simulated, gs.Schedule(tile=(64, 64, 256)))


def assert_exact_and_apart(backend, schedule):
    a, b, offsets = coded(backend, 200, 1024), coded(backend, 72, 1024), ends(backend, 128, 0, 384, 128, 256)
    a.codes.view(torch.uint8)[:, 512:640] = a.codes.view(torch.uint8)[:, 896:] = 0x7F  # NaN, in a group and past all.
    result = call(summed_by_group, (a, b, offsets, schedule))
    left, right = a.dequantize(torch.float64), b.dequantize(torch.float64)
    for group, (begin, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if group == 3:
            assert result[group].isnan().all()
        else:
            assert_same(result[group], left[:, begin:end] @ right[:, begin:end].T)


def in_fp8(tensor, format="fp8_group"):
    rounded = tensor.detach().to("cpu", torch.bfloat16)
    return gs.quantize(rounded, format).dequantize(torch.float64)


def by_hand(layer, x, ids, weights, grad, rounded):
    """Returns the result and every gradient in float64, with `rounded` applied to each operand of a product."""
    x, weights, grad, ids = *(one.detach().cpu().double() for one in (x, weights, grad)), ids.cpu()
    up, up_bias, down, down_bias = (one.detach().cpu().double() for one in layer.parameters())
    results = [torch.zeros_like(one) for one in (x, x, weights, up, up_bias, down, down_bias)]
    for expert in ids.unique().tolist():
        if not 0 <= expert < len(up):
            continue
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        rows, grads, factors = x[tokens], grad[tokens], weights[tokens, places, None]
        first, second = rounded(up[expert], "fp8_block"), rounded(down[expert], "fp8_block")
        both = (rounded(rows) @ first.T + up_bias[expert]).requires_grad_()
        g, u = (both[:, ::2], both[:, 1::2]) if layer.interleaved else both.chunk(2, 1)
        hidden, unweighted = F.silu(g) * u, rounded(grads) @ second
        (of_both,), hidden = torch.autograd.grad(hidden, both, unweighted * factors), hidden.detach()
        results[0].index_add_(0, tokens, (rounded(hidden) @ second.T + down_bias[expert]) * factors)
        results[1].index_add_(0, tokens, rounded(of_both) @ first)
        results[2][tokens, places] = (unweighted * hidden).sum(1) + grads @ down_bias[expert]
        results[3][expert], results[4][expert] = rounded(of_both.T) @ rounded(rows.T).T, of_both.sum(0)
        results[5][expert] = rounded(grads.T) @ rounded((hidden * factors).T).T
        results[6][expert] = (grads * factors).sum(0)
    return results


def with_gradients(call, layer, x, ids, weights, grad):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    result = call(x, ids, weights)
    return [
        one.detach().cpu() for one in (result, *torch.autograd.grad(result, (x, weights, *layer.parameters()), grad))
    ]


def routed(backend, tokens, hidden):
    """Expert 1 has no tokens, expert 2 has most, and some choices are of no expert."""
    ids = torch.tensor([-1, 0, 2, 2, 2, 3], device=backend.device)[torch.randint(6, (tokens, 2))]
    return backend.normal(tokens, hidden), ids, torch.rand(tokens, 2).to(backend.device), backend.normal(tokens, hidden)


def assert_as_by_hand(call, layer, tensors):
    exact, emulated = (by_hand(layer, *tensors, way) for way in (lambda tensor, _=None: tensor, in_fp8))
    for ours, wanted, unrounded in zip(with_gradients(call, layer, *tensors), emulated, exact, strict=True):
        # Another rounding of an intermediate value moves a few codes. Leaving out a quantisation gives 0.4 of the gap.
        assert relative_error(ours, wanted) <= 0.3 * relative_error(wanted, unrounded) + 0.003


@pytest.mark.parametrize(
    ("tokens", "hidden", "inner", "interleaved"), [(150, 128, 128, False), (70, 192, 80, False), (40, 128, 64, True)]
)
def test_all_six_products_are_in_fp8(backend, tokens, hidden, inner, interleaved):
    options = {"interleaved": interleaved, "recipe": "fp8_block"}
    layer = gs.nn.Experts(4, hidden, inner, True, backend.device, torch.bfloat16, **options)
    assert_as_by_hand(layer, layer, routed(backend, tokens, hidden))


@pytest.mark.usefixtures("fresh_dynamo")
def test_it_compiles_for_a_changing_count_of_tokens(native):
    layer = gs.nn.Experts(4, 128, 128, True, native.device, torch.bfloat16, recipe="fp8_block")
    compiled = compiled_for(native, layer, dynamic=True, fullgraph=True)
    for tokens in (50, 200):
        assert_as_by_hand(compiled, layer, routed(native, tokens, 128))


def test_padding_changes_no_result_and_spreads_no_nan(native):
    layer = gs.nn.Experts(4, 128, 128, True, native.device, torch.bfloat16, recipe="fp8_block")
    x, ids, weights, grad = routed(native, 60, 128)
    with torch.no_grad():
        unpadded = layer(x, ids, weights)
    assert relative_error(layer(x, ids, weights).detach(), unpadded.double()) < 1e-3
    x[0], grad[0], ids[0] = torch.nan, torch.nan, 0
    result, of_x, _, *of_weights = with_gradients(layer, layer, x, ids, weights, grad)
    assert all(one[1:].isfinite().all() and one[0].isnan().all() for one in (result, of_x, *of_weights))
    empty = with_gradients(layer, layer, x[:0], ids[:0], weights[:0], grad[:0])
    assert not any(one.any() for one in empty)


def test_spare_rows_give_no_nan_to_a_gate_that_learns(native):
    slope = torch.ones((), device=native.device, requires_grad=True)
    options = {"gate": lambda g, u: slope * (g * torch.log(u * u)), "recipe": "fp8_block"}
    layer = gs.nn.Experts(4, 128, 64, False, native.device, torch.bfloat16, **options)
    x, ids, weights, _ = routed(native, 20, 128)
    result = layer(x, torch.zeros_like(ids), weights).float()
    (gradient,) = torch.autograd.grad(result.square().sum() / 2, slope)
    assert relative_error(gradient, result.detach().double().square().sum()) < 0.02  # The result is linear in it.


def test_experts_share_no_scale_when_a_graph_from_no_grad_trains(native):
    layer = gs.nn.Experts(4, 128, 64, False, native.device, torch.bfloat16, recipe="fp8_block")
    x, ids, weights, grad = routed(native, 20, 128)
    ids[:10], ids[10:], grad[10:] = 0, 1, grad[10:] * 1e-7
    with torch.no_grad():
        exported = torch.export.export(layer, (x, ids, weights)).module()
    ours, expected = (with_gradients(one, one, x, ids, weights, grad)[3:] for one in (exported, layer))
    for result, wanted in zip(ours, expected, strict=True):
        assert relative_error(result[1], wanted[1].double()) < 0.1


def test_hopper_multiplies_only_codes_and_transposes_nothing_by_a_copy(monkeypatch):
    steps, plans, planned = [], [], executable.planned

    def noting(program, tensors, sizes, settings, gpu=None, *others):
        lowered, own = planned(program, tensors, sizes, settings, GPUS["h100"], *others)
        steps.extend(lowered.steps), plans.extend(own.values())
        return planned(program, tensors, sizes, settings, gpu, *others)

    monkeypatch.setattr(executable, "planned", noting)
    layer = gs.nn.Experts(128, 2048, 768, False, "meta", torch.bfloat16, recipe="fp8_block")
    result = layer(meta(1000, 2048).requires_grad_(), meta(1000, 8, dtype=torch.int64), meta(1000, 8).requires_grad_())
    result.backward(torch.empty_like(result))
    assert not [step for step in steps if getattr(step, "operation", None) == "copy" and step.label != "cast"]
    products = [plan for plan in plans if plan.gemm.k]
    assert [plan.gemm.grouping for plan in products].count("k") == 2 and len(products) == 6
    assert all(operand.format for plan in products for operand in plan.gemm.operands)
    assert not any(plan.dequantized or plan.gemm.dequantized for plan in products)
