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
    dtype: torch.dtype = torch.bfloat16  # The nominal one, if there is a format.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        return self._replace(parts=tuple(map(function, self.parts)))

    def operand(self) -> Operand:
        if self.format is None:
            return self.parts[0]
        codes, scales = self.parts
        return QuantizedTensor.from_parts(codes, scales, self.format)._with_dtype(self.dtype)

    def __str__(self) -> str:
        return f"{self.format} in {self.parts[0].dtype}" if self.format else str(self.parts[0].dtype)


def as_rows(name: str, operand: Operand) -> Rows:
    """Takes an operand apart. A scale that rows share is repeated for each, so that a cut may fall anywhere."""
    if not isinstance(operand, QuantizedTensor):
        return Rows((operand,))
    if operand.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(operand.shape)}, and when it is quantised must be a matrix")
    if operand._form.row.is_for_weights:
        raise ValueError(f"{name} is in {operand.format!r}, which is for weights and is not sent between ranks")
    count, format, scales = len(operand), operand.format, operand._scales.contiguous()
    scales = scales.mT if operand._form.transposed else scales
    if format == "fp8":
        return Rows((operand.codes, scales.reshape(1, 1).expand(count, 1)), "fp8_row", operand.dtype)
    if format == "fp8_block":
        return Rows((operand.codes, scales.repeat_interleave(_BLOCK_ROWS, 0)[:count]), "fp8_group", operand.dtype)
    if operand._form.transposed:
        raise ValueError(f"{name} is a transposed {format!r}, whose blocks cross its rows; quantise it as it stands")
    return Rows((operand.codes, scales), format, operand.dtype)


def plain(operand: Operand, dtype: torch.dtype) -> Tensor:
    """Dequantises an operand for a gradient's product, in which its blocks would cross K."""
    return operand.dequantize(dtype) if isinstance(operand, QuantizedTensor) else operand
