"""Gives each node of `ir/kernels.py` its kernels, and binds them."""

import math
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gemmsmith.backends.hopper.planning.quantized import PIECE
from gemmsmith.backends.hopper.small import finishing, quantizing, routing
from gemmsmith.backends.hopper.small.binding import bind_source
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.memory import allocator
from gemmsmith.backends.naming import kernel_name
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ir.kernels import Combine, Dequantize, Quantize, QuantizeColumns, Reduce, Rotary, Route, SmallKernel
from gemmsmith.ir.layout import VECTOR_BYTES
from gemmsmith.planning.plan import Launch

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

_COMBINE_THREADS, _DEQUANTIZE_THREADS = 128, 256


def sources_of(node: SmallKernel) -> list[Source]:
    """Lists the node's kernels in the order of their launches."""
    if isinstance(node, Route):
        return routing.sources_of(node)
    if isinstance(node, Combine):
        return [combine_source(node.dtype, _combine_width(node))]
    if isinstance(node, Reduce | Rotary):
        return [finishing.source_of(node)]
    if isinstance(node, Dequantize):
        return [dequantize_source(node.format, node.block, node.code_dtype, node.dtype, _has_whole_vectors(node))]
    return quantizing.sources_of(node)


def _has_whole_vectors(node: Dequantize) -> bool:
    return node.shape[-1] * node.dtype.itemsize % VECTOR_BYTES == 0


def _combine_width(node: Combine) -> int:
    size = node.dtype.itemsize
    return 1 if (node.columns * size | node.alignment) % VECTOR_BYTES else VECTOR_BYTES // size


def bind(node: SmallKernel, device: "Device", dependent: bool) -> SmallRunner:
    if isinstance(node, Quantize):
        return _bind_quantize(node, device, dependent)
    if isinstance(node, Rotary):
        return finishing.bind_rotary(node, device, dependent)
    if isinstance(node, Route):
        return _bind_route(node, device, dependent)
    (source,) = sources_of(node)
    if isinstance(node, Reduce):
        return bind_source(
            source, finishing.reduce_launch(node), 2, (c_uint64 * 4)(*node.shape, node.divisor), device, dependent
        )
    if isinstance(node, QuantizeColumns):
        launch, numbers = quantizing.columns_launch(node)
        run = bind_source(source, launch, 6, numbers, device, dependent)
        return lambda tensors: run(node.with_stand_ins(tensors))
    if isinstance(node, Dequantize):
        return _bind_dequantize(node, source, device, dependent)
    per_token = -(-node.columns // (_combine_width(node) * _COMBINE_THREADS))
    launch = Launch("combine", node.tokens * per_token, _COMBINE_THREADS)
    numbers = (c_uint32 * 3)(node.top_k, node.columns, per_token)
    return bind_source(source, launch, 3, numbers, device, dependent)


def _bind_route(node: Route, device: "Device", dependent: bool) -> SmallRunner:
    kernels = zip(routing.sources_of(node), routing.launches_of(node), strict=True)
    first, *second = (bind_source(*kernel, 7, routing.numbers_of(node), device, dependent) for kernel in kernels)
    if not second:
        return lambda tensors: first((*tensors, tensors[2]))  # With no histograms, the last goes unread.
    new_histograms = allocator((routing.spans_of(node) * (node.experts + 1),), (1,), torch.int32, device.torch_device)

    def run(tensors: Sequence[Tensor]) -> None:
        first(tensors := (*tensors, new_histograms()))
        second[0](tensors)

    return run


@lru_cache(maxsize=64)
def combine_source(dtype: torch.dtype, width: int) -> Source:
    name = kernel_name("combine", dtype)
    return small_source("routing/combine.cu", name, {"TYPE": dtype}, THREADS=_COMBINE_THREADS, WIDTH=width)


@lru_cache(maxsize=256)
def dequantize_source(
    format: Format, block: tuple[int, int], codes: torch.dtype, values: torch.dtype, aligned: bool
) -> Source:
    rows, columns = (min(side, WHOLE - 1) for side in block)
    return small_source(
        "formats/dequantize.cu", kernel_name("dequantize", format.name, "to", values),
        quantizing.types_of(values, format, codes), THREADS=_DEQUANTIZE_THREADS, ALIGNED=int(aligned),
        BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, HAS_GLOBAL_SCALE=len(format.further_parts),
    )  # fmt: skip


def _bind_dequantize(node: Dequantize, source: Source, device: "Device", dependent: bool) -> SmallRunner:
    *batch, rows, columns = node.shape
    numbers = math.prod(batch), rows, columns, *(stride for part in (0, 1, -1) for stride in node.strides[part])
    pieces = math.prod(batch) * rows * -(-columns // PIECE)
    launch = Launch("dequantize", -(-pieces // _DEQUANTIZE_THREADS), _DEQUANTIZE_THREADS)
    run = bind_source(source, launch, 4, (c_uint64 * len(numbers))(*numbers), device, dependent)
    return lambda tensors: run((*tensors[:2], *tensors[-2:]))  # With no global scale, the third goes unread.


def _bind_quantize(node: Quantize, device: "Device", dependent: bool) -> SmallRunner:
    launch, numbers, regions = quantizing.rows_launch(node)
    first, *second = (bind_source(source, launch, 4, numbers, device, dependent) for source in sources_of(node))
    # The kernel takes values, codes and scales, and then the tokens' rows, a fixed scale or room for the slabs' maxima.
    if node.top_k is not None or node.is_fixed:
        return lambda tensors: first((tensors[0], tensors[2], tensors[3], tensors[1]))
    if not second:
        return lambda tensors: first((*tensors, tensors[2]))
    new_maxima = allocator((regions,), (1,), torch.float32, device.torch_device)

    def run(tensors: Sequence[Tensor]) -> None:
        first(tensors := (*tensors, new_maxima()))
        second[0](tensors)

    return run
