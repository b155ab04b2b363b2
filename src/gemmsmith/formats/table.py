"""The table of quantised formats. A row states the type of its codes and every tensor that it stores.

Blocks run along the last dimension, and a value is its code times its block's scale. A stored dtype says nothing of
a format: uint8 holds E2M1 codes in one part and E8M0 scales in another.
"""

from typing import Any, NamedTuple

import torch

WHOLE = 2**31  # A side of a block that covers any matrix.

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Element types, as a Layout names them. Tensors hold both as uint8.
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
CODE_TYPES = (*FP8_DTYPES, E2M1)


class Part(NamedTuple):
    """One of the tensors in which a format stores a matrix."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # The first is the default.
    block: tuple[int, int]  # The rows and columns of the matrix that one stored element covers.
    encoding: torch.dtype | None = None  # What the elements mean, where their dtype is only a container.

    def element_type(self, stored: torch.dtype) -> torch.dtype:
        return self.encoding or stored

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        counts = (1 if side == WHOLE else (size + side - 1) // side for size, side in zip(shape[-2:], self.block))  # noqa: B905
        return (*shape[:-2], *counts)


class Format(NamedTuple):
    name: str
    codes: Part
    scales: Part
    further_parts: tuple[Part, ...] = ()  # Such as zero points, or a second level of scales.

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.codes, self.scales, *self.further_parts

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return self.scales.block

    @property
    def code_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.codes.dtypes

    @property
    def codes_per_byte(self) -> int:
        return self.codes.block[1]

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.scales.dtypes[0]

    @property
    def is_mx(self) -> bool:
        return self.scales.encoding == E8M0

    def block_of(self, row_major: bool) -> tuple[int, int]:
        """The rows and columns that share a scale, in a matrix whose rows or whose columns were quantised."""
        return self.block if row_major else (self.block[1], self.block[0])

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.scales.shape_for(shape)


_FP8_CODES = Part("codes", FP8_DTYPES, (1, 1))
_E2M1_CODES = Part("codes", (torch.uint8,), (1, 2), E2M1)
_MX_SCALES = Part("scales", (torch.uint8,), (1, 32), E8M0)


def _fp32_scales(rows: int, columns: int) -> Part:
    return Part("scales", (torch.float32,), (rows, columns))


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", _FP8_CODES, _fp32_scales(WHOLE, WHOLE)),
        Format("fp8_row", _FP8_CODES, _fp32_scales(1, WHOLE)),
        Format("fp8_group", _FP8_CODES, _fp32_scales(1, 128)),
        Format("fp8_block", _FP8_CODES, _fp32_scales(128, 128)),
        Format("mxfp8", _FP8_CODES, _MX_SCALES),
        Format("mxfp4", _E2M1_CODES, _MX_SCALES),
    )
}


def format_named(name: Any, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{argument}={name!r} is unknown; use one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
