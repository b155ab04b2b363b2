"""How the Hopper kernel multiplies fp32 operands. Each precision is the main loop of that name."""

from typing import TYPE_CHECKING

import torch

from gemmsmith.ir.gemm import Gemm
from gemmsmith.planning.extent import Extent
from gemmsmith.planning.plan import Mode
from gemmsmith.planning.schedule import Schedule

if TYPE_CHECKING:
    from gemmsmith.backends.hopper.planning.traits import TensorTraits

FP32_K = 32  # The values in a line of 128 bytes.
IEEE_K = 8  # The products that a thread sums apart.
SHORT_K, NARROW_SIDE, SHORT_NARROW_K = 16, 32, 64  # Up to these, the split's tile is mostly padding.


def precision_of(gemm: Gemm, asked: Schedule, mode: Mode, extent: Extent) -> str | None:
    """Returns the precision at these sizes, or None unless the operands are fp32."""
    if gemm.plain_dtype != torch.float32:
        return None
    if asked.precision or mode.allows_tf32:
        return asked.precision or "tf32"
    if mode.batch_invariant:  # Even N and K may follow M, as those of a list's largest member do.
        return "split"
    longest = SHORT_NARROW_K if min(extent.m, extent.n) <= NARROW_SIDE else SHORT_K
    return "ieee" if max([extent.k, *(member.k for member in gemm.members)]) <= longest else "split"


def is_tf32_as_loaded(main_loop: str | None, operand: "TensorTraits") -> bool:
    """Says whether wgmma reads an operand where it lands."""
    return main_loop == "tf32" and operand.row_major and operand.access == "tma"


def converted_bytes(main_loop: str | None, b: "TensorTraits") -> int:
    """Returns what an element of the kernel's b takes once the producer has converted it, or 0 if it never does."""
    return 6 if main_loop == "split" else 4 if main_loop == "tf32" and not is_tf32_as_loaded(main_loop, b) else 0
