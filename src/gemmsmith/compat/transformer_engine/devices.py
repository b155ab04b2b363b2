"""Devices and workspaces, for callers that ask for them. No product here uses a workspace that it is given."""

import functools
from typing import Any

import torch
from torch import Tensor

from gemmsmith.compat.transformer_engine import checks

_MIB = 2**20
_OVERLAP_STREAMS, _GROUPED_STREAMS = 3, 4
_HOLDERS = ("_rowwise_data", "_columnwise_data", "_data", "_transpose")  # Of TransformerEngine's storage classes.


def get_tensor_device(tensor: Any) -> int | None:
    """Returns the index of an operand's device, which is None on a CPU."""
    parts = tensor if isinstance(tensor, tuple) else (tensor, *(getattr(tensor, name, None) for name in _HOLDERS))
    for part in parts:
        if isinstance(device := getattr(part, "device", None), torch.device):
            return device.index
    raise TypeError(f"tensor must be an operand that has a device, not {type(tensor).__name__}")


def get_cublas_workspace_size_bytes() -> int:
    """Returns 32 MiB if the current GPU is Hopper or later, and otherwise 4 MiB."""
    return _size_bytes(_resolved(None))


def get_cublas_workspace(
    device: torch.device | str | int | None = None, ub: bool = False, grouped_gemm: bool = False
) -> Any:
    """Returns the same uint8 tensor on each call for a device: by default the current GPU, or else the CPU.

    With `ub` it is three times as large, and with `grouped_gemm` it is a list of four.
    """
    checks.check_flags(ub=ub, grouped_gemm=grouped_gemm)
    if ub and grouped_gemm:
        raise ValueError("ub and grouped_gemm cannot both be set: a grouped product does not overlap with a transfer")
    return _workspace(_resolved(device), bool(ub), bool(grouped_gemm))


def _resolved(device: Any) -> torch.device:
    """Returns the device with its index, so that it has one workspace however it is spelled."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device, its name or a GPU's index, not {type(device).__name__}")
    try:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device: {error}") from None
    if named.type != "cuda":
        return torch.device(named.type)
    if (named.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r} is not among this machine's {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if named.index is None else named


def _size_bytes(device: torch.device) -> int:
    return (32 if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9 else 4) * _MIB


@functools.cache
def _workspace(device: torch.device, ub: bool, grouped_gemm: bool) -> Tensor | list[Tensor]:
    if grouped_gemm:  # Nothing is written to them, so they can share their memory.
        return [_workspace(device, False, False)] * _GROUPED_STREAMS  # type: ignore[list-item]
    return torch.empty(_size_bytes(device) * (_OVERLAP_STREAMS if ub else 1), dtype=torch.uint8, device=device)
