"""What a fused function may read, what it refuses, and how it composes with torch.compile."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import gemmsmith as gs
from gemmsmith.frontend import programs
from gemmsmith.runtime import cache
from tests.support import assert_same, exact

SHIFT = 1.0


class Holder:
    bias = torch.ones(4)


@pytest.fixture
def traces(monkeypatch):
    calls, record = [], programs.record
    cache.clear()
    monkeypatch.setattr(programs, "record", lambda *arguments: calls.append(arguments) or record(*arguments))
    return calls


def test_a_new_number_is_neither_traced_nor_compiled(backend, traces):
    fused = gs.fuse(lambda x, w, scale, *, limit=9.0: (x @ w * (scale / 2)).clamp(-limit, limit))
    x, w = backend.operands(8, 16, 32)
    for scale, limit in [(2.0, 5.0), (0.0, 1.0), (-4.0, 70.0)]:
        assert_same(fused(x, w, scale, limit=limit), (exact(x, w) * scale / 2).clamp(-limit, limit))
    assert len(traces) == 1


def test_a_number_that_steers_the_function_is_traced_again_into_the_same_kernel():
    fused = gs.fuse(lambda x, scale, times: x @ x * scale * times if scale > 0 else x @ x)
    x = torch.ones(8, 8, dtype=torch.bfloat16)
    assert [float(fused(x, *numbers)[0, 0]) for numbers in [(2.0, 1), (3.0, 1), (3.0, 2), (-1.0, 2), (2.0, 1)]] == [
        16,
        24,
        48,
        8,
        16,
    ]
    assert len({gs.explain(fused, x, *numbers, gpu="h100").source for numbers in [(2.0, 2), (3.0, 5)]}) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_closures_and_globals_are_never_stale(monkeypatch, compiled):
    bias, act = torch.ones(4, requires_grad=True), torch.relu

    @gs.fuse
    def fused(x):
        return act(x @ x + bias) + SHIFT

    torch._dynamo.reset()
    call, x = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused, torch.ones(4, 4)
    call(x).sum().backward()
    assert bias.grad.tolist() == [4] * 4
    bias = torch.full((4,), 3.0)
    assert call(x)[0, 0] == 8
    monkeypatch.setitem(globals(), "SHIFT", 10.0)
    assert call(x)[0, 0] == 17
    act = torch.neg
    assert call(x)[0, 0] == 3


def test_a_method_and_a_nested_function_fuse():
    inner = gs.fuse(lambda x, weights: F.relu(x @ weights[0]) @ weights[1])

    class Layer:
        @gs.fuse(schedule=gs.Schedule(tile=(64, 64, 64)))
        def forward(self, x, weights):
            return inner(x, weights) + x

    x = torch.ones(2, 2)
    assert Layer().forward(x, [x, 2 * x]).tolist() == [[9, 9], [9, 9]]


def test_what_a_nested_fused_function_names_is_never_stale(monkeypatch):
    inner = gs.fuse(lambda x: x @ x + SHIFT)
    outer, x = gs.fuse(lambda x: inner(x) * 2), torch.ones(1, 1)
    assert outer(x) == 4
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert outer(x) == 6


def test_compiled_activations_that_share_code_stay_apart():
    def wrapping(function):
        return lambda z: function(z)

    activations, x = [wrapping(torch.tanh), wrapping(torch.sigmoid), F.silu], torch.full((1, 1), 0.5)
    compiled = torch.compile(
        lambda x: [gs.matmul(x, x, activation=f) for f in activations], fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(x), [f(x @ x) for f in activations])


def test_many_fused_functions_can_be_compiled():
    x = torch.ones(1, 1)
    for power in range(10):
        fused = gs.fuse(lambda x, power=power: (2 * (x @ x)) ** power)
        assert torch.compile(fused, fullgraph=True, backend="eager")(x) == 2**power


def test_a_function_is_an_activation(backend, traces):
    a, b = backend.operands(20, 24, 16)
    bias = backend.integers(24)
    for slope in (0.5, 0.25):
        result = gs.matmul(a, b, bias=bias, alpha=2.0, activation=lambda z: F.leaky_relu(z, slope))  # noqa: B023
        assert_same(result, F.leaky_relu(exact(a, b, bias=bias, alpha=2), slope))
    assert len(traces) == 1
    out = backend.poisoned((20, 24))
    assert_same(gs.matmul(a, b, activation=torch.nn.ReLU(), out=out), exact(a, b, activation="relu"))
    assert len(gs.explain(gs.linear, a, b.T, activation=torch.square).plans[0].launches) == 1


def under_no_grad(x):
    with torch.no_grad():
        return x @ x


def behind_a_view(x):
    h = x @ x
    h[:, :2].mul_(2)
    return h


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x @ x).softmax(-1), "softmax"),
        (lambda x: x @ x if (x @ x).sum() > 0 else x, "bool .* torch.where"),
        (lambda x: x @ x * x.max().item(), "item"),
        (lambda x: x @ x + torch.rand_like(x), "rand_like .* random"),
        (lambda x: F.dropout(x @ x), "dropout .* random"),
        (lambda x: (x @ x)[x > 0], "getitem"),
        (lambda x: (h := x @ x) / h.sum(-1, keepdim=True), "div.* finished sum"),
        (lambda x: (h := x @ x) + h.T, "add .* different places"),
        (lambda x: (x * 2) @ x, "mul .* does not follow a product"),
        (lambda x: x @ x + Holder.bias, "add .* pass it in"),
        (lambda x: (x @ x).int(), "torch.int32"),
        (lambda x: (x @ x).sum().long().float(), "torch.int64"),
        (lambda x: (x @ x).half().view(torch.bfloat16), "reinterprets bits"),
        (lambda x: x.add_(x @ x), "changes an argument"),
        (under_no_grad, "no_grad"),
        (behind_a_view, "another view"),
    ],
)
def test_what_cannot_fuse_is_named_with_its_line(function, message):
    with pytest.raises(ValueError, match=message) as caught:
        gs.fuse(function)(torch.ones(4, 4))
    first = function.__code__.co_firstlineno
    assert any(f"{__file__}, line {line}" in str(caught.value) for line in range(first, first + 3))


def test_other_bad_input():
    x = torch.ones(4, 4)
    with pytest.raises(TypeError, match="function must be callable"):
        gs.fuse(3)
    with pytest.raises(ValueError, match="inner sizes"):
        gs.fuse(torch.matmul)(x, torch.ones(3, 3))
    with pytest.raises(ValueError, match="one device"):
        gs.fuse(torch.matmul)(x, x.to("meta"))
    with pytest.raises(ValueError, match="must return tensors"):
        gs.fuse(lambda x: (x @ x, 1))(x)
    with pytest.raises(ValueError, match="activation must be pointwise"):
        gs.matmul(x, x, activation=lambda z: z.sum(0))
    with pytest.raises(ValueError, match="out overlaps a"):
        gs.matmul(x, x, activation=torch.abs, out=x)


@gs.fuse
def mlp(x, gate_up, down, scale):
    g, u = F.linear(x, gate_up).chunk(2, -1)
    y = F.linear(F.silu(g) * u, down) * scale * x.shape[1] ** -0.5
    return {"y": y, "amax": y.detach().abs().amax()}


@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_it_composes_with_torch_compile(native, compiler, dynamic):
    def model(x, gate_up, down):
        results = mlp(x + 1, gate_up, down, 0.5)
        return gs.linear(results["y"], gate_up, activation=torch.tanh), results["amax"]

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=counter)
    weights = [(native.normal(*shape) / 6).requires_grad_() for shape in ((48, 32), (32, 24))]
    for rows in (5, 70) if dynamic else (5,):
        inputs = [native.normal(3, rows, 32).requires_grad_(), *weights]
        found, expected = compiled(*inputs), model(*inputs)
        assert all(map(torch.equal, found, expected))
        assert all(map(torch.equal, *(torch.autograd.grad(result[0].sum(), inputs) for result in (found, expected))))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "function", [lambda a, out: gs.matmul(a, a, out=out), lambda a, out: gs.grouped_matmul([a], [a], out=[out])]
)
def test_out_inside_a_fused_function_raises(function):
    with pytest.raises(ValueError, match="out= cannot be fused"):
        gs.fuse(function)(torch.ones(4, 4), torch.ones(4, 4))


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def test_named_tuples_keep_their_names_under_torch_compile():
    fused = gs.fuse(lambda pair: Pair(pair.first @ pair.second, -(pair.first @ pair.second)))
    compiled = torch.compile(lambda a: fused(Pair(a, a)).second, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(torch.ones(4, 4)), torch.full((4, 4), -4.0))
