"""PyTorch's pointwise operations, casts, constants and reductions, in terms of a program's.

Each function takes the recording and then PyTorch's own arguments, with nodes for tensors. Its result is a new tensor.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.frontend.products import FLOATS
from gemmsmith.frontend.recording import Recording
from gemmsmith.ir.program import VIEWS, Cut, Node
from gemmsmith.ir.sizes import Symbolic, symbols_in

Spelling = Callable[..., Any]

_FP32_UNDER_CUDA_AUTOCAST = ("exp", "log", "reciprocal", "rsqrt", "pow", "square", "softplus", "sum")
_POWERS: dict[float, Spelling] = {
    1: lambda f, x: f("copy", x),
    2: lambda f, x: f("mul", x, x),
    3: lambda f, x: f("mul", f("mul", x, x), x),
    -1: lambda f, x: f("div", 1, x),
    -2: lambda f, x: f("div", 1, f("mul", x, x)),
    0.5: lambda f, x: f("sqrt", x),
    -0.5: lambda f, x: f("rsqrt", x),
}


def _scaled(f: Any, value: Any, alpha: Any) -> Any:
    return value if alpha == 1 else f("mul", value, alpha)


def _clamp(f: Any, input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else f("clamp_min", input, min)
    return input if max is None else f("clamp_max", input, max)


def _hardtanh(f: Any, input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    return f("where", f("le", input, min_val), min_val, f("where", f("ge", input, max_val), max_val, input))


def _power(f: Any, input: Any, exponent: Any) -> Any:
    known = type(exponent) in (int, float) and exponent in _POWERS
    return _POWERS[exponent](f, input) if known else f("pow", input, exponent)


def _unary(name: str) -> Spelling:
    return lambda f, input: f(name, input)


def _binary(name: str) -> Spelling:
    return lambda f, input, other: f(name, input, other)


# These take a function that applies a row of the pointwise table. The result has the promoted dtype of the arguments,
_PROMOTING: dict[str, Spelling] = {
    "add": lambda f, input, other, *, alpha=1: f("add", input, _scaled(f, other, alpha)),
    "sub": lambda f, input, other, *, alpha=1: f("sub", input, _scaled(f, other, alpha)),
    "rsub": lambda f, input, other, *, alpha=1: f("sub", other, _scaled(f, input, alpha)),
    "addcmul": lambda f, input, tensor1, tensor2, *, value=1: f(
        "add", input, _scaled(f, f("mul", tensor1, tensor2), value)
    ),
    **{name: _binary(name) for name in ("mul", "maximum", "minimum")},
    **{name: _unary(name) for name in ("neg", "abs", "relu", "silu")},
    "pow": _power,
    "square": lambda f, input: f("mul", input, input),
    "clamp": _clamp,
    "clamp_min": lambda f, input, min: f("clamp_min", input, min),
    "clamp_max": lambda f, input, max: f("clamp_max", input, max),
    "hardtanh": _hardtanh,
    "relu6": lambda f, input: _hardtanh(f, input, 0.0, 6.0),
    "leaky_relu": lambda f, input, negative_slope=0.01: f("leaky_relu", input, negative_slope),
    "gelu": lambda f, input, *, approximate="none": f({"none": "gelu", "tanh": "gelu_tanh"}[approximate], input),
    "softplus": lambda f, input, beta=1, threshold=20: f("softplus", input, beta, threshold),
    "softsign": lambda f, input: f("div", input, f("add", f("abs", input), 1)),
    "tanhshrink": lambda f, input: f("sub", input, f("tanh", input)),
    "where": lambda f, condition, input, other: f("where", condition, input, other),
}
# or a floating-point one even where they have none,
_FLOATING: dict[str, Spelling] = {
    **{name: _unary(name) for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid")},
    "ndtr": _unary("ndtr"),
    "reciprocal": lambda f, input: f("div", 1, input),
    "div": lambda f, input, other, *, rounding_mode=None: {None: f}[rounding_mode]("div", input, other),
}
# or bool.
_LOGICAL: dict[str, Spelling] = {
    **{name: _binary(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": lambda f, input: f("ne", input, input),
    "isinf": lambda f, input: f("eq", f("abs", input), math.inf),
    "isfinite": lambda f, input: f("lt", f("abs", input), math.inf),
    "logical_not": lambda f, input: f("eq", input, 0),
    "logical_and": lambda f, input, other: f("where", input, f("ne", other, 0), 0),
    "logical_or": lambda f, input, other: f("where", input, 1, f("ne", other, 0)),
}
_LOGICAL |= {name.replace("logical", "bitwise"): form for name, form in _LOGICAL.items() if "logical" in name}


def check_dtypes(recording: Recording, *dtypes: torch.dtype) -> None:
    for dtype in dtypes:
        if dtype not in (*FLOATS, torch.bool):
            raise recording.refuse(f"it involves {dtype}, and an epilogue has only floats of 16 bits or more, and bool")


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else dtype != torch.bool


def _number_dtype(number: Any) -> torch.dtype:
    if type(number) is Symbolic:
        is_float = number.operation == "truediv" or any(name[0] == "n" for name in symbols_in(number))
        terms = () if number.operation == "symbol" else number.arguments
        is_float = is_float or any(_number_dtype(term).is_floating_point for term in terms)
        return torch.get_default_dtype() if is_float else torch.int64
    if isinstance(number, int):
        return torch.bool if isinstance(number, bool) else torch.int64
    return torch.get_default_dtype()


def promoted(values: Sequence[Any]) -> torch.dtype:
    """By PyTorch's rule: tensors with no dimensions, and then numbers, count only if they are of a higher category."""
    tensors = [value for value in values if isinstance(value, Node)]
    ranks = [node.dtype for node in tensors if node.ndim], [node.dtype for node in tensors if not node.ndim]
    numbers = [_number_dtype(value) for value in values if isinstance(value, int | float | Symbolic)]
    return max((functools.reduce(torch.promote_types, dtypes) for dtypes in (*ranks, numbers) if dtypes), key=_category)


