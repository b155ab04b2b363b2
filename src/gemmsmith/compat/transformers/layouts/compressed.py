"""Reads compressed-tensors' layouts.

A config has groups, each with the layers that it targets and the settings of their weights and inputs. Under the key
"gemmsmith", which other readers skip, ours also hold what those settings cannot say.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.layouts.floats import decode_fp4, decode_fp8
from gemmsmith.compat.transformers.layouts.schemes import (
    Layout,
    Parts,
    Scheme,
    Settings,
    check_order,
    checked_group,
    choice,
    in_our_groups,
    int4_weight,
    part_of,
    scales_for,
)
from gemmsmith.formats.packing import MIDDLE_CODE, bytes_of, nibbles_of, paired

OURS = "gemmsmith"
SIGN_BIT = 128  # Packed bytes hold each code plus this.

# The settings that stand for each of our formats. Those of integers in groups depend on the variant.
WEIGHTS: dict[str, dict[str, Any]] = {
    "fp8": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    "fp8_row": {"type": "float", "num_bits": 8, "strategy": "channel"},
    "fp8_group": {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128},
    "fp8_block": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    "mxfp8": {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32},
    "mxfp4": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
    "nvfp4": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    "int8": {"type": "int", "num_bits": 8, "strategy": "channel"},
}
INPUTS: dict[str, dict[str, Any]] = {
    "fp8": WEIGHTS["fp8"],
    "fp8_row": {"type": "float", "num_bits": 8, "strategy": "token"},
    "fp8_group": WEIGHTS["fp8_group"],
    "mxfp8": WEIGHTS["mxfp8"],
    "int8": {"type": "int", "num_bits": 8, "strategy": "token"},
}
_PACKINGS = ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense", None]
_PACKINGS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"]
_INTEGER_PARTS = ("weight", "weight_packed", "weight_shape", "weight_g_idx")


def layout(config: Settings) -> Layout:
    if config.get("transform_config"):
        raise ValueError("transform_config asks for rotations, which gemmsmith does not apply")
    if (sparsity := config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError(f"sparsity_config has format={sparsity['format']!r}, and gemmsmith reads dense weights only")
    config = config.get("quantization_config", config)
    choice(config, "format", _PACKINGS)
    ours = config.get(OURS, {})
    targets: dict[str, Scheme] = {}
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise ValueError(f"config_groups has the preset {name!r}, and must spell out each group's settings")
        if group.get("weights"):
            scheme = scheme_of(group)
            if format := ours.get("activation_formats", {}).get(name):
                scheme = scheme._replace(activation_format=format)
            targets |= dict.fromkeys(group.get("targets", ()), scheme)
    patterns = sorted(target for target in targets if target.startswith("re:"))

    def scheme_for(names: Sequence[str], parts: Parts) -> Scheme:
        matches = [name for name in names if name in targets]
        matches += [pattern for pattern in patterns if any(re.match(pattern[3:], name) for name in names)]
        if (target := next(iter(matches), "Linear")) not in targets:
            raise ValueError("no group of config_groups targets it")
        return targets[target]._replace(exact_global_scale=ours.get("global_scales", {}).get(names[0]))

    return scheme_for


def scheme_of(group: Settings) -> Scheme:
    """Returns the scheme of one of a config's groups."""
    choice(group, "format", _PACKINGS)
    if group.get("output_activations"):
        raise ValueError("output_activations asks for quantised outputs, and gemmsmith keeps them in 16 bits")
    scheme, inputs = _weight_scheme(_completed(group["weights"])), group.get("input_activations")
    format = _format_with(INPUTS, _completed(inputs)) if inputs and inputs.get("symmetric", True) else None
    if not inputs or inputs.get("dynamic"):
        return scheme._replace(activation_format=format)
    if format == "fp8":
        return scheme._replace(needs=(*scheme.needs, "input_scale"), activation_format="fp8", input_scale="input_scale")
    return scheme  # Inputs in a format that we lack stay in 16 bits.


def _completed(settings: Settings) -> Settings:
    """Fills in what compressed-tensors assumes for a setting that is left out."""
    group = settings.get("group_size")
    strategy = settings.get("strategy") or ("tensor" if group is None else "channel" if group == -1 else "group")
    block = settings.get("block_structure")
    block = [int(side) for side in block.split("x")] if isinstance(block, str) else block and list(block)
    return {"type": "int", "num_bits": 8, **settings, "strategy": strategy, "block_structure": block}


