"""Writes a weight in compressed-tensors' layout, or in the nearest thing to it that holds every bit."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.layouts.compressed import INPUTS, SIGN_BIT, weight_settings
from gemmsmith.formats.packing import paired

_PACKINGS = {"int4": "pack-quantized", "int8": "int-quantized", "mxfp8": "mxfp8-quantized"}
_PACKINGS |= {"mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}
_SCALE_DTYPES = {"mxfp8": "torch.uint8", "mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}


class Written(NamedTuple):
    parts: dict[str, Tensor]
    group: dict[str, Any]  # The settings of its group in the config, but for the targets.
    is_standard: bool  # Otherwise only we can read it.
    exact_global_scale: float | None = None  # Where no divisor gives it back.


def written(weight: QuantizedTensor, activation_format: str | None, input_scale: Tensor | None) -> Written:
    format, codes, scales = weight.format, weight.codes, weight.scales
    settings: dict[str, Any] = {"symmetric": weight.zeros is None, "dynamic": False}
    settings |= _int4_settings(weight) if format == "int4" else weight_settings(format) | _scale_settings(format)
    packing, is_standard, exact = _PACKINGS.get(format, "float-quantized"), weight.ndim == 2, None
    if format in ("mxfp4", "mxfp8", "nvfp4"):
        scales = scales.view(torch.float8_e4m3fn if format == "nvfp4" else torch.uint8)
    elif scales.itemsize == 1:
        scales = scales.view(torch.float8_e8m0fnu).float()
    if format == "int8" and weight._form.row.has_integer_groups:
        settings |= {"strategy": "group", "group_size": weight._form.row.block[1]}
    elif format in ("fp8", "fp8_row", "int8"):
        scales = scales.reshape(*codes.shape[:-2], *[-1] * (format != "fp8"), 1)
    parts = {"weight_packed" if format in ("mxfp4", "nvfp4") else "weight": codes, "weight_scale": scales}
    if format == "int8" and activation_format != "int8" and weight.shape[-1] % 4 == 0:
        parts["weight"], packing = codes.view(torch.uint8) ^ SIGN_BIT, "pack-quantized"
    if packing == "pack-quantized":
        parts["weight_packed"] = parts.pop("weight").contiguous().view(torch.int32)
        parts["weight_shape"] = torch.tensor(weight.shape)
    if (zeros := weight.zeros) is not None:
        fits = bool((zeros < 16).all())
        parts["weight_zero_point"], is_standard = _packed_down(zeros) if fits else zeros, is_standard and fits
    if (outer := weight.global_scale) is not None:
        if is_standard := is_standard and outer.numel() == 1:
            parts["weight_global_scale"], exact = _divisor(outer.reshape(1).cpu())
        else:
            parts["weight_scale_2"] = outer
    group = {"format": packing, "weights": settings, "input_activations": None, "output_activations": None}
    if activation_format in INPUTS:
        is_fixed = activation_format == "fp8" and input_scale is not None
        group["input_activations"] = {
            "symmetric": True,
            "dynamic": not is_fixed,
            **INPUTS[activation_format],
            **_scale_settings(activation_format),
        }
        if is_fixed and input_scale is not None:
            parts["input_scale"] = input_scale.reshape(1).clone()
    # No part may share memory with another, as the experts of one tensor do.
    parts = {name: part.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, part in parts.items()}
    return Written(parts, group, is_standard and codes.dtype != torch.float8_e5m2, exact)


def _int4_settings(weight: QuantizedTensor) -> dict[str, Any]:
    width, count = weight.shape[-1], weight._scales.shape[-1]
    if count == 1 and width > 128:
        return {"type": "int", "num_bits": 4, "strategy": "channel"}
    return {"type": "int", "num_bits": 4, "strategy": "group", "group_size": width // count}


def _scale_settings(format: str) -> dict[str, Any]:
    return {"scale_dtype": _SCALE_DTYPES[format]} if format in _SCALE_DTYPES else {}


def _packed_down(zeros: Tensor) -> Tensor:
    """Packs eight rows into a word."""
    return paired(F.pad(zeros.mT, (0, -zeros.shape[-2] % 8))).view(torch.int32).mT


def _divisor(scale: Tensor) -> tuple[Tensor, float | None]:
    """Returns a divisor whose reciprocal is `scale`. If none is, it returns the nearest one and `scale` itself."""
    nearest = torch.ones_like(scale) / scale
    for step in (0, -1, 1):
        divisor = (nearest.view(torch.int32) + step).view(torch.float32)
        if torch.equal(torch.ones_like(divisor) / divisor, scale):
            return divisor, None
    return nearest, scale.item()
