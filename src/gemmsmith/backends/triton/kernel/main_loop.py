"""The main loop, and how one K step multiplies."""

from typing import Any

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import Arguments
from gemmsmith.backends.triton.kernel.numbers import INTERPRETED, scale_value
from gemmsmith.backends.triton.kernel.operand import (
    EXACT_GAIN,
    Loaded,
    gathers_along_k,
    load,
    look_up_lines,
    open_source,
    operand_of,
)
from gemmsmith.backends.triton.kernel.scheduler import Unit, right_panel, within_segment


@triton.constexpr_function
def _gain(config: Any) -> float:
    """Returns the factor that makes up for operands that were multiplied at a fraction of their size."""
    exact = sum(operand.scaling == "exact" for operand in config.traits.operands[:2])
    return float(4.0 if config.traits.dtype == "fnuz" else EXACT_GAIN.value**exact)


@triton.constexpr_function
def _mx_format(config: Any, side: int) -> str:
    return {"e2m1": "e2m1", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}[config.traits.tensors[side].dtype]


@triton.constexpr_function
def _is_converted(config: Any, side: int) -> bool:
    return bool(config.tf32 or config.traits.dtype not in ("ocp", config.traits.tensors[side].dtype))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, accum: tl.tensor | None, C: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # NumPy's order of summation changes with an element's position. In float64 that is rounded away.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        product = tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
        accum = product if accum is None else accum + product
    else:
        accum = tl.dot(left, right, accum, input_precision="tf32" if C.tf32 else "ieee")
    return accum


@triton.jit
def _multiply_in_order(accum: tl.tensor, left: Loaded, right: Loaded, LEFT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Returns `accum + left @ right.T`, where `left` is from side LEFT."""
    SCALES_LEFT: tl.constexpr = operand_of(C, LEFT).scaling == "promoted"
    SCALES_RIGHT: tl.constexpr = operand_of(C, 1 - LEFT).scaling == "promoted"
    if C.traits.dtype == "mx":
        accum = tl.dot_scaled(
            left.tile, left.scales, _mx_format(C, LEFT), right.tile.T, right.scales, _mx_format(C, 1 - LEFT), accum
        )
    elif SCALES_LEFT or SCALES_RIGHT:
        factors = scale_value(left.scales) if SCALES_LEFT else 1.0
        factors *= scale_value(right.scales).T if SCALES_RIGHT else 1.0
        accum += _dot(left.tile, right.tile.T, None, C) * factors
    elif C.traits.dtype == "int8":
        accum = tl.dot(left.tile, right.tile.T, accum, out_dtype=tl.int32)
    elif C.traits.dtype == "ocp":  # Tensor cores keep too few bits of FP8 sums, so each step's are added in fp32.
        accum += tl.dot(left.tile, right.tile.T, max_num_imprecise_acc=C.tile[2])
    else:
        accum = _dot(left.tile, right.tile.T, accum, C)
    return accum


@triton.jit
def _multiply(accum: tl.tensor, a: Loaded, b: Loaded, C: tl.constexpr) -> tl.tensor:
    return _multiply_in_order(accum, b, a, 1, C) if C.swap else _multiply_in_order(accum, a, b, 0, C)


@triton.jit
def _anew(shared: Loaded, true: tl.tensor, SIDE: tl.constexpr, C: tl.constexpr) -> Loaded:
    """Triton 3.6 fails on two of Blackwell's instructions that share scales, or a second operand made in registers."""
    if C.traits.dtype == "mx":
        shared = Loaded(shared.tile, tl.where(true, shared.scales, 0).to(tl.uint8))
    elif _is_converted(C, SIDE) and C.swap != SIDE:
        shared = Loaded(tl.where(true, shared.tile, 0).to(shared.tile.dtype), shared.scales)
    return shared


@triton.jit
def _await_register_operands(C: tl.constexpr) -> None:
    """Orders this step's wgmmas before the next step's writes to the registers that hold their first operand.

    Triton leaves them in flight, and assemblers before CUDA 13.3 then reuse those registers too soon.
    """
    if C.has_wgmma and _is_converted(C, 1 if C.swap else 0) and not INTERPRETED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _zeros(C: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = C.tile[1 if C.swap else 0]
    COLUMNS: tl.constexpr = C.tile[0 if C.swap else 1]
    return tl.zeros((ROWS, COLUMNS), tl.int32 if C.traits.dtype == "int8" else tl.float32)


@triton.jit
def _finished(accum: tl.tensor, C: tl.constexpr) -> tl.tensor:
    accum = accum.to(tl.float32)
    if _gain(C) != 1:
        accum *= _gain(C)
    return accum.T if C.swap else accum


@triton.jit
def _add_steps(
    first: tl.tensor, second: tl.tensor, arguments: Arguments, unit: Unit, A: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Adds a unit's steps of the operands from index A on. A second accumulator shares one operand with the first."""
    FIRST: tl.constexpr = C.left
    SECOND: tl.constexpr = C.right if C.is_wide else C
    OPERAND: tl.constexpr = A + C.products  # A dual GEMM's third, or b again.
    a_source, b_source = open_source(arguments, unit, A, FIRST), open_source(arguments, unit, A + 1, FIRST)
    if C.products == 2 or C.is_wide:
        source = open_source(arguments, right_panel(unit, C) if C.is_wide else unit, OPERAND, SECOND)
    # Where the loop might be skipped, the assembler may wait for each wgmma.
    steps = tl.maximum(unit.steps, 1) if C.always_steps else unit.steps
    # Lines are looked up a step ahead. Within the step, that would take half of Triton's stages, and fail on CDNA4.
    next_lines = look_up_lines(arguments, unit, 0, C) if gathers_along_k(C) else 0
    for step in tl.range(steps, warp_specialize=C.specialized and not C.flattens):
        k, lines = unit.k + step * C.tile[2], 0
        if gathers_along_k(C):
            lines = tl.minimum(tl.maximum(next_lines, 0), arguments.sizes.gathered_from - 1)
            next_lines = look_up_lines(arguments, unit, step + 1, C)
        a, b = load(a_source, k, unit.depth, lines, A, FIRST), load(b_source, k, unit.depth, lines, A + 1, FIRST)
        first = _multiply(first, a, b, C)
        if C.products == 2 or C.is_wide:
            third = load(source, k, unit.depth, lines, OPERAND, SECOND)
            if C.has_tensor_memory:
                a, b = _anew(a, k < unit.depth, 0, C), _anew(b, k < unit.depth, 1, C)
            second = (
                _multiply(second, third, b, C) if operand_of(C, OPERAND).side == 0 else _multiply(second, a, third, C)
            )
        _await_register_operands(C)
    return first, second


@triton.jit
def accumulate(arguments: Arguments, unit: Unit, C: tl.constexpr) -> tl.tuple:
    """Returns a unit's accumulators, for each product or panel."""
    FIRST: tl.constexpr = C.left
    SECOND: tl.constexpr = C.right if C.is_wide else C
    SEGMENTS: tl.constexpr = C.traits.segments
    first, second = _zeros(FIRST), _zeros(SECOND)
    if C.traits.segment_axis == "k":
        for segment in tl.static_range(SEGMENTS):
            part = within_segment(arguments, unit, segment, C)
            first, second = _add_steps(first, second, arguments, part, 2 * segment, C)
    else:
        first, second = _add_steps(first, second, arguments, unit, 0, C)
    return (_finished(first, C), _finished(second, C)) if C.products == 2 or C.is_wide else (_finished(first, C),)
