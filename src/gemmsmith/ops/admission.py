"""The door of a call: checks each argument's own type, and applies defaults and autocast."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith.frontend.quantized import is_plain
from gemmsmith.ops.checks import (
    Options,
    Terms,
    check_activation,
    check_operands,
    check_out_dtype,
    check_tensor,
    checked_number,
    schedule_text,
)
from gemmsmith.runtime.settings import settings

Admitted = tuple[Terms, Tensor | None, Options]  # With `out` in the middle.


def admit(
    is_linear: bool,
    a: Any,
    b: Any,
    bias: Any,
    activation: Any,
    alpha: Any,
    beta: Any,
    c: Any,
    out: Any,
    out_dtype: Any,
    schedule: Any,
    *,
    offsets: Any = None,
) -> Admitted:
    """Every call pays for this, so the common cases are tested inline."""
    if not (is_plain(a) and is_plain(b)):
        check_operands(("x", "weight") if is_linear else ("a", "b"), (a, b))
    if bias is not None:
        check_tensor("bias", bias)
    if c is not None:
        check_tensor("c", c)
    if offsets is not None:
        check_tensor("offsets", offsets)
    if out is not None:
        check_tensor("out", out)
    if activation is not None:
        check_activation(activation)
    if out_dtype is not None:
        check_out_dtype(out_dtype)
    alpha = 1 if type(alpha) is float and alpha == 1 else _scale("alpha", alpha, a)
    if beta is None:
        beta = 1
    else:
        beta = _scale("beta", beta, a)
        if c is None and beta != 0:
            raise ValueError(f"beta={beta} scales c, which was not given")
    if out is None and torch._C._is_any_autocast_enabled():  # As in PyTorch, a call with `out` is not autocast.
        a, b, bias, c = autocast(a, b, bias, c)
    text = "" if schedule is None else schedule_text(schedule)
    options = Options(is_linear, activation, out_dtype, text, settings.batch_invariant)
    return Terms(a, b, bias, c, offsets, alpha, beta), out, options


def _scale(name: str, value: Any, operand: Tensor) -> float:
    number = checked_number(name, value)
    if not is_plain(operand) or operand.is_floating_point() or operand.is_complex():
        return number
    if number % 1:
        raise TypeError(f"{name}={number} must be an integer with {operand.dtype} operands")
    return int(number)


def autocast(a: Tensor, b: Tensor, bias: Any, c: Any) -> tuple[Tensor, Tensor, Any, Any]:
    device = a.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return a, b, bias, c
    dtype = torch.get_autocast_dtype(device) if is_plain(a) or is_plain(b) else torch.bfloat16

    def cast(tensor: Any, eligible: tuple[torch.dtype, ...]) -> Any:
        return tensor.to(dtype) if is_plain(tensor) and tensor.dtype in eligible else tensor

    # The epilogue reads fp32 as it is, which saves a kernel and a rounding.
    halves = (torch.bfloat16, torch.float16)
    return cast(a, (*halves, torch.float32)), cast(b, (*halves, torch.float32)), cast(bias, halves), cast(c, halves)