def _under_autocast(recording: Recording, name: str, dtype: torch.dtype) -> torch.dtype:
    widens = name in _FP32_UNDER_CUDA_AUTOCAST and recording.device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return torch.promote_types(dtype, torch.float32) if widens else dtype


def _operand(recording: Recording, value: Any) -> Any:
    if isinstance(value, Node):
        check_dtypes(recording, *[value.dtype] * (value.operation != "number" or value.ndim > 0))
        return value
    return value if type(value) is Symbolic else float(value)


def _pointwise(name: str, form: Spelling, recording: Recording, *args: Any, **kwargs: Any) -> Node:
    given = [*args, *(value for key, value in kwargs.items() if key not in ("alpha", "value"))]
    dtype = promoted(given)
    if name.startswith("bitwise") and dtype != torch.bool:
        raise recording.refuse(f"it takes the bits of {dtype}")
    if name in _FLOATING and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    dtype = torch.bool if name in _LOGICAL else _under_autocast(recording, name, dtype)
    check_dtypes(recording, dtype)
    if dtype == torch.bool and name not in (*_LOGICAL, "add", "mul", "maximum", "minimum", "where"):
        raise recording.refuse("it is arithmetic on bool; cast to a float first")

    def apply(operation: str, *values: Any) -> Node:
        return recording.apply(operation, *[_operand(recording, value) for value in values], dtype=dtype)

    value: Node = form(apply, *args, **kwargs)
    return apply("ne", value, 0) if dtype == torch.bool and name == "add" else value


def _masked_fill(recording: Recording, input: Node, mask: Node, value: Any) -> Node:
    if input.dtype == torch.bool:
        value = convert(recording, value, torch.bool) if isinstance(value, Node) else bool(recording.ask(value))
    operands = [_operand(recording, item) for item in (mask, value, input)]
    return recording.apply("where", *operands, dtype=input.dtype)


