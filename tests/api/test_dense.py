"""`matmul` and `linear` compute what their docstrings say, on every back end."""

import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith.runtime import cache
from tests.support import ACTIVATIONS, assert_exact_product, assert_same, exact, meta, no_launch, relative_error


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 70, 33), (70, 1, 33), (33, 70, 1), no_launch((0, 5, 8)), no_launch((5, 0, 8)), (129, 257, 65)],
)
def test_any_size_is_exact(backend, shape):
    assert_exact_product(backend, *backend.operands(*shape))


def test_no_k_stores_the_epilogue_of_zero(backend):
    a, b = backend.operands(9, 24, 0)
    assert_exact_product(backend, a, b, bias=backend.integers(24), c=backend.integers(9, 24), beta=2)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((16,), (16,)),
        ((16,), (16, 8)),
        ((8, 16), (16,)),
        ((16,), (3, 16, 8)),
        ((3, 8, 16), (16,)),
        ((2, 3, 8, 16), (16, 24)),
        ((8, 16), (2, 3, 16, 24)),
        ((3, 1, 16), (3, 16, 24)),
        ((2, 1, 2, 1, 8, 16), (3, 1, 2, 16, 24)),
        no_launch((0, 8, 16), (1, 16, 24)),
    ],
)
def test_shapes_broadcast_as_in_torch_matmul(backend, left, right):
    a, b = backend.integers(*left), backend.integers(*right)
    expected = exact(a, b)
    bias = backend.integers(*expected.shape[-1:])
    assert_same(gs.matmul(a, b, bias=bias), expected + bias.double())
    assert len(gs.explain(gs.matmul, a, b).plans[0].launches) <= 1


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::2, ::2],
        lambda x: x[:, :1, :24].expand(4, 20, 24),
        lambda x: x[:1, :1, :1].expand(4, 20, 24),
        lambda x: x.permute(1, 0, 2)[:4, :, :24],
        lambda x: x.as_strided((4, 20, 24), (8, 8, 1)),
        lambda x: x.as_strided((4, 1, 24), (48, 7, 1)),
        lambda x: torch._neg_view(x[..., :24]),
    ],
    ids=["stepped", "expanded", "constant", "permuted", "overlapping", "size_one", "negated"],
)
def test_any_view_is_an_operand(backend, view):
    a, b = view(backend.integers(4, 40, 48)), backend.integers(24, 16)
    assert_same(gs.matmul(a, b), exact(a, b))
    assert_same(gs.matmul(b.T, a.mT), exact(b.T, a.mT))


def test_out_may_have_any_strides(backend):
    a, b = backend.operands(20, 24, 16)
    memory = torch.full((20, 48), torch.nan, device=backend.device)
    gs.matmul(a, b, out=memory[:, ::2])
    assert_same(memory[:, ::2], exact(a, b))
    assert memory[:, 1::2].isnan().all()


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_the_epilogue_is_fp32_and_rounds_once(backend, activation):
    a, b = backend.operands(40, 72, 32)
    terms = {
        "bias": backend.normal(72),
        "c": backend.normal(40, 72),
        "alpha": 0.125,
        "beta": 0.75,
        "activation": activation,
    }
    wide = gs.matmul(a, b, out_dtype=torch.float32, **terms)
    torch.testing.assert_close(wide.double(), exact(a, b, **terms), rtol=2e-6, atol=1e-6)
    assert torch.equal(gs.matmul(a, b, **terms), wide.bfloat16())


@pytest.mark.parametrize("activation", list(ACTIVATIONS))
def test_nan_and_infinity_pass_through_an_activation(backend, activation):
    a, b = backend.operands(8, 8, 0)
    bias = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 100, -100, 0], device=backend.device)
    result = gs.matmul(a, b, bias=bias, activation=activation, out_dtype=torch.float32)
    expected = torch.stack([ACTIVATIONS[activation](value) for value in bias.cpu().double()]).float()
    torch.testing.assert_close(result[0].cpu(), expected, rtol=1e-6, atol=1e-30, equal_nan=True)


def test_a_nan_reaches_its_own_row_alone(backend):
    a, b = backend.operands(70, 40, 50)
    a[3, 49] = torch.nan
    assert_same(gs.matmul(a, b), exact(a, b))


def test_c_may_be_out(backend):
    a, b = backend.operands(150, 72, 40)
    out = backend.integers(150, 72, dtype=torch.float32)
    expected, version = exact(a, b, c=out, beta=2), out._version
    gs.matmul(a, b, c=out, beta=2, out=out)
    assert_same(out, expected)
    assert out._version > version


