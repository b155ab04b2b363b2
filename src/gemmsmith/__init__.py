"""Matrix products for PyTorch, on GPU kernels compiled at run time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemmsmith.api import operators as _operators  # noqa: F401  # Importing it registers them.
from gemmsmith.api.dense import linear, matmul
from gemmsmith.api.explain import explain
from gemmsmith.api.fuse import fuse
from gemmsmith.api.grouped import grouped_matmul
from gemmsmith.api.moe import moe
from gemmsmith.api.quantize import quantize
from gemmsmith.api.tune import tune
from gemmsmith.api.warm import warm
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.planning.schedule import Schedule, ScheduleError
from gemmsmith.runtime.settings import batch_invariant, reserve_sms

if TYPE_CHECKING:
    from gemmsmith import distributed as distributed
    from gemmsmith import nn as nn

__all__ = [
    "QuantizedTensor",
    "Schedule",
    "ScheduleError",
    "batch_invariant",
    "explain",
    "fuse",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "quantize",
    "reserve_sms",
    "tune",
    "warm",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """These load at their first use."""
    if name in ("nn", "distributed"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
