"""A kernel's name, and dependent launch: a kernel may start early, but touches no memory until it has waited."""

from typing import Any

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.numbers import INTERPRETED


def name_of(specialization: Any) -> str:
    """Names a compiled kernel by its constant NAME."""
    return specialization.constants["NAME"]


@triton.jit
def wait_for_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT and not INTERPRETED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT and not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()
