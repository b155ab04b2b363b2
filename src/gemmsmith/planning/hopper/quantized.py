"""Which quantised operands the Hopper kernel multiplies as they are, and by which step."""

import torch

from gemmsmith.formats.table import FP8_DTYPES
from gemmsmith.ir.gemm import CODE_DTYPES, VECTOR_BYTES, Problem

SCALED_K = 128  # How much of K one word of a row's scales covers.
PIECE = 32  # The neighbours on a line that a thread codes or dequantises at once.
_MX_BLOCK = 32


def step_of(a: torch.dtype, b: torch.dtype) -> str | None:
    """In the kernel's coordinates. None if only b is quantised, since only a can come from registers."""
    if a in FP8_DTYPES and b in FP8_DTYPES:
        return "fp8"
    return None if b in CODE_DTYPES else "expanded" if a in CODE_DTYPES else "plain"


def must_dequantize(problem: Problem, batch_invariant: bool) -> dict[str, str]:
    """The operands that wgmma cannot take as codes, each with the reason."""
    layouts, reasons = {"a": problem.a, "b": problem.b}, {}
    quantized = [name for name, layout in layouts.items() if layout.dtype in CODE_DTYPES]
    for name in quantized:
        scales = problem.scales_of(name)
        if problem.grouping == "k":
            reasons[name] = "groups cut its K"
        elif scales and scales.block[name == "a"] not in (_MX_BLOCK, SCALED_K):
            reasons[name] = "its blocks do not run along K"
    is_mx = [own is not None and own.layout.dtype == torch.uint8 for own in problem.scales]
    if len(quantized) == 2 and not reasons and any(is_mx):
        reasons["a"] = "Hopper has no instruction for two such operands"
    elif batch_invariant and is_mx[0] and "a" not in reasons:
        reasons["a"] = "otherwise the scales of one row would decide how its neighbours are summed"
    return reasons


def loads_can_dequantize(problem: Problem, names: str) -> bool:
    """Otherwise they need plain copies. Beside an operand of codes, they must be K-major."""
    beside_codes = any(getattr(problem, name).dtype in CODE_DTYPES for name in "ab" if name not in names)
    for name in names:
        layout, scales = getattr(problem, name), problem.scales_of(name)
        along = ("mk" if name == "a" else "kn")[layout.row_major]
        whole_vectors = layout.vector_bytes == VECTOR_BYTES and layout.by_lines.columns % VECTOR_BYTES == 0
        pieces_share_a_scale = scales is None or scales.block[layout.row_major] % PIECE == 0
        if (
            not whole_vectors
            or not pieces_share_a_scale
            or along == problem.grouping
            or (beside_codes and along != "k")
        ):
            return False
    return True
