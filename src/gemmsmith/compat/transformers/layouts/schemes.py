"""What every layout shares: a `Scheme` for each stored weight, and the checks on its parts and their groups.

A weight's parts are named as they follow a layer's prefix, such as "weight_scale" or "qzeros". A decoder moves bits and
repeats scales, and never rounds. It also runs on `meta`, which is how shapes are checked before anything loads.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import QuantizedTensor
from gemmsmith.formats.table import INTEGER_GROUPS

Settings = Mapping[str, Any]
Parts = Mapping[str, Tensor]


class Scheme(NamedTuple):
    """How one weight is stored, and what its layer does to its input."""

    decode: Callable[[Parts], QuantizedTensor]
    needs: tuple[str, ...]
    allows: tuple[str, ...] = ()
    activation_format: str | None = None
    input_scale: str | None = None  # The part that holds a fixed scale for "fp8" inputs.
    check_values: Callable[[Parts], None] | None = None  # It reads only small parts.
    exact_global_scale: float | None = None  # It stands for a part "weight_scale_2".


# It takes the names by which a layer goes, first the checkpoint's, and the parts of its weight.
Layout = Callable[[Sequence[str], Parts], Scheme]


def choice(config: Settings, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    """Returns a setting, in lower case if it is text, or refuses it by name."""
    given = config.get(key, default)
    value = given.lower() if isinstance(given, str) else given
    if value not in list(allowed):
        raise ValueError(f"{key}={given!r} cannot be loaded; gemmsmith reads {' or '.join(map(repr, allowed))}")
    return value


def part_of(parts: Parts, name: str, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a part, once it has the shape and the dtype that its layout needs."""
    part = parts[name]
    if dtype and part.dtype != dtype:
        raise ValueError(f"{name} is {part.dtype}, and must be {dtype}")
    if shape is None and part.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(part.shape)}, and must be a matrix")
    if shape is not None and part.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(part.shape)}, and must have {tuple(shape)}")
    return part


def scales_for(parts: Parts, name: str, shape: Sequence[int], block: Sequence[int | None]) -> Tensor:
    """Returns the scales of a weight of `shape`, one for each block. A side of None covers the matrix."""
    counts = [-(-size // side) if side else 1 for size, side in zip(shape[-2:], block, strict=True)]
    wanted, scales = (*shape[:-2], *counts), parts[name]
    lacks_ones = scales.shape == wanted[: scales.ndim] and set(wanted[scales.ndim :]) == {1}
    return scales.reshape(wanted) if lacks_ones else part_of(parts, name, wanted)


def checked_group(group: Any) -> int | None:
    """Returns the size of the groups of integers, or None for a whole row."""
    if group in (None, -1):
        return None
    if type(group) is not int or group <= 0 or group % min(INTEGER_GROUPS):
        raise ValueError(f"group_size={group!r} cannot be loaded; gemmsmith reads a multiple of 32, or -1")
    return group


def in_our_groups(part: Tensor, group: int | None, width: int) -> Tensor:
    """Repeats the scales or zero points of long groups, and of groups that overhang the row, for smaller groups."""
    if not group or group >= width:
        return part
    ours = next((size for size in INTEGER_GROUPS if group % size == width % size == 0), None)
    if not ours:
        raise ValueError(f"it has rows of {width} in groups, and must have a multiple of {min(INTEGER_GROUPS)}")
    return part.repeat_interleave(group // ours, -1)[..., : width // ours]


def int4_weight(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int | None) -> QuantizedTensor:
    width = 2 * codes.shape[-1]
    zeros = None if zeros is None else in_our_groups(zeros, group, width)
    return QuantizedTensor.from_parts(codes, in_our_groups(scales, group, width), "int4", zeros=zeros)


def check_order(name: str, group: int | None, parts: Parts) -> None:
    """Refuses act-order by the index of each column's group, whatever the config says."""
    if name in parts:
        groups = parts[name].long()
        if not torch.equal(groups, torch.arange(groups.numel(), device=groups.device) // (group or groups.numel())):
            raise ValueError(
                f"{name} puts the columns in act-order (desc_act, actorder), and gemmsmith needs each group's "
                "columns side by side; use a checkpoint made without it"
            )
