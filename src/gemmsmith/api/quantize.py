"""`quantize`."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.epilogues import quantized
from gemmsmith.formats.table import format_named
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import FLOATS, check_tensors
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.program import Node


def quantize(tensor: Tensor, format: str, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """Rounds `tensor`, of two dimensions or more, to nearest even in blocks along its last dimension.

    `format` is "fp8", "fp8_row", "fp8_group" or "fp8_block", for a scale per matrix, row, 1x128 or 128x128;
    or "mxfp8" or "mxfp4". `dtype` may be `torch.float8_e5m2` in place of E4M3. No gradient passes.

    >>> weight = quantize(torch.ones(4, 64), "mxfp4")
    >>> weight.codes.shape, weight.scales.shape
    (torch.Size([4, 32]), torch.Size([4, 2]))
    """
    return call(_quantize, (tensor, format, dtype))  # type: ignore[no-any-return]


def _quantize(recording: Recording, tensor: Any, format: Any, dtype: Any) -> Node:
    check_tensors(recording, {"tensor": tensor}, {})
    if tensor.is_quantized:
        raise TypeError("tensor is quantised already, and would be rounded twice; call .dequantize() if that is meant")
    codes = format_named(format).code_dtypes
    if tensor.dtype not in FLOATS:
        raise TypeError(f"tensor is {tensor.dtype} and must be a float of 16 bits or more")
    if dtype is not None and dtype not in codes:
        raise TypeError(f"dtype is {dtype!r}, and for {format!r} must be {' or '.join(map(str, codes))}")
    return quantized(recording, "tensor", tensor, format, dtype)
