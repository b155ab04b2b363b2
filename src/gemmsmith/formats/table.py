"""The table of quantised formats. A row states the type of its codes and every tensor in which we hold it.

Blocks run along the last dimension, and a value is its code, less any zero point, times its scales. A held dtype says
nothing of a format: uint8 holds four-bit codes in one part and 8-bit scales in another.
"""

from itertools import product
from typing import Any, NamedTuple

import torch

WHOLE = 2**31  # A side of a block that covers any matrix.
PACKED_RUN = 32  # Four-bit codes are permuted within runs of this many, so a row is whole runs.

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# Element types, as a Layout names them. Tensors hold these three as uint8.
E2M1, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
UINT4: torch.dtype = torch.uint4  # type: ignore[attr-defined]
FOUR_BIT_TYPES = (E2M1, UINT4)
CODE_TYPES = (*FP8_DTYPES, *FOUR_BIT_TYPES, torch.int8)
# An fp32 scale and a zero point. The zero is the low byte of a scale that has 16 bits, or else the second word.
SCALE_AND_ZERO, WIDE_SCALE_AND_ZERO = torch.int32, torch.int64

INTEGER_GROUPS = (128, 64, 32)
INT8_DEPTH_LIMIT = 2**17  # A sum of fewer products of int8 codes stays within 32 bits.
SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Part(NamedTuple):
    """One of the tensors in which we hold a matrix."""

    name: str
    dtypes: tuple[torch.dtype, ...]  # The first is the default.
    block: tuple[int, int]  # The rows and columns of the matrix that one held element covers.
    encoding: torch.dtype | None = None  # What the elements mean, where their dtype is only a container.

    def element_type(self, stored: torch.dtype) -> torch.dtype:
        return self.encoding if self.encoding and stored in self.dtypes else stored

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        counts = (1 if side == WHOLE else (size + side - 1) // side for size, side in zip(shape[-2:], self.block))  # noqa: B905
        return (*shape[:-2], *counts)


class Format(NamedTuple):
    key: str  # Its name, and after a slash whatever sets a variant apart. Programs name a row by this.
    codes: Part
    scales: Part
    further_parts: tuple[Part, ...] = ()  # A second level of scales.
    stored_scales: torch.dtype | None = None  # What checkpoints have, where we hold a scale with its zero point.
    has_zeros: bool = False  # Otherwise every zero point is 8.

    @property
    def name(self) -> str:
        return self.key.partition("/")[0]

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

    @property
    def is_fp8(self) -> bool:
        """Whether it is FP8 with fp32 scales, which Hopper's FP8 tensor cores take."""
        return self.code_dtypes == FP8_DTYPES and not self.is_mx

    @property
    def has_byte_scales(self) -> bool:
        return self.scale_dtype == torch.uint8

    @property
    def is_for_weights(self) -> bool:
        """Whether it is quantised once, in plain PyTorch, and so by no kernel or epilogue of ours."""
        return self.name == "nvfp4" or self.has_integer_groups

    @property
    def has_integer_groups(self) -> bool:
        """Whether it is a variant of "int4", or "int8" with several scales in a row."""
        return self.name in ("int4", "int8") and self.key != "int8"

    @property
    def width_multiple(self) -> int:
        """What the last dimension must be a multiple of."""
        return self.cut_multiple(1) if self.codes_per_byte > 1 or self.has_integer_groups else 1

    def cut_multiple(self, axis: int) -> int:
        """Returns the multiple at which the rows, for axis 0, or the columns can be cut."""
        side = 1 if self.block[axis] == WHOLE else self.block[axis]
        return max(side, PACKED_RUN) if axis and self.codes_per_byte > 1 else side

    def is_shared_along(self, axis: int) -> bool:
        """Says whether all the rows, for axis 0, or all the columns have some scale in common."""
        return any(part.block[axis] == WHOLE for part in self.parts)

    def block_of(self, row_major: bool) -> tuple[int, int]:
        """The rows and columns that share a scale, in a matrix whose rows or whose columns were quantised."""
        return self.block if row_major else (self.block[1], self.block[0])

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.scales.shape_for(shape)


_FP8_CODES = Part("codes", FP8_DTYPES, (1, 1))
_E2M1_CODES = Part("codes", (torch.uint8,), (1, 2), E2M1)
_MX_SCALES = Part("scales", (torch.uint8,), (1, 32), E8M0)


def _fp32_scales(rows: int, columns: int, name: str = "scales") -> Part:
    return Part(name, (torch.float32,), (rows, columns))


def _nvfp4(key: str, rows: int) -> Format:
    scales = Part("scales", (torch.uint8,), (1, 16), torch.float8_e4m3fn)
    return Format(key, _E2M1_CODES, scales, (_fp32_scales(rows, WHOLE, "global_scale"),))


def int4_key(group: int, dtype: torch.dtype, has_zeros: bool) -> str:
    """Returns the key of a variant of int4. `group` is in INTEGER_GROUPS or WHOLE, and `dtype` is the scales'."""
    return f"int4/{'row' if group == WHOLE else group}/{str(dtype).removeprefix('torch.')}" + "/zeros" * has_zeros


def int8_key(group: int) -> str:
    return "int8" if group == WHOLE else f"int8/{group}"


def _int8(group: int) -> Format:
    return Format(int8_key(group), Part("codes", (torch.int8,), (1, 1)), _fp32_scales(1, group))


def _int4(group: int, dtype: torch.dtype, has_zeros: bool) -> Format:
    scales = Part("scales", (WIDE_SCALE_AND_ZERO if dtype == torch.float32 else SCALE_AND_ZERO,), (1, group))
    codes = Part("codes", (torch.uint8,), (1, 2), UINT4)
    return Format(int4_key(group, dtype, has_zeros), codes, scales, (), dtype, has_zeros)


ROWS = {
    format.key: format
    for format in (
        Format("fp8", _FP8_CODES, _fp32_scales(WHOLE, WHOLE)),
        Format("fp8_row", _FP8_CODES, _fp32_scales(1, WHOLE)),
        Format("fp8_group", _FP8_CODES, _fp32_scales(1, 128)),
        Format("fp8_block", _FP8_CODES, _fp32_scales(128, 128)),
        Format("mxfp8", _FP8_CODES, _MX_SCALES),
        Format("mxfp4", _E2M1_CODES, _MX_SCALES),
        *map(_int8, (WHOLE, *INTEGER_GROUPS)),
        *(_int4(*variant) for variant in product((*INTEGER_GROUPS, WHOLE), SCALE_DTYPES, (False, True))),
        _nvfp4("nvfp4", WHOLE),
        _nvfp4("nvfp4/rows", 1),
    )
}

# The names that users give, each with its first variant.
FORMATS = {row.name: next(first for first in ROWS.values() if first.name == row.name) for row in ROWS.values()}
# Where a scale for the matrix becomes one for each row.
BY_ROWS = {"fp8": "fp8_row", "nvfp4": "nvfp4/rows"}


def multiply_as_codes(a: Format, b: Format, k: int) -> bool:
    """Says whether 8-bit tensor cores take these two operands, if their blocks run along K."""
    if "int8" in (a.name, b.name):
        return a.key == b.key == "int8" and k < INT8_DEPTH_LIMIT
    rounds = [one for one in (a, b) if one.is_fp8 and one.block[1] >= 128]  # FP8's sums are scaled only so often.
    return bool(rounds) and all(one in rounds or one.name in ("int4", "mxfp4") for one in (a, b))


def format_named(name: Any, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{argument}={name!r} is unknown; use one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
