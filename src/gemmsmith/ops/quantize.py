"""`quantize`, and how a quantised operand enters a traced function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.backends import quantizing
from gemmsmith.formats import codec
from gemmsmith.formats.table import FORMATS, format_named
from gemmsmith.frontend.quantized import Form, QuantizedTensor, check_shape, is_plain
from gemmsmith.ops.calls import remember, signature
from gemmsmith.ops.checks import FLOATS, check_dense, check_tensor
from gemmsmith.ops.routes import route_of
from gemmsmith.runtime.settings import settings

_calls: dict[Any, Callable[[Tensor], tuple[Tensor, Tensor]]] = {}


def quantize(tensor: Tensor, format: str, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """Rounds `tensor`, of two dimensions or more, to nearest even in blocks along its last dimension.

    `format` is "fp8", "fp8_row", "fp8_group" or "fp8_block", for a scale per matrix, row, 1x128 or 128x128;
    or "mxfp8" or "mxfp4". `dtype` may be `torch.float8_e5m2` in place of E4M3. No gradient passes.

    >>> weight = quantize(torch.ones(4, 64), "mxfp4")
    >>> weight.codes.shape, weight.scales.shape
    (torch.Size([4, 32]), torch.Size([4, 2]))
    """
    check_tensor("tensor", tensor)
    check_dense("tensor", tensor)
    own = format_named(format)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"tensor is {tensor.dtype} and must be a float of 16 bits or more")
    check_shape("tensor", tensor.shape, own)
    if dtype is not None and dtype not in own.code_dtypes:
        raise TypeError(f"dtype is {dtype!r}, and for {format!r} must be {' or '.join(map(str, own.code_dtypes))}")
    run = held_parts if route_of((tensor,))[0] == "launch" else torch.ops.gemmsmith.quantize.default
    codes, scales = run(tensor.detach() if tensor.requires_grad else tensor, format, dtype or own.code_dtypes[0])
    return QuantizedTensor(codes, scales, Form(format, False, tensor.dtype))


def held_parts(tensor: Tensor, format: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Below autograd."""
    tensor, dependent = tensor.contiguous(), not settings.reserved_sms
    key = signature(tensor), format, dtype, dependent
    run = _calls.get(key) or remember(_calls, key, quantizing.bind(tensor, FORMATS[format], dtype, dependent))
    return run(tensor)


def unfilled_parts(tensor: Tensor, format: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    own = FORMATS[format]
    codes = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] // own.codes_per_byte), dtype=dtype)
    return codes, codec.empty_scales(own.scales_shape(tensor.shape), own, tensor.device)


def is_quantized(operand: Any) -> bool:
    """Or a list that has such a group."""
    if isinstance(operand, list | tuple):
        return QuantizedTensor in map(type, operand)
    return isinstance(operand, QuantizedTensor)


def traced(operand: Any, other: Any) -> Any:
    """In a trace, a tensor that stands for a quantised operand, in the dtype of the other if that has one."""
    if isinstance(operand, list | tuple):
        return [traced(own, others) for own, others in zip(operand, other, strict=True)]
    if not isinstance(operand, QuantizedTensor):
        return operand
    dtype = other.dtype if is_plain(other) and other.dtype in FLOATS else torch.bfloat16
    tensor = torch.ops.gemmsmith.dequantized.default(operand._codes, operand._scales, operand.format, dtype)
    return tensor.mT if operand._form.transposed else tensor


def _fake_dequantized(codes: Tensor, scales: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], codes.shape[-1] * FORMATS[format].codes_per_byte), dtype=dtype)


torch.library.custom_op(
    "gemmsmith::quantize",
    held_parts,
    mutates_args=(),
    schema="(Tensor tensor, str format, ScalarType dtype) -> (Tensor, Tensor)",
).register_fake(unfilled_parts)

# These two are only ever traced. The second quantises an activation, and lets its gradient pass unchanged.
torch.library.define("gemmsmith::dequantized", "(Tensor codes, Tensor scales, str format, ScalarType dtype) -> Tensor")
torch.library.register_fake("gemmsmith::dequantized", _fake_dequantized)
torch.library.define("gemmsmith::requantized", "(Tensor tensor, str format) -> Tensor")
torch.library.register_fake("gemmsmith::requantized", lambda tensor, format: tensor.new_empty(tensor.shape))


def dtype_and_format(out_dtype: Any, out: Any) -> tuple[Any, str | None]:
    """A result that is to be quantised is first fp32."""
    if not isinstance(out_dtype, str):
        return out_dtype, None
    format_named(out_dtype, "out_dtype")
    if out is not None:
        raise ValueError(f"out cannot take a {out_dtype!r} result; leave it out, and use QuantizedTensor.copy_")
    return torch.float32, out_dtype
