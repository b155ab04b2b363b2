"""Binds the small kernels that finish a product's results: `Reduce` and `Rotary`."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gemmsmith.backends.hopper.arguments import Address, HeadArguments
from gemmsmith.backends.hopper.planning.geometry import WARP
from gemmsmith.backends.hopper.source import Source, head_form, small_source
from gemmsmith.backends.naming import kernel_name
from gemmsmith.backends.protocol import SmallRunner
from gemmsmith.ir.kernels import HEAD_MULTIPLE, HeadForm, Reduce, Rotary
from gemmsmith.planning.plan import Launch

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.driver import Device

_ROW_THREADS, _COLUMN_THREADS, _ROTARY_THREADS = 128, 1024, 128


class _RotaryArguments(ctypes.Structure):
    """Mirrors `Arguments` in finish/rotary.cu."""

    _fields_ = (
        ("values", Address),
        ("target", Address),
        ("heads", HeadArguments),
        ("total", ctypes.c_uint32),
        ("per_token", ctypes.c_uint32),
        ("epsilon", ctypes.c_float),
    )


def source_of(node: Reduce | Rotary) -> Source:
    if isinstance(node, Rotary):
        return _rotary_source(node.dtype, node.form)
    return _reduce_source(node.operation, node.dtype, node.shape[2] == 1)


@lru_cache(maxsize=64)
def _reduce_source(operation: str, dtype: torch.dtype, by_rows: bool) -> Source:
    name = kernel_name(operation, "rows" if by_rows else "columns", dtype)
    threads, line = _ROW_THREADS if by_rows else _COLUMN_THREADS, f"constexpr Partial OPERATION = Partial::{operation};"
    return small_source("finish/reduce.cu", name, {"TYPE": dtype}, line, THREADS=threads, BY_ROWS=int(by_rows))


@lru_cache(maxsize=64)
def _rotary_source(dtype: torch.dtype, form: HeadForm) -> Source:
    name = kernel_name("rotary", dtype, form.size)
    return small_source("finish/rotary.cu", name, {"TYPE": dtype}, head_form(form), THREADS=_ROTARY_THREADS)


def reduce_launch(node: Reduce) -> Launch:
    outer, _, inner = node.shape
    if inner == 1:
        return Launch("reduce", -(-outer * WARP // _ROW_THREADS), _ROW_THREADS)
    return Launch("reduce", outer * -(-inner // WARP), _COLUMN_THREADS, 1, 4 * _COLUMN_THREADS)


def bind_rotary(node: Rotary, device: "Device", dependent: bool) -> SmallRunner:
    arguments = _RotaryArguments(total=math.prod(node.shape), per_token=node.shape[2])
    arguments.heads.describe(node)
    team = 1 << (node.form.size // HEAD_MULTIPLE - 1).bit_length()
    launch = Launch("rotary", -(-arguments.total * team // _ROTARY_THREADS), _ROTARY_THREADS)
    kernel = device.kernel(source_of(node), launch, ctypes.addressof(arguments), dependent)
    addresses = arguments.values, *arguments.heads.inputs, arguments.target

    def run(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        with device.lock:
            for address, tensor in zip(addresses, tensors, strict=True):
                address.data = tensor.data_ptr()
            (arguments.epsilon,) = scalars
            kernel(device.current_stream())

    return run
