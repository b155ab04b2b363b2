"""Every way to write an operation that PyTorch accepts gives PyTorch's values and gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gemmsmith as gs
from tests.support import assert_close_with_gradients

aten = torch.ops.aten

SPELLINGS = {
    "transposed_number": lambda h, c: h.sum().mT,
    "numpy_keywords": lambda h, c: torch.add(x1=h, x2=c).squeeze(axis=0).sum(axis=1, keepdims=True),
    "input_by_keyword": lambda h, c: torch.relu_(input=torch.dropout(input=h, p=0.5, train=False)),
    "self_by_keyword": lambda h, c: torch.where(h > 0, self=2.0, other=torch.pow(self=2, exponent=h)),
    "own_keywords": lambda h, c: h.swapaxes(axis0=0, axis1=1).tensor_split(indices=[2], dim=1)[1],
    "fill_by_keyword": lambda h, c: h * h.clone().fill_(value=2) + h.new_ones(size=(6,)),
    "numpy_integers": lambda h, c: h.reshape(np.int64(2), -1)[np.int64(1), : np.int64(5)].sum(np.int32(0)),
    "python_types": lambda h, c: (h * h.to(bool)).sum(dtype=float),
    "tensor_types": lambda h, c: h.type("torch.DoubleTensor") * (h > 0).type(torch.DoubleTensor).type(h.type()),
    "flags_of_to": lambda h, c: h.to("cpu", h.dtype, True, True).add_(1) * h.to(tensor=c),
    "memory_formats": lambda h, c: h.double(memory_format=torch.preserve_format).T.contiguous(
        memory_format=torch.contiguous_format
    ),
    "identities": lambda h, c: torch.as_tensor(h.cpu().real.conj().resolve_conj().resolve_neg().to_dense()),
    "properties": lambda h, c: h.to(torch.result_type(h, c)) * (c.nbytes + c.get_device() + c.is_signed() + c.is_mps),
    "none": lambda h, c: h * (2 if c == None else 3) * (c != None),  # noqa: E711
    "text": lambda h, c: h * bool(f"{h}"),
    "one_constant": lambda h, c: h * torch.tensor([[2.0]]) + h.new_tensor([3]),
    "a_number_in_a_mask": lambda h, c: h * (h > 0).masked_fill(h > c, 0.5),
    "dropouts": lambda h, c: F.alpha_dropout(F.dropout1d(h, 0.5, training=False), 0.5),
    "splits": lambda h, c: h.hsplit(2)[1].vsplit([1])[1][..., None].dsplit(1)[0],
    "ranks": lambda h, c: torch.atleast_3d(torch.atleast_2d(h[0], c)[0]),
    "broadcast_tensors": lambda h, c: torch.mul(*torch.broadcast_tensors(h, c[0])),
    "views_in_place": lambda h, c: h.t_().unsqueeze_(0).transpose_(0, 1).squeeze_() * h,
    "sum_to_size": lambda h, c: h.sum_to_size(6),
    "l1_loss": lambda h, c: F.l1_loss(h, c),
    "isclose": lambda h, c: h * torch.isclose(h, c, rtol=0.5, atol=0.5),
    "diff": lambda h, c: torch.diff(h),
    "vecdot": lambda h, c: torch.linalg.vecdot(h, c, dim=0),
    "float_power": lambda h, c: torch.float_power(h, 2),
    "einsum": lambda h, c: torch.einsum("nm->n", torch.einsum("mn,n->nm", h, c[0])),
    "aten": lambda h, c: aten.slice.Tensor(aten.alias(aten._to_copy(aten.relu(self=h))), 1, 0, 2),
}


def inputs():
    return [torch.randn(shape, dtype=torch.float64) for shape in ((4, 3), (3, 6), (4, 6))]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_means_what_it_does_in_pytorch(name):
    spelling = SPELLINGS[name]

    def function(x, w, c):
        return spelling(x @ w, c), x @ w + c

    assert_close_with_gradients(gs.fuse(function), function, inputs(), 1e-12)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda h: h.reshape(-2, -12),
        lambda h: h.expand(-1, 4, 6),
        lambda h: h.chunk(0),
        lambda h: h.hsplit(4),
        lambda h: h.sum((0, 0)),
        lambda h: h.type("torch.Tensor2"),
        lambda h: h[None, None].contiguous(memory_format=torch.channels_last),
        lambda h: setattr(h, "data", h),
        lambda h: torch.einsum("mn,kn->m", h, h),
    ],
)
def test_a_mistake_is_an_error_that_says_why(spelling):
    with pytest.raises(ValueError, match=r"cannot fuse|equal parts"):
        gs.fuse(lambda x, w, c: spelling(x @ w))(*inputs())
