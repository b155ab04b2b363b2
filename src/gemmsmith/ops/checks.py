"""Checks a call's arguments, at the door. Sizes may be symbolic, and no check here reads an address."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.frontend.quantized import QuantizedTensor, is_plain
from gemmsmith.ir.pointwise import ACTIVATIONS
from gemmsmith.planning.schedule import Schedule, to_text

INDEX_DTYPES = (torch.int32, torch.int64)

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_OTHER_OPERANDS = (torch.complex64, torch.complex128, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LARGEST_DIMENSION = 2**31 - 1


class Options(NamedTuple):
    """What a call says apart from its tensors and scalars, as plain values that torch.library can carry."""

    linear: bool  # `b` is a weight, [N, K].
    activation: str | None
    out_dtype: torch.dtype | None
    schedule: str
    batch_invariant: bool
    keep_preactivation: bool = False

    @property
    def names(self) -> tuple[str, str]:
        return ("x", "weight") if self.linear else ("a", "b")


class Terms(NamedTuple):
    """The tensors and scalars of a call. With `offsets` it is a ragged product, whose bias has a row for each group."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    c: Tensor | None = None
    offsets: Tensor | None = None
    alpha: float = 1
    beta: float = 1


@contextmanager
def naming_group(group: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"group {group}: {error}") from None


def check_tensor(name: str, value: Any) -> None:
    if not is_plain(value):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_operands(names: tuple[str, str], values: tuple[Any, Any]) -> None:
    """Of which at least one is not a plain tensor."""
    plain = {name: value for name, value in zip(names, values, strict=True) if not isinstance(value, QuantizedTensor)}
    for name, value in plain.items():
        check_tensor(name, value)
    for name, value in plain.items():
        if value.dtype not in FLOATS:
            raise TypeError(
                f"{name} is {value.dtype}; beside a quantised operand it must be a float of 16 bits or more, "
                "or a QuantizedTensor"
            )


def check_blocks(name: str, block: tuple[int, int], along_k: bool) -> None:
    if block in ((1, 32), (1, 128)) and not along_k:
        raise ValueError(
            f"{name} has 1x{block[1]} blocks that do not run along K; quantise it with K as its last "
            "dimension, and then transpose it if need be"
        )


def check_dense(name: str, tensor: Tensor) -> None:
    # Dynamo takes no sparse tensor, and forbids asking for the layout in a backward pass.
    if not torch.compiler.is_dynamo_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
        raise TypeError(f"{name} must be a dense tensor, not a {'nested' if tensor.is_nested else tensor.layout} one")


def checked_number(name: str, value: Any) -> float:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is an integer of more than 64 bits; give it as a float")
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return value  # type: ignore[return-value]
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name} must be a real number, not {type(value).__name__}")


def check_activation(activation: Any) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(
            f"activation={activation!r} is unknown; use one of {', '.join(map(repr, ACTIVATIONS))}, or a function"
        )


def check_out_dtype(out_dtype: Any) -> None:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype or the name of a format, not {out_dtype!r}")


def schedule_text(schedule: Any) -> str:
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a gemmsmith.Schedule, not {type(schedule).__name__}")
    return to_text(schedule)


