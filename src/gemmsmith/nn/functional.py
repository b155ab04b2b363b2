"""The programs of the modules: a linear layer whose input may be quantised, and a gated MLP.

Gradients pass the quantisation of an input unchanged. A recipe saves that input in FP8. It never saves a weight's
codes, which would go stale or outlive the weight's resharding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.epilogues import activated, rounded
from gemmsmith.formats.table import ROWS
from gemmsmith.frontend.calls import row_by_row
from gemmsmith.frontend.products import FLOATS, Terms, affine, autocast, check_dtype, check_tensors
from gemmsmith.frontend.recording import Recording
from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.ir.program import Cut, Decoding, Node, ProductOptions
from gemmsmith.ir.sizes import element_count

SHARED = "shared"  # In place of the up projection's scale: it reads the gate's quantised input.


def as_input(x: Tensor) -> Tensor:
    return autocast((x,))[0] if is_any_autocast_enabled() else x  # type: ignore[no-any-return]


def _checked_matrix(recording: Recording, x: Any, weight: Node, scale: Node | None = None) -> Node:
    """Checks an input and returns it as a matrix, so that its blocks do not depend on its leading dimensions."""
    check_tensors(recording, {"x": x}, {"input_scale": scale})
    check_dtype("x", x.dtype, FLOATS)
    recording.require_shape(
        x.shape[-1:], weight.shape[1:], "x has shape {}, and its last dimension must be {}", x.shape, weight.shape[1]
    )
    return recording.reshape(x, (element_count(x.shape[:-1]), x.shape[-1]))


def _shaped_as(recording: Recording, result: Node, x: Node) -> Node:
    """Gives a result the leading dimensions of the input."""
    return recording.reshape(result, (*x.shape[:-1], result.shape[-1]))


def _rows(recording: Recording, x: Any, weight: Node, format: str, scale: Node | None, recipe: str | None) -> Node:
    rows = _checked_matrix(recording, x, weight, scale)
    if recipe and scale is None:
        return _as_codes(recording, rows, codes_both_ways(recording, rows), x.dtype)
    return rounded(recording, "x", rows, format, scale)


def codes_both_ways(recording: Recording, rows: Node) -> list[Node]:
    """Returns the codes and scales of the rows, for the product, and of the columns, for the weight's gradient."""
    along, across = (recording.quantized(lines, "fp8_group") for lines in (rows, recording.transpose(rows)))
    return [*along.arguments, *across.arguments]


def _as_codes(recording: Recording, rows: Node, parts: Sequence[Node], dtype: torch.dtype) -> Node:
    along = Decoding("fp8_group", ROWS["fp8_group"].block)
    kept = recording.dequantize(parts[2:], along._replace(transposed=True), dtype)
    return recording.straight_through(recording.dequantize(parts[:2], along, dtype), rows, kept)


def _layer(recording: Recording, rows: Node, weight: Node, bias: Node | None, recipe: str | None = None) -> Node:
    """Multiplies quantised rows, and gives the result their dtype."""
    if recipe:
        weight = recording.rounded(weight, recipe, rows.dtype)
    elif not weight.is_quantized:
        weight = recording.cast(weight, rows.dtype)
    bias = bias if bias is None or bias.dtype == rows.dtype else recording.cast(bias, torch.float32)
    return affine(recording, Terms(rows, weight, bias, is_linear=True), options=ProductOptions(recipe=recipe))


@row_by_row(takes_dtensors=True)
def quantized_linear(
    recording: Recording, x: Any, weight: Node, bias: Node | None, activation: Any, format: str, recipe: str | None,
    scale: Node | None = None,
) -> Node:  # fmt: skip
    """Builds a layer that quantises its input. A `recipe` also quantises the weight and both gradients' operands."""
    rows = _rows(recording, x, weight, format, scale, recipe)
    return _shaped_as(recording, activated(recording, _layer(recording, rows, weight, bias, recipe), activation), x)


def linear_of_codes(
    recording: Recording, x: Any, weight: Node, bias: Node | None, activation: Any, recipe: str, dtype: torch.dtype,
    parts: Sequence[Node],
) -> Node:  # fmt: skip
    """Builds `quantized_linear` from the `parts` that `codes_both_ways` has made of `x`, which is not read again."""
    rows = _as_codes(recording, _checked_matrix(recording, x, weight), parts, dtype)
    return _shaped_as(recording, activated(recording, _layer(recording, rows, weight, bias, recipe), activation), x)


def quantized_groups(recording: Recording, rows: Any, weight: Node, bias: Any, offsets: Any, format: str) -> Node:
    """Multiplies each group of quantised rows by its expert's weight, of `[E, N, K]`."""
    weight = weight if weight.is_quantized else recording.cast(weight, rows.dtype)
    terms = Terms(rounded(recording, "x", rows, format), recording.transpose(weight), bias, offsets=offsets)
    return affine(recording, terms, rows.dtype)


@row_by_row(takes_dtensors=False)
def gated_mlp(
    recording: Recording, x: Any, gate: Node, up: Node, down: Node, gate_bias: Any, up_bias: Any, down_bias: Any,
    activation: Any, format: str | None, recipe: str | None, scale: Any = None, up_scale: Any = SHARED,
    down_scale: Any = None,
) -> Node:  # fmt: skip
    """Builds a gated MLP. `format` is that of each product's input, and the scales are the layers' fixed ones.

    The gate and the up projection are one kernel if `up_scale` is `SHARED`. Otherwise each quantises `x` for itself.
    """
    rows = _rows(recording, x, gate, format, scale, recipe) if format else x
    up_rows = _rows(recording, x, up, format, up_scale, recipe) if format and up_scale != SHARED else rows
    g = _product(recording, rows, gate, gate_bias, format, recipe)
    u = _product(recording, up_rows, up, up_bias, format, recipe)
    return _gated_down(recording, x, g, u, down, down_bias, activation, format, recipe, down_scale)


@row_by_row(takes_dtensors=False)
def joined_mlp(
    recording: Recording, x: Any, gate_up: Node, down: Node, gate_up_bias: Any, down_bias: Any, activation: Any,
    format: str | None, recipe: str | None, scale: Any = None, down_scale: Any = None,
) -> Node:  # fmt: skip
    """Builds `gated_mlp` for one weight that holds the gate's rows and then the up projection's."""
    rows = _rows(recording, x, gate_up, format, scale, recipe) if format else x
    both = _product(recording, rows, gate_up, gate_up_bias, format, recipe)
    last, half = both.ndim - 1, down.shape[1]
    g, u = (recording.slice(both, cut) for cut in (Cut(last, 0, half), Cut(last, half, both.shape[last])))
    return _gated_down(recording, x, g, u, down, down_bias, activation, format, recipe, down_scale)


def _product(recording: Recording, rows: Node, weight: Node, bias: Any, format: str | None, recipe: str | None) -> Node:
    if format:
        return _layer(recording, rows, weight, bias, recipe)
    return affine(recording, Terms(rows, weight, bias, is_linear=True))


def _gated_down(
    recording: Recording, x: Node, g: Node, u: Node, down: Node, bias: Any, activation: Any, format: str | None,
    recipe: str | None, scale: Any,
) -> Node:  # fmt: skip
    hidden = recording.apply("mul", activated(recording, g, activation), u)
    rows = rounded(recording, "the gate's result", hidden, format, scale)
    return _shaped_as(recording, _product(recording, rows, down, bias, format, recipe), x)
