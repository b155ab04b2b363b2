"""How the Hopper kernel multiplies fp32 operands. Each precision is the main loop of that name."""

from typing import TYPE_CHECKING

import torch

from gemmsmith.planning.extent import Extent
from gemmsmith.planning.plan import Request

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.planning.traits import TensorTraits

FP32_K = 32  # The values in a line of 128 bytes.
IEEE_K = 8  # The depth of the fp64 matrix instruction.

_LEAST_SPLIT_K, _MOST_NARROW_SIDE, _LEAST_SPLIT_PRODUCTS = 512, 32, 1 << 29


def precision_of(request: Request, extent: Extent) -> str | None:
    """Returns the precision at these sizes, or None unless the operands are fp32."""
    gemm, gpu, asked, mode = request
    if gemm.plain_dtype != torch.float32:
        return None
    if asked.precision:
        return asked.precision
    if mode.batch_invariant:  # Even N and K may follow M, as those of a list's largest member do.
        return "tf32" if mode.allows_tf32 else "split"
    if mode.allows_tf32 and min(extent.m, extent.n) > 1:  # cuBLAS keeps a vector in fp32, at no cost.
        return "tf32"
    return "split" if _is_large(extent) or not gpu.has_quick_fp64 else "ieee"


def _is_large(extent: Extent) -> bool:
    """Says whether the split is quicker than fp64, and its sums long enough that plain fp32 would err more."""
    if extent.grouping in ("m", "n", "k"):
        extent = extent.resized(extent.grouping, getattr(extent, extent.grouping) // max(1, extent.batches))
    batches, m, n, k = map(int, extent[:4])
    return k >= _LEAST_SPLIT_K and min(m, n) > _MOST_NARROW_SIDE and batches * m * n * k >= _LEAST_SPLIT_PRODUCTS


def is_tf32_as_loaded(main_loop: str | None, operand: "TensorTraits") -> bool:
    """Says whether wgmma reads an operand where it lands."""
    return main_loop == "tf32" and operand.row_major and operand.access == "tma"


def converted_bytes(main_loop: str | None, b: "TensorTraits") -> int:
    """Returns what an element of the kernel's b takes once the producer has converted it, or 0 if it never does."""
    return 6 if main_loop == "split" else 4 if main_loop == "tf32" and not is_tf32_as_loaded(main_loop, b) else 0
