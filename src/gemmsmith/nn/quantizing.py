"""Checks the formats and the recipe that a module is given, and quantises its weights."""

from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.formats import codec
from gemmsmith.formats.table import INTEGER_GROUPS, WHOLE, format_named
from gemmsmith.frontend.quantized.stored import check_shape


def check_recipe(recipe: Any, format: str | None, activation_format: str | None) -> None:
    if recipe not in (None, "fp8_block"):
        raise ValueError(f"recipe={recipe!r} is unknown; use 'fp8_block'")
    if recipe and (format or activation_format):
        raise ValueError(f"recipe={recipe!r} chooses its own formats; leave out format and activation_format")


def check_format(name: str, format: Any, width: int) -> None:
    """Raises unless `format` is None or can quantise rows of `width` values."""
    if format is None:
        return
    try:
        row = format_named(format)
        if format != "int4" or name.endswith("activation_format"):
            check_shape("tensor", (1, width), row)
        elif width % INTEGER_GROUPS[-1]:
            raise ValueError(f"'int4' needs a multiple of {INTEGER_GROUPS[-1]}")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}={format!r} cannot take rows of {width} values: {error}") from None


def quantize_weight(weight: Tensor, format: str) -> gs.QuantizedTensor:
    """Quantises a layer's weight. "int4" gets the largest group that divides its width."""
    groups = [group for group in INTEGER_GROUPS if format == "int4" and weight.shape[-1] % group == 0]
    return gs.quantize(weight, format, group_size=groups[0] if groups else None)


def quantize_like(values: Tensor, like: gs.QuantizedTensor) -> gs.QuantizedTensor:
    """Quantises values along the dimension of `like`, with its format, group and use of zero points."""
    row = like._form.row
    if like._form.transposed:
        return quantize_like(values.mT, like.mT).mT
    if not row.has_integer_groups:
        return gs.quantize(values, like.format)
    if not row.stored_scales:  # Only checkpoints have int8 in groups, so `gs.quantize` does not make it.
        codes, scales = codec.quantized(values, row, torch.int8)
        return gs.QuantizedTensor.from_parts(codes, scales, row.name)._with_dtype(values.dtype)
    group = values.shape[-1] if row.block[1] == WHOLE else row.block[1]
    return gs.quantize(values.to(row.stored_scales), "int4", group_size=group, symmetric=not row.has_zeros)


def draw_weight(weight: gs.QuantizedTensor) -> None:
    """Fills a quantised weight with random values, drawn as `nn.Linear` draws them."""
    bound = max(1, weight.shape[-1]) ** -0.5
    values = torch.empty(weight.shape, device=weight.device, dtype=torch.bfloat16).uniform_(-bound, bound)
    weight.copy_(quantize_like(values, weight))
