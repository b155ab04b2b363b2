"""What calling an `nn.Module` inside a fused function runs.

A function's Python runs only when it is traced, so a hook would run once and never again. It is refused instead.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from torch.utils.module_tracker import ModuleTracker

from gemmsmith import internals
from gemmsmith.frontend.recording import thread

CALLS = ("__call__", internals.MODULE_CALL)  # The attributes through which a module's hooks run.


def callee(module: nn.Module, name: str) -> Callable[..., Any]:
    """Returns what stands for one of a module's CALLS. Where that is only `forward`, the key needs none of the rest."""
    if internals.has_hooks(module) or has_global_hooks():
        return _refuse_hooks
    is_plain = name != "__call__" or type(module).__call__ is nn.Module.__call__
    return module.forward if is_plain else module.__call__


def has_global_hooks() -> bool:
    """Returns whether a hook runs for every module. Those of `FlopCounterMode` only watch, and so do not count."""
    hooks = internals.global_hooks()
    return bool(hooks) and any(not isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in hooks)


def _refuse_hooks(*args: Any, **kwargs: Any) -> NoReturn:
    assert thread.recording
    with thread.recording.at_users_line("the call of a module"):
        raise thread.recording.refuse(
            "a hook on it, or on all modules, would run only once; remove the hook, or fuse the parts around the module"
        )
