"""The kernels and launches of `Quantize` and `QuantizeColumns`."""

import math
from ctypes import c_uint32, c_uint64
from functools import lru_cache
from typing import Any

import torch

from gemmsmith.backends.hopper.planning.geometry import WARP
from gemmsmith.backends.hopper.planning.quantized import PIECE
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.naming import kernel_name
from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ir.kernels import Quantize, QuantizeColumns
from gemmsmith.ir.layout import VECTOR_BYTES
from gemmsmith.planning.plan import Launch

_MOST_SLABS = 1024  # Of a matrix that has one scale.
_PASSES = (None, "measure", "encode", "fixed")  # All but the first are for a matrix that has one scale.
_TILE, _TILE_THREADS = 128, 256


def sources_of(node: Quantize | QuantizeColumns) -> list[Source]:
    if isinstance(node, QuantizeColumns):
        return [_columns_source(node.dtype, node.format, node.code_dtype)]
    aligned = node.shape[-1] % PIECE == 0 and node.alignment % VECTOR_BYTES == 0
    stages = _PASSES[3:] if node.is_fixed else _PASSES[1:3] if node.format.block[0] == WHOLE else _PASSES[:1]
    combines = node.top_k is not None
    return [_rows_source(node.dtype, node.format, node.code_dtype, aligned, combines, stage) for stage in stages]


def rows_launch(node: Quantize) -> tuple[Launch, Any, int]:
    """Returns the launch, the numbers of `Arguments` in formats/regions.cuh, and the count of regions."""
    (*batch, rows, columns), format = node.shape, node.format
    threads, team = _threads(format, node.top_k is not None)
    region = -(-rows // _MOST_SLABS) if format.block[0] == WHOLE else format.block[0], min(columns, format.block[1])
    counts = -(-rows // region[0]), -(-columns // region[1])
    regions = math.prod(batch) * math.prod(counts)
    numbers = math.prod(batch), rows, columns, *region, *counts, *(0, *node.outputs[1].strides)[-3:], node.top_k or 0
    launch = Launch("quantize", -(-regions * team // threads), threads, 1, 4 * threads // WARP)
    return launch, (c_uint32 * len(numbers))(*numbers), regions


def columns_launch(node: QuantizeColumns) -> tuple[Launch, Any]:
    """Returns the launch, and the numbers of `Arguments` in formats/quantize_columns.cu."""
    *batch, rows, columns = node.shape
    numbers = rows, columns, *node.strides, *node.scale_strides, node.is_gathered, node.has_rows
    padding = _TILE * VECTOR_BYTES + _TILE // PIECE * 2 * VECTOR_BYTES
    shared_bytes = _TILE * _TILE * node.dtype.itemsize + padding + 4 * _TILE_THREADS // WARP
    blocks = math.prod(batch) * -(-rows // _TILE) * -(-columns // _TILE)
    return Launch("quantize_columns", blocks, _TILE_THREADS, 1, shared_bytes), (c_uint64 * len(numbers))(*numbers)


def _threads(format: Format, combines: bool) -> tuple[int, int]:
    """Returns the threads of a block, and those that share a scale. Each takes a piece or two."""
    threads = 128 if format.block == (1, WHOLE) else 256
    if combines and format.block[0] == 1:  # Summing rows takes many registers.
        threads = 64
    return threads, min(threads, math.prod(format.block) // PIECE)


def types_of(values: torch.dtype, format: Format, codes: torch.dtype) -> dict[str, torch.dtype]:
    """Returns the types that a kernel between values and codes is compiled for."""
    code, scale = format.codes.element_type(codes), format.scales.element_type(format.scale_dtype)
    return {"TYPE": values, "CODE": code, "SCALE": scale}


@lru_cache(maxsize=256)
def _rows_source(
    values: torch.dtype, format: Format, codes: torch.dtype, aligned: bool, combines: bool, stage: str | None
) -> Source:
    types, (threads, team) = types_of(values, format, codes), _threads(format, combines)
    main = "routing/quantizing_combine.cu" if combines else "formats/quantize.cu"
    name = kernel_name("combine" if combines else "quantize", values, "to", format.name, stage)
    return small_source(main, name, types, THREADS=threads, TEAM=team, ALIGNED=int(aligned), PASS=_PASSES.index(stage))


@lru_cache(maxsize=64)
def _columns_source(values: torch.dtype, format: Format, codes: torch.dtype) -> Source:
    return small_source(
        "formats/quantize_columns.cu", kernel_name("quantize_columns", values, "to", format.name),
        types_of(values, format, codes), THREADS=_TILE_THREADS, TILE=_TILE, BLOCK_LINES=format.block[0],
        BLOCK_LENGTH=format.block[1],
    )  # fmt: skip
