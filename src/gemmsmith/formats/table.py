"""The formats. Blocks run along the last dimension, and a value is its code times its block's scale."""

from typing import Any, NamedTuple

import torch

WHOLE = 2**31  # A side of a block that covers any matrix.

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
E2M1 = torch.float4_e2m1fn_x2  # Names the type in a Layout. Tensors hold it as uint8.


class Format(NamedTuple):
    name: str
    block: tuple[int, int]  # The rows and columns that share a scale.
    scale_dtype: torch.dtype = torch.float32  # uint8 is E8M0.
    codes_per_byte: int = 1

    @property
    def is_mx(self) -> bool:
        return self.scale_dtype == torch.uint8

    @property
    def code_dtypes(self) -> tuple[torch.dtype, ...]:
        """The first is the default."""
        return (torch.uint8,) if self.codes_per_byte == 2 else FP8_DTYPES

    def block_of(self, row_major: bool) -> tuple[int, int]:
        """The rows and columns that share a scale, in a matrix whose rows or whose columns were quantised."""
        return self.block if row_major else (self.block[1], self.block[0])

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        counts = (1 if side == WHOLE else (size + side - 1) // side for size, side in zip(shape[-2:], self.block))  # noqa: B905
        return (*shape[:-2], *counts)


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", (WHOLE, WHOLE)),
        Format("fp8_row", (1, WHOLE)),
        Format("fp8_group", (1, 128)),
        Format("fp8_block", (128, 128)),
        Format("mxfp8", (1, 32), torch.uint8),
        Format("mxfp4", (1, 32), torch.uint8, 2),
    )
}


def format_named(name: Any, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{argument}={name!r} is unknown; use one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]
