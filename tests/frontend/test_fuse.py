"""A fused function gives what it gives unfused in float64, in as few kernels as it has products in sequence."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import gemmsmith as gs
from gemmsmith.planning.schedule import SPLIT_REDUCTIONS, STREAM_REDUCTIONS
from tests.support import assert_same, relative_error

X, W, H, ROW = (2, 21, 32), (48, 32), (2, 21, 48), (48,)


def gate(g, u):
    return F.relu(g) * u


def both_and_gate(x, w_gate, w_up):
    g, u = x @ w_gate.T, F.linear(x, w_up)
    return g, u, gate(g, u)


def interleaved(x, w, bias):
    h = F.linear(x, w, bias)
    return h[..., ::2].clamp(max=7) * (h[..., 1::2].clamp(-7, 7) + 1)


def whole_and_gate(x, w):
    h = x @ w.T
    return {"h": h, "wide": h.float(), "gated": gate(*h.chunk(2, -1))}


def in_place(x, w, bias):
    h = x @ w.T
    h += bias
    return F.relu(h, inplace=True), None


# The function, its arguments' shapes, and how many kernels it takes. All are exact on small integers.
CASES = {
    "residual": (lambda x, w, c: x @ w.T + c, [X, W, H], 1),
    "two_outputs": (lambda x, w, c: ((h := F.linear(x, w)), (F.relu(h) * c).float()), [X, W, H], 1),
    "vectors": (lambda x, w, row, column, one: x @ w.T * column - row * one, [X, W, ROW, (2, 21, 1), ()], 1),
    "addmm": (lambda c, x, w: torch.addmm(c, x, w.t(), beta=2, alpha=3).abs(), [ROW, (21, 32), W], 1),
    "bmm": (lambda a, b: -torch.bmm(a, b.mT), [X, (2, 48, 32)], 1),
    "ours": (
        lambda x, w, bias: gs.linear(x, w, bias, activation="relu") + gs.matmul(x, w.T, activation=torch.abs),
        [X, W, ROW],
        1,
    ),
    "vector_operand": (lambda v, w, bias: F.relu(w @ v + bias), [(32,), W, ROW], 1),
    "one_row": (lambda v, w, bias: F.linear(v, w, bias).view(1, 1, -1).abs() * bias, [(32,), W, ROW], 1),
    "dot": (lambda v, u: (v @ u) ** 2, [(32,), (32,)], 1),
    "unflattened_halves": (lambda x, w: gate(*(x @ w.T).unflatten(-1, (2, -1)).unbind(-2)), [X, W], 1),
    "dual": (both_and_gate, [X, W, W], 1),
    "dual_on_the_left": (lambda x, y, w: torch.maximum(x @ w.T, y @ w.T), [X, X, W], 1),
    "halves": (lambda x, w: gate(*(x @ w.T).chunk(2, -1)), [X, W], 1),
    "interleaved": (interleaved, [X, W, ROW], 1),
    "unflattened": (lambda x, w: gate(*(x @ w.T).unflatten(-1, (-1, 2)).unbind(-1)), [X, W], 1),
    "whole_and_gate": (whole_and_gate, [X, W], 1),
    "thirds": (lambda x, w: (x @ w.T).chunk(3, -1), [X, W], 1),
    "reshaped": (lambda x, w, c, bias: (x.view(-1, 32) @ w.T).view(2, -1, 48) * c + bias, [X, W, H, ROW], 1),
    "transposed": (lambda x, w, c: (x @ w.T).mT * c, [X, W, (48, 21)], 1),
    "mask": (lambda x, w, c: ((keep := (h := x @ w.T) > c), torch.where(keep & (c != 0), h, 0.5)), [X, W, H], 1),
    "in_place": (in_place, [X, W, ROW], 1),
    "detached": (lambda x, w: (h := x @ w.T) * h.detach().clamp(-1, 1), [X, W], 1),
    "sums": (
        lambda x, w: ((h := (x @ w.T).float()).sum((0, 1)), h.sum(-1, keepdim=True), h.sum(), h.sum(0)),
        [X, W],
        1,
    ),
    "maxima": (lambda x, w: ((h := x @ w.T), h.abs().amax(), h.abs().amax(-1), h.amax(1).float()), [X, W], 1),
    "sequence": (lambda x, up, down: x + F.relu(x @ up.T).clamp(max=3) @ down, [X, W, W], 2),
    "gated_sequence": (lambda x, w, v, down: gate(x @ w.T, x @ v.T).clamp(-2, 2) @ down, [X, W, W, W], 2),
    "added": (lambda x, y, w, v: x @ w.T + y @ v.T, [X, X, W, W], 1),
    "unrelated": (lambda x, y, w, v: (x @ w.T) * (y @ v.T), [X, X, W, W], 2),
    "einsum": (lambda x, w, c: torch.einsum("nk,...k->...n", w, x) + c, [X, W, H], 1),
}


def plans(function, *inputs):
    return gs.explain(function, *inputs, gpu="h100").plans


def tensors(result):
    return [leaf for leaf in tree_leaves(result) if leaf is not None]


def assert_matches(function, inputs, schedule=None):
    results, expected = gs.fuse(function, schedule=schedule)(*inputs), function(*(tensor.double() for tensor in inputs))
    assert type(results) is type(expected)
    for result, wide, plain in zip(tensors(results), tensors(expected), tensors(function(*inputs)), strict=True):
        assert (result.shape, result.dtype) == (plain.shape, plain.dtype)
        assert_same(result, wide)


@pytest.mark.parametrize("name", list(CASES))
def test_results_are_exact(backend, name):
    function, shapes, kernels = CASES[name]
    inputs = [backend.integers(*shape) for shape in shapes]
    assert_matches(function, inputs)
    found = plans(gs.fuse(function), *inputs)
    assert len(found) == kernels
    assert name in ("sums", "maxima") or all(len(plan.launches) == 1 for plan in found)


@pytest.mark.parametrize("name", list(CASES))
def test_gradients_to_second_order(name):
    function, shapes, _ = CASES[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def derivatives(function):
        torch.manual_seed(1)
        results = [result for result in tensors(function(*inputs)) if result.requires_grad]
        loss = sum((result.square() * torch.randn(result.shape)).sum() for result in results)
        first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs, materialize_grads=True)

    for found, expected in zip(*map(tree_leaves, map(derivatives, (gs.fuse(function), function))), strict=True):
        assert (found - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("name", ["two_outputs", "vectors", "dual", "interleaved", "maxima", "gated_sequence"])
def test_gradients_run_on_the_kernels(backend, name):
    function, shapes, _ = CASES[name]
    inputs = [backend.integers(*shape).requires_grad_() for shape in shapes]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    results = tensors(gs.fuse(function)(*inputs))
    grads = [backend.integers(*result.shape, dtype=result.dtype) for result in results]
    torch.autograd.backward(results, grads)
    torch.autograd.backward(tensors(function(*wide)), [grad.double() for grad in grads])
    for tensor, twin in zip(inputs, wide, strict=True):
        assert relative_error(tensor.grad, twin.grad) < 2**-7


def test_an_activations_derivative_is_in_the_product_that_feeds_it(monkeypatch):
    epilogues, bind = [], gs.backends.bind
    monkeypatch.setattr(gs.backends, "bind", lambda plan, *rest: epilogues.append(plan.gemm) or bind(plan, *rest))
    inputs = [torch.randn(shape, requires_grad=True) for shape in (X, W, (32, 48))]
    result = gs.fuse(lambda x, up, down: F.linear(F.silu(F.linear(x, up)), down))(*inputs)
    assert [len(problem.outputs) for problem in epilogues] == [2, 1]
    grads = torch.autograd.grad(result, inputs, torch.ones_like(result))
    assert [problem.k > 0 for problem in epilogues[2:]] == [True] * 4
    assert sum("sigmoid" in str(problem.epilogue) for problem in epilogues[2:]) == 1
    assert all(grad.is_contiguous() for grad in grads)


def everything(x, w_gate, w_up, c, bias):
    g, u = x @ w_gate.T + bias, x @ w_up.T
    return g, (gate(g, u) * c).float(), u.float().sum(0), g.abs().amax(1)


SCHEDULES = [
    {"pipeline": "cooperative", "blocks": 2, "store": "threads"},
    {"pipeline": "pingpong", "blocks": 2, "store": "tma"},
    {"pipeline": "unspecialized", "blocks": 2, "store": "direct"},
    {"tile": (128, 64, 64), "cluster": (2, 2)},
    {"tile": (24, 64, 64), "swap": True},
    {"load": "threads"},
    *({"reduction": name, "split_k": 3} for name in SPLIT_REDUCTIONS),
    {"reduction": "last_arrival", "split_k": 2, "blocks": 3},
    {"reduction": "cluster", "split_k": 6, "on_chip_splits": 2},
    *({"reduction": name, "blocks": 5} for name in STREAM_REDUCTIONS),
]  # fmt: skip


@pytest.mark.parametrize("fields", SCHEDULES, ids=str)
def test_every_pipeline_store_and_reduction_runs_it(kernels, fields):
    inputs = [kernels.integers(*shape) for shape in ((139, 200), (104, 200), (104, 200), (139, 104), (104,))]
    assert_matches(everything, inputs, gs.Schedule(**{"tile": (64, 64, 64), "swap": False, "cluster": (1, 1)} | fields))


@pytest.mark.parametrize("load", ["tma", "threads"])
def test_nothing_needs_to_be_aligned(kernels, load):
    inputs = [kernels.integers(*shape) for shape in ((35, 51), (43, 51), (43, 51), (35, 43), (43,))]
    assert_matches(everything, inputs, gs.Schedule(load=load))


def test_sums_are_batch_invariant(backend):
    fused = gs.fuse(lambda x, w: (x @ w.T).float().square().sum(-1))
    x, w = backend.normal(300, 64), backend.normal(200, 64)
    with gs.batch_invariant():
        assert torch.equal(fused(x[5:8], w), fused(x, w)[5:8])


def test_a_cast_rounds(backend):
    x, w = backend.normal(20, 32), backend.normal(24, 32)
    wide, rounded = gs.fuse(lambda x, w: ((h := (x @ w.T).float()), h.half().float()))(x, w)
    assert torch.equal(rounded, wide.half().float())
    assert not torch.equal(rounded, wide)


def test_a_cast_after_a_sum_rounds():
    x = torch.randn(8, 8)
    wide, rounded = gs.fuse(lambda x: ((total := (x @ x).sum(0)), total.bfloat16().float()))(x)
    assert torch.equal(rounded, wide.bfloat16().float())


def test_equal_outputs_have_memory_of_their_own():
    x = torch.ones(4, 4)
    results = gs.fuse(lambda x: (x @ x + 1, x @ x + 1, x.clone()))(x)
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 4


def test_autocast(native):
    inputs = [native.integers(*shape, dtype=torch.float32).requires_grad_() for shape in (X, W, W)]
    with torch.autocast(native.device, dtype=torch.bfloat16):
        results = gs.fuse(both_and_gate)(*inputs)
    assert results[2].dtype == torch.bfloat16
    assert_same(results[2], both_and_gate(*(tensor.double() for tensor in inputs))[2])
    assert torch.autograd.grad(results[2].sum(), inputs)[1].dtype == torch.float32


@pytest.mark.gpu
def test_a_training_step_is_captured_in_a_graph(gpu):
    function, shapes, _ = CASES["gated_sequence"]
    fused, inputs = gs.fuse(function), [gpu.integers(*shape).requires_grad_() for shape in shapes]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = torch.autograd.grad(fused(*inputs).sum(), inputs)
    inputs[0].detach().copy_(gpu.integers(*X))
    graph.replay()
    assert all(map(torch.equal, captured, torch.autograd.grad(fused(*inputs).sum(), inputs)))


def test_explain_shows_the_graph_and_the_source():
    report = gs.explain(gs.fuse(both_and_gate), *(torch.ones(shape).bfloat16() for shape in (X, W, W)), gpu="h100")
    assert "mul(relu(product0), product1)" in str(report)
    assert "relu(node" in report.source
