from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.api.explain import plans_of
from gemmsmith.formats.table import FORMATS
from gemmsmith.frontend.calls import call
from gemmsmith.ir import program
from gemmsmith.planning.gpus import GPUS
from gemmsmith.runtime.settings import Settings
from gemmsmith.runtime.warming.watching import watching
from tests.support import assert_close_with_gradients, assert_same, meta, no_launch

ROUNDING = 2**-6  # A gradient passes several roundings to bf16.


def clamped_gate(g, u):
    """As gpt-oss has it, with limits that these inputs reach."""
    g, u = g.clamp(max=1.53), u.clamp(-1.53, 1.53)
    return g * torch.sigmoid(1.702 * g) * (u + 1)


def exact_moe(x, gate_up, down, ids, weights, gate=None, interleaved=False, gate_up_bias=None, down_bias=None):
    x, gate_up, down, weights = (tensor.double() for tensor in (x, gate_up, down, weights))
    result = x.new_zeros(x.shape)
    for expert in range(len(down)):
        tokens, places = torch.where(ids == expert)
        both = x[tokens] @ gate_up[expert].T + (0 if gate_up_bias is None else gate_up_bias[expert])
        g, u = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
        y = (gate(g, u) if gate else F.silu(g) * u) @ down[expert].T + (0 if down_bias is None else down_bias[expert])
        result = result.index_add(0, tokens, y * weights[tokens, places, None])
    return result


def layer(backend, tokens=50, width=72, inner=40, experts=5, top_k=3, dtype=torch.bfloat16):
    """Some ids name no expert, and some name one twice."""
    gate_up = backend.normal(experts, 2 * inner, width, dtype=dtype) / width**0.5
    down = backend.normal(experts, width, inner, dtype=dtype) / inner**0.5
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=backend.device)
    return backend.normal(tokens, width, dtype=dtype), gate_up, down, ids, backend.normal(tokens, top_k, dtype=dtype)


SCHEDULES = [
    None,
    gs.Schedule(tile=(128, 64, 64), swap=False),
    gs.Schedule(tile=(16, 64, 128), swap=True, split_k=2, reduction="buffers"),
    gs.Schedule(tile=(64, 64, 48), swap=False, pipeline="pingpong"),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_small_integers_are_exact(backend, schedule):
    _, _, _, ids, _ = layer(backend, tokens=90)
    x, gate_up, down, weights = (backend.integers(*shape) for shape in ((90, 72), (5, 80, 72), (5, 72, 40), (90, 3)))
    options = {
        "gate": lambda g, u: g.clamp(-9, 9) * u.clamp(-7, 7),
        "gate_up_bias": backend.integers(5, 80),
        "down_bias": backend.integers(5, 72),
    }
    result = gs.moe(x, gate_up, down, ids, weights, out_dtype=torch.float32, schedule=schedule, **options)
    assert_same(result, exact_moe(x, gate_up, down, ids, weights, **options))


def test_gradients(backend):
    x, gate_up, down, ids, weights = layer(backend)
    assert_close_with_gradients(
        lambda *t: gs.moe(*t[:3], ids, t[3]),
        lambda *t: exact_moe(*t[:3], ids, t[3]),
        (x, gate_up, down, weights),
        ROUNDING,
    )


@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 150])
def test_gradients_of_small_integers_are_exact(backend, tokens, bias_dtype):
    """Sparse values keep all that is rounded to bf16 below 2^8."""
    ids, shapes = layer(backend, tokens)[3], ((tokens, 72), (5, 80, 72), (5, 72, 40), (tokens, 3), (tokens, 72))
    *leaves, grad = (backend.integers(*shape).div(3, rounding_mode="trunc") for shape in shapes)
    leaves += [backend.integers(5, 72).to(bias_dtype)] if bias_dtype else []

    def gradients(moe, x, gate_up, down, weights, bias=None):
        wanted = [leaf.requires_grad_() for leaf in (x, gate_up, down, weights, bias) if leaf is not None]
        result = moe(x, gate_up, down, ids, weights, gate=torch.sub, down_bias=bias)
        return torch.autograd.grad(result, wanted, grad.to(x.dtype))

    expected = gradients(exact_moe, *(leaf.double() for leaf in leaves))
    for result, exact in zip(gradients(gs.moe, *leaves), expected, strict=True):
        assert_same(result, exact)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2**-5), no_launch(torch.float64, 1e-12)])
