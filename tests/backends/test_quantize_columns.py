"""`QuantizeColumns` gives the bits of the codec, from any memory, and writes nothing else."""

import pytest
import torch

from gemmsmith import backends
from gemmsmith.formats import codec
from gemmsmith.formats.table import FORMATS
from gemmsmith.ir.kernels import QuantizeColumns
from gemmsmith.ir.layout import Strided
from gemmsmith.planning.plan import Mode

NAMES = ["fp8_group", "fp8_block", "mxfp8", "mxfp4"]


def in_poison(layout, device):
    memory = torch.full((1 << 19,), 0x5A, dtype=torch.uint8, device=device)
    return memory, memory.view(layout.dtype).as_strided(layout.shape, layout.strides)


def assert_bits_of_the_codec(values, name, has_rows, index=None, codes=None):
    format, layout = FORMATS[name], Strided.of(values)
    wanted, codes = (values if index is None else values[index]).cpu(), codes or format.code_dtypes[0]
    options = layout.layer_strides[:2], layout.alignment, has_rows, index is not None
    node = QuantizeColumns(tuple(wanted.shape), values.dtype, format, codes, *options)
    parts = [part for lines in [wanted] * has_rows + [wanted.mT] for part in codec.quantized(lines, format, codes)]
    for asked in (None, "triton") if values.is_cuda else (None,):
        memory, outputs = zip(*(in_poison(out, values.device) for out in node.outputs), strict=True)
        backends.bind_kernel(node, values.device, asked, Mode())((values, *[index] * node.is_gathered, *outputs))
        for found, out, part in zip(memory, node.outputs, parts, strict=True):
            expected, target = in_poison(out, "cpu")
            target.copy_(part)
            assert torch.equal(found.cpu(), expected)


def spread_out(backend, *shape, dtype=torch.bfloat16):
    """Every block gets a scale unlike its neighbours', whichever way it runs."""
    sizes = [2.0 ** torch.randint(-3, 4, size) for size in ((shape[-2], 1), (1, shape[-1]))]
    return (torch.randn(shape) * sizes[0] * sizes[1]).to(backend.device, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_both_ways(kernels, name, dtype):
    assert_bits_of_the_codec(spread_out(kernels, 2, 160, 288, dtype=dtype), name, has_rows=True)


@pytest.mark.parametrize("shape", [(2, 2), (131, 75), (3, 33, 136), (264, 7)], ids=str)
@pytest.mark.parametrize("name", ["fp8_group", "fp8_block"])
def test_any_sizes(kernels, name, shape):
    assert_bits_of_the_codec(spread_out(kernels, *shape), name, has_rows=True, codes=torch.float8_e5m2)


@pytest.mark.parametrize("first", [0, 3, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_what_lies_around_a_slice_changes_no_scale(kernels, dtype, first):
    whole = torch.full((2, 140, 160), 1e30, dtype=dtype, device=kernels.device)
    values = whole[:, 2:133, first : first + 133].copy_(spread_out(kernels, 2, 131, 133))
    assert_bits_of_the_codec(values, "fp8_block", has_rows=False)
    assert_bits_of_the_codec(values, "fp8_group", has_rows=True)


@pytest.mark.parametrize("has_rows", [False, True])
@pytest.mark.parametrize("shape", [(256, 144), (150, 37)], ids=str)
def test_gathered_rows(kernels, shape, has_rows):
    index = torch.randint(40, shape[:1], dtype=torch.int32, device=kernels.device)
    assert_bits_of_the_codec(spread_out(kernels, 40, shape[1]), "fp8_group", has_rows, index)


@pytest.mark.parametrize("name", NAMES)
def test_values_at_the_ends_of_the_range(kernels, name):
    values = spread_out(kernels, 256, 160, dtype=torch.float32)
    values[128:] *= 2.0**-120
    values[:, 128:] = -0.0
    specials = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, -0.0, -1e-45, 3e38], device=kernels.device)
    values[:112:16, :112:16].diagonal().copy_(specials)
    assert_bits_of_the_codec(values, name, has_rows=True)
