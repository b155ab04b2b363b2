"""PyTorch's functions that are made of others, written with the stand-ins' own methods.

Each takes PyTorch's arguments, and raises NotImplementedError for those that an epilogue cannot serve.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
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
    """A sum over indices of two operands is a product. Anything else permutes, multiplies elementwise and sums."""
    operands = tuple(operands[0]) if isinstance(operands[0], tuple | list) else operands
    terms, result = _subscripts(equation, [tensor.ndim for tensor in operands])
    summed = [index for index in "".join(terms) if index not in result]
    if len(set(summed)) < len(summed):
        return _contracted(list(zip(terms, operands, strict=True)), result)
    indices, factors = result + "".join(summed), []
    for term, tensor in zip(terms, operands, strict=True):
        factors.append(_ordered(tensor, term, indices)[tuple(slice(None) if at in term else None for at in indices)])
    value: Tensor = functools.reduce(operator.mul, factors)
    return value.sum(list(range(len(result), len(indices)))) if summed else value


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns the indices of each operand and of the result, with others than letters for what `...` covers."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, term) for term in (*terms, result)):
        raise NotImplementedError
    covered = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(chr(256 + index) for index in range(max(covered)))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, covered, strict=True)]
    once = sorted(index for index in left if index.isalpha() and left.count(index) == 1)
    result = result.replace("...", spare) if arrow else spare + "".join(once)
    is_plain = all(len(set(term)) == len(term) == rank for term, rank in zip(terms, ranks, strict=True))
    if not is_plain or len(set(result) & set("".join(terms))) != len(result):
        raise NotImplementedError
    return terms, result


def _ordered(tensor: Tensor, term: str, indices: str) -> Tensor:
    return tensor.permute([term.index(index) for index in indices if index in term])


def _contracted(operands: list[tuple[str, Tensor]], result: str) -> Tensor:
    """The operand that has the result's last index goes on the right, so that the product is stored as it is read."""
    if len(operands) != 2:
        raise NotImplementedError
    last = [index for index in result if sum(index in term for term, _ in operands) == 1][-1:]
    (left, a), (right, b) = operands[::-1] if last and last[0] in operands[0][0] else operands
    batch, rows, columns = (
        "".join(index for index in result if (index in left, index in right) == sides)
        for sides in ((True, True), (True, False), (False, True))
    )
    inner = "".join(index for index in left if index not in result)
    if set(inner) != set(right) - set(result) or any(
        a.shape[left.index(at)] != b.shape[right.index(at)] for at in inner
    ):
        raise NotImplementedError  # One operand would have to be summed, or broadcast along K, first.
    row_sizes, column_sizes = [a.shape[left.index(at)] for at in rows], [b.shape[right.index(at)] for at in columns]
    # With no batch, rows that do not lie as one dimension can be the kernel's batch, and need no copy.
    a_groups = [*batch, rows, inner] if batch or not rows else [*rows, inner]
    product = _merged(a, left, a_groups) @ _merged(b, right, [*batch, inner, columns])
    product = product.reshape([*product.shape[: len(batch)], *row_sizes, *column_sizes])
    return _ordered(product, batch + rows + columns, result)


def _merged(tensor: Tensor, term: str, groups: list[str]) -> Tensor:
    """Returns the tensor with one dimension for each group of its indices."""
    sizes = [[tensor.shape[term.index(index)] for index in group] or [1] for group in groups]
    return _ordered(tensor, term, "".join(groups)).reshape([functools.reduce(operator.mul, each) for each in sizes])


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """As in PyTorch, the default `eps` is that of the dtype that it computes in, and the weight's dtype is ignored."""
    shape, count = tuple(normalized_shape), len(normalized_shape)
    fits = count and shape == tuple(input.shape[-count:]) and (weight is None or shape == tuple(weight.shape))
    if not fits or not input.is_floating_point():
        raise NotImplementedError
    wide = input if input.dtype == torch.float64 else input.float()
    epsilon = torch.finfo(wide.dtype).eps if eps is None else eps
    normed = wide * ((wide * wide).mean(tuple(range(-count, 0)), keepdim=True) + epsilon).rsqrt()
    return (normed if weight is None else normed * weight).to(_rms_norm_dtype(input))


def _rms_norm_dtype(input: Tensor) -> torch.dtype:
    """CUDA's autocast widens the result in PyTorch 2.14 and not in 2.11, so this asks, of a tensor with no rows."""
    if not (input.is_cuda and torch.is_autocast_enabled("cuda")):
        return input.dtype
    return torch.rms_norm(torch.empty(0, 8, dtype=input.dtype, device=input.device), (8,)).dtype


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
