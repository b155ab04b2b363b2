"""`summary`, and the warning that a format has missed much of a model."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

import gemmsmith as gs
from gemmsmith.formats.table import WHOLE
from gemmsmith.nn.weights import QuantizableModule, RecipeModule

IGNORED, ADAPTER, _EMBEDDING = "ignore names it", "it is an adapter", "it is an embedding"
SENSITIVE = "a recipe leaves the head and the routers"
_REASON = "_gemmsmith_left_because"
_BY_CHOICE = IGNORED, ADAPTER, _EMBEDDING, SENSITIVE
_MUCH = 0.2  # The share of a model's matrices that may stay plain without a warning.


class _Layer(NamedTuple):
    name: str
    module: nn.Module
    matrices: list[Any]
    reason: str


def note_reason(module: nn.Module, reason: str | None) -> None:
    """Records why `convert` left a module, or that it did not."""
    if reason:
        vars(module)[_REASON] = reason
    else:
        vars(module).pop(_REASON, None)


def _layers(model: nn.Module) -> Iterator[_Layer]:
    """Yields each module that has a parameter of two dimensions or more."""
    for name, module in model.named_modules():
        if matrices := [tensor for tensor in module.parameters(recurse=False) if tensor.ndim > 1]:
            if isinstance(module, nn.Embedding):
                reason = _EMBEDDING
            elif isinstance(module, nn.utils.parametrize.ParametrizationList):
                reason = "its weight is computed"
            elif isinstance(module, QuantizableModule):
                matrices, reason = [getattr(module, name) for name in module.weight_names], ""
            elif isinstance(module, RecipeModule):
                reason = ""
            else:
                reason = "it is not converted" if isinstance(module, nn.Linear) else "convert does not know its class"
            yield _Layer(name or "(model)", module, matrices, vars(module).get(_REASON, reason))


def warn_of_misses(model: nn.Module, asked: str, has_it: Callable[[nn.Module, Any], bool]) -> None:
    """Warns if much of the weights lack what was asked. Embeddings, adapters and ignored layers do not count."""
    layers = list(_layers(model))
    seen = {id(matrix) for layer in layers if layer.reason in _BY_CHOICE for matrix in layer.matrices}
    total, missed = 0, []
    for layer in layers:
        for matrix in (matrix for matrix in layer.matrices if id(matrix) not in seen):
            seen.add(id(matrix))
            total += matrix.numel()
            if not has_it(layer.module, matrix):
                missed.append((matrix.numel(), layer.name, layer.reason))
    if (count := sum(size for size, _, _ in missed)) > _MUCH * total:
        _, name, reason = max(missed, key=lambda miss: miss[0])
        warnings.warn(
            f"{asked} missed {count / total:.0%} of the model's weights. The largest is {name}: {reason}. "
            "gs.nn.summary(model) lists them all",
            stacklevel=4,
        )


def summary(model: nn.Module) -> None:
    """Prints each layer's format and bytes, and why `convert` left any. The total counts a tied weight once.

    >>> summary(gs.nn.convert(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), "mxfp4", ignore=["1"]))
    layer  class   format   bytes  left because
    0      Linear  mxfp4    2,432
    1      Linear  float32    520  ignore names it
    2,952 bytes in all, of which 74% are quantised weights, which are frozen
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    rows = [("layer", "class", "format", "bytes", "left because")]
    for name, module, matrices, reason in _layers(model):
        formats = ", ".join(dict.fromkeys(map(_described, matrices)))
        if isinstance(module, QuantizableModule) and module.activation_format:
            formats += f", inputs in {module.activation_format}"
        if isinstance(module, RecipeModule) and module.recipe:
            formats += f", trains in {module.recipe}"
        size = sum(tensor.nbytes for tensor in module.parameters(recurse=False))
        rows.append((name, type(module).__name__, formats, f"{size:,}", reason))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for *words, size_text, reason in rows:
        print("  ".join([*map(str.ljust, words, widths), size_text.rjust(widths[3]), reason]).rstrip())
    total = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    coded = sum(tensor.nbytes for tensor in model.parameters() if isinstance(tensor, gs.QuantizedTensor))
    frozen = ", which are frozen" * bool(coded)
    print(f"{total:,} bytes in all, of which {coded / max(1, total):.0%} are quantised weights{frozen}")


def _described(matrix: Any) -> str:
    if not isinstance(matrix, gs.QuantizedTensor):
        return str(matrix.dtype).removeprefix("torch.")
    row = matrix._form.row
    if not row.has_integer_groups:
        return matrix.format
    return f"{row.name} by {'rows' if row.block[1] == WHOLE else row.block[1]}" + " with zeros" * row.has_zeros
