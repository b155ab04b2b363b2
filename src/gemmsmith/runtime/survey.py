"""Finds every kernel that a call would need at any token count up to a limit, with no GPU.

A token count decides more than a tile: strides, alignment, copies, and even a program's steps. So the call is lowered
again at one count of each class that lowering can tell apart. That gives the small kernels, and each form that a Gemm
takes. The planner's shortlist then has the kernels of that form at all the counts in between.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gemmsmith import backends
from gemmsmith.backends import Kernel
from gemmsmith.ir.gemm import Gemm
from gemmsmith.ir.kernels import SmallKernel
from gemmsmith.ir.sizes import symbols_in
from gemmsmith.passes.steps import Launch
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.schedule import from_text
from gemmsmith.runtime.executable import planned
from gemmsmith.runtime.recorded import RecordedCall
from gemmsmith.runtime.settings import Settings
from gemmsmith.runtime.tuning import tuned_sizes

_BLOCK = 128  # No block of scales is longer, and no line needs more alignment.
_SCALES_IN_A_VECTOR = 4
_SHORT = (1, 8, 63, 127, _BLOCK)  # Up to these, tokens are one row, one partial sum, a short line or one block.


class _Work(NamedTuple):
    """What a call launches at one token count."""

    plans: list[Plan]
    small: list[SmallKernel]


def kernels_for(call: RecordedCall, most_tokens: int) -> list[Kernel]:
    """Lists the kernels, each once. Those that the nearest counts need come first."""
    own, counts = _work(call), _class_counts(most_tokens)
    symbols = _token_symbols(call, own)
    others = list(_at_counts(call, symbols, counts))
    others += _at_counts(call, symbols, _tuned_counts(_at_counts(call, symbols, [1]), most_tokens))

    forms: dict[Any, tuple[Plan, int]] = {}  # Each with its first plan, and its largest size.
    for work in (own, *others):
        for plan in work.plans:
            first, most = forms.get(form := _form(plan.gemm), (plan, 0))
            forms[form] = first, max(most, _token_size(plan.gemm) * (work is not own or not symbols))
    shortlists = [backends.shortlist(plan, most) for plan, most in forms.values() if most and plan.launches]

    nearest_first = filter(None, itertools.chain(*itertools.zip_longest(*shortlists)))
    plans = [*own.plans, *nearest_first, *(plan for work in others for plan in work.plans)]
    nodes, asked = [node for work in (own, *others) for node in work.small], from_text(call.program.schedule).backend
    kernels = [kernel for node in nodes for kernel in backends.small_kernels_of(node, call.gpu, asked)]
    return list(dict.fromkeys([*kernels, *(kernel for plan in plans for kernel in backends.kernels_of(plan))]))


def _work(call: RecordedCall) -> _Work:
    program = call.program
    settings = Settings(program.batch_invariant, call.reserved_sms, 0)
    lowered, plans = planned(
        program, call.tensors(), call.sizes, settings, call.gpu, call.own_memory, call.stores_directly
    )
    kernels = [step.kernel for step in lowered.steps if isinstance(step, Launch)]
    return _Work(list(plans.values()), [kernel for kernel in kernels if not isinstance(kernel, Gemm)])


def _work_if_any(call: RecordedCall) -> _Work | None:
    """The program or its schedule may refuse a size. A call of that size then needs no kernel of this program's."""
    try:
        return _work(call)
    except ValueError:
        return None


def _token_size(gemm: Gemm) -> int:
    return int(getattr(gemm, gemm.token_axis))


def _leading_gemm(work: _Work) -> Gemm:
    """Returns the first Gemm that multiplies, or else the first."""
    return max((plan.gemm for plan in work.plans), key=lambda gemm: gemm.k > 0)


def _token_symbols(call: RecordedCall, own: _Work) -> list[str]:
    """Names the sizes whose product is the token count, such as a batch and a length. The innermost is last."""
    if any(node.operation == "product" and node.attribute.list_key for node in call.program.nodes):
        return []  # Each member of a list has sizes of its own.
    if not own.plans:  # It only quantises, and tokens lie outside their features in memory.
        layout, shape = call.inputs[0], call.program.inputs[0].shape
        return list(symbols_in(shape[-1 if layout and layout.strides[-1] > 1 else -2])) if own.small else []
    gemm, symbols, tried = _leading_gemm(own), [], set[str]()
    for name, value in sorted(call.values.items(), key=lambda item: int(item[0][1:])):
        if name not in tried:
            tried |= call.following(change := {name: 2 * value or _BLOCK}).keys()
            work = _work_if_any(call.resized(change))
            if work and work.plans and getattr(_leading_gemm(work), gemm.token_axis) != _token_size(gemm):
                symbols.append(name)
    return symbols[:1] if gemm.ragged else symbols  # A token has `top_k` rows, however many tokens there are.


def _class_counts(most_tokens: int) -> list[int]:
    """Returns the largest count of each class. A class has one alignment of the tokens, and one of their scales."""
    period = _BLOCK * _SCALES_IN_A_VECTOR
    counts = sorted({*range(1, min(_BLOCK, most_tokens) + 1), *range(max(1, most_tokens - period), most_tokens + 1)})

    def class_of(count: int) -> tuple[int, ...]:
        scales = -(-count // _BLOCK)
        return bisect.bisect_left(_SHORT, count), math.gcd(count, _BLOCK), math.gcd(scales, _SCALES_IN_A_VECTOR)

    return sorted({class_of(count): count for count in counts}.values())


def _tuned_counts(one_token: Iterable[_Work], most_tokens: int) -> set[int]:
    """Finds the counts at which a Gemm has a tuned schedule, which need be on no shortlist."""
    plans = [plan for work in one_token for plan in work.plans if plan.launches]
    counts = {size // _token_size(plan.gemm) for plan in plans for size in tuned_sizes(plan.gemm, plan.gpu)}
    return {count for count in counts if 1 <= count <= most_tokens}


def _at_counts(call: RecordedCall, symbols: list[str], counts: Iterable[int]) -> Iterator[_Work]:
    """Lowers the call with the tokens as one sequence, and as the call's own number of sequences."""
    if not symbols:
        return
    *outer, inner = symbols
    sequences = math.prod(call.values[name] for name in outer)
    for count in counts:
        changes = [dict.fromkeys(outer, 1) | {inner: count}]
        changes += [{inner: count // sequences}] if 1 < sequences <= count else []
        yield from filter(None, (_work_if_any(call.resized(change)) for change in changes))


def _form(gemm: Gemm) -> tuple[Any, ...]:
    """Returns all that tells Gemms apart, but for the size of the token axis itself."""
    sizes = [getattr(gemm, axis) for axis in "mnk" if axis != gemm.token_axis]
    tensors = []
    for tensor in gemm.tensors:
        layout, (length, _, pitch) = tensor.layout, tensor.layout.line
        lines = bisect.bisect_left(_SHORT, length), math.gcd(length, _BLOCK), math.gcd(pitch, _BLOCK)
        varies = bool(layout.row_stride), bool(layout.column_stride), any(layout.batch_strides)
        tensors.append((tensor.role, layout.dtype, layout.row_major, layout.vector_bytes, *lines, *varies))
    return gemm.token_axis, gemm.epilogue, gemm.grouping, gemm.dequantized, gemm.batch, *sizes, *tensors
