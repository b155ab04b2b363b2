"""Every private name of PyTorch's that gemmsmith uses, each with its reason.

PyTorch may change any of them in any release, so no other file names one, and tests/test_internals.py checks each.
"""

import contextlib
import datetime
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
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


def is_in_autograd_function() -> bool:
    """Whether the `forward` of an autograd function is running, which turns forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def version_of(tensor: torch.Tensor) -> int:
    """Counts the times that a tensor, or any view of its memory, has been changed in place."""
    return tensor._version


# Choosing a call's route. Every call reads these, and PyTorch has no public form of any.

dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
has_function_mode = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
is_profiling = torch._C._autograd._profiler_enabled
is_zero_tensor = torch.Tensor._is_zerotensor  # It has a shape and no memory. Some gradients are such tensors.
below_autograd = torch._C._AutoDispatchBelowAutograd
_has_transforms = torch._C._are_functorch_transforms_active


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward mode, is active."""
    return bool(_has_transforms() or forward_ad._current_level >= 0)


def shapes_of(tensors: Sequence[torch.Tensor]) -> list[torch.Size]:
    """Reads shapes unseen by `torch.jit.trace`, which would record the reads and give tensors for the sizes."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return [tensor.shape for tensor in tensors]
    state, set_state = torch._C._get_tracing_state(), torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        return shapes_of(tensors)
    finally:
        set_state(state)


batched = torch._add_batch_dim  # Hides a dimension, as one level of the vmap that autograd uses.


def has_transforms(graph: Any) -> bool:
    """Returns whether a graph of Dynamo's enters a transform of `torch.func`, or forward-mode differentiation."""
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    return any(name.endswith(("_increment_nesting", "_enter_dual_level")) for name in names)


def unbatched(tensors: Sequence[torch.Tensor]) -> tuple[int, list[torch.Tensor | None]]:
    """Returns the innermost level of that vmap, and each tensor that has the level, with its batch in front."""
    for level in reversed(range(1, 9)):
        batches = [torch._remove_batch_dim(tensor, level, 0, 0) for tensor in tensors]  # Empty if it lacks the level.
        if any(map(len, batches)):
            return level, [batch if len(batch) else None for batch in batches]
    raise ValueError("a batch of gradients is empty, or is nested more than eight deep")


