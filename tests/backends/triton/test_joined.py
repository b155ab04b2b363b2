"""Segments, and the kernels that finish a product's results. tests/passes/test_joining.py has what back ends share."""

import math

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.frontend.calls import call
from gemmsmith.ir.kernels import Reduce
from gemmsmith.planning.plan import Mode
from tests.api.test_quantized import operand, values
from tests.backends.hopper.test_schedules import label
from tests.backends.triton.test_chips import chip  # noqa: F401
from tests.passes.test_joining import _caching, branches, projections
from tests.support import assert_same

FIELDS = [
    {},
    {"tile": (64, 96, 64), "load": "threads"},
    {"tile": (64, 64, 32), "load": "tma", "distribution": "persistent", "blocks": 2, "raster": "column"},
    {"tile": (16, 64, 64), "swap": True, "split_k": 9},
    *({"tile": (64, 64, 32), "split_k": 3, "reduction": way} for way in ("buffers", "counted", "serial", "atomic")),
    {"tile": (64, 64, 32), "split_k": 4, "reduction": "last_arrival", "load": "tma"},
    *({"tile": (64, 64, 32), "blocks": 5, "reduction": way} for way in ("linear", "tree")),
]


def joined(function, fields, *arguments):
    fused = gs.fuse(function, schedule=gs.Schedule(backend="triton", **fields))
    (plan,) = gs.explain(fused, *arguments).plans
    assert plan.gemm.segment_axis
    return fused(*arguments)


@pytest.mark.parametrize("fields", FIELDS, ids=label)
@pytest.mark.parametrize(("depths", "layout"), [((130, 16), "TN"), ((64, 8, 72, 40), "NT")], ids=str)
def test_segments_of_k_under_every_schedule(chip, depths, layout, fields):  # noqa: F811
    lefts, rights = zip(*(chip.operands(70, 100, k, layout) for k in depths), strict=True)
    bias = chip.integers(100, dtype=torch.float32)
    expected = sum(a.double() @ b.double() for a, b in zip(lefts, rights, strict=True)) + bias
    assert_same(joined(branches, fields, lefts, rights, bias), expected)


@pytest.mark.parametrize("fields", FIELDS, ids=label)
def test_segments_of_n_under_every_schedule(chip, fields):  # noqa: F811
    x, weights = chip.integers(70, 136), [chip.integers(width, 144)[:, :136] for width in (72, 8, 128, 40)]
    weights[1] = weights[1].contiguous()
    biases = [chip.integers(len(weight)) for weight in weights]
    for number, result in enumerate(joined(projections, fields, x, weights, biases)):
        assert_same(result, (x.double() @ weights[number].double().T) * (number + 2) + biases[number].double())


@pytest.mark.parametrize("formats", [(None, "int4"), (None, "mxfp4"), ("fp8_group", "fp8_block")], ids=str)
def test_each_segment_of_n_has_its_own_scales_and_numbers(triton, formats):
    def scaled(x, weights):
        return [gs.linear(x, one, out_dtype=torch.float32) * (at + 2) + 10 * at + 7 for at, one in enumerate(weights)]

    x, weights = operand(triton, formats[0], 5, 256), [operand(triton, formats[1], n, 256) for n in (200, 136, 264)]
    for at, result in enumerate(joined(scaled, {}, x, weights)):
        assert_same(result, values(x) @ values(weights[at]).T * (at + 2) + 10 * at + 7)


def reduced(operation, terms):
    node = Reduce(operation, tuple(terms.shape), torch.float32)
    result = terms.new_empty(terms.shape[::2])
    backends.bind_kernel(node, terms.device, "triton", Mode(False, 0))([terms.contiguous(), result])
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
