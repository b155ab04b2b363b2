"""Which quantised operands the Hopper kernel multiplies as they are, and in which main loop."""

import torch

from gemmsmith.formats.table import CODE_TYPES, FP8_DTYPES
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import VECTOR_BYTES

SCALED_K = 128  # How much of K one word of a row's scales covers.
PIECE = 32  # The neighbours on a line that a thread codes or dequantises at once.
_MX_BLOCK = 32


def main_loop_of(a: torch.dtype, b: torch.dtype) -> str | None:
    """Takes element types in the kernel's coordinates. None if only b has codes: only a can come from registers."""
    if a in FP8_DTYPES and b in FP8_DTYPES:
        return "fp8"
    return None if b in CODE_TYPES else "mixed_input" if a in CODE_TYPES else "plain"


def must_dequantize(gemm: Gemm, batch_invariant: bool) -> dict[str, str]:
    """Names the sides whose operands wgmma cannot take as codes, each with the reason."""
    formats, reasons = {operand.side: operand.format for operand in gemm.operands if operand.format}, {}
    for side in sorted(formats):
        scales = gemm.scales_on(side)
        if gemm.grouping == "k":
            reasons[side] = "groups cut its K"
        elif scales and scales.block[side == "a"] not in (_MX_BLOCK, SCALED_K):
            reasons[side] = "its blocks do not run along K"
    if len(formats) == 2 and not reasons and any(format.is_mx for format in formats.values()):
        reasons["a"] = "Hopper has no instruction for two such operands"
    elif batch_invariant and "a" in formats and formats["a"].is_mx and "a" not in reasons:
        reasons["a"] = "otherwise the scales of one row would decide how its neighbours are summed"
    return reasons


def loads_can_dequantize(gemm: Gemm, sides: str) -> bool:
    """If not, these sides need plain copies. Beside an operand of codes, they must be K-major."""
    beside_codes = any(operand.format for operand in gemm.operands if operand.side not in sides)
    for side in sides:
        layout, scales = getattr(gemm, side), gemm.scales_on(side)
        along = ("mk" if side == "a" else "kn")[layout.row_major]
        whole_vectors = layout.vector_bytes == VECTOR_BYTES and layout.by_lines.columns % VECTOR_BYTES == 0
        pieces_share_a_scale = scales is None or scales.block[layout.row_major] % PIECE == 0
        if not (whole_vectors and pieces_share_a_scale) or along == gemm.grouping or (beside_codes and along != "k"):
            return False
    return True
