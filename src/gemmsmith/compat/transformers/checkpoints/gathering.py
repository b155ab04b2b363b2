"""Builds a weight from the rows that a route names: from codes, which are never rounded again, or from plain values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.checkpoints.routes import Route, Run
from gemmsmith.formats.table import BY_ROWS
from gemmsmith.nn.quantizing import quantize_like

_SLICES = 16  # Quantising makes several fp32 copies, so a weight goes through it in this many slices.


def gathered(route: Route, read: Callable[[str], QuantizedTensor]) -> QuantizedTensor:
    """Returns the weight that a route describes. A scale is repeated where the rows that shared it are parted."""
    matrices = [_matrix(runs, read) for runs in route.matrices]
    return QuantizedTensor.stack(_alike(matrices)) if route.is_stacked else matrices[0]


def filled(like: Tensor, route: Route, read: Callable[[str], Tensor], device: Any) -> Tensor:
    """Returns plain values in the dtype and the format of `like`, with the bits that `gs.quantize` gives the whole."""
    weight = torch.empty_like(like, device=device)
    for index, runs in enumerate(route.matrices):
        matrix, values = weight[index] if route.is_stacked else weight, _matrix(runs, read)
        if isinstance(matrix, QuantizedTensor):
            _quantize_into(matrix, values, -(-_SLICES // len(route.matrices)))
        else:
            matrix.copy_(values)
    return weight


def _quantize_into(matrix: QuantizedTensor, values: Tensor, count: int) -> None:
    step = 128 * -(-len(values) // (128 * count))
    slices, extra = values.split(step), []
    if matrix.format in BY_ROWS:  # One scale serves the matrix, so each slice gets a further row of the largest value.
        largest = max(rows.to(matrix.dtype).nan_to_num(0, 0, 0).abs().max().item() for rows in slices)
        extra = [torch.full((1, values.shape[1]), largest, dtype=matrix.dtype, device=matrix.device)]
    for index, rows in enumerate(slices):
        codes = quantize_like(torch.cat([rows.to(matrix.device, matrix.dtype), *extra]), matrix)
        matrix.narrow(0, index * step, len(rows)).copy_(codes.narrow(0, 0, len(rows)))


def _matrix(runs: list[Run], read: Callable[[str], Any]) -> Any:
    return _joined([_piece(read(run.key), run) for run in runs])


def _piece(tensor: Any, run: Run) -> Any:
    matrix = tensor[run.matrix] if tensor.ndim == 3 else tensor
    if run.length == matrix.shape[0]:
        return matrix
    end = run.start + run.length
    if _has_blocks(matrix) and (run.start % 128 or (end % 128 and end < matrix.shape[0])):
        matrix = _by_groups(matrix)
    return matrix.narrow(0, run.start, run.length)


def _joined(pieces: list[Any]) -> Any:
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
