"""Copies an operand into a form that the main loop can take: with padded lines, or with widened codes."""

import math
from collections.abc import Callable
from ctypes import c_uint64
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gemmsmith.backends.hopper.small.binding import bind_source
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.memory import allocator
from gemmsmith.backends.naming import kernel_name
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import VECTOR_BYTES, Layout
from gemmsmith.planning.plan import Launch

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

_THREADS = 256


def _turns(layout: Layout) -> bool:
    """Says whether lines lie closer than their elements. Neighbouring threads then take neighbouring lines."""
    _, along, pitch = layout.line
    return pitch == 1 and along > 1


def pad_source(layout: Layout) -> Source:
    numbers = {"BYTES": layout.dtype.itemsize, "AXES": 2 + len(layout.batch_strides), "ALONG": int(_turns(layout))}
    name = kernel_name("pad", f"b{8 * layout.dtype.itemsize}")
    return small_source("load/pad.cu", name, {}, THREADS=_THREADS, **numbers)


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
    launch = Launch("pad", -(-math.prod(axis[0] for axis in axes) // _THREADS), _THREADS)
    kernel = bind_source(pad_source(layout), launch, 2, (c_uint64 * len(numbers))(*numbers), device, dependent)
    new_copy = allocator((layout.padded_bytes(batch),), (1,), torch.uint8, device.torch_device)

    def run(tensor: Tensor) -> Tensor:
        padded = new_copy()
        kernel((tensor, padded))
        return padded

    return run


def widen_source(gemm: Gemm) -> Source:
    scales = gemm.scales_on("b")
    assert scales
    name = kernel_name("widen", "int4")
    return small_source("formats/widen.cu", name, {"SCALE": scales.layout.dtype}, THREADS=_THREADS)


def bind_widen(
    gemm: Gemm, wide: Gemm, device: "Device", dependent: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Returns a function that makes the codes and scales of a weight of `wide` from those of `gemm`."""
    held, wide_scales = gemm.scales_on("b"), wide.scales_on("b")
    assert held and wide_scales
    pitch, groups = wide_scales.layout.row_stride, wide_scales.layout.rows
    numbers = gemm.n, gemm.k, gemm.b.column_stride, held.layout.column_stride, held.layout.row_stride, pitch
    launch = Launch("widen", -(-gemm.n * gemm.k // (VECTOR_BYTES * _THREADS)), _THREADS)
    kernel = bind_source(widen_source(gemm), launch, 4, (c_uint64 * len(numbers))(*numbers), device, dependent)
    new_codes = allocator((gemm.n * gemm.k,), (1,), torch.uint8, device.torch_device)
    new_scales = allocator((groups * pitch,), (1,), torch.float32, device.torch_device)

    def run(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        copies = new_codes(), new_scales()
        kernel((codes, scales, *copies))
        return copies

    return run