def convert(recording: Recording, value: Node, dtype: torch.dtype) -> Node:
    """Casts as `Tensor.to` does, which rounds."""
    if dtype == value.dtype and not value.is_quantized:
        return value
    check_dtypes(recording, dtype)
    if value.is_quantized:
        return recording.apply("copy", recording.dequantize(value.arguments, value.attribute, dtype))
    base = _operand(recording, value).arguments[0] if value.operation in VIEWS else value
    if dtype == torch.bool:
        return recording.apply("ne", value, 0.0, dtype=dtype)
    if base.operation == "reduce" and base not in recording.rounded_sums:  # Its first cast is the one rounding.
        value = recording.cast(value, dtype)
        recording.rounded_sums |= {value, *value.arguments}
        return value
    rounding = "copy" if dtype == torch.float64 else f"to_{str(dtype).removeprefix('torch.')}"
    return recording.apply(rounding, value, dtype=dtype)


def _clone(recording: Recording, input: Node, *, memory_format: Any = None) -> Node:
    return recording.apply("copy", input) if input.is_pointwise or input.operation == "product" else input


def _rounded(number: float, dtype: torch.dtype) -> float:
    if not dtype.is_floating_point or number == 0 or not math.isfinite(number):
        return float(bool(number) if dtype == torch.bool else number if dtype.is_floating_point else int(number))
    limits = torch.finfo(dtype)
    spacing = max(2.0 ** (math.frexp(number)[1] - 1), limits.tiny) * limits.eps
    rounded = round(number / spacing) * spacing
    return math.copysign(math.inf if abs(rounded) > limits.max else rounded, number)


def _full(
    recording: Recording, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, **placement: Any
) -> Node:
    if placement.keys() - {"layout", "memory_format", "pin_memory"} and placement.get("requires_grad", True):
        raise TypeError(placement)
    if not isinstance(fill_value, int | float | Symbolic):
        raise recording.refuse("it makes a tensor of constants; make it outside and pass it in")
    dtype = dtype or _number_dtype(fill_value)
    check_dtypes(recording, *[dtype] * bool(size))
    if type(fill_value) is Symbolic and dtype in FLOATS:
        return convert(recording, recording.number(fill_value, tuple(size)), dtype)
    return recording.number(_rounded(recording.ask(fill_value), dtype), tuple(size), dtype)


def _tensor(recording: Recording, data: Any, **options: Any) -> Node:
    """Only one number can be a constant, though it may be in lists."""
    size: tuple[int, ...] = ()
    while type(data) in (tuple, list) and len(data) == 1:
        size, data = (*size, 1), recording.nodes_of(data[0])
    return _full(recording, size, data, **options)


def sizes_of(given: Sequence[Any]) -> tuple[Any, ...]:
    """PyTorch takes sizes one by one, or as one sequence."""
    return tuple(given[0]) if len(given) == 1 and type(given[0]) in (tuple, list) else tuple(given)


def _like(recording: Recording, input: Node, size: Any, fill_value: Any, dtype: Any = None, **placement: Any) -> Node:
    return _full(recording, size, fill_value, dtype=dtype or input.dtype, **placement)


def _fills(name: str, value: float) -> dict[str, Spelling]:
    return {
        name: lambda r, *size, **options: _full(r, options.pop("size", sizes_of(size)), value, **options),
        f"{name}_like": lambda r, input, **options: _like(r, input, input.shape, value, **options),
        f"new_{name}": lambda r, input, *size, **options: _like(
            r, input, options.pop("size", sizes_of(size)), value, **options
        ),
    }


