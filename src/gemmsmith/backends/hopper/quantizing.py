"""Launches kernel/formats/quantize.cu, or kernel/routing/coded_combine.cu for the sums of tokens."""

import math

import torch
from torch import Tensor

from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.small import bind_small
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.memory import allocator, scales_allocator
from gemmsmith.backends.quantizing import Run
from gemmsmith.formats.codec import scale_strides
from gemmsmith.formats.table import E2M1, WHOLE, Format
from gemmsmith.ir.gemm import VECTOR_BYTES
from gemmsmith.planning.hopper.block import WARP
from gemmsmith.planning.hopper.quantized import PIECE
from gemmsmith.planning.plan import Launch

_MOST_SLABS = 1024  # Of a matrix that has one scale.
_ONLY_PASS, _MEASURING_PASS, _CODING_PASS = range(3)


def _threads(format: Format, sums: bool) -> int:
    """A block takes one row, which should give each thread a piece or two. Sums take many registers."""
    if sums and format.block[0] == 1:
        return 64
    return 128 if format.block == (1, WHOLE) else 256


def _team(format: Format, sums: bool) -> int:
    return min(_threads(format, sums), math.prod(format.block) // PIECE)


def source_of(
    values: torch.dtype, format: Format, dtype: torch.dtype, aligned: bool, sums: bool, number: int = _ONLY_PASS
) -> Source:
    types = {"TYPE": values, "CODE": E2M1 if format.codes_per_byte == 2 else dtype, "SCALE": format.scale_dtype}
    numbers = {
        "THREADS": _threads(format, sums),
        "TEAM": _team(format, sums),
        "ALIGNED": int(aligned),
        "PASS": number,
    }
    return small_source("routing/coded_combine.cu" if sums else "formats/quantize.cu", types, **numbers)


def bind(
    tensor: Tensor, choices: Tensor | None, format: Format, dtype: torch.dtype, device: Device, dependent: bool
) -> Run:
    *batch, rows, columns = tensor.shape
    (rows, top_k), sums = (rows, 0) if choices is None else choices.shape, choices is not None
    matrices, shape = math.prod(batch), format.scales_shape((*batch, rows, columns))
    strides, two_passes = scale_strides(shape, format), format.block[0] == WHOLE
    region = -(-rows // _MOST_SLABS) if two_passes else format.block[0], min(columns, format.block[1])
    counts = -(-rows // region[0]), -(-columns // region[1])
    regions = matrices * math.prod(counts)
    numbers = matrices, rows, columns, *region, *counts, *(0, *strides)[-3:], top_k
    threads, name = _threads(format, sums), "coded_combine" if sums else "quantize"
    launch = Launch(name, -(-regions * _team(format, sums) // threads), threads, 1, 4 * threads // WARP)
    aligned = columns % PIECE == 0 and tensor.data_ptr() % VECTOR_BYTES == 0
    kernels = [
        bind_small(source_of(tensor.dtype, format, dtype, aligned, sums, number), launch, 4, numbers, device, dependent)
        for number in ((_MEASURING_PASS, _CODING_PASS) if two_passes else (_ONLY_PASS,))
    ]
    like = torch.empty((*batch, rows, columns // format.codes_per_byte), device="meta")
    new_codes = allocator(tuple(like.shape), like.stride(), dtype, tensor.device)
    new_scales = scales_allocator(shape, format, tensor.device)
    new_maxima = allocator((regions,), (1,), torch.float32, tensor.device)

    def run(values: Tensor, choices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        codes, scales = new_codes(), new_scales()
        tensors = values, codes, scales, new_maxima() if two_passes else scales if choices is None else choices
        for kernel in kernels:
            kernel(tensors)
        return codes, scales

    return run
