"""Allocates a tensor of one shape again and again, from PyTorch's allocator, in as little host time as it allows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemmsmith.formats import packing
from gemmsmith.formats.table import Format
from gemmsmith.internals import current_gpu, empty_on_current_gpu


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, is_current: bool = False
) -> Callable[[], Tensor]:
    """With `is_current`, the caller sees to it that the device is the current one."""
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda" or empty_on_current_gpu is None:
        return anywhere
    here, index = partial(empty_on_current_gpu, shape, strides, dtype), device.index
    return here if is_current else lambda: here() if current_gpu() == index else anywhere()


def scales_allocator(shape: tuple[int, ...], format: Format, device: torch.device) -> Callable[[], Tensor]:
    if format.has_byte_scales and shape[-1] % packing.SCALE_WORD:
        return partial(packing.empty_scales, shape, format, device)
    return allocator(shape, packing.scale_strides(shape, format), format.scale_dtype, device)
