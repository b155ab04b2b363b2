"""Binds the nodes of `ir/kernels.py` to the kernels of kernel/small.py."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backends.naming import kernel_name
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.backends.triton import finishing
from gemmsmith.backends.triton.compiler import Kernel
from gemmsmith.backends.triton.device import Launch, open_device
from gemmsmith.backends.triton.kernel import small
from gemmsmith.backends.triton.planning.traits import type_name
from gemmsmith.formats.table import WHOLE, Format
from gemmsmith.ir.kernels import Combine, Dequantize, QuantizeColumns, Reduce, Rotary, Route, SmallKernel
from gemmsmith.ir.layout import VECTOR_BYTES, dtype_name
from gemmsmith.planning.gpus import Gpu

_WIDTH = 1024
_TILE = 128


@dataclass(frozen=True, slots=True)
class Quantizing:
    dtype: str
    code: str
    is_mx: bool
    block: tuple[int, int]
    tile: tuple[int, int]
    vector: int  # Elements at which every row starts.
    stage: str  # "blocks" or "rows"; for a scale per matrix, "measure" and then "encode", or else "fixed".
    combines: bool  # Whether a row is a token's sum of rows. Only for "blocks".


@dataclass(frozen=True, slots=True)
class Dequantizing:
    dtype: str
    code: str
    scale: str
    block: tuple[int, int]
    has_global_scale: bool
    tile: tuple[int, int] = (16, 256)


def dequantize_kernel(values: torch.dtype, format: Format, block: tuple[int, int], codes: torch.dtype) -> Kernel:
    code, scale = format.codes.element_type(codes), format.scales.element_type(format.scale_dtype)
    sides = min(block[0], WHOLE - 1), min(block[1], WHOLE - 1)
    form = Dequantizing(dtype_name(values), type_name(code), type_name(scale), sides, bool(format.further_parts))
    types = ("i64",) * 4, (("i32",) * 4, (("i64",) * 3,) * 3)
    return Kernel(small.dequantize, types, (form, kernel_name("dequantize", format.name, "to", values)), 8)


def route_kernel(ids: torch.dtype, weights: torch.dtype) -> Kernel:
    constants = dtype_name(ids), dtype_name(weights), _WIDTH, kernel_name("route", weights)
    return Kernel(small.route, (("i64",) * 6, ("i32",) * 5), constants, 8)


def combine_kernel(dtype: torch.dtype, vector: int) -> Kernel:
    constants = dtype_name(dtype), vector, _WIDTH, kernel_name("combine", dtype)
    return Kernel(small.combine, (("i64",) * 3, ("i32",) * 3), constants, 4)


def quantize_kernels(
    values: torch.dtype, format: Format, dtype: torch.dtype, vector: int, combines: bool = False, fixed: bool = False
) -> list[Kernel]:
    code = type_name(format.codes.element_type(dtype))
    whole = ("fixed",) if fixed else ("measure", "encode")
    stages = {(WHOLE, WHOLE): whole, (1, WHOLE): ("rows",)}.get(format.block, ("blocks",))
    tile = (4, _WIDTH) if WHOLE in format.block else (max(8 if combines else 32, format.block[0]), 128)
    types, kernels = (("i64",) * 4, (*["i32"] * 5, *["i64"] * 3)), []
    for stage in stages:
        form = Quantizing(dtype_name(values), code, format.is_mx, format.block, tile, vector, stage, combines)
        name = kernel_name(
            "combine" if combines else "quantize", values, "to", format.name, stage if stages[1:] else None
        )
        kernels.append(Kernel(small.quantize, types, (form, name), 8))
    return kernels


def columns_kernel(node: QuantizeColumns) -> Kernel:
    format, code = node.format, type_name(node.format.codes.element_type(node.code_dtype))
    vector = 1 if math.gcd(*node.shape[-2:], *node.strides, node.alignment) % VECTOR_BYTES else VECTOR_BYTES
    form = Quantizing(dtype_name(node.dtype), code, format.is_mx, format.block, (_TILE, _TILE), vector, "blocks", False)
    constants = form, node.has_rows, node.is_gathered, kernel_name("quantize_columns", node.dtype, "to", format.name)
    return Kernel(small.quantize_columns, (("i64",) * 6, (("i32",) * 4, ("i64",) * 2, ("i64",) * 6)), constants, 8)


def _bind(kernel: Kernel, blocks: int, numbers: tuple[Any, ...], torch_device: torch.device, gpu: Gpu) -> SmallRunner:
    device = open_device(torch_device)
    bound: list[Launch] = []

    def run(tensors: Sequence[Tensor]) -> None:
        if not bound:
            bound.append(device.kernel(kernel, blocks, gpu))
        with device.lock:
            bound[0]((tuple(map(Tensor.data_ptr, tensors)), numbers), device.current_stream())

    return run


def kernels_of(node: SmallKernel) -> list[Kernel]:
    """Lists the node's kernels in the order of their launches."""
    if isinstance(node, Reduce | Rotary):
        return [finishing.kernel_of(node)]
    if isinstance(node, Route):
        return [route_kernel(node.ids_dtype, node.dtype)]
    if isinstance(node, Dequantize):
        return [dequantize_kernel(node.dtype, node.format, node.block, node.code_dtype)]
    if isinstance(node, QuantizeColumns):
        return [columns_kernel(node)]
    columns, size = node.columns if isinstance(node, Combine) else node.shape[-1], node.dtype.itemsize
    vector = 1 if (columns * size | node.alignment) % VECTOR_BYTES else VECTOR_BYTES // size
    if isinstance(node, Combine):
        return [combine_kernel(node.dtype, vector)]
    return quantize_kernels(node.dtype, node.format, node.code_dtype, vector, node.top_k is not None, node.is_fixed)


