"""Between a quantised weight and its entries in a state dict, which are plain tensors in a checkpoint's layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.formats import codec
from gemmsmith.formats.table import INTEGER_GROUPS, WHOLE, format_named
from gemmsmith.frontend.quantized.stored import check_shape

# What follows a weight's name in the key of each part, and the part's name in `from_parts`.
PARTS = {"": "codes", "_scale": "scales", "_zero_point": "zeros", "_global_scale": "global_scale"}
# Other checkpoints' spellings: DeepSeek's and Qwen's, and gpt-oss's.
_SPELLINGS = (PARTS, {"": "codes", "_scale_inv": "scales"}, {"_blocks": "codes", "_scales": "scales"})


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


def suffixes_of(weight: gs.QuantizedTensor) -> list[str]:
    """Returns the suffixes of the parts that this weight has."""
    row = weight._form.row
    return ["", "_scale", *["_zero_point"] * row.has_zeros, *["_global_scale"] * bool(row.further_parts)]


def stored_part(weight: gs.QuantizedTensor, suffix: str) -> Tensor:
    """Returns a part as it is saved: for `[..., N, K]`, even if the layer holds the weight turned."""
    part: Tensor = getattr(weight.mT if weight._form.transposed else weight, PARTS[suffix])
    return part


def entries_for(key: str, state: Mapping[str, Any]) -> dict[str, str]:
    """Returns the keys that `state` has for a weight, by the names of the parts."""
    found = [{part: key + end for end, part in names.items() if key + end in state} for names in _SPELLINGS]
    return max(found, key=len)


def weight_from(parts: dict[str, Tensor], like: gs.QuantizedTensor) -> gs.QuantizedTensor:
    """Returns a weight for the place of `like`. Under "codes" there may also be a quantised tensor, or plain values."""
    codes = parts["codes"]
    if isinstance(codes, gs.QuantizedTensor):
        if codes.format != like.format:
            raise ValueError(f"it is in {codes.format!r}, and would be rounded twice")
        loaded: Any = codes.detach()
    elif codes.element_size() > 1 and len(parts) == 1:
        _check_shape(codes, like)
        loaded = quantize_like(codes if like.is_meta else codes.to(like.device), like)
    else:
        for suffix in suffixes_of(like):
            if PARTS[suffix] not in parts:
                raise ValueError(f"it holds codes, and the state has no {PARTS[suffix]} for them")
        on_one_device = {name: part.to(codes.device) for name, part in parts.items()}
        loaded = gs.QuantizedTensor.from_parts(**on_one_device, format=like.format)._with_dtype(like.dtype)
        loaded = loaded.mT if like._form.transposed else loaded
    _check_shape(loaded, like)
    return loaded  # type: ignore[no-any-return]


def check_unchanged(parts: dict[str, Tensor], weight: gs.QuantizedTensor) -> None:
    """Raises unless scales that came with no codes, as `ignore_frozen_params` leaves them, are the weight's own."""
    own = {PARTS[suffix]: suffix for suffix in suffixes_of(weight)}
    for name, part in parts.items() if not weight.is_meta else ():
        if name not in own or not torch.equal(stored_part(weight, own[name]).cpu().double(), part.cpu().double()):
            raise ValueError(f"the state has other {name} for it, and no codes")


def _check_shape(loaded: Tensor, like: Tensor) -> None:
    if loaded.shape != like.shape:
        raise ValueError(f"it has shape {tuple(loaded.shape)} and must have {tuple(like.shape)}")
