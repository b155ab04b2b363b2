import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gemmsmith as gs
from tests.support import ACTIVATIONS, assert_same, exact, relative_error


def doubles(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_every_term_has_derivatives_to_second_order(activation):
    def product(a, b, bias, c):
        return gs.matmul(a, b, bias=bias, c=c, alpha=0.5, beta=-2, activation=activation)

    inputs = doubles((2, 3, 4), (4, 2), (2,), (3, 2))
    assert gradcheck(product, inputs, check_forward_ad=True)
    assert gradgradcheck(product, inputs)


@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((4,), (4, 2)),
        ((3, 4), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((3, 4), (1, 4, 2)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_undo_broadcasting(shapes, dtype):
    assert gradcheck(gs.matmul, doubles(*shapes, dtype=dtype))
    if len(shapes[1]) > 1:
        assert gradcheck(lambda a, b: gs.matmul(a, b.mT.contiguous().mT), doubles(*shapes, dtype=dtype))


@pytest.mark.parametrize("shapes", [((2, 3, 4), (5, 4)), ((4,), (5, 4)), ((3, 4), (4,)), ((0, 4), (5, 4))])
def test_linear_has_derivatives_to_second_order(shapes):
    assert gradcheck(gs.linear, doubles(*shapes))
    assert gradgradcheck(gs.linear, doubles(*shapes))


def test_gradients_run_on_the_kernels_and_are_exact(backend):
    inputs = [backend.integers(*shape).requires_grad_() for shape in ((2, 20, 32), (24, 32), (24,))]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    grad = backend.integers(2, 20, 24)
    gs.linear(*inputs, activation="relu").backward(grad)
    exact(wide[0], wide[1].T, bias=wide[2], activation="relu").backward(grad.double())
    for tensor, twin in zip(inputs, wide, strict=True):
        assert_same(tensor.grad, twin.grad)


def test_the_preactivation_comes_from_the_same_kernel(backend):
    x, weight = backend.normal(40, 32).requires_grad_(), backend.normal(72, 32)
    wide = x.detach().double().requires_grad_()
    gs.linear(x, weight, activation="gelu").sum().backward()
    exact(wide, weight.T, activation="gelu").sum().backward()
    assert relative_error(x.grad, wide.grad) < 2**-7
    (plan,) = gs.explain(gs.linear, x, weight, activation="gelu").plans
    assert (len(plan.gemm.outputs), len(plan.launches)) == (2, 1)


def test_an_operand_is_kept_only_for_the_other_ones_gradient():
    x, weight, saved = torch.ones(3, 4, requires_grad=True), torch.ones(5, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        gs.linear(x, weight)
    assert saved == [weight.shape]


def test_autograd_notices_a_write_to_out():
    x, factor = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (x * factor).sum()
    gs.matmul(torch.ones(2, 2), torch.ones(2, 2), out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_gives_gradients_for_each_sample():
    x, weight = torch.randn(3, 4), torch.randn(5, 4)

    def per_sample(linear):
        return torch.func.vmap(torch.func.grad(lambda w, row: linear(row, w).square().sum()), (None, 0))(weight, x)

    expected = per_sample(lambda row, w: torch.nn.functional.silu(w @ row))
    torch.testing.assert_close(per_sample(lambda row, w: gs.linear(row, w, activation="silu")), expected)
