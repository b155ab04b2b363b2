"""The sizes and strides that a graph's fake tensors have in the call that is being compiled.

Reading them adds no guard, so the graph may later run at other sizes.
"""

from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.ir.layout import meta_tensor

_UNKNOWN_SIZE = 1024  # Stands for one that depends on data.


def hint(size: Any) -> int:
    return internals.size_hint(size, _UNKNOWN_SIZE)


def stand_in(tensor: Tensor) -> Tensor:
    """Returns a meta tensor that lies as this fake one does in the call that is being compiled."""
    shape = [hint(size) for size in tensor.shape]
    strides = [internals.size_hint(stride, -1) for stride in tensor.stride()]
    if -1 in strides:
        return torch.empty(shape, dtype=tensor.dtype, device="meta")
    return meta_tensor(shape, strides, tensor.dtype, hint(tensor.storage_offset()))


def memory_order(tensor: Tensor) -> list[int]:
    """Lists the dimensions from the outermost in memory. One of size 1 stays where it is."""
    laid_out = stand_in(tensor)
    moving = [index for index, size in enumerate(laid_out.shape) if size != 1]
    by_stride = iter(sorted(moving, key=lambda index: -laid_out.stride()[index]))
    return [next(by_stride) if index in moving else index for index in range(tensor.ndim)]


def is_row_major(tensor: Tensor) -> bool:
    return memory_order(tensor) == list(range(tensor.ndim))
