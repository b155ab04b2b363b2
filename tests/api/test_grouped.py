"""`grouped_matmul` above the kernels: terms, gradients, fusion, compilation, graphs and bad input."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.backends import reference
from tests.support import (
    ACTIVATIONS,
    assert_close_with_gradients,
    assert_exact_groups,
    assert_same,
    ends,
    exact,
    exact_groups,
    meta,
)

COUNTS = (0, 37, 1, 0, 90)
TOKENS = sum(COUNTS) + 5
SIZES = ((37, 24, 40), (1, 16, 8), (72, 8, 96))
ROUNDING = 2**-7  # A few roundings to bf16.


def ragged_operands(backend, form, make="normal", dtype=torch.bfloat16):
    """With a bias and a c."""
    shapes = {
        "rows": ((TOKENS, 40), (5, 24, 40), (5, 24), (TOKENS, 24)),
        "depth": ((TOKENS, 40), (TOKENS, 24), (5, 24), (5, 40, 24)),
    }[form]
    a, b, bias, c = (getattr(backend, make)(*shape, dtype=dtype) for shape in shapes)
    return (a, b.mT, bias, c) if form == "rows" else (a.T, b, bias, c)


def list_operands(backend):
    return [backend.normal(*shape) for m, n, k in SIZES for shape in ((m, k), (k, n), (n,), (m, n))]


@pytest.mark.parametrize("form", ["rows", "depth"])
@pytest.mark.parametrize("counts", [COUNTS, (0,) * 5, (0, 0, 0, 0, TOKENS)])
def test_every_term_of_a_ragged_product(backend, form, counts):
    a, b, bias, c = ragged_operands(backend, form, "integers")
    assert_exact_groups(backend, a, b, ends(backend, *counts), bias=bias, c=c, alpha=2, beta=-1, activation="relu")


def test_a_bias_that_groups_share_still_ends_at_the_last_offset(native):
    a, b, bias, _ = ragged_operands(native, "rows", "integers")
    assert_exact_groups(native, a, b, ends(native, *COUNTS), bias=bias[0])


def test_an_idle_expert_keeps_its_accumulated_gradient(backend):
    a, b, *_ = ragged_operands(backend, "depth", "integers")
    total, offsets = backend.integers(5, 40, 24, dtype=torch.float32), ends(backend, *COUNTS)
    expected = exact_groups(a, b, offsets, c=total)
    gs.grouped_matmul(a, b, offsets=offsets, c=total, out=total)
    assert_same(total, expected)


def test_a_neighbours_nan_stays_in_its_own_group(backend):
    a, b, *_ = ragged_operands(backend, "depth", "integers")
    a[:, 37], b[37] = torch.nan, torch.nan
    offsets = ends(backend, *COUNTS)
    result = gs.grouped_matmul(a, b, offsets=offsets, out_dtype=torch.float32)
    assert result.isnan().flatten(1).any(1).tolist() == [False, False, True, False, False]
    assert_same(result, exact_groups(a, b, offsets))


def test_no_tokens_and_no_groups(native):
    offsets = ends(native, 0, 0)
    assert gs.grouped_matmul(native.normal(0, 8), native.normal(2, 8, 16), offsets=offsets).shape == (0, 16)
    assert_exact_groups(native, native.normal(8, 0), native.normal(0, 16), offsets)
    assert gs.grouped_matmul([], []) == []


@pytest.mark.parametrize("axis", ["m", "k"])
def test_the_reference_needs_no_offset_on_the_host(axis, monkeypatch):
    """As it runs on a GPU."""
    a, b, offsets = torch.randn(1, 9, 9), torch.randn(3 if axis == "m" else 1, 9, 4), torch.tensor([2, 2, 7])
    a[0, 8, 8] = torch.nan
    expected = reference._multiply_groups(a, b, offsets, axis, torch.float64, torch.matmul)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    torch.testing.assert_close(reference._multiply_groups(a, b, offsets, axis, torch.float64, torch.matmul), expected)


@pytest.mark.parametrize("activation", [None, "gelu", torch.tanh])
@pytest.mark.parametrize("form", ["rows", "depth"])
def test_ragged_gradients(native, form, activation):
    offsets, function = ends(native, *COUNTS), ACTIVATIONS.get(activation, activation)
    assert_close_with_gradients(
        lambda a, b, bias, c: gs.grouped_matmul(
            a, b, offsets=offsets, bias=bias, c=c, alpha=0.1, beta=0.5, activation=activation
        ),
        lambda a, b, bias, c: function(exact_groups(a, b, offsets, bias=bias, c=c, alpha=0.1, beta=0.5)),
        ragged_operands(native, form),
        ROUNDING,
    )


@pytest.mark.parametrize("form", ["rows", "depth"])
def test_ragged_second_derivatives_and_forward_mode(form):
    shapes = {"rows": ((6, 2), (3, 2, 4), (3, 4)), "depth": ((2, 6), (6, 4), (3, 4))}[form]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(a, b, bias):
        return gs.grouped_matmul(a, b, offsets=torch.tensor([2, 2, 5]), bias=bias, activation="silu")

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("activation", [None, "relu", "silu", torch.tanh])
def test_list_gradients(native, activation):
    function = ACTIVATIONS.get(activation, activation)
    assert_close_with_gradients(
        lambda *t: gs.grouped_matmul(
            t[::4], t[1::4], bias=t[2::4], c=t[3::4], alpha=0.1, beta=2, activation=activation
        ),
        lambda *t: [
            function(exact(a, b, bias=bias, c=c, alpha=0.1, beta=2))
            for a, b, bias, c in zip(*[iter(t)] * 4, strict=True)
        ],
        list_operands(native),
        ROUNDING,
    )


def gated(multiply, x, weights, bias, offsets):
    g, u = multiply(x, weights, offsets=offsets, bias=bias).chunk(2, -1)
    h = F.silu(g) * u
    return h, h.sum(0), h.sum(1)


def test_a_ragged_product_fuses(backend):
    inputs, offsets = ragged_operands(backend, "rows")[:3], ends(backend, *COUNTS)
    fused = gs.fuse(lambda *tensors: gated(gs.grouped_matmul, *tensors, offsets))
    assert len(gs.explain(fused, *inputs).plans) == 1
    assert_close_with_gradients(fused, lambda *tensors: gated(exact_groups, *tensors, offsets), inputs, 2 * ROUNDING)


def test_a_fused_bias_gradient_is_as_wide_as_the_result(native):
    a, b, bias, _ = ragged_operands(native, "rows", dtype=torch.float16)
    bias, offsets = bias.float().requires_grad_(), ends(native, *COUNTS)
    result = gs.grouped_matmul(a, b, offsets=offsets, bias=bias, activation=lambda z: z * 2, out_dtype=torch.float32)
    result.backward(torch.full_like(result, 1e5))
    assert bias.grad[:, 0].tolist() == [2e5 * count for count in COUNTS]


def test_lists_fuse_into_one_kernel_each(backend):
    def two_layers(multiply, *t):
        hidden = [h.tanh() * c for h, c in zip(multiply(t[::4], t[1::4]), t[3::4], strict=True)]
        return multiply(hidden, [b.T for b in t[1::4]])

    fused, inputs = gs.fuse(lambda *t: two_layers(gs.grouped_matmul, *t)), list_operands(backend)
    assert [plan.gemm.batches for plan in gs.explain(fused, *inputs).plans] == [3, 3]

    def loop(a, b):
        return list(map(torch.matmul, a, b))

    used = [tensor / 4 for index, tensor in enumerate(inputs) if index % 4 != 2]

    def padded(t):
        return [tensor for group in zip(t[::3], t[1::3], t[::3], t[2::3], strict=True) for tensor in group]

    assert_close_with_gradients(
        lambda *t: fused(*padded(t)), lambda *t: two_layers(loop, *padded(t)), used, 2 * ROUNDING
    )


def test_all_forms_compile_with_dynamic_shapes(native):
    def model(x, weights, bias, offsets):
        y = gs.grouped_matmul(x, weights, offsets=offsets, bias=bias, activation="gelu")
        outer = gs.grouped_matmul(x.T, y, offsets=offsets, activation=torch.sigmoid, alpha=0.01)
        return gs.grouped_matmul([x, outer[1].T], [outer[0], weights[2]], activation="silu")

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (TOKENS, TOKENS - 3):
        x, weights, bias, _ = (tensor.requires_grad_() for tensor in ragged_operands(native, "rows"))
        outcomes = []
        for function in (model, compiled):
            results = function(x[:rows], weights, bias, ends(native, *COUNTS))
            outcomes.append([*results, *torch.autograd.grad(sum(r.sum() for r in results), (x, weights, bias))])
        torch.testing.assert_close(*outcomes)


def test_accumulating_into_a_list_compiles(native):
    a, b, total = ([native.integers(*shape) for _ in range(2)] for shape in ((8, 16), (16, 8), (8, 8)))
    expected = [exact(x, y, c=c) for x, y, c in zip(a, b, total, strict=True)]
    torch.compile(lambda: gs.grouped_matmul(a, b, c=total, out=total), fullgraph=True, backend="aot_eager")()
    for result, own in zip(total, expected, strict=True):
        assert_same(result, own)


def test_the_operators_pass_opcheck(native):
    options = (False, "gelu", None, "", False, True)
    a, b, bias, c = (tensor.requires_grad_() for tensor in ragged_operands(native, "rows"))
    torch.library.opcheck(torch.ops.gemmsmith.matmul, (a, b, bias, c, ends(native, *COUNTS), 0.5, 2, *options))
    t = [tensor.requires_grad_() for tensor in list_operands(native)]
    torch.library.opcheck(torch.ops.gemmsmith.list_matmul, (t[::4], t[1::4], t[2::4], [], 0.5, 1, *options))


def test_autocast_casts_every_group(native):
    a, b = (native.integers(*shape, dtype=torch.float32) for shape in ((8, 16), (16, 8)))
    with torch.autocast(native.device, torch.bfloat16):
        results = [*gs.grouped_matmul([a, a], [b, b]), gs.grouped_matmul(a, b[None], offsets=ends(native, 8))]
    for result in results:
        assert result.dtype == torch.bfloat16
        assert_same(result, exact(a, b))


def test_a_tokens_bits_depend_on_no_other_token(native):
    x, weights = native.normal(700, 1024), native.normal(3, 264, 1024).mT
    with gs.batch_invariant():
        whole = gs.grouped_matmul(x, weights, offsets=ends(native, 100, 500, 100), out_dtype=torch.float32)
        for first, count in ((100, 1), (333, 37), (101, 499)):
            rows = slice(first, first + count)
            part = gs.grouped_matmul(x[rows], weights, offsets=ends(native, 0, count, 0), out_dtype=torch.float32)
            assert torch.equal(part, whole[rows])


@pytest.mark.gpu
def test_one_graph_serves_any_routing_and_outlives_the_call(gpu):
    x, weights, *_ = ragged_operands(gpu, "rows", "integers")
    offsets, graph = ends(gpu, *COUNTS), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = gs.grouped_matmul(x, weights, offsets=offsets)
        outer = gs.grouped_matmul(x.T, x, offsets=offsets)
        listed = gs.grouped_matmul([x, x[:7]], [weights[0], weights[1]])
    for counts in ((TOKENS, 0, 0, 0, 0), (1, 2, 3, 4, 5), (0,) * 5):
        gs.grouped_matmul([x.clone(), x[:7].clone()], [weights[2], weights[3]])  # The same bound call, elsewhere.
        offsets.copy_(ends(gpu, *counts)), x.copy_(gpu.integers(*x.shape)), torch.cuda.empty_cache()
        graph.replay()
        assert_same(y, exact_groups(x, weights, offsets))
        assert_same(outer, exact_groups(x.T, x, offsets))
        assert_same(listed[1], exact(x[:7], weights[1]))


@pytest.mark.parametrize("groups", [1, 32, 4096])
def test_any_number_of_groups_is_one_launch(groups):
    offsets = meta(groups, dtype=torch.int32)
    calls = [(meta(8192, 512), meta(groups, 512, 1024)), (meta(8192, 1024).T, meta(8192, 2048))]
    reports = [gs.explain(gs.grouped_matmul, *call, offsets=offsets, gpu="h100") for call in calls]
    reports.append(gs.explain(gs.grouped_matmul, [meta(2048, 64)] * groups, [meta(64, 2048)] * groups, gpu="h100"))
    for report in reports:
        ((launch,),) = (plan.launches for plan in report.plans)
        assert launch.blocks <= 132


def test_few_deep_groups_share_k():
    report = gs.explain(
        gs.grouped_matmul, meta(65536, 128).T, meta(65536, 128), offsets=meta(2, dtype=torch.int32), gpu="h100"
    )
    (plan,) = report.plans
    tiles = 2 * -(-128 // plan.schedule.tile[0]) * -(-128 // plan.schedule.tile[1])
    assert plan.schedule.split_k > 4 or plan.schedule.distribution == "stream_k"
    assert plan.launches[0].blocks > 4 * tiles


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


X, W, ENDS, SHARED = ones(6, 4), ones(2, 4, 3), torch.tensor([2, 6]), ones(6, 3)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (X, W, {}, TypeError, "offsets"),
        ([X], [W[0]], {"offsets": ENDS}, ValueError, "offsets"),
        (X, W, {"offsets": [2, 6]}, TypeError, "offsets must be a tensor"),
        (X, W, {"offsets": ENDS.float()}, TypeError, "offsets is torch.float32"),
        (X, W, {"offsets": ENDS[None]}, ValueError, "offsets has shape"),
        (X, W, {"offsets": ENDS[:1]}, ValueError, "offsets has 1 groups"),
        (X, W, {"offsets": ENDS.to("meta")}, ValueError, "offsets is on meta"),
        (X, W, {"offsets": torch.tensor([-1, 6])}, ValueError, r"offsets\[0\] is -1"),
        (X, W, {"offsets": torch.tensor([4, 3])}, ValueError, r"offsets\[1\] is 3"),
        (X, W, {"offsets": torch.tensor([4, 7])}, ValueError, r"offsets\[1\] is 7"),
        (X, W, {"offsets": SHARED[0, :2].view(torch.int32)}, ValueError, "out overlaps offsets"),
        (X[:0], W, {"offsets": ENDS, "out": None}, ValueError, r"offsets\[0\] is 2"),
        (X, W.mT, {"offsets": ENDS}, ValueError, "inner sizes"),
        (W, W, {"offsets": ENDS}, ValueError, r"\[T, K\]"),
        (X, W, {"offsets": ENDS, "bias": ones(6, 3)}, ValueError, "bias has shape"),
        (X, W, {"offsets": ENDS, "schedule": gs.Schedule(tensormap_update="global")}, gs.ScheduleError, "list"),
        ([X, X], [W[0]], {}, ValueError, "group 1 has no b"),
        ([X], list(W), {}, ValueError, "group 1 has no a"),
        ([X, X], W, {}, TypeError, "b must be a list"),
        ([X, None], list(W), {}, TypeError, "group 1: a must be a tensor"),
        ([X, X.T], list(W), {}, ValueError, "group 1: .*inner sizes"),
        ([X, X[0]], list(W), {}, ValueError, "group 1: .*matrices"),
        ([X, X.half()], [W[0], W[1].half()], {}, TypeError, "group 1: a is torch.float16"),
        ([X, X], list(W), {"bias": [ones(3), ones(4)]}, ValueError, "group 1: bias has shape"),
        ([X, X], list(W), {"out": [SHARED, SHARED]}, ValueError, "group 1: out overlaps out of group 0"),
        (
            [X, SHARED],
            [W[0], ones(3, 3)],
            {"out": [SHARED, ones(6, 3)]},
            ValueError,
            "group 0: out overlaps a of group 1",
        ),
        (
            [X, X],
            list(W),
            {"c": [ones(6, 3), SHARED], "out": [SHARED, ones(6, 3)]},
            ValueError,
            "overlaps c of group 1",
        ),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(a, b, options, error, message):
    options = {"out": SHARED} | options if isinstance(a, torch.Tensor) else options
    with pytest.raises(error, match=message):
        gs.grouped_matmul(a, b, **options)
    assert SHARED.eq(1).all()
