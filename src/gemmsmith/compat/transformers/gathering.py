"""Builds a weight from the rows that a route names. Codes are never rounded again, though scales may be repeated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.routes import Route, Run


def gathered(route: Route, read: Callable[[str], Any], finish: Callable[[Any], Any] = lambda matrix: matrix) -> Any:
    """Returns the weight that a route describes. Each matrix passes through `finish` before any is stacked."""
    matrices = [finish(joined([_piece(read(run.key), run) for run in runs])) for runs in route.matrices]
    if not route.is_stacked:
        return matrices[0]
    return (
        QuantizedTensor.stack(_alike(matrices)) if isinstance(matrices[0], QuantizedTensor) else torch.stack(matrices)
    )


def _piece(tensor: Any, run: Run) -> Any:
    matrix = tensor[run.matrix] if tensor.ndim == 3 else tensor
    if run.length == matrix.shape[0]:
        return matrix
    end = run.start + run.length
    if _has_blocks(matrix) and (run.start % 128 or (end % 128 and end < matrix.shape[0])):
        matrix = _by_groups(matrix)
    return matrix.narrow(0, run.start, run.length)


def joined(pieces: list[Any]) -> Any:
    """Joins the rows of matrices."""
    if len(pieces) == 1:
        return pieces[0]
    if not isinstance(pieces[0], QuantizedTensor):
        return torch.cat(pieces)
    if any(piece.shape[0] % 128 for piece in pieces[:-1]):
        pieces = [_by_groups(piece) if _has_blocks(piece) else piece for piece in pieces]
    joined = QuantizedTensor.cat(_alike(pieces))
    return with_one_scale(joined) if pieces[0].format in ("fp8", "nvfp4") else joined


def _alike(tensors: list[QuantizedTensor]) -> list[QuantizedTensor]:
    """Gives tensors with a scale for several rows one for each row, if any of the others has that."""
    formats = {tensor.format for tensor in tensors}
    if formats == {"fp8_block", "fp8_group"}:
        return [_by_groups(tensor) if _has_blocks(tensor) else tensor for tensor in tensors]
    if formats == {"fp8", "fp8_row"}:
        return [QuantizedTensor.cat([tensor]) for tensor in tensors]
    return tensors


def _has_blocks(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor.format == "fp8_block"


def _by_groups(matrix: QuantizedTensor) -> QuantizedTensor:
    """Returns the same codes with each block's scale repeated for its rows, which can then be cut anywhere."""
    scales = matrix.scales
    rows = torch.arange(matrix.shape[0], device=scales.device) // 128
    return QuantizedTensor.from_parts(matrix.codes, scales[rows], "fp8_group")


def with_one_scale(matrix: QuantizedTensor) -> QuantizedTensor:
    """Undoes what `cat` does to "fp8" and "nvfp4", if every row has the same scale."""
    scales = matrix.scales if matrix.format == "fp8_row" else matrix.global_scale
    if scales is None or matrix.is_meta or not (scales == (first := scales.flatten()[0])).all():
        return matrix
    if matrix.format == "fp8_row":
        return QuantizedTensor.from_parts(matrix.codes, first.reshape(1, 1), "fp8")
    return QuantizedTensor.from_parts(matrix.codes, matrix.scales, "nvfp4", global_scale=first.reshape(1, 1))
