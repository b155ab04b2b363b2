"""`einsum`, `cat`, `stack` and `rms_norm` mean what they do in PyTorch, and so do norms and RoPE that are trained."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import gemmsmith as gs
from tests.passes.test_joining import NORMS, ROTATIONS, around, attention_inputs, attention_tensors, launches
from tests.support import assert_close_with_gradients, assert_same, meta


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize(
    ("equation", "first", "second"),
    [
        ("mk,kn->mn", (3, 4), (4, 5)),
        ("km, nk -> nm", (4, 3), (5, 4)),
        ("zk,Ak", (3, 4), (5, 4)),
        ("bsd,dhe->bhse", (2, 3, 4), (4, 5, 6)),
        ("bhse,ehd->bsd", (2, 3, 4, 5), (5, 3, 6)),
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 1, 6, 5)),
        ("bgrd,gdn->nbrg", (2, 3, 4, 5), (3, 5, 6)),
        ("...k,nk->...n", (2, 3, 4), (5, 4)),
        ("...mk,...kn", (2, 1, 3, 4), (6, 4, 5)),
        ("m...k,k...n->n...m", (3, 2, 4), (4, 7, 2, 5)),
        ("...m,...n->mn", (2, 3, 4), (2, 3, 5)),
        ("...k,k", (4,), (4,)),
        ("mk,k->m", (3, 4), (4,)),
        ("bk,bk->b", (3, 4), (3, 4)),
        ("mk,kn->mn", (3, 0), (0, 5)),
        ("bsd,dhe->bshe", (2, 0, 4), (4, 5, 6)),
    ],
)
def test_an_einsum_that_is_a_product(equation, first, second):
    def function(a, b):
        return torch.einsum(equation, a, b).tanh()

    assert_close_with_gradients(gs.fuse(function), function, doubles(first, second), 1e-12)


def test_so_is_one_written_with_lists():
    def function(a, b):
        return torch.einsum(a, [..., 0], b, [1, 0], [..., 1])

    assert_close_with_gradients(gs.fuse(function), function, doubles((2, 3, 4), (5, 4)), 1e-12)


@pytest.mark.parametrize("equation", ["bsk,nk->bsn", "nk,bsk->bsn", "...k,nk->n..."])
@pytest.mark.parametrize("format", [None, "int4"])
def test_it_is_one_kernel_and_no_copy(equation, format):
    x, weight = meta(2, 512, 256), gs.quantize(meta(384, 256), format) if format else meta(384, 256)
    operands = (weight, x) if equation.startswith("nk") else (x, weight)
    names = launches(gs.fuse(lambda a, b: torch.einsum(equation, a, b).relu()), *operands)
    assert names == ["gemm"] or (equation.endswith("n...") and format)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("mij,ijn->mn", [(4, 2, 3), (3, 2, 5)]),
        ("mk,kn->mn", [(3, 1), (4, 5)]),
        ("mk,kn->n", [(3, 4), (4, 5)]),
        ("kk,kn->n", [(4, 4), (4, 5)]),
        ("mk,kn->mm", [(3, 4), (4, 5)]),
        ("mk,kn->mz", [(3, 4), (4, 5)]),
        ("...mk,kn", [(4,), (4, 5)]),
        ("m.k,kn", [(3, 2, 4), (4, 5)]),
        ("mk,kn,nj->mj", [(3, 4), (4, 5), (5, 6)]),
    ],
)
def test_any_other_contraction_is_refused(equation, shapes):
    with pytest.raises(ValueError, match=r"cannot fuse einsum at .*test_blocks.py"):
        gs.fuse(lambda *operands: torch.einsum(equation, *operands))(*doubles(*shapes))


JOINS = {
    "rows": lambda h, c, empty: torch.cat((h, c)),
    "keywords": lambda h, c, empty: torch.concatenate(tensors=[c, h], axis=-1),
    "twice": lambda h, c, empty: torch.concat([h, h], 1),
    "alone": lambda h, c, empty: torch.cat([h]),
    "an argument alone": lambda h, c, empty: torch.cat([c], -1),
    "promoted": lambda h, c, empty: torch.cat([h.half(), h.bfloat16()]),
    "with bool": lambda h, c, empty: torch.cat([h > 0, h]),
    "legacy empty": lambda h, c, empty: torch.cat([empty, h.half(), c.half()[:0].sum(0)[:0], h.half()], 1),
    "only legacy empty beside": lambda h, c, empty: torch.cat([c, empty], -2),
    "no rows": lambda h, c, empty: torch.cat([h[:0], c[:0]], 1),
    "stacked": lambda h, c, empty: torch.stack([h, c], -1),
    "stacked alone": lambda h, c, empty: torch.stack([c], 1),
    "stacked sums": lambda h, c, empty: torch.stack([h.sum(), h.amax()]),
    "read by an epilogue": lambda h, c, empty: h * torch.cat([c[:, :1], c[:, 1:3], c[:, 3:]], 1),
}


@pytest.mark.parametrize("name", JOINS)
def test_joining_gives_new_memory_of_the_promoted_dtype(reference, name):
    def function(x, w, c, empty):
        return JOINS[name](h := x @ w, c, empty), h

    inputs = [reference.integers(*shape, dtype=torch.float32) for shape in ((4, 3), (3, 6), (4, 6), (0,))]
    results = gs.fuse(function)(*inputs)
    torch.testing.assert_close(results, function(*inputs), rtol=0, atol=0)
    others = {tensor.untyped_storage().data_ptr() for tensor in (*inputs, results[1])}
    assert not results[0].numel() or results[0].untyped_storage().data_ptr() not in others


@pytest.mark.parametrize("cut", [2, 1])
def test_joining_keeps_signed_zeros_infinity_and_nan(cut):
    def function(x, c):
        return (x @ x) / torch.cat([c[:, :cut], c[:, cut:]], 1)

    x, c = torch.ones(4, 4), torch.tensor([[-0.0, math.nan, 0.0, -math.inf]]).repeat(4, 1)
    assert_same(gs.fuse(function)(x, c), function(x, c))


@pytest.mark.parametrize(
    "join",
    [
        lambda h: torch.cat([]),
        lambda h: torch.stack([]),
        lambda h: torch.cat([h.sum(), h.sum()]),
        lambda h: torch.cat([h, h[0]]),
        lambda h: torch.cat([h, h[:, :2]]),
        lambda h: torch.stack([h, h[0]]),
        lambda h: torch.stack([h, h[:2]]),
        lambda h: torch.stack([h, h], out=h),
        lambda h: F.rms_norm(h, (3,)) @ h,
        lambda h: F.rms_norm(h, (4,), h[:, :1]) @ h,
        lambda h: F.rms_norm(h > 0, (4,)).float() @ h,
    ],
)
def test_what_pytorch_refuses_is_refused(join):
    with pytest.raises(ValueError, match=r"cannot fuse|cannot be joined"):
        gs.fuse(lambda x: join(x @ x))(torch.ones(4, 4))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("gain", [None, torch.float32])
def test_a_norm_has_pytorch_s_default_epsilon_and_dtype(dtype, gain):
    def function(x, gain, weight):
        return F.rms_norm(x, (16,), gain) @ weight

    x = torch.full((2, 16), 2**-26 if dtype == torch.float64 else 2**-13, dtype=dtype)
    inputs = x, gain and torch.full((16,), 2, dtype=gain), torch.eye(16, dtype=dtype)
    torch.testing.assert_close(gs.fuse(function)(*inputs), function(*inputs))


def test_and_its_dtype_under_cuda_s_autocast():
    seen = []

    def function(x):
        seen.append((normed := F.rms_norm(x, (16,))).dtype)
        return normed @ x

    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a GPU.
    try:
        with FakeTensorMode():
            x = torch.empty(16, 16, dtype=torch.float16, device="cuda")
            gs.fuse(function)(x)
            assert seen == [F.rms_norm(x, (16,)).dtype]
    finally:
        torch.set_autocast_enabled("cuda", False)


TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-5, torch.bfloat16: 2**-6, torch.float16: 2**-9}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_gradients_through_a_norm(backend, norm, dtype):
    if backend.name != "reference" and dtype != torch.bfloat16:
        pytest.skip("one dtype is enough for the kernels")
    shapes = (2, 7, 64), (2, 7, 160), (160, 64), (160,), (72, 160), (72, 160)
    tensors = [backend.normal(*shape, dtype=dtype) / (8 if len(shape) == 2 else 1) for shape in shapes]
    assert_close_with_gradients(gs.fuse(around(NORMS[norm])), around(NORMS[norm]), tensors, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("rotate", ROTATIONS, ids=lambda rotate: rotate.__name__)
def test_gradients_through_rope(native, rotate, normalizes, dtype):
    tensors = attention_tensors(lambda *shape: native.normal(*shape, dtype=dtype), 32, tokens=5)
    block, count = attention_inputs(rotate, 32, normalizes), 8 if normalizes else 6
    fused, rest = gs.fuse(block), tensors[count:]
    assert_close_with_gradients(
        lambda *leaves: fused(*leaves, *rest), lambda *leaves: block(*leaves, *rest), tensors[:count], TOLERANCES[dtype]
    )