def replace_entry(operator: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
    """Sends Python's calls of one of our operators to `entry`. Returns the dispatcher's entry, which they went to."""
    dispatch, operator._op = operator._op, entry
    return dispatch  # type: ignore[no-any-return]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds of Python that only the transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


# torch.compile. None of these loads Dynamo.


def constant_result(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # It is None outside a compiled function.


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, but outside a compiled function it is cheap, and does not import Dynamo."""
    disabled = torch._compile._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        watched = torch.compiler.is_dynamo_compiling() or _frame_callback()
        return (disabled if watched else function)(*args, **kwargs)

    return call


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


def order_reads_before_writes(operator: Any) -> None:
    """Makes Inductor, if it is loaded, compute what reads an operator's `outs` before the operator overwrites them.

    Inductor keeps pointwise values as unevaluated expressions. It evaluates those that read a buffer once it learns of
    a write, but for a custom operator it has scheduled the write by then, and they would read the new values.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return
    lowering.make_fallback(operator, warn=False)
    fall_back = lowering.lowerings[operator]

    def lower(program: str, outs: Sequence[Any], *rest: Any) -> Any:
        for out in outs:
            out.realize()
            lowering.V.graph.mark_buffer_mutated(out.get_name())
        return fall_back(program, outs, *rest)

    lowering.lowerings[operator] = functools.wraps(fall_back)(lower)


# Our back end of torch.compile. These load Dynamo and Inductor, which have no public form of any of them.


def inductor_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Checks the arguments of `torch.compile`, and returns the settings of Inductor's that they make."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def reset_inductor() -> None:
    """Drops the CUDA graphs of "reduce-overhead", as `torch.compiler.reset` has Inductor's own back end do."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name, None)


def compile_with_inductor(graph: Any, inputs: Sequence[Any], settings: dict[str, Any], **inner_compile: Any) -> Any:
    """The settings hold for the backward graph too, which is compiled later. A patch around the call would not."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, list(inputs), config_patches=settings, **inner_compile)


def graph_pass_class() -> type:
    """A pass must be one of these, with a `uuid`, or Inductor turns its caches off."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    return CustomGraphPass


def without_codegen(module: Any, inputs: Sequence[Any], **_: Any) -> Callable[[list[Any]], Any]:
    """Stands in for Inductor's compiler of one graph: it applies the first custom pass, and runs the graph as it is."""
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.virtualized import V

    view_to_reshape(module)
    module.graph.eliminate_dead_code()
    with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
        inductor_setting("post_grad_custom_pre_pass")(module.graph)
    module.recompile()

    def run(arguments: list[Any]) -> Any:
        return module(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def compiling_both_graphs_afresh() -> Any:
    """Returns a context in which no cache serves a graph, and a backward graph is compiled with its forward one."""
    from torch._functorch import config

    return config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)


def guard_on(module: str, *attributes: str) -> None:
    """Has Dynamo compile the frame that it is working on again whenever this attribute of a module changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import tls

    if translator := getattr(tls, "current_tx", None):
        source = functools.reduce(AttrSource, attributes, translator.import_source(module))
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def uncompiled(compiled: Any) -> Any:
    """Returns the module or function that `torch.compile` was given, or None if this is not from it."""
    if isinstance(compiled, torch.nn.Module):
        return compiled._call_impl if compiled._compiled_call_impl else compiled._modules.get("_orig_mod")
    return getattr(compiled, "_torchdynamo_orig_callable", None)


def size_expression(size: Any) -> Any:
    """Returns a size as an int, or as SymPy's expression in its simplest form."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if isinstance(expression, int) or expression.is_number else expression


def size_hint(size: Any, otherwise: int) -> int:
    """Returns the value that a size has in the call that is being compiled, and adds no guard."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return otherwise if hint is None else int(hint)


def changes_its_arguments(operator: Any) -> bool:
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def as_functional(graph: Any, operator: Any, name: str, written: list[Any], **arguments: Any) -> Any:
    """Adds a call of an operator that writes a list of tensors, in the form that returns their new values."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2

    places = {f"_{name}_{index}_base_index": index for index in range(len(written))}
    arguments |= {f"_{name}_length": len(written), **places, "_all_bases": written}
    return graph.call_function(auto_functionalized_v2, (operator,), arguments)


# Tensor subclasses. PyTorch has no public way to write one that holds other tensors.

make_wrapper = torch.Tensor._make_wrapper_subclass  # A tensor with sizes and a dtype, and no memory.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass  # The one spelling that Dynamo follows.
swap_metadata = torch._C._swap_tensor_impl  # Unlike `torch.utils.swap_tensors`, it allows Dynamo's weak references.
no_torch_function: Any = torch._C._disabled_torch_function_impl  # Results then keep their own classes.
TO_COPY = torch.ops.aten._to_copy.default  # What `to`, `float` and `cuda` reach when they must copy.
CACHE_KEY_METHOD = "_stable_hash_for_caching"  # AOTAutograd's cache calls it, and warns of a subclass that lacks it.
PARAMETER_FLAG = "_is_param"  # `isinstance(tensor, nn.Parameter)` reads it of a subclass.


def forbid_data_access(wrapper: torch.Tensor, message: str) -> None:
    """Makes a kernel that is handed a wrapper's absent memory raise, where it would follow a null pointer."""
    torch._C._set_storage_data_ptr_access_error_msg(torch._C._storage_address(wrapper), message)  # type: ignore[attr-defined]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes a subclass's instance count as an `nn.Parameter` in place, where `nn.Parameter(tensor)` makes another."""
    setattr(tensor, PARAMETER_FLAG, True)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments that an operator writes to."""
    schema = operator._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | dict(kwargs)
    written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
    # The collectives' schemas declare no writes, but their names end as those of all in-place operators do.
    return list(args[:1]) if schema.name.startswith("c10d::") and schema.name.endswith("_") else written


def jagged_structure(nested: Any) -> tuple[int, int | None, int | None]:
    """Returns a jagged tensor's ragged dimension, and any least and greatest length that it has noted.

    Attention needs those lengths, and would wait for the GPU to find them again.
    """
    return nested._ragged_idx, nested._maybe_min_seqlen, nested._maybe_max_seqlen


# Modules.


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the dictionary in which a module keeps its parameters, absent ones included."""
    return module._parameters


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the dictionary in which a module keeps its buffers, absent ones included."""
    return module._buffers


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    """Returns a module's children by name. Unlike `named_children`, it has every name of a shared one."""
    return module._modules


def without_tensors(module: torch.nn.Module) -> Any:
    """Returns a shallow copy of a module that has none of its parameters, buffers and parametrisations."""
    bare: Any = object.__new__(torch.nn.utils.parametrize.type_before_parametrizations(module))
    children = {name: child for name, child in module._modules.items() if name != "parametrizations"}
    vars(bare).update(vars(module), _parameters={}, _buffers={}, _modules=children)
    return bare


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def global_hooks() -> list[Callable[..., Any]]:
    """Returns the hooks that run for every module."""
    module = torch.nn.modules.module
    return [
        *module._global_forward_pre_hooks.values(),
        *module._global_forward_hooks.values(),
        *module._global_backward_pre_hooks.values(),
        *module._global_backward_hooks.values(),
    ]


MODULE_CALL = "_call_impl"  # The method that runs a module's hooks and its `forward`.


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies a list of tensors in one launch."""
    torch._foreach_copy_(targets, sources)


scaled_mm = torch._scaled_mm  # The FP8 product that the benchmarks race. Its public form takes other arguments.


# Transfers between ranks.


def local_tensor(tensor: Any) -> Any:
    """Returns the very tensor that a DTensor holds, where `to_local` makes a view; or None for anything else."""
    return getattr(tensor, "_local_tensor", None)


def set_local_tensor(tensor: Any, local: torch.Tensor) -> None:
    """Replaces it in place, since FSDP2 keeps the DTensor that it made."""
    tensor._local_tensor = local


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta:
    """Returns how long a process group waits for its peers."""
    timeout: datetime.timedelta = group._get_backend(device).options._timeout
    return timeout


def unseen_by_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Sets aside any dispatch modes for a block."""
    return torch.utils._python_dispatch._disable_current_modes() if dispatch_mode_count() else contextlib.nullcontext()


def group_named(name: str) -> Any:
    """Returns the process group that a compiled graph names."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def symmetric_backend(device: torch.device) -> str | None:
    """Returns the name of what allocates symmetric memory on the device."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.get_backend(device)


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
