"""Matrix products for PyTorch, on GPU kernels compiled at run time."""

import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemmsmith.api import operators as _operators  # noqa: F401  # Importing it registers them.
from gemmsmith.api.compile import compile
from gemmsmith.api.dense import linear, matmul
from gemmsmith.api.explain import explain
from gemmsmith.api.fuse import fuse
from gemmsmith.api.grouped import grouped_matmul
from gemmsmith.api.loss import linear_cross_entropy
from gemmsmith.api.moe import moe
from gemmsmith.api.quantize import quantize
from gemmsmith.api.tune import tune
from gemmsmith.api.warm import warm
from gemmsmith.frontend.quantized import QuantizedTensor
from gemmsmith.planning.schedule import Schedule, ScheduleError
from gemmsmith.runtime import hooks as _hooks
from gemmsmith.runtime.settings import batch_invariant, reserve_sms

if TYPE_CHECKING:
    from gemmsmith import distributed as distributed
    from gemmsmith import nn as nn

__all__ = [
    "QuantizedTensor",
    "Schedule",
    "ScheduleError",
    "batch_invariant",
    "compile",
    "explain",
    "fuse",
    "grouped_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "quantize",
    "reserve_sms",
    "tune",
    "warm",
]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """These load at their first use."""
    if name == "nn":
        return import_module("gemmsmith.nn")
    if name == "distributed":
        return import_module("gemmsmith.distributed")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _prepare_for_saving(model: Any) -> None:
    """Loads the adapter if Transformers is in use, whose own `save_pretrained` would write codes with no config."""
    if "transformers.modeling_utils" in sys.modules:
        try:
            from gemmsmith.compat.transformers.saving import prepare_for_saving
        except ImportError as error:
            if hasattr(model, "save_pretrained"):
                warnings.warn(f"save_pretrained would write codes that load as wrong numbers: {error}", stacklevel=3)
        else:
            prepare_for_saving(model)


def _overlapping_pass(graph: Any, symmetric_memory: bool) -> Any:
    """Loading the pass defines its operators, which a graph from Inductor's cache may name too."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return None
    from gemmsmith.distributed.overlapping import Overlap

    return Overlap.of(graph, symmetric_memory)


_hooks.overlapping_passes.append(_overlapping_pass)
_hooks.after_quantizing.append(_prepare_for_saving)  # Here, since this runs however `gemmsmith.nn` is imported.