@pytest.mark.parametrize(("width", "inner"), [(72, 40), (37, 19)])
def test_gradients_with_biases_and_an_interleaved_gate(native, width, inner, dtype, tolerance):
    """In 16 bits, a few rounded pre-activations fall on the other side of a clamp."""
    x, gate_up, down, ids, weights = layer(native, width=width, inner=inner, dtype=dtype)
    biases = native.normal(5, 2 * inner, dtype=dtype), native.normal(5, width, dtype=dtype)

    def through(moe):
        return lambda *t: moe(
            *t[:3], ids.int(), t[3], gate=clamped_gate, interleaved=True, gate_up_bias=t[4], down_bias=t[5]
        )

    assert_close_with_gradients(through(gs.moe), through(exact_moe), (x, gate_up, down, weights, *biases), tolerance)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_gate_whose_halves_get_the_same_gradient(native, interleaved):
    x, gate_up, down, ids, weights = layer(native)

    def through(moe):
        return lambda *t: moe(*t, down, ids, weights, gate=lambda g, u: F.silu(g + u), interleaved=interleaved)

    assert_close_with_gradients(through(gs.moe), through(exact_moe), (x, gate_up), ROUNDING)


def test_second_derivatives_and_a_gate_that_learns(reference):
    x, gate_up, down, ids, weights = layer(reference, 4, 3, 2, 2, 2, torch.float64)
    slope, bias = torch.rand(2, dtype=torch.float64), torch.rand(2, 3, dtype=torch.float64)
    inputs = [tensor.requires_grad_() for tensor in (x, gate_up, down, weights, slope, bias)]

    def function(x, gate_up, down, weights, slope, bias):
        return gs.moe(x, gate_up, down, ids, weights, gate=lambda g, u: torch.sigmoid(slope * g) * u, down_bias=bias)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_choices_of_no_expert_give_no_nan_to_a_gate_that_learns(backend):
    x, gate_up, down, ids, weights = layer(backend)

    def through(moe):  # The gate is NaN at zero.
        return lambda slope: moe(x, gate_up, down, ids, weights, gate=lambda g, u: slope * (g * torch.log(u * u)))

    assert_close_with_gradients(through(gs.moe), through(exact_moe), (backend.normal(40),), ROUNDING)


def assert_same_bits(parts, wanted):
    for own, other in zip(parts, (wanted._codes, wanted._scales), strict=True):
        assert own.dtype == other.dtype and own.stride() == other.stride()
        assert torch.equal(
            *(part.cpu().view(torch.uint8) if part.itemsize == 1 else part.cpu() for part in (own, other))
        )


def quantized_sums(recording, values, rows, format):
    return recording.quantized(recording.routed("combine", values, rows, rows), format)


def assert_coded_sums(backend, format, width):
    """Of values that round, so the order of the choices shows. Row 0 is NaN, and only one token has chosen it."""
    values, rows = backend.normal(50, width, dtype=torch.float32), torch.randint(1, 50, (131, 5), dtype=torch.int32)
    values[0], rows[::3, 1], rows[7], rows[9, 4] = torch.nan, -1, -1, 0
    expected = gs.quantize(sum(torch.where(row[:, None] >= 0, values.cpu()[row], 0) for row in rows.unbind(1)), format)
    result = call(quantized_sums, (values, rows.to(backend.device), format))
    assert_same_bits((result._codes, result._scales), expected)


def test_sums_are_coded_as_they_are_made(backend):
    assert_coded_sums(backend, "fp8_group", 160)


@pytest.mark.parametrize(("format", "width"), [("fp8_block", 203), ("mxfp8", 45), ("mxfp4", 96)])
def test_sums_are_coded_in_the_other_formats(thorough, format, width):
    assert_coded_sums(thorough, format, width)


@pytest.mark.parametrize(
    ("tokens", "top_k", "format"), [*((131, 3, name) for name in FORMATS), (0, 2, "fp8_block"), (3, 0, "mxfp4")]
)
def test_a_quantised_result_has_a_pass_only_for_a_scale_of_whole_rows(native, tokens, top_k, format):
    inputs = layer(native, tokens, 128 if format == "int4" else 160, top_k=top_k)
    result = gs.moe(*inputs, out_dtype=format)
    assert_same_bits((result._codes, result._scales), gs.quantize(gs.moe(*inputs, out_dtype=torch.float32), format))
    names = [launch.name for launch in gs.explain(gs.moe, *inputs, out_dtype=format, gpu="h100").plans[1].launches]
    last = ["combine", "quantize"] if format in ("fp8", "fp8_row", "int8", "int4", "nvfp4") else ["coded_combine"]
    assert names == ["gemm"] * bool(tokens * top_k) + last