def checked_result(terms: Terms, out: Tensor | None, options: Options) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype."""
    (a, b, bias, c, offsets, *_), (name_a, name_b) = terms, options.names
    for name, tensor in ((name_a, a), (name_b, b), ("bias", bias), ("c", c), ("offsets", offsets), ("out", out)):
        if tensor is None:
            continue
        check_dense(name, tensor)
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device} and {name_a} on {a.device}; all must be on one device")
    dtype = _result_dtype(a, b, out, options)
    if offsets is None:
        shape = product_shape(a.shape, b.shape, options.linear, options.names)
    else:
        _check_offsets(offsets)
        shape = ragged_shape(a.shape, b.shape, offsets.shape[0])
    allowed = dict.fromkeys((a.dtype, dtype, torch.float32) if a.dtype in FLOATS else (dtype,))
    for name, tensor in (("bias", bias), ("c", c)):
        if tensor is None:
            continue
        if tensor.dtype not in allowed:
            raise TypeError(f"{name} is {tensor.dtype} and must be {' or '.join(map(str, allowed))}")
        whose, target = "the result's", shape
        if name == "bias" and offsets is not None:
            whose, target = "a row for each group,", (offsets.shape[0], shape[-1])
        if not broadcasts_to(tensor.shape, target):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {whose} {target}")
    if out is not None and tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)} and the result has {shape}")
    return shape, dtype


def _result_dtype(a: Tensor, b: Tensor, out: Tensor | None, options: Options) -> torch.dtype:
    name_a, name_b = options.names
    if a.dtype != b.dtype:
        raise TypeError(f"{name_a} is {a.dtype} and {name_b} is {b.dtype}; both must have one dtype")
    if a.dtype not in FLOATS + _OTHER_OPERANDS:
        raise TypeError(f"{name_a} is {a.dtype}; operands must be floats of 16 bits or more, complex or integers")
    name, dtype = ("out", out.dtype) if out is not None else ("out_dtype", options.out_dtype or a.dtype)
    if options.out_dtype not in (None, dtype):
        raise TypeError(f"out is {dtype} and out_dtype is {options.out_dtype}; they must agree")
    allowed = FLOATS if a.dtype in FLOATS else (a.dtype,)
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}; with {a.dtype} operands it must be {' or '.join(map(str, allowed))}")
    if options.activation and a.dtype not in FLOATS:
        raise TypeError(f"activation={options.activation!r} needs floating-point operands, not {a.dtype}")
    return dtype


def _check_sizes(name: str, shape: Sequence[int]) -> None:
    if any(isinstance(size, int) and size > _LARGEST_DIMENSION for size in shape):
        raise ValueError(f"{name} has shape {tuple(shape)}, and a dimension may be at most 2^31 - 1")


def _check_offsets(offsets: Tensor) -> None:
    if offsets.dtype not in INDEX_DTYPES:
        raise TypeError(f"offsets is {offsets.dtype} and must be torch.int32 or torch.int64")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)} and must be [G], with an end for each group")


def ragged_shape(a: Sequence[int], b: Sequence[int], groups: int) -> tuple[int, ...]:
    """`[T, K]` by `[G, K, N]`, or `[M, T]` by `[T, N]`."""
    shapes = f"a has shape {tuple(a)} and b has shape {tuple(b)}"
    if len(a) != 2 or len(b) not in (2, 3):
        raise ValueError(f"{shapes}: with offsets they must be [T, K] and [G, K, N], or [M, T] and [T, N]")
    if len(b) == 3 and b[0] != groups:
        raise ValueError(f"offsets has {groups} groups and b, of shape {tuple(b)}, has {b[0]}")
    if a[1] != b[-2]:
        raise ValueError(f"{shapes}: their inner sizes, {a[1]} and {b[-2]}, must be equal")
    _check_sizes("a", a)
    _check_sizes("b", b)
    return (a[0], b[2]) if len(b) == 3 else (groups, a[0], b[1])


def product_shape(a: Sequence[int], b: Sequence[int], linear: bool, names: tuple[str, str]) -> tuple[int, ...]:
    """By the rules of `torch.matmul`, or of `F.linear`."""
    for name, shape in zip(names, (a, b), strict=True):
        if len(shape) == 0:
            raise ValueError(f"{name} must have at least one dimension")
        _check_sizes(name, shape)
    if linear and len(b) > 2:
        raise ValueError(f"{names[1]} has shape {tuple(b)} and must be [N, K] or [K]")

    def mismatch(what: str) -> ValueError:
        return ValueError(f"{names[0]} has shape {tuple(a)} and {names[1]} has shape {tuple(b)}: {what}")

    k, columns = (b[-1], b[:-1]) if linear or len(b) == 1 else (b[-2], b[-1:])
    if a[-1] != k:
        raise mismatch(f"their inner sizes, {a[-1]} and {k}, must be equal")
    for size_a, size_b in zip(reversed(a[:-2]), reversed(b[:-2]), strict=False):
        if size_a != 1 and size_b != 1 and size_a != size_b:
            raise mismatch(f"their batch sizes {size_a} and {size_b} do not broadcast")
    return (*broadcast_shape(a[:-2], b[:-2]), *a[-2:-1], *columns)


def broadcast_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """Of two shapes that are known to broadcast."""
    rank = max(len(a), len(b))
    pairs = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (a, b)), strict=True)
    return tuple(size_b if size_a == 1 else size_a for size_a, size_b in pairs)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in pairs)
