"""What each of PyTorch's operations does to stand-ins.

The handlers follow which tensors would share memory in eager PyTorch, so that a change in place is either the same as
a new value or refused.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.frontend.products import FLOATS, Terms, affine, autocast
from gemmsmith.frontend.recording import Recording, Traced
from gemmsmith.frontend.tracer import arithmetic, composites, views, writes
from gemmsmith.ir.pointwise import OPERATIONS
from gemmsmith.ir.program import Node

Handler = Callable[..., Any]  # Takes the recording and PyTorch's own arguments.

_OTHER_ARGUMENTS = "an epilogue does not have it with these arguments"
_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
_TYPE_NAMES = {
    f"{name}Tensor": getattr(torch, name.lower())
    for name in ("BFloat16", "Half", "Float", "Double", "Bool", "Int", "Long")
}


def as_dtype(item: Any) -> Any:
    """Returns the dtype that a type such as `float` stands for, and any other item as it is."""
    return _DTYPES.get(item, item) if isinstance(item, type) else item


def _apply(form: Handler, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    nodes = recording.nodes_of
    try:
        return form(recording, *map(nodes, args), **{name: nodes(value) for name, value in kwargs.items()})
    except (TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise recording.refuse(_OTHER_ARGUMENTS) from error


def _composite(function: Callable[..., Any], recording: Recording, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, KeyError, NotImplementedError) as error:
        raise recording.refuse(_OTHER_ARGUMENTS) from error


def _new_tensor(form: Handler, recording: Recording, *args: Any, **kwargs: Any) -> Traced:
    if kwargs.pop("inplace", False):
        return in_place(functools.partial(_new_tensor, form), recording, *args, **kwargs)
    node, tensors = _apply(form, recording, args, kwargs), [item for item in args if isinstance(item, Traced)]
    if form is arithmetic.SPELLINGS["dropout"]:
        return tensors[0]
    if node.operation in OPERATIONS and torch.float64 in (node.dtype, *(item.dtype for item in tensors if item.ndim)):
        recording.in_float64 = recording.origin
    keeps_order = node.is_pointwise and kwargs.get("memory_format") != torch.contiguous_format
    is_permuted = keeps_order and any(tensor.order == "permuted" for tensor in tensors[:1])
    return recording.traced(node, layout="permuted" if is_permuted else "dense")


def _view(form: Handler, order: str | None, recording: Recording, *args: Any, **kwargs: Any) -> Any:
    result, (base, *_) = _apply(form, recording, args, kwargs), (*args, *kwargs.values())
    if base.dtype.is_complex:
        arithmetic.check_dtypes(recording, base.dtype)
    order = "permuted" if base.order == "permuted" and order else order or "dense"
    if isinstance(result, Node):
        return _sharing(base, result, base.order if result is base.node else order, base.may_be_copy)
    return tuple(_sharing(base, node, order, base.may_be_copy) for node in result)


def _sharing(base: Traced, node: Node, order: str, may_be_copy: bool) -> Traced:
    view = base.recording.traced(node, base.memory, order)
    view.may_be_copy = may_be_copy
    return view


def in_place(handler: Handler, recording: Recording, target: Traced, *args: Any, **kwargs: Any) -> Traced:
    """Makes `target` stand for the handler's result. Any other view of its memory is refused from then on."""
    before = recording.nodes_of(target)
    if target.memory.is_input or before.is_quantized:
        raise recording.refuse("it changes an argument, or a quantised tensor; write it out of place")
    node = handler(recording, target, *args, **kwargs).node
    if before.dtype == torch.bool != node.dtype:
        raise recording.refuse(f"it would store {node.dtype} in a tensor of bool")
    message = "a result of shape {} cannot be stored in place in one of shape {}"
    recording.require_shape(node.shape, before.shape, message, node.shape, before.shape)
    target.memory.version += 1
    target.memory.last_change = recording.origin
    target.become(recording.cast(node, before.dtype))
    return target


def _copied(recording: Recording, target: Traced, src: Any) -> Traced:
    value = recording.nodes_of(src) if isinstance(src, Tensor) else HANDLERS["full_like"](recording, target, src).node
    value = arithmetic.convert(recording, value, target.dtype)
    if value.shape != target.node.shape:  # Through a choice, so that it is still pointwise.
        value = recording.apply("where", 1.0, value, target.node, dtype=target.dtype)
    return recording.traced(value)


def set_item(recording: Recording, target: Traced, index: Any, value: Any) -> None:
    items = index if type(index) is tuple else (index,)
    if target.memory.is_input and (places := [at for at, item in enumerate(items) if isinstance(item, Tensor)]):
        return _put_item(recording, target, items[: places[0]], items[places[0]], items[places[0] + 1 :], value)
    if HANDLERS["getitem"](recording, target, index).node is not target.node:
        raise recording.refuse("it changes a part of a tensor; use torch.where")
    in_place(_copied, recording, target, value)


