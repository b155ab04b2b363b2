"""Reads AWQ and GPTQ. Both store a layer transposed, in words of eight four-bit codes, with zero points."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.layouts.schemes import (
    Layout,
    Parts,
    Scheme,
    Settings,
    check_order,
    checked_group,
    choice,
    int4_weight,
    part_of,
)
from gemmsmith.formats.packing import MIDDLE_CODE, bytes_of, nibbles_of, paired

_PARTS = ("qweight", "qzeros", "scales")


def awq_layout(config: Settings) -> Layout:
    choice(config, "w_bit" if "w_bit" in config else "bits", [4], 4)
    for key in ("version", "format"):
        choice(config, key, ["gemm", None])
    if config.get("backend") == "llm-awq":
        raise ValueError("backend='llm-awq' cannot be loaded; gemmsmith reads AutoAWQ's 'gemm' layout")
    group = checked_group(config.get("group_size", config.get("q_group_size", 128)))
    scheme = Scheme(partial(_decode_awq, group), _PARTS)
    return lambda names, parts: scheme


def _decode_awq(group: int | None, parts: Parts) -> QuantizedTensor:
    words = part_of(parts, "qweight", dtype=torch.int32)
    scales, zeros = _scales_and_zeros(parts, 8 * words.shape[1], words.shape[0], group)
    return int4_weight(paired(_awq_nibbles(words).T), scales, _awq_nibbles(zeros).T, group)


def _awq_nibbles(words: Tensor) -> Tensor:
    """Returns AWQ's codes in order. A word holds its four even outputs, and then its four odd ones."""
    halves: Tensor = nibbles_of(words).unflatten(-1, (-1, 2, 4))
    return halves.mT.flatten(-3)


def _scales_and_zeros(parts: Parts, rows: int, columns: int, group: int | None) -> tuple[Tensor, Tensor]:
    count = -(-columns // group) if group else 1
    return part_of(parts, "scales", (count, rows)).T, part_of(parts, "qzeros", (count, -(-rows // 8)), torch.int32)


def gptq_layout(config: Settings) -> Layout:
    overrides = {
        pattern.removeprefix("+:"): _gptq_scheme({**config, **settings})
        for pattern, settings in (config.get("dynamic") or {}).items()
        if not pattern.startswith("-:")  # Such a layer has a plain weight.
    }
    default = _gptq_scheme(config)

    def scheme_of(names: Sequence[str], parts: Parts) -> Scheme:
        return next((scheme for pattern, scheme in overrides.items() if re.match(pattern, names[0])), default)

    return scheme_of


def _gptq_scheme(config: Settings) -> Scheme:
    choice(config, "bits", [4])
    choice(config, "pack_dtype", ["int32"], "int32")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if config.get(key):
            raise ValueError(f"{key}={config[key]!r} cannot be loaded; use a GPTQ checkpoint made without it")
    versions = {choice(config, key, ["gptq", "gptq_v2"]) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(versions) > 1:
        raise ValueError("checkpoint_format and format name different versions of GPTQ, whose zero points differ")
    offset = 0 if "gptq_v2" in versions else 1  # The first version stores each zero point less one.
    group, symmetric = checked_group(config.get("group_size", 128)), choice(config, "sym", [True, False, None])
    return Scheme(
        partial(_decode_gptq, group, offset, bool(symmetric)),
        (*_PARTS, "g_idx") if config.get("desc_act") and group else _PARTS,
        ("g_idx",),
        check_values=partial(_check_gptq, group, offset, bool(symmetric)),
    )


def _decode_gptq(group: int | None, offset: int, symmetric: bool, parts: Parts) -> QuantizedTensor:
    words = part_of(parts, "qweight", dtype=torch.int32)
    rows, columns = words.shape[1], 8 * words.shape[0]
    scales, zeros = _scales_and_zeros(parts, rows, columns, group)
    return int4_weight(bytes_of(words.T), scales, None if symmetric else nibbles_of(zeros).T[:rows] + offset, group)


def _check_gptq(group: int | None, offset: int, symmetric: bool, parts: Parts) -> None:
    check_order("g_idx", group, parts)
    if symmetric and (nibbles_of(parts["qzeros"])[:, : parts["scales"].shape[1]] != MIDDLE_CODE - offset).any():
        raise ValueError("qzeros has zero points other than 8, so the config's sym or checkpoint_format is wrong")
