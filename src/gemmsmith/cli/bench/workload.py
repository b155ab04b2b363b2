"""What the benchmark needs to know of a case, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs

Product = Callable[..., Any]  # Takes a case's operands, and returns a tensor or several.
Exact = tuple[int, Any, Tensor]  # Which result, a subscript of it, and its values in float64.

_CHECKED_ELEMENTS = 1 << 24  # Of float64 at a time.


class Workload(ABC):
    eager = False  # Whether it is timed as eager calls, host and all, and not in a graph.
    roundings = 1  # On the way from the operands to a result.
    rounded_to: torch.dtype | None = None  # If that is narrower than the results' dtype.
    checked: tuple[str, ...] = ("rival", "gemmsmith")  # The contenders whose results are those of `exact`.

    @property
    def family(self) -> str:
        """The name of the part of its suite that is also summed up by itself, if any."""
        return ""

    @property
    def expected_squares(self) -> int:
        """The sum of a result's squares, on average over random operands, or 0 if that is not known."""
        return 0

    def tolerance(self, dtype: torch.dtype) -> float:
        """Returns the largest relative error that rounding explains in a result of this dtype."""
        return float(self.roundings**0.5 * torch.finfo(self.rounded_to or dtype).eps)

    def precision(self) -> AbstractContextManager[None]:
        """Sets PyTorch's precision for fp32 products, under which the case is compiled, checked and timed."""
        return nullcontext()

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def operands(self, device: str) -> tuple[Any, ...]: ...

    @abstractmethod
    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        """Returns "gemmsmith" and "rival", and perhaps a "compiled" rival and our "plain" product."""

    @abstractmethod
    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any: ...

    @abstractmethod
    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]: ...

    @abstractmethod
    def shrunk(self, limit: int) -> "Workload": ...


def normal(shape: tuple[int, ...], device: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Returns random values. Zeros would draw less power and run faster."""
    return (torch.empty if device == "meta" else torch.randn)(shape, dtype=dtype, device=device)


def in_float64(operand: Tensor) -> Tensor:
    return operand.double()


def row_blocks(rows: int, row_elements: int) -> Iterator[tuple[Any, ...]]:
    """Yields subscripts that cut a matrix into pieces small enough to hold in float64."""
    count = max(1, _CHECKED_ELEMENTS // row_elements)
    return ((..., slice(first, first + count), slice(None)) for first in range(0, rows, count))
