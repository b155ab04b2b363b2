"""The step part: the one main loop, and how a step multiplies."""

from typing import Any

import triton
import triton.language as tl

from gemmsmith.backends.triton.kernel.arguments import Arguments
from gemmsmith.backends.triton.kernel.numbers import INTERPRETED, scale_value
from gemmsmith.backends.triton.kernel.operand import EXACT_GAIN, Loaded, load, open_source, operand_of
from gemmsmith.backends.triton.kernel.work import Unit, right_panel


@triton.constexpr_function
def _gain(config: Any) -> float:
    """What makes up for operands that were multiplied at a fraction of their size."""
    folded = sum(own.scaling == "exact" for own in config.traits.operands[:2])
    return float(4.0 if config.traits.dtype == "fnuz" else EXACT_GAIN.value**folded)


@triton.constexpr_function
def _mx_format(config: Any, side: int) -> str:
    return {"e2m1": "e2m1", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}[config.traits.tensors[side].dtype]


@triton.constexpr_function
def _is_converted(config: Any, side: int) -> bool:
    return bool(config.tf32 or config.traits.dtype not in ("ocp", config.traits.tensors[side].dtype))


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor | None, D: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # NumPy's order of summation changes with an element's position. In float64 that is rounded away.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        product = tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
        sums = product if sums is None else sums + product
    else:
        sums = tl.dot(left, right, sums, input_precision="tf32" if D.tf32 else "ieee")
    return sums


@triton.jit
def _multiply_in_order(sums: tl.tensor, left: Loaded, right: Loaded, LEFT: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """`sums + left @ right.T`, where `left` is from side LEFT."""
    SCALES_LEFT: tl.constexpr = operand_of(D, LEFT).scaling == "promoted"
    SCALES_RIGHT: tl.constexpr = operand_of(D, 1 - LEFT).scaling == "promoted"
    if D.traits.dtype == "mx":
        sums = tl.dot_scaled(
            left.tile, left.scales, _mx_format(D, LEFT), right.tile.T, right.scales, _mx_format(D, 1 - LEFT), sums
        )
    elif SCALES_LEFT or SCALES_RIGHT:
        factors = scale_value(left.scales) if SCALES_LEFT else 1.0
        factors *= scale_value(right.scales).T if SCALES_RIGHT else 1.0
        sums += _dot(left.tile, right.tile.T, None, D) * factors
    elif D.traits.dtype == "ocp":  # Tensor cores keep too few bits of FP8 sums, so each step's are added in fp32.
        sums += tl.dot(left.tile, right.tile.T, max_num_imprecise_acc=D.tile[2])
    else:
        sums = _dot(left.tile, right.tile.T, sums, D)
    return sums


@triton.jit
def _multiply(sums: tl.tensor, a: Loaded, b: Loaded, D: tl.constexpr) -> tl.tensor:
    return _multiply_in_order(sums, b, a, 1, D) if D.swap else _multiply_in_order(sums, a, b, 0, D)


@triton.jit
def _anew(shared: Loaded, true: tl.tensor, SIDE: tl.constexpr, D: tl.constexpr) -> Loaded:
    """Triton 3.6 fails on two of Blackwell's instructions that share scales, or a second operand made in registers."""
    if D.traits.dtype == "mx":
        shared = Loaded(shared.tile, tl.where(true, shared.scales, 0).to(tl.uint8))
    elif _is_converted(D, SIDE) and D.swap != SIDE:
        shared = Loaded(tl.where(true, shared.tile, 0).to(shared.tile.dtype), shared.scales)
    return shared


@triton.jit
def _await_register_operands(D: tl.constexpr) -> None:
    """Orders this step's wgmmas before the next step's writes to the registers that hold their first operand.

    Triton leaves them in flight, and assemblers before CUDA 13.3 then reuse those registers too soon.
    """
    if D.has_wgmma and _is_converted(D, 1 if D.swap else 0) and not INTERPRETED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _zeros(D: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = D.tile[1 if D.swap else 0]
    COLUMNS: tl.constexpr = D.tile[0 if D.swap else 1]
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def _finished(sums: tl.tensor, D: tl.constexpr) -> tl.tensor:
    if _gain(D) != 1:
        sums *= _gain(D)
    return sums.T if D.swap else sums


@triton.jit
def accumulate(arguments: Arguments, unit: Unit, D: tl.constexpr) -> tl.tuple:
    """The unit's sums, for each product or panel. A second one has an operand of its own and shares the other."""
    FIRST: tl.constexpr = D.left
    SECOND: tl.constexpr = D.right if D.is_wide else D
    OWN: tl.constexpr = D.products  # The twin, or b again.
    a_source, b_source = open_source(arguments, unit, 0, FIRST), open_source(arguments, unit, 1, FIRST)
    first, second = _zeros(FIRST), _zeros(SECOND)
    if D.products == 2 or D.is_wide:
        source = open_source(arguments, right_panel(unit, D) if D.is_wide else unit, OWN, SECOND)
    # Where the loop might be skipped, the assembler may wait for each wgmma.
    steps = tl.maximum(unit.steps, 1) if D.always_steps else unit.steps
    for step in tl.range(steps, warp_specialize=D.specialized and not D.flattens):
        k = unit.k + step * D.tile[2]
        a, b = load(a_source, k, unit.depth, 0, FIRST), load(b_source, k, unit.depth, 1, FIRST)
        first = _multiply(first, a, b, D)
        if D.products == 2 or D.is_wide:
            own = load(source, k, unit.depth, OWN, SECOND)
            if D.has_tensor_memory:
                a, b = _anew(a, k < unit.depth, 0, D), _anew(b, k < unit.depth, 1, D)
            second = _multiply(second, own, b, D) if operand_of(D, OWN).side == 0 else _multiply(second, a, own, D)
        _await_register_operands(D)
    return (_finished(first, D), _finished(second, D)) if D.products == 2 or D.is_wide else (_finished(first, D),)
