"""No grid passes 2^31 - 1 blocks, and no argument wraps: such a call is refused before it launches anything."""

from types import SimpleNamespace

import pytest
import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.backends.hopper.small import nodes as hopper_small
from gemmsmith.formats.table import FORMATS
from gemmsmith.ir.kernels import Combine, Dequantize, Quantize, QuantizeColumns, Route
from gemmsmith.planning import limits
from gemmsmith.planning.gpus import GPUS
from gemmsmith.planning.plan import Mode
from tests.support import meta

MOST, PAST = 2**31 - 1, r"limit of 2\^31 - 1 blocks"
BF16 = torch.bfloat16


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("reduction", ["buffers", "counted"])
def test_a_second_kernel_has_the_limit_too(backend, reduction):
    schedule = gs.Schedule(backend=backend, tile=(128, 128, 64), reduction=reduction, split_k=2)
    with pytest.raises(gs.ScheduleError, match=PAST):
        gs.explain(gs.linear, meta(2**22, 256), meta(2**21, 256), schedule=schedule, gpu="h100")
    assert gs.explain(gs.linear, meta(2**19, 256), meta(2**19, 256), schedule=schedule, gpu="h100").plans


def test_a_padded_copy_has_the_limit_too():
    with pytest.raises(gs.ScheduleError, match=f"padded copy of a .*{PAST}"):
        gs.explain(gs.linear, meta(2**30, 4097), meta(64, 4097), schedule=gs.Schedule(load="tma"), gpu="h100")


@pytest.mark.parametrize("format", FORMATS)
def test_quantising_is_refused_past_the_limit(format):
    assert gs.quantize(meta(MOST, 1, 128), format).shape == (MOST, 1, 128)
    with pytest.raises(ValueError, match=PAST):
        gs.quantize(meta(2**16, 2**15, 1, 128), format)


def test_the_limit_keeps_the_stride_of_scales_from_wrapping():
    """A batch has at least two matrices, and a block at most four scales, padding included."""
    for format in (row for row in FORMATS.values() if not row.is_for_weights):
        for shape in ((2, 2**30 - 1, 32), (2, 2**30 - 1, 128), (2, 2**24 - 1, 2**13), (2, 64, 2**31 - 128)):
            node = Quantize(shape, BF16, format, format.codes.dtypes[0])
            limits.check_small_kernel(node)
            assert max(node.outputs[1].strides) < 2**32


def test_a_mixture_of_experts_is_refused_past_the_limit():
    tokens = 2**30
    with pytest.raises(ValueError, match=f"summing the experts .*{PAST}"):
        gs.moe(
            meta(tokens, 256), meta(2, 64, 256), meta(2, 256, 32), meta(tokens, 1, dtype=torch.int64), meta(tokens, 1)
        )
    with pytest.raises(ValueError, match=f"routing .*{PAST}"):
        backends.bind_kernel(Route(4, 2, MOST, torch.int64, BF16), torch.device("meta"), None, Mode())


def test_padding_counts_towards_the_limit_of_routed_rows():
    limits.check_small_kernel(Route(2**30 - 64, 2, 2, torch.int64, BF16, 64))
    with pytest.raises(ValueError, match="routing makes 2,147,483,648 rows"):
        limits.check_small_kernel(Route(2**30 - 64, 2, 2, torch.int64, BF16, 128))


@pytest.mark.parametrize("columns", [1, 32, 129, 4096, 4097])
@pytest.mark.parametrize("rows", [1, 3, 1025])
def test_no_back_end_takes_more_blocks_than_were_counted(rows, columns, monkeypatch):
    triton_small = pytest.importorskip("gemmsmith.backends.triton.small")
    counted, taken = [], []
    monkeypatch.setattr(limits, "_check", lambda what, blocks: counted.append(blocks))
    monkeypatch.setattr(hopper_small, "bind_source", lambda source, launch, *_: taken.append(launch.blocks))
    monkeypatch.setattr(triton_small, "_bind", lambda kernel, blocks, *_: taken.append(blocks))
    nodes = [Route(rows, 2, columns, torch.int64, BF16), Combine(rows, 2, columns, BF16)]
    for name, format in FORMATS.items():
        dtype = format.codes.dtypes[0]
        nodes.append(Dequantize((5, rows, columns), BF16, format, format.block, dtype, ((0, 0, 0),) * 2))
        if not ((format.is_mx and columns % 32) or format.is_for_weights):
            nodes.append(Quantize((5, rows, columns), BF16, format, dtype))
            if name not in ("fp8", "fp8_row", "int8"):
                nodes.append(Quantize((rows, columns), torch.float32, format, dtype, top_k=2))
                nodes += [QuantizeColumns((5, rows, columns), BF16, format, dtype, (0, 0))] * (not format.is_mx)
    for node in nodes:
        limits.check_small_kernel(node)
        hopper_small.bind(node, SimpleNamespace(torch_device=torch.device("meta")), True)
        triton_small.bind(node, torch.device("meta"), GPUS["h100"])
        assert max(taken) <= counted.pop(), node
        taken.clear()
