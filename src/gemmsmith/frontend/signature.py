"""What a call's executable depends on, and whether the call may go straight to one. Every call pays for this."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch.nn import Parameter

from gemmsmith.internals import (
    dispatch_mode_count,
    fp32_precision,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_transforming,
    is_zero_tensor,
)
from gemmsmith.runtime.settings import Settings, settings, this_call


def is_direct() -> bool:
    """Whether nothing of PyTorch's is waiting to see the call: no dispatch mode, transform or tracer."""
    return not (dispatch_mode_count() or is_transforming() or is_jit_tracing())


def expects_gradients() -> bool:
    """Whether to choose a program that suits training. `torch.jit.trace` needs the same one under `no_grad`."""
    return is_grad_enabled() and not torch.jit.is_tracing()  # type: ignore[attr-defined]


def signature_of(tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """Returns None unless each tensor's memory holds just its values. This is the one place that checks that.

    It is also the one place that reads the settings, so a key and the plans under it always agree.
    """
    reserved, precision = this_call.reserved_sms or settings.reserved_sms, fp32_precision("cuda", "matmul")
    key = [settings.batch_invariant, reserved, settings.epoch, precision, is_grad_enabled()]
    try:
        for tensor in tensors:
            if (type(tensor) is not Tensor and type(tensor) is not Parameter) or tensor.is_neg():
                return None
            if not (address := tensor.data_ptr()) and is_zero_tensor(tensor):
                return None
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15, tensor.requires_grad  # type: ignore[arg-type]
    except RuntimeError:  # It is sparse, nested or batched, and has no address or no strides.
        return None
    return tuple(key)


def settings_in(signature: tuple[Any, ...]) -> Settings:
    return Settings(*signature[:4])


def ambient_state() -> tuple[Any, ...]:
    """Returns the settings of PyTorch's that can change what a function does, but for the gradient mode."""
    autocast = is_any_autocast_enabled() and (_autocast_dtype("cuda"), _autocast_dtype("cpu"))
    return autocast, get_default_dtype(), is_inference_mode_enabled()


def _autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
