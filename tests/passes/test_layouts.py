import random

import torch

from gemmsmith.ir.builder import Builder
from gemmsmith.ir.layout import Strided
from gemmsmith.passes.layouts import has_strides, view_of


def test_a_reshape_is_a_view_just_where_pytorch_s_is_and_has_its_strides():
    draw, views = random.Random(0), 0
    for _ in range(2000):
        base = torch.empty([draw.choice((1, 2, 3, 4, 6)) for _ in range(draw.randint(0, 4))])
        base = base.permute(sorted(range(base.ndim), key=lambda index: index + 2 * draw.random()))
        base = base[tuple(slice(None, draw.choice((None, None, 2)), draw.choice((1, 1, 2))) for _ in base.shape)]
        base, shape = base.expand(draw.choice((1, 1, 2)), *base.shape), []
        left = base.numel()
        while left > 1 or draw.random() < 0.3:
            shape.append(draw.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= shape[-1]
        source = Builder().input("x", tuple(base.shape), base.dtype)
        seen = view_of(Builder().node("reshape", [source], tuple(shape), base.dtype), Strided.of(base))
        expected = base.reshape(shape)
        assert bool(seen) == (expected.data_ptr() == base.data_ptr())
        assert not seen or has_strides(seen[0], expected.stride())
        views += bool(seen)
    assert 500 < views < 1900
