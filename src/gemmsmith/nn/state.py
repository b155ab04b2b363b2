"""Converts between a quantised weight and its entries in a state dict: plain tensors, in a checkpoint's layout."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.nn.quantizing import quantize_like

# What follows a weight's name in the key of each part, and the part's name in `from_parts`.
PARTS = {"": "codes", "_scale": "scales", "_zero_point": "zeros", "_global_scale": "global_scale"}
# Other checkpoints' spellings: DeepSeek's and Qwen's, and gpt-oss's.
_SPELLINGS = (PARTS, {"": "codes", "_scale_inv": "scales"}, {"_blocks": "codes", "_scales": "scales"})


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
