"""Quantises a contiguous tensor, on the back end that suits it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.formats import codec
from gemmsmith.formats.table import Format

Run = Callable[..., tuple[Tensor, Tensor]]  # Returns codes and scales.


def bind(tensor: Tensor, format: Format, dtype: torch.dtype, dependent: bool) -> Run:
    backend, gpu = backends.backend_for(tensor.device, None)
    if tensor.dtype == torch.float64 or tensor.numel() == 0 or backend == "reference":
        return partial(codec.quantized, format=format, dtype=dtype)
    if backend == "triton":
        from gemmsmith.backends.triton import small

        return small.bind_quantize(tensor, None, format, dtype, gpu)
    from gemmsmith.backends.hopper import driver, quantizing

    return quantizing.bind(tensor, None, format, dtype, driver.open_device(tensor.device), dependent)