def bind(node: SmallKernel, device: torch.device, gpu: Gpu) -> SmallRunner:
    if isinstance(node, Reduce | Rotary):
        return finishing.bind(node, device, gpu)
    kernels = kernels_of(node)
    if isinstance(node, Route):
        numbers = node.tokens * node.top_k, max(1, node.top_k), node.experts, node.multiple, node.rows
        return _bind(kernels[0], node.experts + 1, numbers, device, gpu)
    if isinstance(node, Combine):
        per_token = -(-node.columns // _WIDTH)
        return _bind(kernels[0], node.tokens * per_token, (node.top_k, node.columns, per_token), device, gpu)

    tile, matrices, (rows, columns) = kernels[0].constants[0].tile, math.prod(node.shape[:-2]), node.shape[-2:]
    if isinstance(node, Dequantize):
        counts = -(-rows // tile[0]), -(-columns // tile[1])
        layout = (rows, columns, *counts), (*node.strides[:2], node.strides[-1])
        run = _bind(kernels[0], matrices * math.prod(counts), layout, device, gpu)
        return lambda tensors: run((*tensors[:2], *tensors[-2:]))  # With no global scale, the third goes unread.
    if isinstance(node, QuantizeColumns):
        counts = -(-rows // tile[0]), -(-columns // tile[1])
        shape = (rows, columns, *counts), node.strides, node.scale_strides
        both_ways = _bind(kernels[0], matrices * math.prod(counts), shape, device, gpu)
        return lambda tensors: both_ways(node.with_stand_ins(tensors))
    counts = -(-rows // tile[0]), 1 if WHOLE in node.format.block else -(-columns // tile[1])
    sizes = rows, columns, *counts, node.top_k or 0, *(0, *node.outputs[1].strides)[-3:]
    runs = [_bind(kernel, matrices * math.prod(counts), sizes, device, gpu) for kernel in kernels]

    def quantize(tensors: Sequence[Tensor]) -> None:
        """The kernel takes values, codes and scales, and then the tokens' rows, a fixed scale or room for maxima."""
        last = torch.zeros(matrices, dtype=torch.int32, device=device) if len(runs) > 1 else tensors[1]
        for run in runs:
            run((tensors[0], *tensors[-2:], last))

    return quantize
