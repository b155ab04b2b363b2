import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import gemmsmith as gs
from gemmsmith.ir.text import parse
from tests.support import assert_same, exact

OUTSIDE = gs.Schedule(tile=(64, 64, 64), split_k=2)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def layer(x, weight, bias):
    hidden = gs.linear(x, weight, bias, activation="silu", schedule=OUTSIDE)
    return gs.matmul(hidden, weight, c=x, alpha=0.5, beta=2.0, schedule=gs.Schedule(tile=(64, 32, 64), store="direct"))


def test_one_graph_serves_every_batch_size_forward_and_backward(native):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    weight, bias = native.normal(48, 32).requires_grad_(), native.normal(48).requires_grad_()
    for rows in (5, 17, 130):
        inputs = native.normal(3, rows, 32).requires_grad_(), weight, bias
        results = [function(*inputs) for function in (compiled, layer)]
        assert torch.equal(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))
    assert counter.frame_count == 1


def test_inductor_accumulates_into_out(native):
    @torch.compile(fullgraph=True)
    def accumulate(total, a, b):
        return gs.matmul(a, b, c=total, out=total) + 1

    a, b = native.operands(24, 16, 32)
    total = native.integers(24, 16, dtype=torch.float32)
    expected = exact(a, b, c=total)
    assert_same(accumulate(total, a, b), expected + 1)
    assert_same(total, expected)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_value_computed_from_out_before_a_product_overwrites_it_stays_as_it_was(native, is_listed):
    def overwrite(a, b, given):
        results = []
        for out in (given, gs.matmul(a, b), gs.matmul(a, b.repeat(1, 2))[:, :16]):
            before = out * 2
            gs.grouped_matmul([before], [b], out=[out]) if is_listed else gs.matmul(before, b, out=out)
            results.append(before + out)
        return torch.stack(results)

    a, b, given = (native.integers(16, 16, dtype=torch.float32) for _ in range(3))
    befores = 2 * torch.stack([given.double(), exact(a, b), exact(a, b)])
    assert_same(torch.compile(overwrite, fullgraph=True)(a, b, given), befores + befores @ b.double())


def test_autocast_applies_under_compile(native):
    x, weight = native.integers(8, 32, dtype=torch.float32), native.integers(16, 32, dtype=torch.float32)
    with torch.autocast(native.device, dtype=torch.bfloat16):
        result = torch.compile(gs.linear, fullgraph=True, backend="aot_eager")(x, weight)
    assert result.dtype == torch.bfloat16
    assert_same(result, exact(x, weight.T))


def test_batch_invariance_is_guarded():
    seen = []

    def record(graph, _):
        (call,) = (node for node in graph.graph.nodes if node.target is torch.ops.gemmsmith.run.default)
        seen.append(parse(call.args[0]).batch_invariant)
        return graph

    compiled, x = torch.compile(gs.matmul, fullgraph=True, backend=record), torch.ones(2, 2)
    compiled(x, x)
    with gs.batch_invariant():
        compiled(x, x)
    compiled(x, x)
    assert seen == [False, True]


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_opcheck(native, activation):
    a, b, bias, c = (native.normal(*shape) for shape in ((2, 8, 16), (16, 24), (24,), (8, 24)))
    options = False, activation, None, "", False, False
    torch.library.opcheck(
        torch.ops.gemmsmith.matmul_into, (native.normal(2, 8, 24), True, a, b, bias, None, None, 2, 3, *options)
    )
    terms = (tensor.requires_grad_() for tensor in (a, b, bias, c))
    torch.library.opcheck(torch.ops.gemmsmith.matmul, (*terms, None, 0.5, 2, *options))


def test_fake_tensors_launch_nothing():
    with FakeTensorMode():
        assert gs.linear(torch.empty(3, 8), torch.empty(5, 8)).shape == (3, 5)
