"""Some tensors' memory does not hold their values. None of them reaches a kernel as it is, in either pass."""

import pytest
import torch

import gemmsmith as gs
from tests.support import assert_same, ends, exact, exact_groups

DISGUISES = {
    "negated": lambda tensor: torch._neg_view(-tensor),
    "zero": lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device),
}


def cases(backend):
    """Each has our function, the same in float64, and its inputs."""
    x, w, experts = backend.integers(16, 32), backend.integers(32, 16), backend.integers(2, 32, 16)
    offsets, codes = ends(backend, 7, 9), gs.quantize(w.T.contiguous(), "mxfp4")
    return {
        "dense": (gs.matmul, exact, (x, w)),
        "fused": (gs.fuse(lambda x, w: (x @ w).abs()), lambda x, w: exact(x, w).abs(), (x, w)),
        "grouped": (
            lambda x, w: gs.grouped_matmul(x, w, offsets=offsets),
            lambda x, w: exact_groups(x, w, offsets),
            (x, experts),
        ),
        "quantised": (lambda x: gs.linear(x, codes), lambda x: exact(x, codes.dequantize().T), (x,)),
    }


KINDS = ["dense", "fused", "grouped", "quantised"]


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_operand(backend, kind, disguise):
    ours, plain, (x, *others) = cases(backend)[kind]
    ours(x, *others)  # The same layouts are then cached.
    assert_same(ours(DISGUISES[disguise](x), *others), plain(x * (disguise != "zero"), *others))


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient(backend, kind, disguise):
    ours, plain, inputs = cases(backend)[kind]
    leaves, grad = [tensor.requires_grad_() for tensor in inputs], backend.integers(16, 16)
    torch.autograd.grad(ours(*leaves), leaves, grad)
    found = torch.autograd.grad(ours(*leaves), leaves, DISGUISES[disguise](grad))
    expected = torch.autograd.grad(plain(*leaves), leaves, grad.double() * (disguise != "zero"))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


def test_the_gradient_of_a_sign(backend):
    x, w = backend.integers(16, 32).requires_grad_(), backend.integers(32, 16)
    assert_same(torch.autograd.grad(gs.matmul(x, w).sgn().sum(), x)[0].clone(), torch.zeros_like(x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_gradients(backend, kind):
    ours, plain, inputs = cases(backend)[kind]
    leaves, grads = [tensor.requires_grad_() for tensor in inputs], backend.integers(3, 16, 16)
    found = torch.autograd.grad(ours(*leaves), leaves, grads, is_grads_batched=True)
    for index, grad in enumerate(grads):
        for batch, expected in zip(found, torch.autograd.grad(plain(*leaves), leaves, grad.double()), strict=True):
            assert_same(batch[index], expected)


def test_a_vectorised_jacobian_and_hessian():
    x, w = torch.randn(2, 4, dtype=torch.float64), torch.randn(4, 3, dtype=torch.float64)
    for derive in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        ours = derive(lambda x: gs.matmul(x, w, activation="silu").sum(), x, vectorize=True)
        torch.testing.assert_close(ours, derive(lambda x: exact(x, w, activation="silu").sum(), x))


@pytest.mark.no_launch
def test_a_negated_out_is_refused(native):
    with pytest.raises(ValueError, match="out is a negated view"):
        gs.matmul(native.integers(16, 32), native.integers(32, 16), out=torch._neg_view(native.integers(16, 16)))


@pytest.mark.no_launch
def test_a_conjugated_operand_and_gradient(native):
    x, w = (torch.randn(4, 4, dtype=torch.complex128, device=native.device, requires_grad=True) for _ in range(2))
    grad = torch.randn_like(x)
    for view in (torch.Tensor.clone, torch.conj):
        ours, plain = gs.matmul(view(x), w), view(x) @ w
        torch.testing.assert_close(ours, plain)
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, w), view(grad)) for y in (ours, plain)))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "fp8_block"])
def test_saved_codes_may_come_back_in_another_layout(backend, format):
    x, grad = backend.integers(16, 128).requires_grad_(), backend.integers(16, 128)
    weight = gs.quantize(backend.integers(128, 128).sign() * 448, format)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.mT.contiguous().mT, lambda saved: saved):
        y = gs.linear(x, weight)
    assert_same(torch.autograd.grad(y, x, grad)[0], exact(grad, weight.dequantize()))
