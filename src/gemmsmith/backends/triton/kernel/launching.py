"""Dependent launch: a kernel starts while the one before it still runs, and touches no memory until it has waited."""

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.numbers import INTERPRETED


@triton.jit
def wait_for_previous_kernel(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT and not INTERPRETED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT and not INTERPRETED:
        tl.extra.cuda.gdc_launch_dependents()
