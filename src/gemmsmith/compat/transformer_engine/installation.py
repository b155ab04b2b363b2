"""`install` and `uninstall`. TransformerEngine's modules import functions by name, so each module's name is rebound."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from gemmsmith.compat.transformer_engine.buffers import UserBuffer, start_gather
from gemmsmith.compat.transformer_engine.dense import general_gemm
from gemmsmith.compat.transformer_engine.grouped import general_grouped_gemm
from gemmsmith.compat.transformer_engine.grouped_tensors import general_grouped_gemm_for_grouped_tensor
from gemmsmith.distributed import Communicator

_PACKAGES = ("transformer_engine", "transformer_engine_torch")
_FUNCTIONS = (general_gemm, general_grouped_gemm, general_grouped_gemm_for_grouped_tensor)

_replaced: list[tuple[Any, Any]] = []  # Pairs of TransformerEngine's object and ours, while ours is installed.


def install(communicator: Communicator | None = None) -> None:
    """Makes TransformerEngine's modules multiply with these functions, and its `initialize_ub` make `UserBuffer`s.

    The buffers use `communicator`. By default that has `check=False`, over each run of `tp_size` ranks. A module
    outside TransformerEngine that has already imported one of its functions keeps that one.
    """
    if not (communicator is None or isinstance(communicator, Communicator)):
        raise TypeError(
            f"communicator must be a gs.distributed.Communicator or None, not {type(communicator).__name__}"
        )
    try:
        functions = import_module("transformer_engine.pytorch.cpp_extensions.gemm")
        extension = import_module("transformer_engine_torch")
    except ImportError as error:
        raise ImportError(f"install() needs TransformerEngine 2.0 or later, for PyTorch: {error}") from error
    uninstall()
    wanted = [(functions, function.__name__, function) for function in _FUNCTIONS] + [
        (extension, "CommOverlapHelper", lambda *groups: _Helper(communicator)),
        (extension, "CommOverlap", _buffer_maker()),
        (extension, "CommOverlapP2P", _buffer_maker()),
        (extension, "bulk_overlap_ag_with_external_gemm", _gather_buffer),
    ]
    _replaced.extend((getattr(module, name), ours) for module, name, ours in wanted if hasattr(module, name))
    _rebind(_replaced)


def uninstall() -> None:
    """Undoes `install`, if it is in force. TransformerEngine's `destroy_ub` drops any buffers that were made."""
    _rebind([(ours, original) for original, ours in _replaced])
    _replaced.clear()


def _rebind(pairs: Sequence[tuple[Any, Any]]) -> None:
    new = {id(old): replacement for old, replacement in pairs}
    for path, module in list(sys.modules.items()):
        if module is not None and path.partition(".")[0] in _PACKAGES:
            vars(module).update({name: new[id(value)] for name, value in vars(module).items() if id(value) in new})


class _Helper:
    """Gives the buffers of one `initialize_ub` their communicator. Its own groups may be ones that no GPU can use."""

    def __init__(self, communicator: Communicator | None) -> None:
        self._communicator = communicator

    def communicator(self, size: int) -> Communicator:
        if self._communicator is None:
            group = None if size == dist.get_world_size() else dist.new_subgroups(size)[0]
            self._communicator = Communicator(group, check=False)
        if self._communicator.size != size:
            raise ValueError(f"tp_size is {size}, and install() was given a communicator of {self._communicator.size}")
        return self._communicator


def _buffer_maker() -> Any:
    """Returns a new function each time, so that `uninstall` can tell which class each one stands for."""

    def make(shape: Any, dtype: torch.dtype, helper: _Helper, tp_size: int, *_: Any, **tuning: Any) -> UserBuffer:
        if tuning.get("use_cublasmp"):
            raise ValueError("with_cublasmp=True needs TransformerEngine's own products; leave it out, or uninstall()")
        return UserBuffer(shape, dtype, helper.communicator(tp_size))

    return make


def _gather_buffer(buffer: UserBuffer, send_stream: Any, receive_stream: Any) -> None:
    start_gather(buffer)()
