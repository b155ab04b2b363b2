"""Every private name of PyTorch's that gemmsmith uses, each with its reason.

PyTorch may change any of them in any release, so no other file names one, and tests/test_internals.py checks each.
"""

import copy
import datetime
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Launching. A build with no GPU support lacks these, and never calls them.

current_gpu = getattr(torch._C, "_cuda_getDevice", None)  # Unlike `torch.cuda.current_device`, it runs no Python.


# Tensor subclasses. PyTorch has no public way to write one that holds other tensors.

make_wrapper = torch.Tensor._make_wrapper_subclass  # A tensor with sizes and a dtype, and no memory.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass  # The one spelling that Dynamo follows.
swap_metadata = torch._C._swap_tensor_impl  # Unlike `torch.utils.swap_tensors`, it allows Dynamo's weak references.
TO_COPY = torch.ops.aten._to_copy.default  # What `to`, `float` and `cuda` reach when they must copy.
CACHE_KEY_METHOD = "_stable_hash_for_caching"  # AOTAutograd's cache calls it, and warns of a subclass that lacks it.


_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # It is None outside a compiled function.


def forbid_data_access(wrapper: torch.Tensor, message: str) -> None:
    """Makes a kernel that is handed a wrapper's absent memory raise, where it would follow a null pointer."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(wrapper), message)  # type: ignore[attr-defined]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes a subclass's instance count as an `nn.Parameter` in place, where `nn.Parameter(tensor)` makes another."""
    tensor._is_param = True  # type: ignore[attr-defined]


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments that an operator writes to."""
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | dict(kwargs)
    written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
    # The collectives' schemas declare no writes, but their names end as those of all in-place operators do.
    return list(args[:1]) if schema.name.startswith("c10d::") and schema.name.endswith("_") else written


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, but outside a compiled function it is cheap, and does not import Dynamo."""
    disabled = torch._compile._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        watched = torch.compiler.is_dynamo_compiling() or _frame_callback()
        return (disabled if watched else function)(*args, **kwargs)

    return call


# Modules.


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the dictionary in which a module keeps its parameters, absent ones included."""
    return module._parameters


def without_tensors(module: torch.nn.Module) -> Any:
    """Returns a shallow copy of a module that has none of its parameters and buffers."""
    bare = copy.copy(module)
    vars(bare).update(_parameters={}, _buffers={})
    return bare


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies a list of tensors in one launch."""
    torch._foreach_copy_(targets, sources)


scaled_mm = torch._scaled_mm  # The FP8 product that the benchmarks race. Its public form takes other arguments.


# Transfers between ranks.


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    """Returns how long a process group waits for its peers."""
    timeout: datetime.timedelta = group._get_backend(device).options._timeout
    return timeout


def symmetric_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    """Allocates bytes that peers can map. The module's `empty` may put other tensors in the same allocation."""
    from torch.distributed import _symmetric_memory

    allocate = _symmetric_memory._SymmetricMemory.empty_strided_p2p  # type: ignore[attr-defined]
    buffer: torch.Tensor = allocate((nbytes,), (1,), torch.uint8, device)
    return buffer


def rendezvous(buffer: torch.Tensor, group: Any) -> Any:
    """Returns the handle through which a rank reaches its peers' symmetric buffers."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.rendezvous(buffer, group)