def _reduce(
    name: str, recording: Recording, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    value = _operand(recording, input)
    if (dtype is not None and dtype != torch.promote_types(dtype, value.dtype)) or dtype == torch.float64:
        value = convert(recording, value, dtype)
    counts = name == "sum" and value.dtype == torch.bool
    dtype = dtype or _under_autocast(recording, name, torch.int64 if counts else value.dtype)
    check_dtypes(recording, dtype)
    listed = [] if dim is None else [dimension_of(value, index) for index in sizes_of([dim])]
    if len(set(listed)) < len(listed):
        raise recording.refuse(f"it names a dimension twice in {dim}")
    dimensions = listed if listed and value.ndim else list(range(value.ndim))
    if not dimensions:
        return convert(recording, value, dtype)
    reduced = recording.reduce(name, value, dimensions, dtype)
    shape = [size for index, size in enumerate(reduced.shape) if keepdim or index not in dimensions]
    return recording.reshape(reduced, tuple(shape))


def dimension_of(value: Node, index: Any, spare: int = 0) -> int:
    rank = max(1, value.ndim + spare)
    if type(index) is not int or not -rank <= index < rank:
        raise IndexError(f"dimension {index!r} is out of range for a tensor of {value.ndim} dimensions")
    return index % rank


def _extreme(name: str, recording: Recording, input: Node, other: Any = None, *args: Any, **kwargs: Any) -> Node:
    if isinstance(other, Node):
        return _pointwise(f"{name}imum", _PROMOTING[f"{name}imum"], recording, input, other)
    if name == "min" or other is not None or args or kwargs:
        raise recording.refuse("an epilogue keeps no indices, and no minimum of a whole result; use amax")
    return _reduce("amax", recording, input)


def _cat(recording: Recording, tensors: Sequence[Node], dim: int = 0) -> Node:
    if not tensors or not all(part.ndim for part in tensors):
        raise recording.refuse("it needs one tensor or more, each with a dimension or more")
    dtype, rank = promoted(tensors), max(part.ndim for part in tensors)
    # A tensor of shape (0,) may stand beside any others, and counts only for the dtype.
    tensors = [part for part in tensors if part.ndim == rank or part.ndim > 1 or recording.ask(part.shape[0])]
    if any(part.ndim != rank for part in tensors):
        raise recording.refuse("its tensors differ in their numbers of dimensions")
    dim = dimension_of(tensors[0], dim)
    before, after = tensors[0].shape[:dim], tensors[0].shape[dim + 1 :]
    for part in tensors:
        message = "tensors of shapes {} and {} cannot be joined"
        recording.require_shape(part.shape, (*before, part.shape[dim], *after), message, tensors[0].shape, part.shape)
    parts = [convert(recording, _operand(recording, part), dtype) for part in tensors]
    if len(parts) == 1:
        return _clone(recording, parts[0])
    bounds = list(itertools.accumulate([part.shape[dim] for part in parts], initial=0))
    cuts = [Cut(dim, *pair) for pair in itertools.pairwise(bounds)]
    return recording.assemble(parts, cuts, (*before, bounds[-1], *after), dtype)


def _stack(recording: Recording, tensors: Sequence[Node], dim: int = 0) -> Node:
    if len({part.ndim for part in tensors}) != 1:
        raise recording.refuse("it needs one tensor or more, all of one shape")
    dim = dimension_of(tensors[0], dim, spare=1)
    return _cat(recording, [recording.reshape(one, (*one.shape[:dim], 1, *one.shape[dim:])) for one in tensors], dim)


def _dropout(recording: Recording, input: Node, p: Any = 0.5, training: bool = True, train: bool = True) -> Node:
    if training and train and recording.ask(p):
        raise recording.refuse("an epilogue draws no random numbers")
    return input


SPELLINGS: dict[str, Spelling] = {
    **{name: functools.partial(_pointwise, name, form) for name, form in (_PROMOTING | _FLOATING | _LOGICAL).items()},
    **{name: functools.partial(_reduce, name) for name in ("sum", "mean", "amax")},
    **{name: functools.partial(_extreme, name) for name in ("max", "min")},
    **_fills("zeros", 0.0),
    **_fills("ones", 1.0),
    "full": _full,
    "full_like": lambda r, input, fill_value, **options: _like(r, input, input.shape, fill_value, **options),
    "new_full": _like,
    "new_tensor": lambda r, input, data, dtype=None, **options: _tensor(r, data, dtype=dtype or input.dtype, **options),
    "tensor": _tensor,
    "scalar_tensor": lambda r, s, dtype=None, **options: _full(
        r, (), s, dtype=dtype or torch.get_default_dtype(), **options
    ),
    "masked_fill": _masked_fill,
    "clone": _clone,
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": _stack,
    "dropout": _dropout,
}

ALIASES = {
    "multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "negative": "neg", "absolute": "abs",
    "clip": "clamp", "expit": "sigmoid", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt",
    "greater_equal": "ge",
    **dict.fromkeys(("dropout1d", "dropout2d", "dropout3d", "feature_dropout"), "dropout"),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), "dropout"),
}  # fmt: skip
