"""Segments, and the kernels that finish a product's results. tests/passes/test_joining.py has what back ends share."""

import math

import pytest
import torch

from gemmsmith import backends
from gemmsmith.frontend.calls import call
from gemmsmith.ir.kernels import Reduce
from gemmsmith.planning.plan import Mode
from tests.passes.test_joining import _caching
from tests.support import assert_same


def reduced(operation, values):
    node = Reduce(operation, tuple(values.shape), torch.float32)
    result = values.new_empty(values.shape[::2])
    backends.bind_kernel(node, values.device, "triton", Mode(False, 0))([values.contiguous(), result])
    return result


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def triton(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("inner", [1, 37])
def test_a_maximum_keeps_nan_and_infinity(triton, inner):
    values = triton.normal(6, 700, inner, dtype=torch.float32) - 9
    values[0, 3], values[1, 699], values[2], values[3, 600] = math.nan, math.nan, -math.inf, math.inf
    assert_same(reduced("amax", values), values.amax(1))


@pytest.mark.parametrize(("inner", "kept"), [(1, slice(None)), (70, slice(31, 36))])
def test_a_sum_has_the_same_bits_whatever_lies_beside_it(triton, inner, kept):
    values = triton.normal(7, 1300, inner, dtype=torch.float32)
    assert torch.equal(reduced("sum", values)[5:6, kept], reduced("sum", values[5:6, :, kept]))


@pytest.mark.parametrize("position", [10, -11, 2**32 + 1])
def test_a_position_outside_the_cache_writes_nothing(interpreted, position):
    """On a GPU it also fails an assertion, which the interpreter passes over."""
    cache, positions = interpreted.poisoned((1, 2, 10, 64), torch.bfloat16), torch.tensor([position, 4])
    call(_caching, (interpreted.integers(1, 2, 64), interpreted.integers(128, 64), cache, positions))
    memory = torch.empty(0, dtype=cache.dtype).set_(cache.untyped_storage())
    assert int((~memory.isnan()).sum()) == int((~cache[:, :, 4].isnan()).sum()) == 128
