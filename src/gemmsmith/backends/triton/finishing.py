"""Binds `Reduce` and `Rotary` to the kernels of kernel/finishing.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmsmith.backends.naming import kernel_name
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.backends.triton.compiler import Kernel
from gemmsmith.backends.triton.device import open_device
from gemmsmith.backends.triton.kernel import finishing
from gemmsmith.ir.kernels import Reduce, Rotary, Rotation
from gemmsmith.ir.layout import dtype_name
from gemmsmith.planning.gpus import Gpu

_HEAD_ELEMENTS = 1024  # That one program takes.


@dataclass(frozen=True, slots=True)
class Reducing:
    operation: str
    dtype: str  # Of the result.
    by_rows: bool  # Whether a result's terms are contiguous.
    tile: tuple[int, int]  # Results, and terms of each.


@dataclass(frozen=True, slots=True)
class Heads:
    dtype: str
    size: int
    tile: tuple[int, int]  # Heads, and a power of two that holds one.
    has_positions: bool
    normalizes: bool
    gain_dtype: str | None
    width: int  # Zero with no rotation. This and the rest are as in `Rotation`.
    interleaved: bool
    signs: tuple[int, int]
    half_tables: bool
    table_dtype: str


def kernel_of(node: Reduce | Rotary) -> Kernel:
    return _reduce_kernel(node) if isinstance(node, Reduce) else _rotary_kernel(node)


def _reduce_kernel(node: Reduce) -> Kernel:
    by_rows = node.shape[2] == 1
    form = Reducing(node.operation, dtype_name(node.dtype), by_rows, (4, 512) if by_rows else (32, 128))
    name = kernel_name(node.operation, "rows" if by_rows else "columns", node.dtype)
    return Kernel(finishing.reduce, (("i64",) * 2, ("i64",) * 4), (form, name), 4 if by_rows else 8)


def _rotary_kernel(node: Rotary) -> Kernel:
    size, norm, rotation = node.form
    columns = 1 << (size - 1).bit_length()
    width, interleaved, signs, half_tables, table_dtype = rotation or Rotation(0, False, (1, 1), False, node.dtype)
    form = Heads(
        dtype_name(node.dtype), size, (_HEAD_ELEMENTS // columns, columns), node.length is not None,
        norm is not None, dtype_name(norm.gain_dtype) if norm and norm.gain_dtype else None,
        width, interleaved, signs, half_tables, dtype_name(table_dtype),
    )  # fmt: skip
    types = ("i64",) * 6, (("i64",) * 4, (("i64",) * 3,) * 3), "fp32"
    return Kernel(
        finishing.rotary, types, (form, kernel_name("rotary", node.dtype, size)), 4, asserts=form.has_positions
    )


def bind(node: Reduce | Rotary, torch_device: torch.device, gpu: Gpu) -> SmallRunner:
    kernel, device = kernel_of(node), open_device(torch_device)
    each = kernel.constants[0].tile[0]
    if isinstance(node, Reduce):
        outer, _, inner = node.shape
        blocks = -(-outer // each) if inner == 1 else outer * -(-inner // each)
        sizes: tuple[object, ...] = *node.shape, node.divisor
    else:
        total = math.prod(node.shape)
        blocks, sizes = -(-total // each), ((total, *node.shape[1:], node.length or 0), node.strides)
    launch = device.kernel(kernel, blocks, gpu)

    def run(tensors: Sequence[Tensor], scalars: Sequence[float] = ()) -> None:
        with device.lock:
            launch((tuple(map(Tensor.data_ptr, tensors)), sizes, *map(float, scalars)), device.current_stream())

    return run
