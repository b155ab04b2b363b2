"""Binds the kernels that are no product: those of `ir/kernels.py`, and the copies of operands."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gemmsmith.backends.hopper import finishing, quantizing, routing
from gemmsmith.backends.hopper.planning.quantized import PIECE
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.memory import allocator
from gemmsmith.backends.naming import kernel_name
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import Combine, Dequantize, Quantize, QuantizeColumns, Reduce, Rotary, Route, SmallKernel
from gemmsmith.ir.layout import VECTOR_BYTES, Layout
from gemmsmith.planning.plan import Launch

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

_COMBINE_THREADS, _PAD_THREADS, _DEQUANTIZE_THREADS = 128, 256, 256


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
        return _bind(
            source, finishing.reduce_launch(node), 2, (c_uint64 * 4)(*node.shape, node.divisor), device, dependent
        )
    if isinstance(node, QuantizeColumns):
        launch, numbers = quantizing.columns_launch(node)
        run = _bind(source, launch, 6, numbers, device, dependent)
        return lambda tensors: run(node.with_stand_ins(tensors))
    if isinstance(node, Dequantize):
        return _bind_dequantize(node, source, device, dependent)
    per_token = -(-node.columns // (_combine_width(node) * _COMBINE_THREADS))
    launch = Launch("combine", node.tokens * per_token, _COMBINE_THREADS)
    numbers = (c_uint32 * 3)(node.top_k, node.columns, per_token)
    return _bind(source, launch, 3, numbers, device, dependent)


def _bind(source: Source, launch: Launch, count: int, numbers: Any, device: "Device", dependent: bool) -> SmallRunner:
    """Binds a kernel whose argument is `count` addresses and then a C array of numbers."""
    arguments = (c_uint64 * (count + len(numbers)))()
    ctypes.memmove(ctypes.addressof(arguments) + 8 * count, numbers, ctypes.sizeof(numbers))
    kernel = device.kernel(source, launch, ctypes.addressof(arguments), dependent)
    write_addresses, address_of = struct.Struct(f"{count}Q").pack_into, Tensor.data_ptr

    def run(tensors: Sequence[Tensor]) -> None:
        with device.lock:
            write_addresses(arguments, 0, *map(address_of, tensors))
            kernel(device.current_stream())

    return run


def _bind_route(node: Route, device: "Device", dependent: bool) -> SmallRunner:
    kernels = zip(routing.sources_of(node), routing.launches_of(node), strict=True)
    first, *second = (_bind(*kernel, 7, routing.numbers_of(node), device, dependent) for kernel in kernels)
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
    code, scale = format.codes.element_type(codes), format.scales.element_type(format.scale_dtype)
    rows, columns = (min(side, WHOLE - 1) for side in block)
    return small_source(
        "formats/dequantize.cu", kernel_name("dequantize", format.name, "to", values),
        {"TYPE": values, "CODE": code, "SCALE": scale}, THREADS=_DEQUANTIZE_THREADS, ALIGNED=int(aligned),
        BLOCK_ROWS=rows, BLOCK_COLUMNS=columns, HAS_GLOBAL_SCALE=len(format.further_parts),
    )  # fmt: skip


def _bind_dequantize(node: Dequantize, source: Source, device: "Device", dependent: bool) -> SmallRunner:
    *batch, rows, columns = node.shape
    numbers = math.prod(batch), rows, columns, *(stride for part in (0, 1, -1) for stride in node.strides[part])
    pieces = math.prod(batch) * rows * -(-columns // PIECE)
    launch = Launch("dequantize", -(-pieces // _DEQUANTIZE_THREADS), _DEQUANTIZE_THREADS)
    run = _bind(source, launch, 4, (c_uint64 * len(numbers))(*numbers), device, dependent)
    return lambda tensors: run((*tensors[:2], *tensors[-2:]))  # With no global scale, the third goes unread.


def widen_source(gemm: Gemm) -> Source:
    scales = gemm.scales_on("b")
    assert scales
    name = kernel_name("widen", "int4")
    return small_source("formats/widen.cu", name, {"SCALE": scales.layout.dtype}, THREADS=_DEQUANTIZE_THREADS)


def bind_widen(
    gemm: Gemm, wide: Gemm, device: "Device", dependent: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Returns a function that makes the codes and scales of a weight of `wide` from those of `gemm`."""
    held, wide_scales = gemm.scales_on("b"), wide.scales_on("b")
    assert held and wide_scales
    pitch, groups = wide_scales.layout.row_stride, wide_scales.layout.rows
    numbers = gemm.n, gemm.k, gemm.b.column_stride, held.layout.column_stride, held.layout.row_stride, pitch
    launch = Launch("widen", -(-gemm.n * gemm.k // (VECTOR_BYTES * _DEQUANTIZE_THREADS)), _DEQUANTIZE_THREADS)
    kernel = _bind(widen_source(gemm), launch, 4, (c_uint64 * len(numbers))(*numbers), device, dependent)
    new_codes = allocator((gemm.n * gemm.k,), (1,), torch.uint8, device.torch_device)
    new_scales = allocator((groups * pitch,), (1,), torch.float32, device.torch_device)

    def run(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        copies = new_codes(), new_scales()
        kernel((codes, scales, *copies))
        return copies

    return run


def _bind_quantize(node: Quantize, device: "Device", dependent: bool) -> SmallRunner:
    launch, numbers, regions = quantizing.rows_launch(node)
    first, *second = (_bind(source, launch, 4, numbers, device, dependent) for source in sources_of(node))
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


def _turns(layout: Layout) -> bool:
    """If so, neighbouring threads take neighbouring lines, so that they still read neighbouring elements."""
    _, along, pitch = layout.line
    return pitch == 1 and along > 1


def pad_source(layout: Layout) -> Source:
    numbers = {"BYTES": layout.dtype.itemsize, "AXES": 2 + len(layout.batch_strides), "ALONG": int(_turns(layout))}
    name = kernel_name("pad", f"b{8 * layout.dtype.itemsize}")
    return small_source("load/pad.cu", name, {}, THREADS=_PAD_THREADS, **numbers)


def bind_pad(layout: Layout, batch: tuple[int, ...], device: "Device", dependent: bool) -> Callable[[Tensor], Tensor]:
    """Returns a function that copies a tensor into a new one of `layout.padded(batch)`."""
    given, copy, size = layout.by_lines, layout.padded(batch).by_lines, layout.dtype.itemsize
    width = VECTOR_BYTES // size
    vectors = (-(-given.columns // width), width * given.column_stride, width)
    lines = (given.rows, given.row_stride, copy.row_stride)
    axes = [lines, vectors] if _turns(layout) else [vectors, lines]
    axes += [
        (count if stride else 1, stride, copied)
        for count, stride, copied in zip(batch, given.batch_strides, copy.batch_strides, strict=True)
    ]
    numbers = [given.columns, given.column_stride * size]
    numbers += [number for count, stride, copied in axes for number in (count, stride * size, copied * size)]
    launch = Launch("pad", -(-math.prod(axis[0] for axis in axes) // _PAD_THREADS), _PAD_THREADS)
    kernel = _bind(pad_source(layout), launch, 2, (c_uint64 * len(numbers))(*numbers), device, dependent)
    new_copy = allocator((layout.padded_bytes(batch),), (1,), torch.uint8, device.torch_device)

    def run(tensor: Tensor) -> Tensor:
        padded = new_copy()
        kernel((tensor, padded))
        return padded

    return run
