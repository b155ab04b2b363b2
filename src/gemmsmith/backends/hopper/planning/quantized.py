"""Which quantised operands the Hopper kernel multiplies as they are, and in which main loop."""

import torch

from gemmsmith.formats.table import CODE_TYPES, FOUR_BIT_TYPES, FP8_DTYPES, multiply_as_codes
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.layout import VECTOR_BYTES

SCALED_K = 128  # A round: the most of K that is summed between two promotions.
ADAPTER_K = 32  # An adapter's step takes as many bytes as SCALED_K codes of four bits.
PIECE = 32  # The neighbours on a line that a thread codes or dequantises at once.
CODED_LOOPS = ("fp8", "int8", "mixed_input")  # Those that take an operand as codes.
UNSCALED_LOOPS = ("plain", "int8", "tf32")  # Those whose wgmmas follow each other with nothing between.
_LEAST_BLOCK = 16


def main_loop_of(a: torch.dtype, b: torch.dtype) -> str | None:
    """Names the main loop for element types in the kernel's coordinates. It is None if b would have to be decoded."""
    if b in FP8_DTYPES and a in (*FP8_DTYPES, *FOUR_BIT_TYPES):
        return "fp8" if a in FP8_DTYPES else "mixed_input"
    if a == b == torch.int8:
        return "int8"
    return None if b in CODE_TYPES else "mixed_input" if a in CODE_TYPES else "plain"


def must_dequantize(gemm: Gemm, batch_invariant: bool) -> dict[str, str]:
    """Names the sides whose operands wgmma cannot take as codes, each with the reason."""
    formats, reasons = {operand.side: operand.format for operand in gemm.operands if operand.format}, {}
    for side in sorted(formats):
        scales = gemm.scales_on(side)
        if gemm.grouping == "k" and not has_groups_of_rounds(gemm):
            reasons[side] = "groups cut its K"
        elif scales and scales.block[side == "a"] != formats[side].block[1] and not _can_decode_across(gemm, side):
            reasons[side] = "its blocks do not run along K"
    if len(formats) == 2 and not reasons and not multiply_as_codes(formats["a"], formats["b"], gemm.k):
        reasons["a"] = "Hopper has no instruction for two such operands"
    elif batch_invariant and "a" in formats and formats["a"].is_mx and "a" not in reasons:
        reasons["a"] = "otherwise the scales of one row would decide how its neighbours are summed"
    return reasons


def has_groups_of_rounds(gemm: Gemm) -> bool:
    """Says whether groups cut K only between rounds, and the FP8 main loop can take both operands as they lie."""
    if not gemm.ragged or gemm.ragged.axis != "k" or gemm.ragged.multiple % SCALED_K:
        return False
    return all(
        operand.layout.dtype in FP8_DTYPES
        and (operand.layout.row_major == (operand.side == "a") and operand.layout.vector_bytes == VECTOR_BYTES)
        and (scales := gemm.scales_of(operand)) is not None
        and (scales.layout.dtype, scales.block[operand.side == "a"]) == (torch.float32, SCALED_K)
        for operand in gemm.operands
    )


def _can_decode_across(gemm: Gemm, side: str) -> bool:
    """Says whether registers can take an operand whose blocks run across K, which `TurnedFragments` does."""
    layout, other = (gemm.a, gemm.b) if side == "a" else (gemm.b, gemm.a)
    is_weight = not gemm.members and gemm.grouping != "mn"[side == "b"] and other.dtype not in CODE_TYPES
    return is_weight and layout.dtype in FOUR_BIT_TYPES and layout.vector_bytes == VECTOR_BYTES and gemm.flops > 0


def loads_can_dequantize(gemm: Gemm, sides: str) -> bool:
    """Says whether these sides can be dequantised as they are loaded. Beside codes, they must be K-major."""
    beside_codes = any(operand.format for operand in gemm.operands if operand.side not in sides)
    for side in sides:
        layout, scales = getattr(gemm, side), gemm.scales_on(side)
        along = ("mk" if side == "a" else "kn")[layout.row_major]
        whole_vectors = layout.vector_bytes == VECTOR_BYTES and layout.by_lines.columns % VECTOR_BYTES == 0
        few_scales = scales is None or scales.block[layout.row_major] % _LEAST_BLOCK == 0
        if not (whole_vectors and few_scales) or along == gemm.grouping or (beside_codes and along != "k"):
            return False
    return True
