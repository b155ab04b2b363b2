"""Every private name of PyTorch's that gemmsmith uses, each with its reason.

PyTorch may change any of them in any release, so no other file names one, and tests/test_internals.py checks each.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch._compile
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

# Launching. A build with no GPU support lacks these, and never calls them.

current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)  # Unlike `torch.cuda.current_device`, it runs no Python.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # It builds no Stream object.
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)  # On the current stream.
fp32_precision: Any = torch._C._get_fp32_precision_getter  # The public attribute takes several Python frames.
# What torch.compile's own code allocates with. It skips the dispatcher, and knows only the current GPU.
empty_on_current_gpu: Any = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None
)

# Choosing a call's route. Every call reads these, and PyTorch has no public form of any.

dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing
is_profiling = torch.autograd._profiler_enabled
is_zero_tensor = torch.Tensor._is_zerotensor  # It has a shape and no memory. Some gradients are such tensors.
below_autograd = torch._C._AutoDispatchBelowAutograd
_has_transforms = torch._C._are_functorch_transforms_active


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward mode, is active."""
    return bool(_has_transforms() or forward_ad._current_level >= 0)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds of Python that only the transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


# torch.compile. None of these loads Dynamo.


def constant_result(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(function: Function) -> Function:
    """Does what `torch.compiler.disable` does, once Dynamo is loaded."""
    disabled = torch._compile._disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return call  # type: ignore[return-value]


def assume(condition: Any) -> None:
    """Tells the compiler that a condition on its symbolic sizes holds, and has it checked when they are known."""
    torch._check(condition)


def is_surely(condition: Any) -> bool:
    """Decides a condition on the compiler's symbolic sizes. One that depends on data counts as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def is_impossible(condition: Any) -> bool:
    """Whether a condition fails at every size that the graph serves. It adds no guard."""
    if isinstance(condition, bool):
        return not condition
    from torch.fx.experimental.symbolic_shapes import statically_known_false

    return statically_known_false(condition)


def settled(number: Any) -> Any:
    """Returns the value of a number that the compiler may hold as a symbol, and makes the graph depend on it."""
    if not (torch.compiler.is_dynamo_compiling() or isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def teach_flop_counters(operator: Any, formula: Callable[..., Any]) -> None:
    """Registers a formula if `FlopCounterMode` is loaded, which loads Triton; and with the counters that are active."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        module.flop_registry.setdefault(operator, formula)
        for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
            if isinstance(mode, module._FlopCounterMode):
                mode.counter.flop_registry.setdefault(operator, formula)


def tensor_without_memory(kind: type[Any], ndim: int, dtype: torch.dtype) -> Any:
    """Makes an instance of a subclass of Tensor that no dispatch mode sees being made."""
    return torch.Tensor._make_wrapper_subclass(kind, (1,) * ndim, dtype=dtype, device="meta")
