"""What PyTorch's operations do with a quantised tensor when we have no rule for them.

An operation that reads gets the dequantised values. One that writes raises, since it would change only that copy. For
the same reason a view comes back as a `DequantizedView`, which refuses writes too.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gemmsmith import internals

Rule = Callable[..., Any]

# An entry takes the arguments of its ATen operator, and returns NotImplemented to leave a call to `dequantizing`.
OPERATORS: dict[Any, Rule] = {}

# PyTorch lets `plain.data = quantized` through without asking us, so the next use of `plain` has to say this.
NO_MEMORY = (
    "a QuantizedTensor's values have no address; use its .codes and .scales, or .dequantize(). "
    "To quantise a plain parameter, replace the parameter and not its .data"
)


def refuse_write(operation: object) -> NoReturn:
    # Not a TypeError, on which Python would turn `tensor += 1` into `tensor = tensor + 1`.
    raise RuntimeError(
        f"{operation} would write to a QuantizedTensor or a view of one, whose values are read-only; "
        "change a .dequantize() of it, quantise that, and .copy_() the result back"
    )


class ReadOnly(Tensor):
    """A tensor with no memory of its own, whose values `_read` computes."""

    def _read(self) -> Tensor:
        """Returns the values as a plain tensor with this one's dtype and strides."""
        raise NotImplementedError

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = OPERATORS[func](*args, **kwargs) if func in OPERATORS else NotImplemented
        if result is NotImplemented:
            result = func.decompose(*args, **kwargs)  # Inference mode does not, and so hides which calls make views.
        if result is NotImplemented:
            result = dequantizing(func, args, kwargs)
        return result

    # These methods reach a tensor's memory without an operator.

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(NO_MEMORY)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(NO_MEMORY)

    def apply_(self, *args: Any) -> NoReturn:  # type: ignore[override]
        refuse_write("an elementwise Python function")

    map_ = map2_ = apply_  # type: ignore[assignment]


class DequantizedView(ReadOnly):
    """A view that cuts blocks or changes their shape. It holds the values as they were when it was taken."""

    _dense: Tensor

    @staticmethod
    @internals.never_compiled
    def __new__(cls, dense: Tensor) -> "DequantizedView":
        view: DequantizedView = internals.make_wrapper(
            cls, dense.shape, dense.stride(), dense.storage_offset(), dtype=dense.dtype, device=dense.device
        )
        internals.forbid_data_access(view, NO_MEMORY)
        view._dense = dense
        return view

    def _read(self) -> Tensor:
        return self._dense

    @classmethod
    @internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == SET_DATA:
            refuse_write("assigning to .data")
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented  # A QuantizedTensor beside it may have a kernel for the call.
        with internals.without_subclass_functions():
            return func(*args, **(kwargs or {}))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_dense"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: None, shape: Any, strides: Any) -> "DequantizedView":
        return DequantizedView(parts["_dense"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DequantizedView({self._dense})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._dense.clone()


SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def dequantizing(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an ATen operator on the values of its read-only arguments."""
    if any(isinstance(tensor, ReadOnly) for tensor in _items(internals.written_arguments(operator, args, kwargs))):
        refuse_write(operator)
    if operator.overloadpacket is torch.ops.aten.set_:  # Later writes to its first argument would reach only a copy.
        refuse_write("a tensor that shares memory through set_")
    result = operator(*_values(args), **{name: _values(value) for name, value in kwargs.items()})
    if not (operator.is_view and isinstance(args[0], ReadOnly)):
        return result
    with like_in_inference(args[0]):
        return DequantizedView(result) if isinstance(result, Tensor) else [DequantizedView(view) for view in result]


def like_in_inference(base: Tensor) -> torch.inference_mode:
    """Returns the mode in which to make a view of `base`: PyTorch needs both or neither to be inference tensors."""
    return torch.inference_mode(base.is_inference())


def _values(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_values(item) for item in argument]
    return argument._read() if isinstance(argument, ReadOnly) else argument


def _items(arguments: Iterable[Any]) -> list[Any]:
    return [item for argument in arguments for item in (argument if isinstance(argument, list | tuple) else [argument])]
