"""Checks arguments under the caller's names, which are not `matmul`'s: `B` is its `a`."""

import numbers
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine.enums import as_dtype
from gemmsmith.frontend.quantized import is_plain

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def validate_gemm_scale(scale: float | None, required: bool) -> float:
    """Returns the scale, or 1.0 for None. If it is not `required`, returns 0.0, and refuses any but 0 or None."""
    return checked_scale("scale", scale, required, "it is not required")


def checked_scale(name: str, scale: Any, required: bool = True, reason: str = "") -> float:
    if scale is None:
        return 1.0 if required else 0.0
    if not isinstance(scale, (float, numbers.Real)):
        raise TypeError(f"{name} must be a real number or None, not {type(scale).__name__}")
    if not required and scale != 0:
        raise ValueError(f"{name} must be zero or None when {reason}, not {scale}")
    return float(scale)


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not (flag is None or (isinstance(flag, int) and flag in (0, 1))):
            raise TypeError(f"{name} must be True or False, not {type(flag).__name__}")


def either(name: str, value: Any, alias: str, other: Any) -> Any:
    """Returns the value of an argument that has two names, whichever was used."""
    if value is not None and other is not None and value is not other:
        raise TypeError(f"{name} and {alias} are the same argument; give one")
    return other if value is None else value


def checked_dtype(name: str, given: Any) -> torch.dtype | None:
    """Returns PyTorch's dtype for a result, given that or TransformerEngine's."""
    dtype: torch.dtype | None = as_dtype(given)
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(
            f"{name} is {given!r} and must be torch.bfloat16, float16 or float32; "
            "for a quantised result, give a Quantizer or name a format in quantization_params"
        )
    return dtype


def check_list(name: str, given: Any, count: int | None = None) -> None:
    if not isinstance(given, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(given).__name__}")
    if count is not None and len(given) != count:
        raise ValueError(f"{name} has length {len(given)} and must have {count}")


def check_workspace(name: str, workspace: Any) -> None:
    """Checks the type of a workspace. It is never used, but anything else in its place is a misplaced argument."""
    for part in workspace if isinstance(workspace, list | tuple) else [workspace]:
        if not (part is None or is_plain(part)):
            raise TypeError(f"{name} must be None or come from get_cublas_workspace, not {type(part).__name__}")


def has_own_dequantize(value: Any) -> bool:
    """Returns whether `value` has a `dequantize` other than the one that every tensor inherits."""
    if isinstance(value, Tensor):
        return type(value).dequantize is not Tensor.dequantize
    return callable(getattr(value, "dequantize", None))


def check_plain(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or has_own_dequantize(tensor):
        raise TypeError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} is {tensor.dtype} and must be torch.bfloat16, float16 or float32")


def check_tensor(name: str, tensor: Any, shape: Sequence[int], device: torch.device) -> None:
    check_plain(name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)} and must have {tuple(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} and the operands on {device}; all must be on one device")


def checked_matrix(name: str, tensor: Any, shape: Sequence[int], device: torch.device, *, written: bool) -> Tensor:
    """Returns the tensor with its leading dimensions flattened. If it is `written`, that must be a view."""
    check_tensor(name, tensor, shape, device)
    matrix: Tensor = tensor if tensor.ndim == 2 else tensor.reshape(tensor.shape[:-1].numel(), shape[-1])
    if not written or not matrix.numel():
        return matrix
    steps = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(steps)):
        raise ValueError(f"{name} has strides {tensor.stride()}, which do not flatten to a matrix; make it contiguous")
    if any(stride == 0 and size > 1 for stride, size in zip(matrix.stride(), matrix.shape, strict=True)):
        raise ValueError(f"{name} overlaps itself, with strides {tensor.stride()}; give it memory of its own")
    return matrix


def check_gelu_input(gelu_input: Any, gelu: bool, grad: bool) -> None:
    if gelu_input is not None and not gelu:
        raise ValueError("gelu_input is GELU's pre-activation, and needs gelu=True")
    if gelu_input is None and gelu and grad:
        raise ValueError("gelu with grad needs gelu_input, the pre-activation that the forward call returned")
