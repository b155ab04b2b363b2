"""The kernels' layout of codes and scales, which is not the checkpoints'."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import E2M1, UINT4, WIDE_SCALE_AND_ZERO, Format

SCALE_WORD = 4  # Bytes of 8-bit scales that a kernel loads at once.
MIDDLE_CODE = 8  # The zero point of symmetric int4.

# Where a word keeps the bits, lowest first, of the first code of each of its pairs. The second lies 16 bits away.
# See kernel/formats/four_bits.cuh.
_PLACES = {
    E2M1: ((6, 7, 8, 15), (0, 1, 2, 9), (26, 27, 28, 3), (4, 5, 14, 13)),
    UINT4: ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)),
}


def _moves(places: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """Pairs each distance that some bits of a byte move up by with the mask of those bits."""
    masks: dict[int, int] = defaultdict(int)
    for bit, place in enumerate((*places, *(place ^ 16 for place in places))):
        masks[place - bit] |= 1 << bit
    return tuple(masks.items())


_MOVES = {code: tuple(map(_moves, pairs)) for code, pairs in _PLACES.items()}


def _shifted(bits: Tensor, distance: int) -> Tensor:
    return bits << distance if distance >= 0 else bits >> -distance


def pack(codes: Tensor, format: Format) -> Tensor:
    """Permutes the bits of each run of four-bit codes, so that a thread's word is its own part of wgmma's operand."""
    if format.codes.encoding is None:
        return codes
    quarters = codes.unflatten(-1, (-1, 4, 4)).unbind(-2)
    words: Tensor = quarters[0].new_zeros(quarters[0].shape, dtype=torch.int32)
    for quarter, moves in zip(quarters, _MOVES[format.codes.encoding], strict=True):
        for distance, mask in moves:
            words |= _shifted((quarter & mask).int(), distance)
    return words.view(torch.uint8).flatten(-2)


def unpack(packed: Tensor, format: Format) -> Tensor:
    if format.codes.encoding is None:
        return packed
    if packed.numel() == 0:  # It may start at an odd byte.
        return packed.clone()
    words = packed.contiguous().unflatten(-1, (-1, 16)).view(torch.int32)
    quarters = []
    for moves in _MOVES[format.codes.encoding]:
        quarter = torch.zeros_like(words, dtype=torch.uint8)
        for distance, mask in moves:
            quarter |= (_shifted(words, -distance) & mask).to(torch.uint8)
        quarters.append(quarter)
    return torch.stack(quarters, -2).flatten(-3)


def bytes_of(words: Tensor) -> Tensor:
    """Returns the bytes of each row. `contiguous` alone leaves any stride on a size of 1, and `view` then raises."""
    flat = words.contiguous().as_strided((words.numel(),), (1,))
    return flat.view(torch.uint8).view(*words.shape[:-1], words.shape[-1] * words.itemsize)


def nibbles_of(words: Tensor) -> Tensor:
    """Returns the four-bit fields along the last dimension, lowest first."""
    pairs = words if words.dtype == torch.uint8 else bytes_of(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def paired(nibbles: Tensor) -> Tensor:
    """Puts each two four-bit fields of the last dimension into a byte, the first lowest."""
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def with_zeros(scales: Tensor, zeros: Tensor | None, format: Format) -> Tensor:
    """Joins int4's scales, in the format's stored dtype, and its zero points into the elements that we hold."""
    bits = scales.float().contiguous().view(torch.int32)
    points = torch.full_like(bits, MIDDLE_CODE) if zeros is None else zeros.int()
    if format.scale_dtype == WIDE_SCALE_AND_ZERO:
        return bits.long() & 0xFFFFFFFF | points.long() << 32
    return bits & ~0xFF | points


def scales_and_zeros(held: Tensor) -> tuple[Tensor, Tensor]:
    """Undoes `with_zeros`, into fp32 and uint8."""
    if held.dtype == WIDE_SCALE_AND_ZERO:
        return (held << 32 >> 32).int().view(torch.float32), (held >> 32).to(torch.uint8)
    return (held & ~0xFF).view(torch.float32), (held & 0xFF).to(torch.uint8)


def scale_strides(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    """Returns the strides at which kernels read scales fastest."""
    sizes: list[Any] = [torch.sym_max(1, size) for size in shape]
    *batch, rows, columns = sizes
    pitch = _whole_fours(columns) if format.has_byte_scales else columns
    # Either way the rows of a whole batch follow each other, so that a product can take them as one matrix.
    strides = [1, _whole_fours(math.prod(sizes[:-1]))] if format.name in ("fp8_group", "int4") else [pitch, 1]
    layer = rows * strides[0]
    for size in reversed(batch):
        strides.insert(0, layer)
        layer = layer * size
    return tuple(strides)


def _whole_fours(count: Any) -> Any:
    """Rounds a count up to the four scales that kernels copy at once: a word of 8-bit ones, or 16 bytes of fp32."""
    return (count + SCALE_WORD - 1) // SCALE_WORD * SCALE_WORD


def empty_scales(shape: tuple[int, ...], format: Format, device: torch.device) -> Tensor:
    """Allocates scales in the kernels' layout. The last row of 8-bit scales also ends on a whole word."""
    strides = scale_strides(shape, format)
    whole = (*shape[:-1], strides[-2]) if format.has_byte_scales else shape
    memory = torch.empty_strided(whole, strides, dtype=format.scale_dtype, device=device)
    return memory[..., : shape[-1]].detach() if format.has_byte_scales else memory