def _put_item(recording: Recording, target: Traced, before: Any, positions: Any, after: Any, value: Any) -> None:
    """PyTorch applies the integers and slices first, so the positions' dimension stays in its place."""
    view = HANDLERS["getitem"](recording, target, (*before, slice(None), *after))
    kept_before, kept_after = (sum(item is None or type(item) is slice for item in side) for side in (before, after))
    dimension = view.ndim - 1 - kept_after if any(item is ... for item in before) else kept_before
    writes.put(recording, view, dimension, positions, value, broadcasts=True)


def set_attribute(recording: Recording, target: Traced, value: Any) -> None:
    raise recording.refuse("it sets an attribute of a tensor; use a new variable")


def _detach_in_place(recording: Recording, target: Traced) -> Traced:
    if target.memory.is_input:
        raise recording.refuse("it changes an argument; use .detach()")
    target.become(HANDLERS["detach"](recording, target).node)
    return target


def _view_in_place(handler: Handler, recording: Recording, target: Traced, *args: Any, **kwargs: Any) -> Traced:
    if target.memory.is_input:
        raise recording.refuse("it changes an argument; write it out of place")
    view = handler(recording, target, *args, **kwargs)
    node, target.order = view.node, view.order
    target.memory.version += 1  # What `contiguous` gave may be this very tensor in eager PyTorch.
    target.memory.last_change = recording.origin
    target.become(node)
    return target


def _to(recording: Recording, tensor: Traced, /, *args: Any, memory_format: Any = None, **kwargs: Any) -> Traced:
    flags = [option for option in args if type(option) is bool]  # They are `non_blocking` and `copy`.
    dtype, copy = tensor.dtype, kwargs.pop("copy", any(flags[1:]))
    named = [kwargs.pop(keyword, None) for keyword in ("dtype", "device", "other", "tensor")]
    for option in map(as_dtype, (*args, *named)):
        if isinstance(option, torch.dtype | Tensor):
            dtype = option.dtype if isinstance(option, Tensor) else option
        if isinstance(option, str | torch.device | Tensor) or type(option) is int:
            device = option.device if isinstance(option, Tensor) else torch.device(option)
            if device.type != recording.device.type or device.index not in (None, recording.device.index):
                raise recording.refuse("it moves a tensor to another device")
    if kwargs.keys() - {"non_blocking"}:
        raise recording.refuse(_OTHER_ARGUMENTS)
    if dtype != tensor.dtype:
        tensor = converted(recording, tensor, dtype)
    elif copy:
        tensor = HANDLERS["clone"](recording, tensor)
    return tensor if memory_format in (None, torch.preserve_format) else _contiguous(recording, tensor, memory_format)


