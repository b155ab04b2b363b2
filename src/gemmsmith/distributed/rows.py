"""An operand as plain tensors that can be cut, sent and joined by rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor

Operand = Tensor | QuantizedTensor

_BLOCK_ROWS = 128


class Rows(NamedTuple):
    parts: tuple[Tensor, ...]  # The tensor, or its codes and scales.
    format: str | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return Rows(tuple(map(function, self.parts)), self.format)

    def operand(self) -> Operand:
        if self.format is None:
            return self.parts[0]
        codes, scales = self.parts
        return QuantizedTensor.from_parts(codes, scales, self.format)

    def __str__(self) -> str:
        return f"{self.format} in {self.parts[0].dtype}" if self.format else str(self.parts[0].dtype)


def as_rows(name: str, operand: Operand) -> Rows:
    """A scale that rows share is repeated for each, which changes no value and lets a cut fall anywhere."""
    if isinstance(operand, Tensor):
        return Rows((operand,))
    if operand.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(operand.shape)}, and when it is quantised must be a matrix")
    (count, width), format, scales = operand.shape, operand.format, operand.scales
    scales = scales.view(torch.uint8) if scales.dtype.itemsize == 1 else scales.float()
    if format == "fp8":
        return Rows((operand.codes, scales.reshape(1, 1).expand(count, 1)), "fp8_row")
    if format == "fp8_block":
        return Rows((operand.codes, scales.repeat_interleave(_BLOCK_ROWS, 0)[:count]), "fp8_group")
    if format == "fp8_row":
        transposed = operand[:0].scales.numel() > 0  # The scales' shape does not tell, for a square.
        scales = scales.reshape(-1, 1)
    else:
        transposed = scales.shape != (count, -(-width // (128 if format == "fp8_group" else 32)))
    if transposed:
        raise ValueError(f"{name} is a transposed {format!r}, whose blocks cross its rows; quantise it as it stands")
    return Rows((operand.codes, scales), format)


def plain(operand: Operand, dtype: torch.dtype) -> Tensor:
    """For a gradient's product, in which the blocks would cross K."""
    return operand if isinstance(operand, Tensor) else operand.dequantize(dtype)
