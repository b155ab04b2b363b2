"""Jagged nested inputs, against float64 on each sequence."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.compiling import compiled_for
from tests.support import relative_error


def jagged(*widths, lengths=(3, 0, 5), **options):
    sequences = [torch.randn(length, *widths) for length in lengths]
    return torch.nested.nested_tensor(sequences, layout=torch.jagged, **options)


def test_a_converted_layer_keeps_the_offsets_and_the_noted_lengths():
    x, layer = jagged(32), torch.nn.Linear(32, 32)
    wanted = layer(x) + x
    result = gs.nn.convert(layer)(x)
    torch.testing.assert_close((result + x).values(), wanted.values())
    assert (result._maybe_min_seqlen, result._maybe_max_seqlen) == (0, 5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: gs.nn.Linear(32, 32, activation="gelu"), lambda: gs.nn.GatedMLP(32, 48, bias=True)]
)
def test_values_and_gradients(make, compiled):
    torch.compiler.reset()
    model = make()
    exact = copy.deepcopy(model).double()
    run = compiled_for(None, model, fullgraph=True) if compiled else model
    for lengths in ((3, 0, 5), (2, 7, 4)):
        x = jagged(32, lengths=lengths, requires_grad=True)
        rows = x.values().detach().double().requires_grad_()
        result, wanted = run(x) + x, torch.cat([exact(one) + one for one in rows.split(lengths)])
        result.values().square().sum().backward()
        wanted.square().sum().backward()
        assert relative_error(result.values(), wanted) < 1e-5 and relative_error(x.grad.values(), rows.grad) < 1e-5
        for ours, other in zip(model.parameters(), exact.parameters(), strict=True):
            assert relative_error(ours.grad, other.grad) < 1e-5


@pytest.mark.parametrize("options", [{"recipe": "fp8_block"}, {"format": "mxfp4", "activation_format": "mxfp8"}, {}])
def test_formats_and_autocast_are_as_on_the_rows(options):
    x, mlp = jagged(64), gs.nn.GatedMLP(64, 32, **options)
    with torch.autocast("cpu", torch.bfloat16):
        result, wanted = mlp(x), mlp(x.values())
    assert result.dtype == torch.bfloat16 and torch.equal(result.values(), wanted)


def test_matmul_with_heads_before_the_ragged_dimension():
    x, b, bias = jagged(2, 8).transpose(1, 2), torch.randn(8, 4), torch.randn(4)
    result = gs.matmul(x, b, bias=bias, alpha=2.0, activation="relu")
    assert result.shape == (*x.shape[:-1], 4)
    for ours, one in zip(result.unbind(), x.unbind(), strict=True):
        torch.testing.assert_close(ours, F.relu(2 * one.double() @ b.double() + bias).float())


def with_gaps():
    return torch.nested.nested_tensor_from_jagged(torch.ones(8, 8), torch.tensor([0, 4, 8]), torch.tensor([2, 3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: gs.matmul(x.transpose(1, 2), w), "a is ragged in its last"),
        (lambda x, w: gs.linear(with_gaps(), w), r"x has gaps.*x\.contiguous"),
        (lambda x, w: gs.matmul(x, w.expand(3, 8, 8)), "b must be one dense matrix"),
        (lambda x, w: gs.matmul(x, w, c=w), "c must be one dense vector"),
        (lambda x, w: gs.matmul(x, w, c=x), "c must be one dense vector"),
        (lambda x, w: gs.matmul(x, w, out=w), "out cannot"),
        (lambda x, w: gs.linear(x, w, out_dtype="fp8"), "out_dtype='fp8' cannot"),
        (lambda x, w: gs.matmul(w, x), r"b must be a dense tensor.*\.values"),
        (lambda x, w: gs.quantize(x, "fp8"), r"tensor must be a dense tensor.*\.values"),
        (lambda x, w: gs.fuse(lambda x, w: x @ w)(x, w), r"must be a dense tensor.*\.values"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jagged(8), torch.ones(8, 8))