Routing = namedtuple("Routing", "offsets tokens rows weights")


def route(recording, ids, weights, experts):
    return recording.route(ids, weights, program.Routing(experts))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("tokens", [0, 1, 1500])
def test_routing_is_a_stable_sort(backend, tokens, dtype):
    ids = torch.randint(-1, 4, (tokens, 3), device=backend.device, dtype=dtype)
    ids[::7, 0], ids[3::7, 1] = torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max - 2**31 + 2**30
    weights = backend.normal(tokens, 3)
    routed = Routing(*call(route, (ids, weights, 3)))
    choices = [[c for c, expert in enumerate(ids.flatten().tolist()) if expert == own] for own in range(3)]
    order = [choice for own in choices for choice in own]
    assert routed.offsets.tolist() == [sum(map(len, choices[: own + 1])) for own in range(3)]
    assert routed.tokens[: len(order)].tolist() == [choice // 3 for choice in order]
    assert routed.rows.flatten()[order].tolist() == list(range(len(order)))
    assert int((routed.rows == -1).sum()) == ids.numel() - len(order)
    assert routed.weights.flatten().tolist() == weights.flatten()[order].tolist() + [0] * (ids.numel() - len(order))


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (1, 1), (300, 9), (3, 0)])
def test_no_token_is_dropped_when_all_go_to_one_expert(native, tokens, top_k):
    x, gate_up, down, ids, weights = layer(native, tokens, top_k=top_k)
    ids.fill_(2), gate_up[:2].fill_(torch.nan), down[3:].fill_(torch.nan)
    result, expected = gs.moe(x, gate_up, down, ids, weights), exact_moe(x, gate_up, down, ids, weights)
    assert result.shape == x.shape
    assert (result - expected).norm() <= ROUNDING * expected.norm()


def test_nan_in_a_token_routed_nowhere_changes_nothing(native):
    x, gate_up, down, ids, weights = layer(native)
    ids[[0, 17]] = -1
    biases = {"gate_up_bias": native.normal(5, 80), "down_bias": native.normal(5, 72)}
    leaves, grad, outcomes = [x, gate_up, down, weights, *biases.values()], native.normal(*x.shape), []
    for value in (0, torch.nan):
        with torch.no_grad():
            x[[0, 17]], weights[[0, 17]], grad[[0, 17]] = value, value, value
        [leaf.requires_grad_() for leaf in leaves]
        result = gs.moe(x, gate_up, down, ids, weights, **biases)
        outcomes.append([result, *torch.autograd.grad(result, leaves, grad)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_tokens_bits_depend_on_no_other_token(native):
    x, gate_up, down, ids, weights = layer(native, 400, 512, 256)
    with gs.batch_invariant():
        whole = gs.moe(x, gate_up, down, ids, weights)
        for rows in (slice(7, 8), slice(100, 137)):
            assert torch.equal(gs.moe(x[rows], gate_up, down, ids[rows], weights[rows]), whole[rows])


def test_it_keeps_only_the_pre_activations(native):
    x, gate_up, down, ids, weights = layer(native)
    given, kept = [tensor.requires_grad_() for tensor in (x, gate_up, down, weights)], {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        gs.moe(x, gate_up, down, ids, weights)
    own = [t for address, t in kept.items() if address not in map(torch.Tensor.data_ptr, given)]
    assert [tuple(t.shape) for t in own if t.dtype == x.dtype] == [(150, 40), (150, 40)]


@pytest.mark.parametrize("tokens", [1, 7, 64, 4096])
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 4, 2880, 2880), (4, 1, 8192, 256)])
def test_the_forward_pass_is_few_launches_and_gathers_in_its_loads(sizes, tokens):
    experts, top_k, width, inner = sizes
    weights = meta(experts, 2 * inner, width), meta(experts, width, inner)
    choices = meta(tokens, top_k, dtype=torch.int64), meta(tokens, top_k)
    biases = {"gate_up_bias": meta(experts, 2 * inner), "down_bias": meta(experts, width)}
    report = gs.explain(gs.moe, meta(tokens, width), *weights, *choices, **biases, gpu="h100")
    names = [launch.name for plan in report.plans for launch in plan.launches]
    assert names == [*(["route"] if tokens * top_k <= 4096 else ["histogram", "scatter"]), "gemm", "gemm", "combine"]


