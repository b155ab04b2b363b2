"""Checks one rank's arguments, before anything travels."""

import numbers
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.distributed.agreement import device_types
from gemmsmith.distributed.epilogue import Epilogue
from gemmsmith.frontend.products import FLOATS
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.recording import check_schedule


def checked_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError("there is no group yet; call torch.distributed.init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group does not include this rank")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed.ProcessGroup or None, not {type(group).__name__}")
    return group


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")


def check_tensor(name: str, value: Any, group: dist.ProcessGroup | None, *, quantized: bool = True) -> None:
    if not isinstance(value, Tensor) or (isinstance(value, QuantizedTensor) and not quantized):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or hasattr(value, "to_local"):
        raise TypeError(f"{name} must be a dense tensor of this rank's own; of a DTensor, pass .to_local()")
    if group is not None and value.device.type not in device_types(group):
        raise ValueError(f"{name} is on {value.device}, which the group's {dist.get_backend(group)} cannot send from")
    if value.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")


def check_float(name: str, value: Any) -> None:
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} is {value.dtype} and must be a float of 16 bits or more")


def check_divides(name: str, tensor: Any, size: int) -> None:
    if tensor.shape[0] % size:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and the {size} ranks must divide its first size")


def autocast(value: Any, eligible: tuple[torch.dtype, ...] = FLOATS[:3]) -> Any:
    """Casts a plain tensor as autocast would, before the transfer, so that 16 bits travel."""
    if is_plain(value) and value.dtype in eligible and torch.is_autocast_enabled(value.device.type):
        return value.to(torch.get_autocast_dtype(value.device.type))
    return value


def operand_dtype(a: Any, b: Any) -> torch.dtype:
    """Returns the dtype of the first operand that is not quantised, or bf16."""
    dtype: torch.dtype = a.dtype if is_plain(a) else b.dtype if is_plain(b) else torch.bfloat16
    return dtype


def admit(
    names: tuple[str, str], a: Any, b: Any, group: dist.ProcessGroup | None,
    bias: Any, activation: Any, alpha: Any, out_dtype: Any, schedule: Any,
) -> tuple[Any, Any, Epilogue]:  # fmt: skip
    """Checks what `matmul` cannot, or would report under another name. Returns the operands and the epilogue.

    torch.compile cannot ask a group for its devices, and gives None.
    """
    for name, operand in zip(names, (a, b), strict=True):
        check_tensor(name, operand, group)
        check_float(name, operand)
    shapes = f"{names[0]} has shape {tuple(a.shape)} and {names[1]} has shape {tuple(b.shape)}"
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"{shapes}; they must be [M, ..., K] and [K, N]")
    if a.device != b.device:
        raise ValueError(f"{names[1]} is on {b.device} and {names[0]} on {a.device}; both must be on one device")
    a, b = autocast(a), autocast(b)
    dtype = operand_dtype(a, b)
    if is_plain(b) and b.dtype != dtype:
        raise TypeError(f"{names[0]} is {dtype} and {names[1]} is {b.dtype}; both must have one dtype")
    if bias is not None:
        check_tensor("bias", bias, group, quantized=False)
        if bias.shape != b.shape[1:]:
            raise ValueError(f"bias has shape {tuple(bias.shape)} and must be [N], here {tuple(b.shape[1:])}")
        if is_plain(a) or is_plain(b):
            bias = autocast(bias, FLOATS[:2])
    if not isinstance(alpha, numbers.Real):
        raise TypeError(f"alpha must be a real number, not {type(alpha).__name__}")
    check_out_dtype(out_dtype)
    if isinstance(out_dtype, str) and a.ndim != 2:
        raise ValueError(f"out_dtype={out_dtype!r} needs {names[0]} to be a matrix, and it has shape {tuple(a.shape)}")
    check_schedule(schedule)
    return a, b, Epilogue(dtype, dtype if out_dtype is None else out_dtype, bias, activation, float(alpha), schedule)


def check_out_dtype(out_dtype: Any) -> None:
    if not (out_dtype is None or isinstance(out_dtype, str) or out_dtype in FLOATS):
        raise TypeError(f"out_dtype must be a float of 16 bits or more, or the name of a format, not {out_dtype!r}")
