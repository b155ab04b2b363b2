"""Quantising and dequantising in plain PyTorch. Codes and scales here are as a `QuantizedTensor` holds them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.formats.table import E2M1, WHOLE, Format

_E8M0_BIAS, _E8M0_NAN = 127, 255
_E2M1_LARGEST_EXPONENT = 2
_FP8_NAN = 0x7F
SCALE_WORD = 4  # Bytes of E8M0 scales that a kernel loads at once.

# Where a word keeps the bits, lowest first, of the first code of each of its pairs. See kernel/formats/e2m1.cuh.
_PLACES = ((6, 7, 8, 15), (0, 1, 2, 9), (26, 27, 28, 3), (4, 5, 14, 13))
_PLACES_OF_BYTES = [(*places, *(place ^ 16 for place in places)) for places in _PLACES]


def pack(codes: Tensor) -> Tensor:
    """Permutes the bits of each block of E2M1 codes, so that a thread's word is its own part of wgmma's operand."""
    quarters = codes.unflatten(-1, (-1, 4, 4)).unbind(-2)
    words: Tensor = quarters[0].new_zeros(quarters[0].shape, dtype=torch.int32)
    for quarter, places in zip(quarters, _PLACES_OF_BYTES, strict=True):
        for bit, place in enumerate(places):
            words |= (quarter >> bit & 1).int() << place
    return words.view(torch.uint8).flatten(-2)


def unpack(packed: Tensor) -> Tensor:
    if packed.numel() == 0:  # It may start at an odd byte.
        return packed.clone()
    words = packed.contiguous().unflatten(-1, (-1, 16)).view(torch.int32)
    quarters = []
    for places in _PLACES_OF_BYTES:
        quarter = torch.zeros_like(words)
        for bit, place in enumerate(places):
            quarter |= (words >> place & 1) << bit
        quarters.append(quarter.to(torch.uint8))
    return torch.stack(quarters, -2).flatten(-3)


def scale_strides(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    """The layout in which kernels read scales fastest."""
    sizes: list[Any] = [torch.sym_max(1, size) for size in shape]
    *batch, rows, columns = sizes
    pitch = _whole_fours(columns) if format.is_mx else columns
    # Either way the rows of a whole batch follow each other, so that a product can take them as one matrix.
    strides = [1, _whole_fours(math.prod(sizes[:-1]))] if format.name == "fp8_group" else [pitch, 1]
    layer = rows * strides[0]
    for size in reversed(batch):
        strides.insert(0, layer)
        layer = layer * size
    return tuple(strides)


def _whole_fours(count: Any) -> Any:
    """Kernels copy four scales at once: a word of E8M0 ones, or 16 bytes of fp32 ones."""
    return (count + SCALE_WORD - 1) // SCALE_WORD * SCALE_WORD


def empty_scales(shape: tuple[int, ...], format: Format, device: torch.device) -> Tensor:
    """Allocates scales in the kernels' layout. The last row of E8M0 scales also ends on a whole word."""
    strides = scale_strides(shape, format)
    whole = (*shape[:-1], strides[-2]) if format.is_mx else shape
    memory = torch.empty_strided(whole, strides, dtype=format.scale_dtype, device=device)
    return memory[..., : shape[-1]].detach() if format.is_mx else memory


def _power_of_two(exponents: Tensor) -> Tensor:
    """Returns exact powers of two in fp32, from 2^-127 up."""
    bits = torch.where(exponents > -_E8M0_BIAS, (exponents + _E8M0_BIAS) << 23, 1 << 22)
    return bits.to(torch.int32).view(torch.float32)


def _repeated(scales: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """Repeats the scales until they broadcast to `shape`."""
    for dimension, side in zip((-2, -1), block, strict=True):
        if side not in (1, WHOLE):
            scales = scales.repeat_interleave(side, dimension).narrow(dimension, 0, shape[dimension])
    return scales


def code_values(codes: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    if format.codes.encoding != E2M1:
        return codes.to(dtype)
    pairs = unpack(codes)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).to(torch.int16)
    return (((nibbles >> 3) << 15 | (nibbles & 7) << 9).view(torch.float16) * 2.0**14).to(dtype)  # As fp16 subnormals.


def dequantized(codes: Tensor, scales: Tensor, format: Format, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Multiplies codes by their scales. `block` is the format's, unless a slice of the rows has cut it."""
    wide = torch.promote_types(dtype, torch.float32)
    if format.is_mx:
        scales = torch.where(scales == _E8M0_NAN, torch.nan, _power_of_two(scales.int() - _E8M0_BIAS))
    values = code_values(codes, format, wide)
    return (values * _repeated(scales.to(wide), block, values.shape)).to(dtype)


def _block_maxima(values: Tensor, format: Format) -> Tensor:
    """Returns the largest value of each block. No value may be negative."""
    *batch, rows, columns = format.scales_shape(values.shape)
    sides = [
        max(1, size) if side == WHOLE else side for size, side in zip(values.shape[-2:], format.block, strict=True)
    ]
    padded = F.pad(values, (0, columns * sides[1] - values.shape[-1], 0, rows * sides[0] - values.shape[-2]))
    return padded.reshape(*batch, rows, sides[0], columns, sides[1]).amax((-3, -1))


def quantized(values: Tensor, format: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns codes and scales. The kernels' quantisers give the same bits."""
    values = values.detach().float()
    finite = values.isfinite()
    largest = _block_maxima(torch.where(finite, values.abs(), 0), format)
    if format.codes.encoding == E2M1:
        exponents = (largest.view(torch.int32) >> 23) - _E8M0_BIAS - _E2M1_LARGEST_EXPONENT
    else:
        least = (largest / largest.new_full((), torch.finfo(dtype).max)).clamp(min=torch.finfo(torch.float32).tiny)
        exponents = ((least.view(torch.int32) + (1 << 23) - 1) >> 23) - _E8M0_BIAS  # Rounded up.
        scales = torch.where(largest == 0, 1, least)
    if format.is_mx:
        exponents = torch.where(largest == 0, -_E8M0_BIAS, exponents.clamp(min=-_E8M0_BIAS))
        scales = _power_of_two(exponents)
    ratios = values / _repeated(scales, format.block, values.shape)
    stored = exponents + _E8M0_BIAS if format.is_mx else scales
    if format.codes.encoding == E2M1:
        spoilt = _block_maxima((~finite).float(), format) > 0
        stored = torch.where(spoilt, _E8M0_NAN, stored)
        codes = _e2m1_codes(torch.where(_repeated(spoilt, format.block, values.shape), 0, ratios))
    else:
        limit = torch.finfo(dtype).max
        codes = torch.where(finite, ratios.clamp(-limit, limit).to(dtype).view(torch.uint8), _FP8_NAN).view(dtype)
    return codes.contiguous(), empty_scales(stored.shape, format, values.device).copy_(stored)


def _e2m1_codes(ratios: Tensor) -> Tensor:
    sizes, nibbles = ratios.abs(), ratios.signbit().to(torch.uint8) << 3
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        nibbles += sizes >= midpoint if code % 2 else sizes > midpoint  # A tie goes to the even code.
    return pack(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
