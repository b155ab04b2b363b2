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
@pytest.mark.parametrize(("rows", "others"), [(1, []), (16, []), (4096, ["reduce"])])
def test_it_has_no_kernel_of_its_own(norm, rows, others):
    tensors = meta(rows, 4096), meta(rows, 4096), meta(4096, 4096), meta(4096), meta(14336, 4096), meta(14336, 4096)
    names = launches(gs.fuse(around(NORMS[norm])), *tensors)
    assert [name for name in names if name != "finish"] == ["gemm", *others, "gemm"]


def test_it_does_not_overflow_in_fp16(backend):
    shapes = (4, 64), (4, 160), (160, 64), (160,), (72, 160), (72, 160)
    x, residual, first, gain, gate, up = (backend.normal(*shape, dtype=torch.float16) for shape in shapes)
    assert_as_accurate_as_eager(around(as_llama), [x, residual * 10000, first, gain * 30, gate / 512, up / 512])


def test_a_row_has_the_same_bits_wherever_its_sum_is_finished(backend):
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


def test_heads_that_no_tile_holds_get_a_kernel_of_their_own(backend):
    block, tensors = attention_inputs(half_split, 128, True), attention_tensors(backend.normal, 128)
    assert_as_accurate_as_eager(block, tensors, gs.fuse(block, schedule=gs.Schedule(tile=(64, 64, 64))))


@pytest.mark.parametrize("size", [48, 64])
def test_heads_in_fp32(backend, size):
    tensors = attention_tensors(lambda *shape: backend.normal(*shape, dtype=torch.float32), size)
    if backend.name in ("simulated",):
        pytest.skip("the simulator leaves fp32 products to Triton")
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


@pytest.mark.parametrize("format", [None, "int4", "fp8_block"])
@pytest.mark.parametrize("normalizes", [False, True])
def test_the_kernels_of_heads_neither_spill_nor_serialise(normalizes, format, pytestconfig):
    weights = [gs.quantize(meta(n, 4096), format) if format else meta(n, 4096) for n in (4096, 1024, 1024)]
    tensors = meta(1, 40, 4096), *weights, meta(1, 40, 128), meta(1, 40, 128), meta(128), meta(128)
    (plan,) = gs.explain(gs.fuse(attention_inputs(half_split, 128, normalizes)), *tensors, gpu="h100").plans
    for listed in backends.shortlist(plan, 63 if format else 16384)[
        :: 1 if pytestconfig.getoption("--every-case") else 10
    ]:
        compiled_cleanly(listed)
