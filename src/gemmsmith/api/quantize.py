"""`quantize`, and the program of `QuantizedTensor.dequantize`."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.epilogues import int4_for, quantized
from gemmsmith.formats.table import INTEGER_GROUPS, WHOLE, format_named
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import FLOATS, check_tensors
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.program import Node
from gemmsmith.ir.sizes import equal


def quantize(
    tensor: Tensor,
    format: str,
    *,
    dtype: torch.dtype | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
) -> QuantizedTensor:
    """Rounds `tensor`, of two dimensions or more, to nearest even in blocks along its last dimension.

    `format` is "fp8", "fp8_row", "fp8_group" or "fp8_block", for a scale per matrix, row, 1x128 or 128x128; or "mxfp8",
    "mxfp4", "nvfp4", "int8" or "int4". `dtype` may be `torch.float8_e5m2` in place of E4M3. For "int4", `group_size` is
    32, 64, 128 (the default) or the last size, and `symmetric=False` adds zero points. No gradient passes.

    >>> weight = quantize(torch.ones(4, 64), "mxfp4")
    >>> weight.codes.shape, weight.scales.shape
    (torch.Size([4, 32]), torch.Size([4, 2]))
    """
    return call(_quantize, (tensor, format, dtype, group_size, symmetric))  # type: ignore[no-any-return]


def _quantize(recording: Recording, tensor: Any, format: Any, dtype: Any, group_size: Any, symmetric: Any) -> Node:
    check_tensors(recording, {"tensor": tensor}, {})
    if tensor.is_quantized:
        raise TypeError("tensor is quantised already, and would be rounded twice; call .dequantize() if that is meant")
    codes = format_named(format).code_dtypes
    if tensor.dtype not in FLOATS:
        raise TypeError(f"tensor is {tensor.dtype} and must be a float of 16 bits or more")
    if dtype is not None and dtype not in codes:
        raise TypeError(f"dtype is {dtype!r}, and for {format!r} must be {' or '.join(map(str, codes))}")
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    if format == "int4":
        format = int4_for(tensor.dtype, _group(recording, tensor, group_size), not symmetric)
    elif group_size is not None or not symmetric:
        raise ValueError(f"{'group_size' if symmetric else 'symmetric=False'} is for 'int4', and not for {format!r}")
    return quantized(recording, "tensor", tensor, format, dtype)


def _group(recording: Recording, tensor: Node, group_size: Any) -> int:
    if group_size is None:
        return INTEGER_GROUPS[0]
    if type(group_size := recording.ask(group_size)) is not int:
        raise TypeError(f"group_size must be an integer, not {group_size!r}")
    if group_size in INTEGER_GROUPS:
        return group_size
    message = f"group_size={group_size} must be 32, 64, 128 or the last size of tensor, which has shape {{}}"
    recording.require(tensor.ndim > 0 and equal(tensor.shape[-1], group_size), message, tensor.shape)
    return WHOLE


@QuantizedTensor.implements(QuantizedTensor.dequantize)
def dequantize(tensor: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Returns the contiguous values of a tensor that is not transposed, from one kernel."""
    return call(_dequantize, (tensor, dtype))  # type: ignore[no-any-return]


def _dequantize(recording: Recording, tensor: Node, dtype: torch.dtype) -> Node:
    return recording.apply("copy", recording.dequantize(tensor.arguments, tensor.attribute, dtype))
