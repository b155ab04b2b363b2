"""A call whose input is a jagged nested tensor, as the same call on the rows of all its sequences at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals


def is_jagged(item: Any) -> bool:
    return isinstance(item, Tensor) and type(item) is not Tensor and item.layout == torch.jagged


def call_jagged(run: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Returns a nested tensor with the offsets of the first argument. `run` computes its values from plain tensors."""
    name, *others = arguments
    x = arguments[name]
    dimension, shortest, longest = internals.jagged_structure(x)
    if dimension == x.ndim - 1:
        raise ValueError(f"{name} is ragged in its last dimension, which a product sums over; use grouped_matmul")
    if x.lengths() is not None:  # What lies between the sequences would reach the scales and the weight's gradient.
        raise ValueError(f"{name} has gaps between its sequences; pass {name}.contiguous()")
    for other in others:
        item, most = arguments[other], 1 if other in ("bias", "c") else 2
        if other == "out" and item is not None:
            raise ValueError(f"out cannot be used with a jagged {name}; leave it out")
        if other == "out_dtype" and isinstance(item, str):
            raise ValueError(f"out_dtype={item!r} cannot be used with a jagged {name}; pass {name}.values()")
        if isinstance(item, Tensor) and (item.is_nested or item.ndim > most):
            kind = "vector" if most == 1 else "matrix"
            raise ValueError(f"beside a jagged {name}, {other} must be one dense {kind}; or pass {name}.values()")
    values = run({**arguments, name: x.values()})
    return torch.nested.nested_tensor_from_jagged(values, x.offsets(), None, dimension, shortest, longest)
