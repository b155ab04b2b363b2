"""TransformerEngine's enums. It has two of `DType`, in Python and in its extension, so members are known by name."""

import enum
from typing import Any

import torch

from gemmsmith.distributed import CommOverlapType


class DType(enum.IntEnum):
    """The floating-point dtypes, named and numbered as in TransformerEngine."""

    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8


_DTYPES = {
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
}


def is_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) or type(value).__name__ == "DType"


def as_dtype(value: Any) -> Any:
    """Returns PyTorch's dtype for a member of a `DType`, and anything else as it is."""
    if value is None or isinstance(value, torch.dtype) or not is_dtype(value):
        return value
    return _DTYPES.get(value.name, value)


def as_overlap_type(value: Any) -> Any:
    """Returns our member for one of TransformerEngine's `CommOverlapType`, and anything else as it is."""
    if value is None or type(value).__name__ != "CommOverlapType":
        return value
    return CommOverlapType.__members__.get(value.name, value)