def backward_call(tokens, experts, top_k, width, inner, column_major=False, has_biases=False):
    """Returns the backward pass of a layer, recorded for an H100."""
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    weights = [meta(e, k, n).mT if column_major else meta(e, n, k) for e, n, k in shapes]
    leaves = [leaf.requires_grad_() for leaf in (meta(tokens, width), *weights, meta(tokens, top_k))]
    sizes = {"gate_up_bias": 2 * inner, "down_bias": width} if has_biases else {}
    biases = {name: meta(experts, size).requires_grad_() for name, size in sizes.items()}
    result = gs.moe(*leaves[:3], meta(tokens, top_k, dtype=torch.int64), leaves[3], **biases)
    with watching() as calls:
        result.backward(torch.empty_like(result))
    (recorded,) = calls
    return recorded._replace(gpu=GPUS["h100"])


@pytest.mark.parametrize(("column_major", "has_biases"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("tokens", [1, 16384])
def test_the_backward_pass_gathers_in_its_loads_too(tokens, column_major, has_biases):
    recorded = backward_call(tokens, 128, 8, 2048, 768, column_major, has_biases)
    plans = plans_of(recorded.program, recorded.tensors(), Settings(False, 0, 0), recorded.gpu, recorded.sizes)
    names = {launch.name for plan in plans for launch in plan.launches}
    assert "gemm" in names and names.isdisjoint({"gather", "copy", "pad"})
    gathering = sorted(plan.gemm.ragged.axis for plan in plans if "index" in plan.gemm.names)
    assert gathering == sorted("kkm" + "km" * has_biases)


@pytest.mark.parametrize(("inner", "gathering"), [(1536, ["k", "m"]), (14336, [])])
def test_wide_experts_gather_into_memory(inner, gathering):
    recorded = backward_call(4096, 8, 2, 4096, inner)
    plans = plans_of(recorded.program, recorded.tensors(), Settings(False, 0, 0), recorded.gpu, recorded.sizes)
    assert sorted(plan.gemm.ragged.axis for plan in plans if "index" in plan.gemm.names) == gathering


def test_it_compiles_with_dynamic_shapes(native):
    def model(*inputs):
        return gs.moe(*inputs) + gs.moe(*inputs, gate=clamped_gate, interleaved=True)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (50, 21):
        inputs = layer(native, tokens)
        leaves, outcomes = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()], []
        for function in (model, compiled):
            result = function(*inputs)
            outcomes.append([result, *torch.autograd.grad(result.sum(), leaves)])
        torch.testing.assert_close(*outcomes)


def test_autocast(native):
    x, gate_up, down, ids, weights = layer(native)
    with torch.autocast(native.device, torch.bfloat16):
        result = gs.moe(x.float(), gate_up.float(), down.float(), ids, weights.float())
    assert torch.equal(result, gs.moe(x, gate_up, down, ids, weights))


@pytest.mark.gpu
def test_one_graph_serves_any_routing(gpu):
    inputs, graph = layer(gpu, 200), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gs.moe(*inputs)
    for highest in (5, 1, 3):
        inputs[3].random_(0, highest)
        graph.replay()
        assert torch.equal(result, gs.moe(*inputs))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.ones(2, 3, 4), ValueError),
        ("x", torch.ones(3, 4, dtype=torch.int32), TypeError),
        ("gate_up", torch.ones(2, 4, 10), ValueError),
        ("gate_up", torch.ones(2, 10, 4).half(), TypeError),
        ("down", torch.ones(2, 5, 4), ValueError),
        ("down", None, TypeError),
        ("expert_ids", torch.ones(3, 2), TypeError),
        ("expert_ids", torch.ones(4, 2, dtype=torch.int64), ValueError),
        ("expert_weights", torch.ones(3, 1), ValueError),
        ("expert_weights", torch.ones(3, 2, device="meta"), ValueError),
        ("gate_up_bias", torch.ones(2, 5), ValueError),
        ("down_bias", torch.ones(2, 4).half(), TypeError),
        ("gate", "silu", TypeError),
        ("gate", lambda g, u: g.sum(), ValueError),
        ("gate", lambda g, u: g - g.mean(0), ValueError),
        ("interleaved", 1, TypeError),
        ("out_dtype", torch.int32, TypeError),
    ],
)
def test_bad_input_is_named(name, value, error):
    good = {"x": torch.ones(3, 4), "gate_up": torch.ones(2, 10, 4), "down": torch.ones(2, 4, 5)}
    good |= {"expert_ids": torch.ones(3, 2, dtype=torch.int64), "expert_weights": torch.ones(3, 2)}
    with pytest.raises(error, match=f"^{name} "):
        gs.moe(**good | {name: value})
