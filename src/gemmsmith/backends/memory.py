"""Allocates a tensor of one shape again and again, from PyTorch's allocator, in as little host time as it allows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.formats.table import Format

# What torch.compile's own code allocates with. It skips the dispatcher, and knows only the current GPU.
_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda" or _on_current_gpu is None:
        return anywhere
    here, index, current_index = partial(_on_current_gpu, shape, strides, dtype), device.index, torch._C._cuda_getDevice
    return lambda: here() if current_index() == index else anywhere()


def scales_allocator(shape: tuple[int, ...], format: Format, device: torch.device) -> Callable[[], Tensor]:
    if format.is_mx and shape[-1] % codec.SCALE_WORD:
        return partial(codec.empty_scales, shape, format, device)
    return allocator(shape, codec.scale_strides(shape, format), format.scale_dtype, device)
