"""Reads ModelOpt's NVFP4 and FP8, DeepSeek's and Qwen's FP8, and gpt-oss's MXFP4. None of them needs repacking."""

from collections.abc import Sequence
from functools import cache, partial

import torch

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.layouts.schemes import (
    Layout,
    Parts,
    Scheme,
    Settings,
    choice,
    part_of,
    scales_for,
)
from gemmsmith.formats.table import E8M0, FORMATS, WHOLE


def _block_of(format: str) -> list[int | None]:
    return [None if side == WHOLE else side for side in FORMATS[format].block]


def decode_fp8(format: str, scale: str, parts: Parts) -> QuantizedTensor:
    codes = part_of(parts, "weight")
    return QuantizedTensor.from_parts(codes, scales_for(parts, scale, codes.shape, _block_of(format)), format)


def decode_fp4(format: str, name: str, scale: str, parts: Parts) -> QuantizedTensor:
    """Takes NVFP4's global scale as ModelOpt's multiplier, or else as compressed-tensors' divisor."""
    codes = part_of(parts, name)
    codes = codes.view(torch.uint8) if codes.dtype == torch.int8 else codes
    scales = scales_for(parts, scale, (*codes.shape[:-1], 2 * codes.shape[-1]), _block_of(format))
    if format == "mxfp4":
        return QuantizedTensor.from_parts(codes, scales, format)
    if "weight_scale_2" in parts:
        outer = parts["weight_scale_2"]
    elif "weight_global_scale" in parts:
        divisor = scales_for(parts, "weight_global_scale", codes.shape, (None, None)).float()
        outer = torch.ones_like(divisor) / divisor
    else:
        raise ValueError("weight_global_scale is missing")
    return QuantizedTensor.from_parts(codes, scales, format, global_scale=outer)


@cache
def _fp8_scheme(format: str, scale: str, activation_format: str | None, input_scale: str | None = None) -> Scheme:
    needs = ("weight", scale, input_scale) if input_scale else ("weight", scale)
    return Scheme(partial(decode_fp8, format, scale), needs, (), activation_format, input_scale)


_MODELOPT_NVFP4 = Scheme(
    partial(decode_fp4, "nvfp4", "weight", "weight_scale"), ("weight", "weight_scale", "weight_scale_2")
)
_MODELOPT = {
    "nvfp4": _MODELOPT_NVFP4,
    "w4a16_nvfp4": _MODELOPT_NVFP4,
    "fp8": _fp8_scheme("fp8", "weight_scale", "fp8", "input_scale"),
    "fp8_per_channel_per_token": _fp8_scheme("fp8_row", "weight_scale", "fp8_row"),
}


def modelopt_layout(config: Settings) -> Layout:
    config = config.get("quantization", config)
    algorithm = choice(config, "quant_algo", [*_MODELOPT, "mixed_precision"])
    if algorithm in _MODELOPT:
        return lambda names, parts: _MODELOPT[algorithm]
    layers = {
        name: choice(layer, "quant_algo", _MODELOPT) for name, layer in config.get("quantized_layers", {}).items()
    }

    def scheme_of(names: Sequence[str], parts: Parts) -> Scheme:
        for name in (*names, names[0].rsplit(".", 2)[0]):  # The experts of a layer may be listed as one.
            if name in layers:
                return _MODELOPT[layers[name]]
        raise ValueError("the config's quantized_layers does not list it")

    return scheme_of


def fp8_layout(config: Settings) -> Layout:
    block = choice(config, "weight_block_size", [[128, 128], None])
    is_static = choice(config, "activation_scheme", ["dynamic", "static"], "dynamic") == "static"

    def scheme_of(names: Sequence[str], parts: Parts) -> Scheme:
        scale = next((name for name in ("weight_scale", "scale") if name in parts), "weight_scale_inv")
        if "weight" in parts and parts["weight"].dtype == torch.int8:
            return _fp4_expert_scheme(scale)
        has_blocks = block or ("weight_block_size" not in config and scale in parts and parts[scale].numel() > 1)
        format = "fp8_block" if has_blocks else "fp8"
        if has_blocks and "weight" in parts:
            _check_stacked_gate(names[0], parts["weight"].shape)
        if not is_static:
            return _fp8_scheme(format, scale, "fp8_group" if has_blocks else None)
        return _fp8_scheme(format, scale, "fp8", "activation_scale" if "activation_scale" in parts else "input_scale")

    return scheme_of


def _check_stacked_gate(name: str, shape: torch.Size) -> None:
    """Refuses a stacked gate and up whose blocks are ambiguous, since Transformers joins their scales as they are."""
    if len(shape) == 3 and name.endswith("gate_up_proj") and shape[1] // 2 % 128 > 64:
        raise ValueError(
            f"its gate and up, of {shape[1] // 2} rows each, cut a block, and the scales do not say where blocks "
            "start; use a checkpoint with a tensor for each expert"
        )


@cache
def _fp4_expert_scheme(scale: str) -> Scheme:
    """DeepSeek stores MXFP4 experts as int8 beside FP8 layers, with scales that may be floats."""

    def decode(parts: Parts) -> QuantizedTensor:
        exponents = parts[scale] if parts[scale].itemsize == 1 else parts[scale].to(E8M0)
        return decode_fp4("mxfp4", "weight", scale, {**parts, scale: exponents})

    def check(parts: Parts) -> None:
        if parts[scale].itemsize > 1 and not torch.equal(parts[scale].to(E8M0).float(), parts[scale].float()):
            raise ValueError(f"{scale} has values that are not powers of two, as those of MXFP4 must be")

    return Scheme(decode, ("weight", scale), check_values=check)


def _decode_gpt_oss(parts: Parts) -> QuantizedTensor:
    scales = part_of(parts, "weight_scales", parts["weight_blocks"].shape[:-1])
    return QuantizedTensor.from_parts(parts["weight_blocks"], scales, "mxfp4")


def gpt_oss_layout(config: Settings) -> Layout:
    scheme = Scheme(_decode_gpt_oss, ("weight_blocks", "weight_scales"))
    return lambda names, parts: scheme
