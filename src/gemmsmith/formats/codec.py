"""Quantising and dequantising in plain PyTorch. Codes and scales here are as a `QuantizedTensor` holds them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gemmsmith.formats import packing
from gemmsmith.formats.table import E2M1, UINT4, WHOLE, Format

_E8M0_BIAS, _E8M0_NAN = 127, 255
_E2M1_LARGEST, _E2M1_LARGEST_EXPONENT = 6, 2
_FP8_NAN, _E4M3_LARGEST = 0x7F, 448
_INT8_LARGEST, _UINT4_LARGEST = 127, 15
_TINY = torch.finfo(torch.float32).tiny


def power_of_two(exponents: Tensor) -> Tensor:
    """Returns exact powers of two in fp32, from 2^-127 up."""
    bits = torch.where(exponents > -_E8M0_BIAS, (exponents + _E8M0_BIAS) << 23, 1 << 22)
    return bits.to(torch.int32).view(torch.float32)


def e8m0_values(scales: Tensor) -> Tensor:
    return torch.where(scales == _E8M0_NAN, torch.nan, power_of_two(scales.int() - _E8M0_BIAS))


def e8m0_bytes(values: Tensor) -> Tensor:
    """Undoes `e8m0_values`."""
    return (values.view(torch.int32) >> 23 & 255).to(torch.uint8)


def _repeated(scales: Tensor, block: tuple[int, int], shape: tuple[int, ...]) -> Tensor:
    """Repeats the scales until they broadcast to `shape`."""
    for dimension, side in zip((-2, -1), block, strict=True):
        if side not in (1, WHOLE):
            scales = scales.repeat_interleave(side, dimension).narrow(dimension, 0, shape[dimension])
    return scales


def code_values(codes: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    if format.codes_per_byte == 1:
        return codes.to(dtype)
    nibbles = packing.nibbles_of(packing.unpack(codes, format)).to(torch.int16)
    if format.codes.encoding == UINT4:
        return nibbles.to(dtype)
    return (((nibbles >> 3) << 15 | (nibbles & 7) << 9).view(torch.float16) * 2.0**14).to(dtype)  # As fp16 subnormals.


def scale_values(scales: Tensor, format: Format) -> Tensor:
    """Returns scales that have no zero points in fp32. Those that are floats already stay."""
    if scales.dtype != torch.uint8:
        return scales
    return e8m0_values(scales) if format.is_mx else scales.view(torch.float8_e4m3fn).float()


def dequantized(parts: Sequence[Tensor], format: Format, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """Multiplies codes by the scales that are given. `block` is the format's, unless a slice of the rows has cut it."""
    (codes, scales, *further), wide = parts, torch.promote_types(dtype, torch.float32)
    values = code_values(codes, format, wide)
    if format.stored_scales:
        scales, zeros = packing.scales_and_zeros(scales)
        values = values - _repeated(zeros, block, values.shape)
    values = values * _repeated(scale_values(scales, format).to(wide), block, values.shape)
    return (values * further[0] if further else values).to(dtype)


def _block_maxima(values: Tensor, block: tuple[int, int]) -> Tensor:
    """Returns the largest value of each block, or 0 if that is larger."""
    *batch, height, width = values.shape
    down, across = (max(1, size) if side == WHOLE else side for size, side in zip((height, width), block, strict=True))
    rows, columns = (
        1 if side == WHOLE else (size + side - 1) // side for size, side in zip((height, width), block, strict=True)
    )
    padded = F.pad(values, (0, columns * across - width, 0, rows * down - height))
    return padded.reshape(*batch, rows, down, columns, across).amax((-3, -1)).clamp(min=0)


def _over(values: Tensor, divisor: float) -> Tensor:
    """Divides by a tensor, since on a GPU PyTorch would multiply by the reciprocal of a Python number."""
    return values / values.new_full((), divisor)


def quantized(values: Tensor, format: Format, dtype: torch.dtype, fixed: Tensor | None = None) -> list[Tensor]:
    """Returns the format's parts. The kernels' quantisers give the same bits. `fixed` is a given scale for "fp8"."""
    values = values.detach().float()
    finite = values.isfinite()
    values = torch.where(finite, values, 0)
    if dtype.is_floating_point:
        codes, scales, *further = _to_fp8(values, finite, format, dtype, fixed)
    else:  # These codes have no NaN, so their scale takes it.
        spoilt = _block_maxima((~finite).float(), format.block) > 0
        encode = _to_mxfp4 if format.is_mx else _to_nvfp4 if format.codes.encoding == E2M1 else _to_integers
        codes, scales, *further = encode(values, spoilt, format)
    return [codes.contiguous(), packing.empty_scales(scales.shape, format, values.device).copy_(scales), *further]


