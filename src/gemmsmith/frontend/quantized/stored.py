"""Between the parts of a quantised tensor as a checkpoint stores them and as we hold them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.formats import codec, packing
from gemmsmith.formats.table import (
    BY_ROWS,
    E8M0,
    INTEGER_GROUPS,
    ROWS,
    SCALE_DTYPES,
    WHOLE,
    Format,
    Part,
    format_named,
    int4_key,
    int8_key,
)

_LARGEST_ZERO = 16  # GPTQ stores each zero less one, in four bits.


class Held(NamedTuple):
    """A checkpoint's tensors as we hold them, but for the strides of the scales."""

    format: Format
    parts: list[Tensor]
    scales_dtype: torch.dtype  # As they were given.
    dropped: int  # How many last dimensions the last part lacked.


def held_parts(codes: Tensor, scales: Tensor, name: str, zeros: Tensor | None, global_scale: Tensor | None) -> Held:
    """Checks the arguments of `QuantizedTensor.from_parts`, and finds the variant of the format that they are in."""
    row = format_named(name)
    _check_part("codes", codes, row.code_dtypes, name, codes)
    _check_part("scales", scales, _scale_dtypes(row), name, codes)
    if zeros is not None and name != "int4":
        raise ValueError(f"zeros is for 'int4', and not for {name!r}")
    if global_scale is not None and name != "nvfp4":
        raise ValueError(f"global_scale is for 'nvfp4', and not for {name!r}")
    if row.is_mx and row.codes_per_byte == 2 and codes.ndim > 2 and codes.shape == (*scales.shape, 16):
        codes = codes.flatten(-2)
    shape = (*codes.shape[:-1], codes.shape[-1] * row.codes_per_byte) if codes.ndim else ()
    if name == "int4" and len(shape) > 1:
        row = ROWS[int4_key(_group_of(shape, scales, name), scales.dtype, zeros is not None)]
    elif name == "int8" and len(shape) > 1:
        row = ROWS[int8_key(_group_of(shape, scales, name) if scales.shape[-1:] != (1,) else WHOLE)]
    check_shape("codes stands for a tensor that", shape, row)
    held, dropped = _completed(row.scales, scales.detach(), shape, name)
    further = []
    if row.stored_scales:
        held, dropped = packing.with_zeros(held, _checked_zeros(zeros, scales, held.shape), row), 0
    elif held.itemsize == 1:
        held = held.view(torch.uint8) if row.has_byte_scales else codec.e8m0_values(held.view(torch.uint8))
    if row.further_parts:
        row, outer, dropped = _global_scale(global_scale, codes, shape, row)
        further = [outer]
    return Held(row, [packing.pack(codes.detach(), row), held, *further], scales.dtype, dropped)


def stored_scales(held: Tensor, format: Format, dtype: torch.dtype | None) -> Tensor:
    """Returns a contiguous copy of the scales, in the dtype in which they were given, if they were."""
    scales = held.clone(memory_format=torch.contiguous_format)
    if format.stored_scales:
        return packing.scales_and_zeros(scales)[0].to(format.stored_scales)
    if format.has_byte_scales:
        return scales.view(dtype or _scale_dtypes(format)[0])
    return codec.e8m0_bytes(scales).view(dtype) if dtype and dtype.itemsize == 1 else scales.to(dtype)


def check_shape(name: str, shape: Sequence[int], format: Format) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name} has shape {tuple(shape)}, and must have two dimensions or more")
    if shape[-1] % (multiple := format.width_multiple):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, and {format.name!r} needs the last to be a multiple of {multiple}"
        )


def _scale_dtypes(format: Format) -> tuple[torch.dtype, ...]:
    if format.has_byte_scales:
        return (torch.uint8, E8M0) if format.is_mx else (torch.float8_e4m3fn, torch.uint8)
    return (*SCALE_DTYPES[::-1], *[E8M0, torch.uint8] * (format.name in ("fp8_block", "fp8_group")))


def _check_part(name: str, part: Any, dtypes: Sequence[torch.dtype], format: str, beside: Tensor) -> None:
    if not isinstance(part, Tensor) or part.dtype not in dtypes:
        given = part.dtype if isinstance(part, Tensor) else type(part).__name__
        raise TypeError(f"{name} is {given}, and for {format!r} must be {' or '.join(map(str, dtypes))}")
    if part.device != beside.device:
        raise ValueError(f"{name} is on {part.device} and codes on {beside.device}; both must be on one device")


def _completed(part: Part, given: Tensor, shape: tuple[int, ...], format: str) -> tuple[Tensor, int]:
    """Gives a part the last dimensions of 1 that it may lack, and counts them."""
    wanted = part.shape_for(shape)
    dropped = len(wanted) - given.ndim
    if not 0 <= dropped <= part.block.count(WHOLE) or given.shape != wanted[: given.ndim]:
        raise ValueError(
            f"{part.name} has shape {tuple(given.shape)}, and {format!r} for a tensor of shape {shape} needs {wanted}"
        )
    return given.reshape(wanted), dropped


def _group_of(shape: tuple[int, ...], scales: Tensor, format: str) -> int:
    if scales.ndim != len(shape):
        return WHOLE
    for group in INTEGER_GROUPS:
        if scales.shape[-1] * group == shape[-1]:
            return group
    if scales.shape[-1] != 1:
        raise ValueError(
            f"scales has shape {tuple(scales.shape)}, and {format!r} for a tensor of shape {shape} needs one for "
            "every 32, 64 or 128 of a row, or one for each row"
        )
    return WHOLE


def _checked_zeros(zeros: Tensor | None, scales: Tensor, shape: torch.Size) -> Tensor | None:
    if zeros is None:
        return None
    _check_part("zeros", zeros, (torch.uint8,), "int4", scales)
    if zeros.shape != scales.shape:
        raise ValueError(f"zeros has shape {tuple(zeros.shape)}, and must have that of scales, {tuple(scales.shape)}")
    has_values = type(zeros) is Tensor and not zeros.is_meta and not torch.compiler.is_compiling()
    if has_values and (zeros > _LARGEST_ZERO).any():
        raise ValueError(f"zeros has {int(zeros.max())}, and each must be from 0 to {_LARGEST_ZERO}")
    return zeros.reshape(shape)


def _global_scale(given: Any, codes: Tensor, shape: tuple[int, ...], row: Format) -> tuple[Format, Tensor, int]:
    """Takes one number, one for each matrix, or one for each row. None stands for 1."""
    matrices = row.further_parts[0].shape_for(shape)
    if given is None:
        return row, torch.ones(matrices, device=codes.device), 0
    _check_part("global_scale", given, (torch.float32,), row.name, codes)
    given = given.detach().clone(memory_format=torch.contiguous_format)
    if (given.numel() == 1 and given.shape != matrices[: given.ndim]) or given.ndim == 0:
        return row, given.reshape(()).expand(matrices).contiguous(), 2
    if given.shape != matrices[: given.ndim]:
        row = ROWS[BY_ROWS[row.key]]
    return row, *_completed(row.further_parts[0], given, shape, row.name)
