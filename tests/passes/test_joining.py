"""Work that one launch takes over from several: segments of N and of K, the rest of a norm's sum, and heads."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.frontend.calls import call
from tests.api.test_quantized import operand, values
from tests.backends.hopper.test_compiled_code import compiled_cleanly
from tests.backends.hopper.test_schedules import label
from tests.support import assert_same, meta, relative_error

SCHEDULES = [
    {},
    {"tile": (128, 128, 64), "split_k": 1, "cluster": (2, 1)},
    {"tile": (64, 128, 64), "pipeline": "pingpong", "cluster": (1, 2)},
    {"tile": (16, 128, 64), "swap": True, "reduction": "cluster", "split_k": 2},
    {"tile": (16, 256, 64), "swap": True, "reduction": "buffers", "split_k": 3},
    {"tile": (64, 128, 64), "reduction": "last_arrival", "split_k": 2},
    {"tile": (64, 128, 64), "distribution": "stream_k", "reduction": "tree"},
    {"tile": (64, 128, 64), "pipeline": "unspecialized"},
]


def launches(function, *arguments, gpu="h100"):
    return [launch.name for plan in gs.explain(function, *arguments, gpu=gpu).plans for launch in plan.launches]


def assert_joined(backend, function, *arguments):
    """Only Hopper joins them all."""
    if backend.name in ("simulated", "hopper"):
        (plan,) = gs.explain(function, *arguments).plans
        assert plan.gemm.is_joined and {launch.name for launch in plan.launches} <= {"gemm", "finish"}


def projections(x, weights, biases):
    return [
        (x @ weight.T).float() * (number + 2) + bias
        for number, (weight, bias) in enumerate(zip(weights, biases, strict=True))
    ]


def branches(lefts, rights, bias):
    return sum((a @ b for a, b in zip(lefts[1:], rights[1:], strict=True)), lefts[0] @ rights[0] + bias)


@pytest.mark.parametrize("fields", SCHEDULES, ids=label)
@pytest.mark.parametrize("widths", [(200, 72, 136), (8, 264, 16, 128)], ids=str)
def test_weights_that_share_an_input_are_one_launch(backend, widths, fields):
    x, weights = backend.integers(75, 200), [backend.integers(width, 200) for width in widths]
    biases, fused = [backend.integers(width) for width in widths], gs.fuse(projections, schedule=gs.Schedule(**fields))
    assert_joined(backend, fused, x, weights, biases)
    for number, result in enumerate(fused(x, weights, biases)):
        assert_same(result, (x.double() @ weights[number].double().T) * (number + 2) + biases[number].double())


@pytest.mark.parametrize(
    "formats", [(None, "int4"), (None, "mxfp4"), ("fp8_group", "fp8_block"), (None, "nvfp4")], ids=str
)
def test_so_are_quantised_ones(backend, formats):
    x, weights = operand(backend, formats[0], 5, 256), [operand(backend, formats[1], n, 256) for n in (200, 72, 136)]
    fused = gs.fuse(lambda x, weights: [gs.linear(x, weight, out_dtype=torch.float32) for weight in weights])
    assert_joined(backend, fused, x, weights)
    for result, weight in zip(fused(x, weights), weights, strict=True):
        assert_same(result, values(x) @ values(weight).T)


def test_a_weight_that_needs_an_earlier_result_stays_apart(backend):
    def chained(x, first, second, third):
        one = x @ first.T
        return one, x @ second.T, x @ (one.T @ third).T

    x, first, second, third = (backend.integers(*shape).sign() for shape in ((8, 16), (24, 16), (40, 16), (8, 16)))
    expected = chained(*(tensor.double() for tensor in (x, first, second, third)))
    for result, exact in zip(gs.fuse(chained)(x, first, second, third), expected, strict=True):
        assert_same(result, exact)


@pytest.mark.parametrize("fields", SCHEDULES, ids=label)
@pytest.mark.parametrize(
    ("depths", "layout"), [((200, 16), "TN"), ((64, 8, 136, 72), "TT"), ((72, 130), "NT")], ids=str
)
def test_products_that_are_added_share_an_accumulator(backend, depths, layout, fields):
    lefts, rights = zip(*(backend.operands(80, 136, k, layout) for k in depths), strict=True)
    bias, fused = backend.integers(136, dtype=torch.float32), gs.fuse(branches, schedule=gs.Schedule(**fields))
    assert_joined(backend, fused, lefts, rights, bias)
    assert_same(
        fused(lefts, rights, bias), sum(a.double() @ b.double() for a, b in zip(lefts, rights, strict=True)) + bias
    )


@pytest.mark.parametrize("other", [{"layout": "TT"}, {"offset": 1}, {"dtype": torch.float16}], ids=str)
def test_products_that_lie_unlike_are_added_in_an_epilogue(backend, other):
    lefts, rights = zip(backend.operands(24, 40, 32), backend.operands(24, 40, 16, **other), strict=True)
    bias = backend.integers(40, dtype=torch.float32)
    expected = sum(a.double() @ b.double() for a, b in zip(lefts, rights, strict=True)) + bias
    assert_same(gs.fuse(branches)(lefts, rights, bias), expected)


def lora(x, weight, down, up, scale):
    return F.linear(x, weight) + F.linear(F.linear(x.to(down.dtype), down), up) * scale


def test_lora_is_two_launches(backend):
    tensors = [backend.integers(*shape).sign() for shape in ((2, 9, 64), (40, 64), (8, 64), (40, 8))]
    assert_same(gs.fuse(lora)(*tensors, 0.5), lora(*(tensor.double() for tensor in tensors), 0.5))
    assert (
        launches(gs.fuse(lora), meta(2, 512, 1024), meta(768, 1024), meta(16, 1024), meta(768, 16), 0.5).count("gemm")
        == 2
    )


QUANTIZED_SCHEDULES = [
    {},
    {"tile": (128, 128, 128), "split_k": 1, "cluster": (2, 1)},
    {"tile": (32, 128, 128), "pipeline": "pingpong", "cluster": (1, 2), "blocks": 2},
    {"tile": (16, 128, 128), "reduction": "cluster", "split_k": 2},
    {"tile": (16, 128, 128), "reduction": "local", "split_k": 2},
    {"tile": (16, 256, 128), "reduction": "buffers", "split_k": 5},
    {"tile": (64, 128, 128), "distribution": "stream_k", "reduction": "tree", "blocks": 3},
    {"tile": (64, 128, 128), "pipeline": "unspecialized"},
]
SIZES_AND_RANKS = [((384,), (16,)), ((256, 128, 384), (8, 72, 32)), ((128, 256), ())]


@pytest.mark.parametrize("fields", QUANTIZED_SCHEDULES, ids=label)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8_block"])
@pytest.mark.parametrize(("depths", "ranks"), SIZES_AND_RANKS, ids=str)
def test_quantised_products_share_an_accumulator_with_their_adapters(backend, depths, ranks, format, fields):
    lefts = [backend.integers(75, k) for k in depths + ranks]
    rights = [operand(backend, format, 200, k).T for k in depths] + [backend.integers(200, k).T for k in ranks]
    bias, fused = backend.integers(200, dtype=torch.float32), gs.fuse(branches, schedule=gs.Schedule(**fields))
    assert_joined(backend, fused, lefts, rights, bias)
    expected = sum(a.double() @ values(b) for a, b in zip(lefts, rights, strict=True)) + bias
    assert_same(fused(lefts, rights, bias), expected)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize(("widths", "ranks"), [*SIZES_AND_RANKS, ((72, 200), (40,))], ids=str)
def test_so_do_the_gradients_of_their_input(backend, monkeypatch, widths, ranks, format):
    x, bound, bind = backend.integers(75, 256).requires_grad_(), [], backends.bind
    weights = [operand(backend, format, n, 256) for n in widths] + [backend.integers(n, 256) for n in ranks]
    gradients = [backend.integers(75, n) for n in widths + ranks]
    results = gs.fuse(lambda x, weights: [x @ weight.T for weight in weights])(x, weights)
    monkeypatch.setattr(backends, "bind", lambda plan, device: bound.append(plan.gemm) or bind(plan, device))
    torch.autograd.backward(results, gradients)
    exact = sum(one.double() @ values(weight) for one, weight in zip(gradients, weights, strict=True))
    if backend.name in ("interpreted", "triton"):  # It rounds each product's result for the next one's epilogue.
        assert relative_error(x.grad, exact) < 2**-8
    else:
        assert [(len(gemm.segments), len(gemm.adapters)) for gemm in bound] == [(len(widths), len(ranks))]
        assert_same(x.grad, exact)


@pytest.mark.parametrize("factor_shape", [(16,), (3, 1), (2, 3, 16)], ids=str)
def test_an_adapter_s_factor_may_be_a_filled_tensor(reference, factor_shape):
    def layer(x, weight, down, up):
        return x @ weight + x @ down @ up * torch.full(factor_shape, 2.0, dtype=x.dtype)

    tensors = [reference.integers(*shape).sign() for shape in ((2, 3, 8), (8, 16), (8, 4), (4, 16))]
    assert_same(gs.fuse(layer)(*tensors), layer(*(tensor.double() for tensor in tensors)))


def test_a_sum_is_found_through_reshapes(backend):
    def added(x, first, second, third, bias, rows):
        flat = x.flatten(0, 1)
        inner = (x @ first + bias).flatten(0, 1) + flat @ second
        return inner.unflatten(0, x.shape[:2]) + rows + x @ third

    tensors = [backend.integers(*shape) for shape in ((3, 8, 64), *[(64, 40)] * 3, (40,), (3, 8, 40))]
    assert_joined(backend, gs.fuse(added), *tensors)
    assert_same(gs.fuse(added)(*tensors), added(*(tensor.double() for tensor in tensors)))


def test_so_do_fp8_products(backend):
    lefts = [operand(backend, "fp8_group", 75, k) for k in (256, 384)]
    rights = [operand(backend, "fp8_block", 200, k).T for k in (256, 384)]
    bias = backend.integers(200, dtype=torch.float32)
    assert_joined(backend, gs.fuse(branches), lefts, rights, bias)
    expected = sum(values(a) @ values(b) for a, b in zip(lefts, rights, strict=True)) + bias
    assert_same(gs.fuse(branches)(lefts, rights, bias), expected)


@pytest.mark.parametrize(
    "formats", [(None, "nvfp4"), (None, "int8"), (None, "fp8_row"), ("fp8_group", "fp8_block")], ids=str
)
def test_an_adapter_that_cannot_share_it_is_added_in_an_epilogue(backend, formats):
    lefts = operand(backend, formats[0], 9, 256), backend.integers(9, 16)
    rights, bias = (operand(backend, formats[1], 72, 256).T, backend.integers(16, 72)), backend.integers(72).float()
    assert len(gs.explain(gs.fuse(branches), lefts, rights, bias, gpu="h100").plans) == 2
    expected = sum(values(a) @ values(b) for a, b in zip(lefts, rights, strict=True)) + bias
    assert_same(gs.fuse(branches)(lefts, rights, bias), expected)


def test_an_fp32_adapter_is_never_rounded(backend):
    x, weight = backend.integers(9, 64), torch.zeros(40, 64, dtype=torch.bfloat16, device=backend.device)
    down, up = backend.integers(8, 64, dtype=torch.float32), backend.integers(40, 8, dtype=torch.float32) + 2**-9
    assert_same(
        gs.fuse(lora)(x, weight, down, up, 2.0), lora(x.double(), weight.double(), down.double(), up.double(), 2)
    )


def as_llama(x, gain):
    wide = x.float() if x.dtype != torch.float64 else x
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def divided(x, gain):
    wide = x.float() if x.dtype != torch.float64 else x
    return (wide / ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt() * gain).to(x.dtype)


NORMS = {
    "llama": as_llama,
    "pytorch": lambda x, gain: F.rms_norm(x, x.shape[-1:], gain, 1e-6),
    "divided": divided,
}


def around(norm):
    def block(x, residual, first, gain, gate, up):
        hidden = residual + x @ first.T
        normed = norm(hidden, gain)
        return hidden, F.silu(normed @ gate.T) * (normed @ up.T)

    return block


def assert_as_accurate_as_eager(function, tensors, fused=None):
    expected = function(*(tensor.double() for tensor in tensors))
    results = (fused or gs.fuse(function))(*tensors)
    for result, eager, exact in zip(results, function(*tensors), expected, strict=True):
        assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
        assert relative_error(result, exact) <= max(1e-6, 1.05 * relative_error(eager, exact))


@pytest.mark.parametrize("rows", [(1, 1), (2, 7), (3, 23)], ids=str)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_between_two_products(backend, dtype, norm, rows):
    shapes = (*rows, 64), (*rows, 160), (160, 64), (160,), (200, 160), (200, 160)
    tensors = [backend.normal(*shape, dtype=dtype) / (8 if len(shape) == 2 else 1) for shape in shapes]
    assert_as_accurate_as_eager(around(NORMS[norm]), tensors)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("rows", [1, 17, 300, 4096])
def test_it_has_no_kernel_of_its_own(norm, rows):
    tensors = meta(rows, 4096), meta(rows, 4096), meta(4096, 4096), meta(4096), meta(14336, 4096), meta(14336, 4096)
    names = launches(gs.fuse(around(NORMS[norm])), *tensors)
    assert [name for name in names if name != "finish"] == ["gemm", "gemm"]


def test_nor_before_a_gate_over_one_weight():
    def block(x, first, gain, gate_up):
        gate, up = (as_llama((x.flatten(0, 1) @ first.T).view(x.shape), gain).flatten(0, 1) @ gate_up.T).chunk(2, -1)
        return F.silu(gate) * up

    tensors = meta(2, 2048, 1024), meta(1024, 1024), meta(1024), meta(8192, 1024)
    assert launches(gs.fuse(block), *tensors) == ["gemm", "gemm"]


def scaled_by_sums(x, first, second):
    hidden = gs.linear(x, first, out_dtype=torch.float32) + 1  # So that no column past the edge counts for nothing.
    return gs.linear(hidden.clamp(-1, 1).to(x.dtype), second, out_dtype=torch.float32) + hidden.sum(-1, keepdim=True)


@pytest.mark.parametrize("fields", [*SCHEDULES, {"tile": (256, 128, 64), "swap": True}], ids=label)
@pytest.mark.parametrize(("rows", "width"), [(1, 72), (211, 328), (3, 4168)])
def test_the_next_epilogue_finishes_the_sums_of_rows(backend, rows, width, fields):
    x, first, second = backend.integers(rows, 136), backend.integers(width, 136), backend.integers(72, width)
    fused = gs.fuse(scaled_by_sums, schedule=gs.Schedule(**fields))
    if backend.name in ("simulated", "hopper"):
        assert [plan.gemm.has_row_sums for plan in gs.explain(fused, x, first, second).plans] == [True, True]
    hidden = x.double() @ first.double().T + 1
    assert_same(fused(x, first, second), hidden.clamp(-1, 1) @ second.double().T + hidden.sum(-1, keepdim=True))


def test_sums_that_no_tile_holds_get_a_kernel_of_their_own(backend):
    x, first, second = backend.integers(70, 64), backend.integers(200, 64), backend.integers(72, 200)
    fused = gs.fuse(scaled_by_sums, schedule=gs.Schedule(tile=(64, 32, 64), swap=False))
    assert launches(fused, x, first, second) == ["gemm", "reduce", "gemm"]
    hidden = x.double() @ first.double().T + 1
    assert_same(fused(x, first, second), hidden.clamp(-1, 1) @ second.double().T + hidden.sum(-1, keepdim=True))


def test_in_fp16_only_a_norm_with_no_gain_has_no_kernel(backend):
    def plain(x, _):
        return F.rms_norm(x, x.shape[-1:], None, 1e-6)

    shapes = (4, 64), (4, 160), (160, 64), (160,), (72, 160), (72, 160)
    x, residual, first, gain, gate, up = (backend.normal(*shape, dtype=torch.float16) for shape in shapes)
    tensors = x, residual * 10000, first, gain, gate / 8, up / 8
    assert_as_accurate_as_eager(around(plain), tensors)
    assert [len(gs.explain(gs.fuse(around(norm)), *tensors, gpu="h100").plans) for norm in (plain, as_llama)] == [2, 3]


def test_it_does_not_overflow_in_fp16(backend):
    shapes = (4, 64), (4, 160), (160, 64), (160,), (72, 160), (72, 160)
    x, residual, first, gain, gate, up = (backend.normal(*shape, dtype=torch.float16) for shape in shapes)
    assert_as_accurate_as_eager(around(as_llama), [x, residual * 10000, first, gain * 30, gate / 512, up / 512])


def test_a_normed_row_has_the_same_bits_among_any_others(backend):
    shapes = (40, 64), (40, 1184), (1184, 64), (1184,), (72, 1184), (72, 1184)
    x, residual, *weights = (backend.normal(*shape) for shape in shapes)
    fused = gs.fuse(around(as_llama))
    with gs.batch_invariant():
        assert torch.equal(fused(x, residual, *weights)[1][5:16], fused(x[5:16], residual[5:16], *weights)[1])


def test_the_norm_of_an_input_takes_one_further_kernel(backend):
    def block(x, gain, weight):
        return [as_llama(x, gain) @ weight.T]

    assert_as_accurate_as_eager(block, [backend.normal(*shape) for shape in ((9, 160), (160,), (72, 160))])
    assert launches(gs.fuse(block), meta(4, 1024), meta(1024), meta(16384, 1024)).count("gemm") == 2


def half_split(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def by_halves(x, cos, sin):
    (low, high), half = x.chunk(2, -1), x.shape[-1] // 2
    cos, sin = cos[..., :half], sin[..., :half]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def interleaved(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def by_pairs(x, cos, sin):
    (even, odd), half = x.unflatten(-1, (-1, 2)).unbind(-1), x.shape[-1] // 2
    cos, sin = cos[..., :half], sin[..., :half]
    return torch.stack([even * cos + odd * sin, odd * cos - even * sin], -1).flatten(-2)


def partial(x, cos, sin):
    return torch.cat([half_split(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]], -1)


def in_fp32(x, cos, sin):
    return half_split(*(one if one.dtype == torch.float64 else one.float() for one in (x, cos, sin))).to(x.dtype)


ROTATIONS = [half_split, by_halves, interleaved, by_pairs, partial, in_fp32]


def attention_inputs(rotate, size, normalizes=False):
    def block(x, q, k, v, cos, sin, q_gain, k_gain):
        heads = [(x @ weight.T).unflatten(-1, (-1, size)) for weight in (q, k, v)]
        if normalizes:
            heads[:2] = as_llama(heads[0], q_gain), as_llama(heads[1], k_gain)
        q, k, v = (one.transpose(1, 2) for one in heads)
        return rotate(q, cos[:, None], sin[:, None]), rotate(k, cos[:, None], sin[:, None]), v

    return block


def attention_tensors(make, size, sequences=2, tokens=37, tables=1):
    shapes = [(sequences, tokens, 136), (5 * size, 136), (size, 136), (size, 136), *[(tables, tokens, size)] * 2]
    return [make(*shape) for shape in (*shapes, (size,), (size,))]


@pytest.mark.parametrize("size", [32, 80, 128])
@pytest.mark.parametrize("rotate", ROTATIONS, ids=lambda rotate: rotate.__name__)
def test_every_spelling_of_rope_is_exact(backend, rotate, size):
    block, tensors = attention_inputs(rotate, size), attention_tensors(backend.integers, size, tables=1 + (size == 32))
    tensors[0] = tensors[0].sign()  # So that bf16 holds each projection.
    if size != 80:
        assert_joined(backend, gs.fuse(block), *tensors)
    for result, exact in zip(gs.fuse(block)(*tensors), block(*(one.double() for one in tensors)), strict=True):
        assert_same(result, exact)


@pytest.mark.parametrize("fields", SCHEDULES, ids=label)
@pytest.mark.parametrize("size", [64, 128])
def test_a_norm_of_each_head_comes_before_it(backend, size, fields):
    block, tensors = attention_inputs(half_split, size, True), attention_tensors(backend.normal, size)
    fused = gs.fuse(block, schedule=gs.Schedule(**fields))
    assert_joined(backend, fused, *tensors)
    assert_as_accurate_as_eager(block, tensors, fused)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("returns_whole", [False, True])
def test_so_is_rope_on_slices_of_one_product(backend, returns_whole, format):
    def block(x, weight, bias, cos, sin):
        whole = F.linear(x, weight, bias)
        q, k, v = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in whole.split([96, 32, 32], -1))
        return half_split(q, cos, sin), half_split(k, cos, sin), v, *[whole] * returns_whole

    x, weight = F.pad(backend.integers(2, 7, 4).sign(), (0, 124)), operand(backend, format, 160, 128)
    tensors = x, weight, backend.integers(160), backend.integers(7, 32), backend.integers(7, 32)
    if not returns_whole:
        assert_joined(backend, gs.fuse(block), *tensors)
    for result, exact in zip(gs.fuse(block)(*tensors), block(*map(values, tensors)), strict=True):
        assert_same(result, exact)


def test_heads_that_no_tile_holds_get_a_kernel_of_their_own(backend):
    block, tensors = attention_inputs(half_split, 128, True), attention_tensors(backend.normal, 128)
    assert_as_accurate_as_eager(block, tensors, gs.fuse(block, schedule=gs.Schedule(tile=(64, 64, 64))))


@pytest.mark.parametrize("size", [48, 64])
def test_heads_in_fp32(backend, size):
    tensors = attention_tensors(lambda *shape: backend.normal(*shape, dtype=torch.float32), size)
    assert_as_accurate_as_eager(attention_inputs(interleaved, size, True), tensors)


@pytest.mark.parametrize(
    "unlike",
    [
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 16:], x[..., 16:]], -1) * sin,
        lambda x, cos, sin: half_split(x, cos, sin) + x,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 16:] * sin[..., :16], x[..., :16] * cos[..., :16]], -1),
    ],
)
def test_what_only_resembles_rope_is_right_or_refused(reference, unlike):
    block, tensors = (
        attention_inputs(unlike, 32),
        attention_tensors(lambda *shape: reference.integers(*shape).sign(), 32),
    )
    try:
        results = gs.fuse(block)(*tensors)
    except ValueError as error:
        assert "cannot fuse" in str(error)
    else:
        for result, exact in zip(results, block(*(one.double() for one in tensors)), strict=True):
            assert_same(result, exact)


@pytest.mark.parametrize(
    ("rows", "scaled"),
    [(4, lambda heads, root, gain: heads * root * gain), (1, lambda heads, root, gain: heads * root.expand(4, 16))],
    ids=["by its gain", "by its factor"],
)
def test_a_norm_that_broadcasts_its_heads_is_refused(reference, rows, scaled):
    def block(x, weight, gain, cos, sin):
        heads = x @ weight
        return half_split(scaled(heads, torch.rsqrt((heads * heads).mean(-1, keepdim=True) + 1e-6), gain), cos, sin)

    shapes = (rows, 8), (8, 16), (1, 1, 16), (4, 16), (4, 16)
    with pytest.raises(ValueError, match=r"cannot fuse .* needs a finished sum"):
        gs.fuse(block)(*(reference.normal(*shape, dtype=torch.float32) for shape in shapes))


def _caching(recording, x, weight, cache, positions):
    heads = recording.product(x, recording.transpose(weight), x.dtype)
    heads = recording.reshape(heads, (*x.shape[:2], cache.shape[1], cache.shape[3]))
    return recording.put(recording.permute(heads, (0, 2, 1, 3)), cache, positions, 2)


@pytest.mark.parametrize(
    ("size", "index"), [(64, torch.int64), (48, torch.int64), (24, torch.int64), (64, torch.int32)]
)
def test_heads_go_into_a_cache_at_their_positions(backend, size, index):
    x, weight = backend.integers(2, 3, 72), backend.integers(3 * size, 72)
    cache, positions = backend.poisoned((2, 3, 10, size), torch.bfloat16), torch.tensor([7, 0, -1]).to(x.device, index)
    expected = cache.double()
    expected[:, :, positions] = (x.double() @ weight.double().T).unflatten(-1, (3, size)).transpose(1, 2)
    call(_caching, (x, weight, cache, positions))
    assert_same(cache, expected)


@pytest.mark.parametrize("position", [10, -11, 2**32 + 1])
def test_a_position_outside_the_cache_is_an_error(simulated, position):
    cache = simulated.poisoned((1, 1, 10, 64), torch.bfloat16)
    with pytest.raises(RuntimeError, match="failed on purpose"):
        call(_caching, (simulated.integers(1, 1, 64), simulated.integers(64, 64), cache, torch.tensor([position])))
    assert cache.isnan().all()


@pytest.mark.parametrize("shape", [(70, 1100), (3, 41, 72), (2100, 40)], ids=str)
@pytest.mark.parametrize("dimensions", [(-1,), (-2,), (0, -2), (-2, -1)], ids=str)
@pytest.mark.parametrize("operation", ["sum", "mean", "amax"])
def test_our_own_kernel_finishes_a_reduction(backend, operation, dimensions, shape):
    x, weight = backend.integers(*shape[:-1], 16), backend.integers(shape[-1], 16)
    dimensions = tuple({index % len(shape) for index in dimensions})

    def reduced(x, weight):
        return getattr(gs.linear(x, weight, out_dtype=torch.float32) - 150, operation)(dimensions)

    assert "reduce" in launches(gs.fuse(reduced), x, weight)
    assert_same(gs.fuse(reduced)(x, weight), getattr(x.double() @ weight.double().T - 150, operation)(dimensions))


@pytest.mark.parametrize("kind", ["norm", "quantised norm", "adapter", "adapters' gradient"])
def test_the_kernels_of_norms_and_adapters_neither_spill_nor_serialise(kind, sample, monkeypatch, idle_gpu):
    def weight(rows, columns):
        plain = torch.zeros(rows, columns, dtype=torch.bfloat16)
        return plain if kind == "norm" else gs.quantize(plain, "int4")

    x, thin, plans = torch.zeros(40, 2048, dtype=torch.bfloat16), torch.zeros(16, 2048, dtype=torch.bfloat16), []
    monkeypatch.setattr(backends, "bind", lambda plan, _: plans.append(plan) or (lambda *_: None))
    if "norm" in kind:
        gs.fuse(around(as_llama))(x, x, weight(2048, 2048), x[0], weight(2048, 2048), weight(2048, 2048))
    elif kind == "adapter":
        gs.fuse(lora)(x, weight(2048, 2048), thin, thin.T.contiguous(), 2.0)
    else:
        weights = weight(2048, 2048), weight(1024, 2048), thin, thin.clone()
        results = gs.fuse(lambda x, weights: [x @ one.T for one in weights])(x.requires_grad_(), weights)
        torch.autograd.backward(results, [torch.zeros_like(result) for result in results])
    joined = [plan for plan in plans if plan.gemm.has_row_sums or plan.gemm.adapters]
    listed = [one for plan in joined for one in backends.shortlist(plan, 16384)]
    assert listed
    for plan in sample(listed, 20, 3):
        compiled_cleanly(plan)


@pytest.mark.parametrize("format", [None, "int4", "fp8_block"])
@pytest.mark.parametrize("normalizes", [False, True])
def test_the_kernels_of_heads_neither_spill_nor_serialise(normalizes, format, sample):
    weights = [gs.quantize(meta(n, 4096), format) if format else meta(n, 4096) for n in (4096, 1024, 1024)]
    tensors = meta(1, 40, 4096), *weights, meta(1, 40, 128), meta(1, 40, 128), meta(128), meta(128)
    (plan,) = gs.explain(gs.fuse(attention_inputs(half_split, 128, normalizes)), *tensors, gpu="h100").plans
    for listed in sample(backends.shortlist(plan, 63 if format else 16384), 10):
        compiled_cleanly(listed)


def test_the_rows_of_each_member_of_a_list_may_be_summed(backend):
    def summed(lefts, rights):
        members = gs.grouped_matmul(lefts, rights, out_dtype=torch.float32)
        return [gs.linear(lefts[0], lefts[0], out_dtype=torch.float32) * one.sum(-1, keepdim=True) for one in members]

    lefts = [backend.integers(8, k).sign() for k in (64, 128)]
    rights = [backend.integers(k, n).sign() for k, n in ((64, 64), (128, 72))]
    square = lefts[0].double() @ lefts[0].double().T
    for result, a, b in zip(gs.fuse(summed)(lefts, rights), lefts, rights, strict=True):
        assert_same(result, square * (a.double() @ b.double()).sum(-1, keepdim=True))