def _to_fp8(values: Tensor, finite: Tensor, format: Format, dtype: torch.dtype, fixed: Tensor | None) -> list[Tensor]:
    largest, limit = _block_maxima(values.abs(), format.block), torch.finfo(dtype).max
    least = _over(largest, limit).clamp(min=_TINY)
    held = scales = torch.where(largest == 0, 1, least) if fixed is None else fixed.reshape(()).expand(largest.shape)
    if format.is_mx:
        exponents = ((least.view(torch.int32) + (1 << 23) - 1) >> 23) - _E8M0_BIAS  # Rounded up.
        exponents = torch.where(largest == 0, -_E8M0_BIAS, exponents)
        held, scales = exponents + _E8M0_BIAS, power_of_two(exponents)
    ratios = (values / _repeated(scales, format.block, values.shape)).clamp(-limit, limit)
    return [torch.where(finite, ratios.to(dtype).view(torch.uint8), _FP8_NAN).view(dtype), held]


def _to_mxfp4(values: Tensor, spoilt: Tensor, format: Format) -> list[Tensor]:
    largest = _block_maxima(values.abs(), format.block)
    exponents = ((largest.view(torch.int32) >> 23) - _E8M0_BIAS - _E2M1_LARGEST_EXPONENT).clamp(min=-_E8M0_BIAS)
    codes = _e2m1_codes(_ratios(values, power_of_two(exponents), spoilt, format), format)
    return [codes, torch.where(spoilt, _E8M0_NAN, exponents + _E8M0_BIAS)]


def _to_nvfp4(values: Tensor, spoilt: Tensor, format: Format) -> list[Tensor]:
    """The global scale is a reciprocal in fp32, so that a checkpoint which stores a divisor gives it back exactly."""
    largest, whole = _block_maxima(values.abs(), format.block), _block_maxima(values.abs(), (WHOLE, WHOLE))
    divisor = (torch.full_like(whole, _E4M3_LARGEST * _E2M1_LARGEST) / whole).clamp(max=2.0**100)
    outer = torch.where(whole == 0, 1, torch.ones_like(whole) / divisor)
    inner = (_over(largest, _E2M1_LARGEST) / outer).clamp(max=_E4M3_LARGEST).to(torch.float8_e4m3fn)
    scales = inner.float() * outer
    codes = _e2m1_codes(_ratios(values, scales, spoilt | (scales == 0), format), format)
    return [codes, torch.where(spoilt, _FP8_NAN, inner.view(torch.uint8)), outer]


def _to_integers(values: Tensor, spoilt: Tensor, format: Format) -> list[Tensor]:
    if format.has_zeros:
        above, below = _block_maxima(values, format.block), _block_maxima(-values, format.block)
        largest, least = torch.maximum(above, below), _over(above, _UINT4_LARGEST) + _over(below, _UINT4_LARGEST)
    else:
        largest = _block_maxima(values.abs(), format.block)
        least = _over(largest, _UINT4_LARGEST / 2 if format.stored_scales else _INT8_LARGEST)
    scales = _rounded_up(torch.where(largest == 0, 1, least.clamp(min=_TINY)), format.stored_scales or torch.float32)
    steps, held = _ratios(values, scales, spoilt, format).round(), torch.where(spoilt, torch.nan, scales)
    if not format.stored_scales:
        return [steps.clamp(-_INT8_LARGEST, _INT8_LARGEST).to(torch.int8), held]
    zeros = (below / scales).round() if format.has_zeros else torch.full_like(scales, packing.MIDDLE_CODE)
    nibbles = (steps + _repeated(zeros, format.block, values.shape)).clamp(0, _UINT4_LARGEST).to(torch.uint8)
    return [_packed(nibbles, format), packing.with_zeros(held, zeros, format)]


def _rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the least values of `dtype` that are no smaller, in fp32. No value then saturates."""
    if dtype == torch.float32:
        return scales
    nearest = scales.to(dtype)
    return (nearest.view(torch.int16) + (nearest < scales)).view(dtype).float()


def _ratios(values: Tensor, scales: Tensor, zeroed: Tensor, format: Format) -> Tensor:
    ratios = values / _repeated(scales, format.block, values.shape)
    return torch.where(_repeated(zeroed, format.block, values.shape), 0, ratios)


def _e2m1_codes(ratios: Tensor, format: Format) -> Tensor:
    sizes, nibbles = ratios.abs(), ratios.signbit().to(torch.uint8) << 3
    for code, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        nibbles += sizes >= midpoint if code % 2 else sizes > midpoint  # A tie goes to the even code.
    return _packed(nibbles, format)


def _packed(nibbles: Tensor, format: Format) -> Tensor:
    return packing.pack(packing.paired(nibbles), format)
