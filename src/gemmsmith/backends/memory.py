"""Allocates a tensor of one shape again and again, from PyTorch's allocator, in as little host time as it allows."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemmsmith.formats import codec
from gemmsmith.formats.table import Format
from gemmsmith.internals import current_gpu, empty_on_current_gpu
from gemmsmith.ir.kernels import Quantize, SmallKernel


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda" or empty_on_current_gpu is None:
        return anywhere
    here, index = partial(empty_on_current_gpu, shape, strides, dtype), device.index
    return lambda: here() if current_gpu() == index else anywhere()


def scales_allocator(shape: tuple[int, ...], format: Format, device: torch.device) -> Callable[[], Tensor]:
    if format.is_mx and shape[-1] % codec.SCALE_WORD:
        return partial(codec.empty_scales, shape, format, device)
    return allocator(shape, codec.scale_strides(shape, format), format.scale_dtype, device)


def output_allocators(node: SmallKernel, device: torch.device) -> list[Callable[[], Tensor]]:
    outputs = node.outputs
    allocators = [allocator(output.shape, output.strides, output.dtype, device) for output in outputs]
    if isinstance(node, Quantize):
        allocators[1] = scales_allocator(outputs[1].shape, node.format, device)
    return allocators