def test_c_is_not_read_when_beta_is_zero(backend):
    a, b = backend.operands(20, 24, 16)
    c = backend.poisoned((20, 24))
    assert gs.matmul(a, b, c=c, beta=3).isnan().all()
    assert_same(gs.matmul(a, b, c=c, beta=0), exact(a, b))


def test_a_repeated_call_sees_new_tensors_scalars_and_alignment(backend):
    memory, b = backend.integers(3000), backend.integers(32, 24)
    for offset, alpha in [(0, 2), (640, 3), (1, 3), (8, 1), (0, 0)]:
        a = memory[offset : offset + 640].view(20, 32)
        assert_same(gs.matmul(a, b, alpha=alpha), exact(a, b, alpha=alpha))


@pytest.mark.parametrize(
    ("x", "weight"), [((2, 5, 32), (24, 32)), ((32,), (24, 32)), ((5, 32), (32,)), no_launch((0, 32), (24, 32))]
)
def test_linear_follows_f_linear(backend, x, weight):
    x, weight, bias = backend.integers(*x), backend.integers(*weight), backend.integers(*weight[:-1])
    assert_same(
        gs.linear(x, weight, bias, activation="relu"), (F.linear(x.double(), weight.double()) + bias.double()).relu()
    )


@pytest.mark.parametrize("dtype", [torch.float32, no_launch(torch.float64), no_launch(torch.complex64)])
def test_other_dtypes_run_on_a_kernel_or_the_reference_and_say_so(native, dtype):
    a, b = torch.randn(9, 20, dtype=dtype, device=native.device), torch.randn(20, 7, dtype=dtype, device=native.device)
    torch.testing.assert_close(gs.matmul(a.conj(), b, alpha=2), 2 * a.conj() @ b)
    has_kernels = dtype == torch.float32 and native.device == "cuda"
    assert (f"{native.name} back end" if has_kernels else "plain PyTorch") in str(gs.explain(gs.matmul, a, b))


def test_integers_stay_exact():
    a, b = torch.randint(2**28, (4, 5)), torch.randint(2**28, (5, 3))
    assert torch.equal(gs.matmul(a, b, alpha=2.0), 2 * (a @ b))


def test_autocast_follows_torch(native):
    x, weight, bias = (
        native.normal(*shape, dtype=torch.float32).requires_grad_() for shape in ((8, 32), (16, 32), (16,))
    )
    with torch.autocast(native.device, dtype=torch.bfloat16):
        result = gs.linear(x, weight, bias)
        assert gs.matmul(x.double(), weight.double().T).dtype == torch.float64
    assert result.dtype == torch.bfloat16
    assert relative_error(result, exact(x.bfloat16(), weight.bfloat16().T, bias=bias).detach()) < 2**-8
    result.sum().backward()
    assert x.grad.dtype == weight.grad.dtype == bias.grad.dtype == torch.float32


def test_inference_mode(native):
    with torch.inference_mode():
        a, b = native.operands(8, 16, 32)
        assert_exact_product(native, a, b)


def test_meta_tensors_give_a_meta_result():
    result = gs.linear(meta(3, 5, 8), meta(7, 8), out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.is_meta) == ((3, 5, 7), torch.float32, True)


def test_a_repeated_call_still_notices_gradients_autocast_and_views(native):
    a, b = (native.integers(8, 8, dtype=torch.float32) for _ in range(2))
    assert torch.equal(gs.matmul(a, b), gs.matmul(a, b))
    assert_same(gs.matmul(torch._neg_view(a), b), -exact(a, b))
    assert_same(gs.linear(a, b), exact(a, b.T))
    with torch.autocast(native.device, dtype=torch.bfloat16):
        assert gs.matmul(a, b).dtype == torch.bfloat16
    with torch.inference_mode():
        assert gs.matmul(a, b).is_inference()
    assert gs.matmul(a.requires_grad_(), b).requires_grad


@pytest.mark.parametrize("shape", [(70, 1001), (70, 1), (1, 1001)])
def test_a_line_that_ends_inside_a_vector_spares_its_neighbours(kernels, shape):
    a, b = kernels.operands(*shape, 16)
    schedule = gs.Schedule(tile=(64, 64, 64), swap=False, cluster=(1, 1), split_k=1, distribution="persistent")
    assert_exact_product(kernels, a, b, dtype=torch.bfloat16, schedule=schedule)


def test_the_call_cache_is_bounded(monkeypatch):
    cache.clear()
    monkeypatch.setattr(cache, "CAPACITY", 8)
    for rows in range(1, 40):
        gs.matmul(torch.ones(rows, 2), torch.ones(2, 2))
    assert 0 < len(cache.entries) <= 8