def weight_settings(format: str) -> dict[str, Any]:
    """Returns a format's row of `WEIGHTS`, or raises if a load would not give that format back."""
    if format not in WEIGHTS or _format_with(WEIGHTS, WEIGHTS[format]) != format:
        raise ValueError(
            f"save_pretrained cannot write {format!r}, which has no settings of its own in compressed-tensors; "
            "use another format, or save the model's state_dict()"
        )
    return WEIGHTS[format]


def _format_with(table: dict[str, dict[str, Any]], settings: Settings) -> str | None:
    return next((name for name, row in table.items() if all(settings.get(key) == row[key] for key in row)), None)


def _weight_scheme(settings: Settings) -> Scheme:
    bits, kind = choice(settings, "num_bits", [4, 8]), choice(settings, "type", ["int", "float"])
    choice(settings, "actorder", [None, False, "weight", "static"])
    if (kind, bits) == ("int", 4):
        is_grouped = choice(settings, "strategy", ["group", "channel"]) == "group"
        group = checked_group(settings.get("group_size")) if is_grouped else None
        zeros = () if settings.get("symmetric", True) else ("weight_zero_point",)
        needs, check = ("weight_scale", *zeros), partial(_check_int4, group)
        return Scheme(partial(_decode_int4, group), needs, _INTEGER_PARTS, check_values=check)
    choice(settings, "symmetric", [True], True)
    if kind == "int":
        strategy = choice(settings, "strategy", ["channel", "tensor", "group"])
        group = checked_group(settings.get("group_size")) if strategy == "group" else None
        decode, check = partial(_decode_int8, strategy != "tensor", group), partial(check_order, "weight_g_idx", group)
        return Scheme(decode, ("weight_scale",), _INTEGER_PARTS, check_values=check)
    if not (format := _format_with(WEIGHTS, settings)):
        given = ", ".join(f"{key}={settings.get(key)!r}" for key in ("strategy", "group_size", "block_structure"))
        raise ValueError(f"{bits}-bit floats with {given} are in none of gemmsmith's formats")
    if bits == 8:
        return Scheme(partial(decode_fp8, format, "weight_scale"), ("weight", "weight_scale"))
    needs, outer = ("weight_packed", "weight_scale"), ("weight_global_scale", "weight_scale_2")
    return Scheme(partial(decode_fp4, format, *needs), needs, outer if format == "nvfp4" else ())


def _decode_int4(group: int | None, parts: Parts) -> QuantizedTensor:
    if "weight_packed" in parts:
        codes = bytes_of(part_of(parts, "weight_packed", dtype=torch.int32))
    else:  # Beside 8-bit inputs, each signed code may have a byte to itself.
        codes = paired((part_of(parts, "weight", dtype=torch.int8) + MIDDLE_CODE).view(torch.uint8))
    scales = scales_for(parts, "weight_scale", (*codes.shape[:-1], 2 * codes.shape[-1]), (1, group))
    zeros = parts.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int8:
        zeros = (zeros + MIDDLE_CODE).view(torch.uint8)
    elif zeros is not None and zeros.dtype != torch.uint8:  # We write them unpacked if one is 16.
        *batch, rows, count = scales.shape
        words = part_of(parts, "weight_zero_point", (*batch, -(-rows // 8), count), torch.int32)
        zeros = nibbles_of(words.mT)[..., :rows].mT
    return int4_weight(codes, scales, zeros, group)


def _check_int4(group: int | None, parts: Parts) -> None:
    check_order("weight_g_idx", group, parts)
    if "weight" in parts and not -MIDDLE_CODE <= parts["weight"].min() <= parts["weight"].max() < MIDDLE_CODE:
        raise ValueError("weight has codes outside four bits")


def _decode_int8(by_rows: bool, group: int | None, parts: Parts) -> QuantizedTensor:
    if "weight_packed" in parts:
        codes = (bytes_of(part_of(parts, "weight_packed", dtype=torch.int32)) ^ SIGN_BIT).view(torch.int8)
    else:
        codes = part_of(parts, "weight", dtype=torch.int8)
    scales = scales_for(parts, "weight_scale", codes.shape, (1 if by_rows else None, group))
    scales = in_our_groups(scales.expand(*codes.shape[:-1], -1), group, codes.shape[-1])
    return QuantizedTensor.from_parts(codes, scales, "int8")
