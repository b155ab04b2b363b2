"""Launches kernel/load/pad.cu."""

import math
from collections.abc import Callable
from ctypes import c_uint64

import torch
from torch import Tensor

from gemmsmith.backends.hopper.driver import Device
from gemmsmith.backends.hopper.small import bind_small
from gemmsmith.backends.hopper.source import Source, small_source
from gemmsmith.backends.memory import allocator
from gemmsmith.ir.gemm import VECTOR_BYTES, Layout
from gemmsmith.planning.plan import Launch

_THREADS = 256


def _turns(layout: Layout) -> bool:
    """Then neighbouring threads take neighbouring lines, so that they still read neighbouring elements."""
    return layout.by_lines.row_stride == 1 and layout.by_lines.column_stride > 1


def source_of(layout: Layout) -> Source:
    numbers = {"BYTES": layout.dtype.itemsize, "AXES": 2 + len(layout.batch_strides), "ALONG": int(_turns(layout))}
    return small_source("load/pad.cu", {}, THREADS=_THREADS, **numbers)


def bind(layout: Layout, batch: tuple[int, ...], device: Device, dependent: bool) -> Callable[[Tensor], Tensor]:
    """The copy's layout is `layout.padded(batch)`."""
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
    kernel = bind_small(source_of(layout), launch, 2, tuple(numbers), device, dependent, c_uint64)
    new_copy = allocator((layout.padded_bytes(batch),), (1,), torch.uint8, device.torch_device)

    def run(tensor: Tensor) -> Tensor:
        padded = new_copy()
        kernel((tensor, padded))
        return padded

    return run
