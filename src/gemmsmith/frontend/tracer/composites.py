"""PyTorch's functions that are made of others, written with the stand-ins' own methods.

Each takes PyTorch's arguments, and raises NotImplementedError for those that an epilogue cannot serve.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda loss: loss,
    "mean": lambda loss: loss.mean(),
    "sum": lambda loss: loss.sum(),
}


def _l1_loss(input: Tensor, target: Tensor, reduction: str = "mean", **others: Any) -> Tensor:
    if any(option is not None for option in others.values()):
        raise NotImplementedError
    return _REDUCTIONS[reduction]((input - target).abs())


def _isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    error = (input - other).abs()
    close = (input == other) | (error.isfinite() & (error <= (other * rtol).abs() + atol))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


def _diff(input: Tensor, n: int = 1, dim: int = -1) -> Tensor:
    if n < 1:
        raise NotImplementedError
    for _ in range(n):
        length = input.shape[dim] - 1
        input = input.narrow(dim, 1, length) - input.narrow(dim, 0, length)
    return input


def _sum_to_size(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    wanted = tuple(size if size is not None else sizes[0] if isinstance(sizes[0], tuple | list) else sizes)
    padded = (1,) * (input.ndim - len(wanted)) + wanted
    summed = [at for at, (old, new) in enumerate(zip(input.shape, padded, strict=True)) if new == 1 != old]
    if summed:
        input = input.sum(summed, keepdim=True)
    return input.expand(padded).reshape(wanted) if summed or input.ndim > len(wanted) else input.expand(wanted)


def _einsum(equation: str, *operands: Any) -> Tensor:
    """It permutes, multiplies elementwise and sums. A sum over an index of two operands is a product: write `@`."""
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, once = left.split(","), [index for index in left if index != "," and left.count(index) == 1]
    result = result if arrow else "".join(sorted(once))
    indices = [*result, *(index for index in once if index not in result)]
    is_plain = all(len(set(term)) == len(term) == tensor.ndim for term, tensor in zip(terms, operands, strict=True))
    if "." in equation or not is_plain or sorted(indices) != sorted(set(left) - {","}):
        raise NotImplementedError
    factors = []
    for term, tensor in zip(terms, operands, strict=True):
        ordered = tensor.permute([term.index(index) for index in indices if index in term])
        factors.append(ordered[tuple(slice(None) if index in term else None for index in indices)])
    value: Tensor = functools.reduce(operator.mul, factors)
    return value.sum(list(range(len(result), len(indices)))) if len(indices) > len(result) else value


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if len(normalized_shape) != 1 or normalized_shape[0] != input.shape[-1]:
        raise NotImplementedError
    wide = input if input.dtype == torch.float64 else input.float()
    epsilon = torch.finfo(wide.dtype).eps if eps is None else eps
    normed = wide * ((wide * wide).mean(-1, keepdim=True) + epsilon).rsqrt()
    return (normed if weight is None else normed * weight).to(input.dtype)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "l1_loss": _l1_loss,
    "isclose": _isclose,
    "diff": _diff,
    "sum_to_size": _sum_to_size,
    "rms_norm": _rms_norm,
    "einsum": _einsum,
    "vecdot": lambda input, y, *, dim=-1: (input * y).sum(dim),
    "float_power": lambda input, exponent: (
        (input.double() if isinstance(input, Tensor) else input)
        ** (exponent.double() if isinstance(exponent, Tensor) else exponent)
    ),
}
