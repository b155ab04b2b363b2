"""What calling an `nn.Module` inside a fused function runs.

A function's Python runs only when it is traced, so a hook would run once and never again. It is refused instead.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

from gemmsmith import internals
from gemmsmith.frontend.recording import thread

CALLS = ("__call__", "_call_impl")  # The attributes through which a module's hooks run.


def callee(module: nn.Module, name: str) -> Callable[..., Any]:
    """Returns what stands for one of a module's CALLS. Where that is only `forward`, the key needs none of the rest."""
    if internals.has_hooks(module) or _has_global_hooks():
        return _refuse_hooks
    is_plain = name != "__call__" or type(module).__call__ is nn.Module.__call__
    return module.forward if is_plain else module.__call__


def _has_global_hooks() -> bool:
    """Those of `FlopCounterMode` only note which module is running, and so do not count."""
    for hooks in (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    ):
        for hook in hooks.values():
            if not isinstance(getattr(hook, "__self__", None), ModuleTracker):
                return True
    return False


def _refuse_hooks(*args: Any, **kwargs: Any) -> NoReturn:
    assert thread.recording
    with thread.recording.at_users_line("the call of a module"):
        raise thread.recording.refuse(
            "a hook on it, or on all modules, would run only once; remove the hook, or fuse the parts around the module"
        )