def _type(recording: Recording, tensor: Traced, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Besides a dtype, it takes a type such as `torch.cuda.HalfTensor` or its name. With neither it returns that."""
    if dtype is None:
        prefix = "torch" if tensor.is_cpu else f"torch.{tensor.device.type}"
        return f"{prefix}.{next(name for name, held in _TYPE_NAMES.items() if held == tensor.dtype)}"
    if isinstance(dtype, torch.dtype):
        return _to(recording, tensor, dtype)
    *modules, name = (dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}").split(".")
    if name not in _TYPE_NAMES:
        raise recording.refuse(_OTHER_ARGUMENTS)
    return _to(recording, tensor, "".join(modules[1:]) or "cpu", _TYPE_NAMES[name])


def _as_tensor(recording: Recording, data: Any, *args: Any, **options: Any) -> Any:
    return (_to if isinstance(data, Tensor) else HANDLERS["tensor"])(recording, data, *args, **options)


def converted(recording: Recording, tensor: Traced, dtype: torch.dtype = torch.float32) -> Traced:
    order = "permuted" if tensor.order == "permuted" else "dense"
    return recording.traced(arithmetic.convert(recording, recording.nodes_of(tensor), dtype), layout=order)


def _contiguous(recording: Recording, tensor: Traced, memory_format: Any = torch.contiguous_format) -> Traced:
    """Strides decide whether eager PyTorch copies, so after a change to either tensor the other is refused."""
    if memory_format != torch.contiguous_format:
        raise recording.refuse(f"an epilogue does not store in {memory_format}")
    is_surely_dense = tensor.order == "dense" and tensor.node.operation == "product"
    return tensor if is_surely_dense else _sharing(tensor, tensor.node, "dense", may_be_copy=True)


def _itself(recording: Recording, input: Traced) -> Traced:
    if input.dtype.is_complex:
        arithmetic.check_dtypes(recording, input.dtype)
    return input


def _broadcast_tensors(recording: Recording, *tensors: Traced) -> tuple[Traced, ...]:
    shape = functools.reduce(recording.broadcast, [node.shape for node in recording.nodes_of(tensors)])
    return tuple(HANDLERS["expand"](recording, tensor, shape) for tensor in tensors)


def _for_each(handler: Handler, recording: Recording, *tensors: Any) -> Any:
    results = tuple(handler(recording, tensor) for tensor in arithmetic.sizes_of(tensors))
    return results[0] if isinstance(tensors[0], Tensor) and len(results) == 1 else results


def _product(
    recording: Recording, a: Any, b: Any, bias: Any = None, c: Any = None, alpha: Any = 1, beta: Any = 1,
    out_dtype: Any = None, is_linear: bool = False, ranks: tuple[int, int] | None = None,
) -> Traced:  # fmt: skip
    if ranks and (a.ndim, b.ndim) != ranks:
        raise recording.refuse(f"its operands have {a.ndim} and {b.ndim} dimensions, and must have {ranks}")
    factors = [None if factor == 1 else 0 if factor == 0 else recording.nodes_of(factor) for factor in (alpha, beta)]
    terms = Terms(*map(recording.nodes_of, autocast((a, b), (bias, c))), None, *factors, is_linear)  # type: ignore[arg-type, call-arg]
    node = affine(recording, terms, out_dtype)
    if node.dtype not in FLOATS:
        raise recording.refuse(f"its operands are {node.dtype}, and an epilogue has only floats")
    return recording.traced(node)


def _plain_product(ranks: tuple[int, int] | None) -> Handler:
    def handler(recording: Recording, input: Any, other: Any = None, out_dtype: Any = None, **named: Any) -> Traced:
        (right,) = named.values() if other is None else (other,)
        return _product(recording, input, right, out_dtype=out_dtype, ranks=ranks)

    return handler


def _added_product(ranks: tuple[int, int]) -> Handler:
    def handler(recording: Recording, input: Any, *given: Any, beta: Any = 1, alpha: Any = 1, **named: Any) -> Traced:
        a, b, *dtype = *given, *(named[name] for name in sorted(named))
        return _product(recording, a, b, None, input, alpha, beta, next(iter(dtype), None), ranks=ranks)

    return handler


def reflected(handler: Handler) -> Handler:
    return lambda recording, right, left: handler(recording, left, right)


def _casting(dtype: torch.dtype) -> Handler:
    return lambda recording, tensor, **options: _to(recording, tensor, dtype, **options)


def comparing(name: str) -> Handler:
    """As in PyTorch, `tensor == None` is left to Python."""
    return lambda r, input, other: (
        NotImplemented if other is None or isinstance(other, str) else HANDLERS[name](r, input, other)
    )


_VIEWS_IN_PLACE = ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims")

HANDLERS: dict[str, Handler] = {
    name: functools.partial(_new_tensor, form) for name, form in arithmetic.SPELLINGS.items()
}
HANDLERS |= {alias: HANDLERS[name] for alias, name in arithmetic.ALIASES.items()}
HANDLERS |= {f"{name}_": functools.partial(in_place, handler) for name, handler in HANDLERS.items()}
for _table, _order in ((views.RESHAPES, None), (views.PERMUTATIONS, "permuted"), (views.SLICES, "sliced")):
    HANDLERS |= {name: functools.partial(_view, form, _order) for name, form in _table.items()}
HANDLERS |= {
    **{name: _casting(getattr(torch, name)) for name in ("float", "half", "bfloat16", "double", "bool", "int", "long")},
    **{name: functools.partial(_composite, function) for name, function in composites.COMPOSITES.items()},
    **{f"{name}_": functools.partial(_view_in_place, HANDLERS[name]) for name in _VIEWS_IN_PLACE},
    **{f"atleast_{rank}d": functools.partial(_for_each, HANDLERS[f"atleast_{rank}d"]) for rank in (1, 2, 3)},
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("as_tensor", "asarray"), _as_tensor),
    **dict.fromkeys(("positive", "real", "conj", "conj_physical", "resolve_conj", "resolve_neg", "to_dense"), _itself),
    "type": _type,
    "_to_copy": functools.partial(_to, copy=True),
    "cpu": lambda r, input, **options: _to(r, input, "cpu", **options),
    "cuda": lambda r, input, device=None, *args, **options: _to(
        r, input, "cuda" if device is None else device, *args, **options
    ),
    "contiguous": _contiguous,
    "broadcast_tensors": _broadcast_tensors,
    "result_type": lambda r, tensor, other: arithmetic.promoted(r.nodes_of((tensor, other))),
    "get_device": lambda r, input: -1 if input.device.index is None else input.device.index,
    "is_signed": lambda r, input: input.dtype.is_signed,
    "is_floating_point": lambda r, input: input.dtype.is_floating_point,
    "is_complex": lambda r, input: input.dtype.is_complex,
    "numel": lambda r, input: input.numel(),
    "detach_": _detach_in_place,
    "index_copy_": writes.index_copy,
    "copy_": lambda r, input, other, non_blocking=False: in_place(_copied, r, input, other),
    "fill_": lambda r, input, value: in_place(_copied, r, input, value),
    "zero_": lambda r, input: in_place(_copied, r, input, 0),
    "matmul": _plain_product(None),
    **{name: _plain_product(ranks) for name, ranks in (("mm", (2, 2)), ("bmm", (3, 3)), ("mv", (2, 1)))},
    **{name: _added_product(ranks) for name, ranks in (("addmm", (2, 2)), ("baddbmm", (3, 3)))},
    "linear": lambda r, input, weight, bias=None: _product(r, input, weight, bias, is_linear=True),
}
