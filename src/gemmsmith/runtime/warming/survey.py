"""Finds every kernel that a call would need at any token count up to a limit, with no GPU.

A token count decides more than a tile: strides, alignment, copies, and even a program's steps. So the call is lowered
again at one count of each class that lowering can tell apart. That gives the small kernels, and each form that a Gemm
takes. The planner's shortlist then has the kernels of that form at all the counts in between.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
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
from gemmsmith.runtime.settings import Settings
from gemmsmith.runtime.tuning import tuned_sizes
from gemmsmith.runtime.warming.recorded import RecordedCall

_BLOCK = 128  # No block of scales is longer, and no line needs more alignment.
_PIECE = 32  # The most elements that a thread moves at once.
_SCALES_IN_A_VECTOR = 4
# Up to these, tokens are one row, one partial sum, a short line or one block.
_SHORT = (1, 8, 63, 127, _BLOCK)


class _Work(NamedTuple):
    """What a call launches at one token count."""

    plans: list[Plan]
    small: list[SmallKernel]


def kernels_for(call: RecordedCall, most_tokens: int) -> list[Kernel]:
    """Lists the kernels, each once. Those that the nearest counts need come first."""
    recorded = _work(call)
    others = list(_at_other_counts(call, _token_symbols(call, recorded), most_tokens))
    resized = [plan for work in others for plan in work.plans]
    plans = [*recorded.plans, *_shortlisted(recorded.plans, resized, most_tokens), *resized]
    nodes = [node for work in (recorded, *others) for node in work.small]
    asked = from_text(call.program.schedule).backend
    kernels = [kernel for node in nodes for kernel in backends.small_kernels_of(node, call.gpu, asked)]
    return list(dict.fromkeys([*kernels, *(kernel for plan in plans for kernel in backends.kernels_of(plan))]))


def _shortlisted(recorded: list[Plan], resized: list[Plan], most_tokens: int) -> Iterator[Plan]:
    """Merges the shortlists of each form of Gemm, so that the nearest plans of all come before the farther ones."""
    firsts = {_form(plan): plan for plan in reversed([*recorded, *resized]) if plan.launches}
    if resized:
        by_size = sorted((plan for plan in resized if plan.launches), key=lambda plan: _token_size(plan.gemm))
        largest = {_form(plan): _token_size(plan.gemm) for plan in by_size}
    else:
        largest = dict.fromkeys(firsts, most_tokens)
    shortlists = [backends.shortlist(firsts[form], size) for form, size in largest.items()]
    return filter(None, itertools.chain(*itertools.zip_longest(*shortlists)))


def _work(call: RecordedCall) -> _Work:
    program = call.program
    settings = Settings(program.batch_invariant, call.reserved_sms, 0, "tf32" if call.allows_tf32 else "ieee")
    lowered, plans = planned(
        program, call.tensors(), call.sizes, settings, call.gpu, call.own_memory, call.stores_directly
    )
    kernels = [step.kernel for step in lowered.steps if isinstance(step, Launch)]
    return _Work(list(plans.values()), [kernel for kernel in kernels if not isinstance(kernel, Gemm)])


def _work_if_any(call: RecordedCall) -> _Work | None:
    """Returns None at a size that the program or its schedule refuses, since such a call needs no kernel."""
    try:
        return _work(call)
    except ValueError:
        return None


def _token_size(gemm: Gemm) -> int:
    return int(getattr(gemm, gemm.token_axis))


def _leading_gemm(work: _Work) -> Gemm:
    """Returns the first Gemm that multiplies, or else the first."""
    return max((plan.gemm for plan in work.plans), key=lambda gemm: gemm.k > 0)


def _token_symbols(call: RecordedCall, recorded: _Work) -> list[str]:
    """Names the sizes whose product is the token count, such as a batch and a length. The innermost is last."""
    if any(node.operation == "product" and node.attribute.list_key for node in call.program.nodes):
        return []  # Each member of a list has sizes of its own.
    if not recorded.plans:  # It only quantises, and tokens lie outside their features in memory.
        layout, shape = call.inputs[0], call.program.inputs[0].shape
        return list(symbols_in(shape[-1 if layout and layout.strides[-1] > 1 else -2])) if recorded.small else []
    gemm, symbols, tried = _leading_gemm(recorded), [], set[str]()
    for name, value in sorted(call.values.items(), key=lambda item: int(item[0][1:])):
        if name not in tried:
            tried |= call.following(change := {name: 2 * value or _BLOCK}).keys()
            work = _work_if_any(call.resized(change))
            if work and work.plans and getattr(_leading_gemm(work), gemm.token_axis) != _token_size(gemm):
                symbols.append(name)
    return symbols[:1] if gemm.ragged else symbols  # A token has `top_k` rows, however many tokens there are.


def _at_other_counts(call: RecordedCall, symbols: list[str], most_tokens: int) -> Iterator[_Work]:
    """Lowers the call with its tokens as one sequence, and as its own number of sequences."""
    if not symbols:
        return
    *outer, length = symbols
    one_sequence = call.resized(dict.fromkeys(outer, 1))
    shortest = _work_if_any(one_sequence.resized({length: 1}))
    one_token = [plan for plan in shortest.plans if plan.launches] if shortest else []
    lengths = _class_counts(one_token, most_tokens) | _tuned_counts(one_token, most_tokens)
    calls = [one_sequence.resized({length: count}) for count in sorted(lengths)]
    if (sequences := math.prod(call.values[name] for name in outer)) > 1:
        calls += [call.resized({length: count}) for count in sorted(_class_counts(one_token, most_tokens // sequences))]
    yield from filter(None, map(_work_if_any, calls))


def _class_counts(one_token: list[Plan], most_tokens: int) -> set[int]:
    """Returns the largest count of each class, by the classes of its tokens and of the rows that they make."""
    rows, period = {1, *(_token_size(plan.gemm) for plan in one_token)}, _BLOCK * _SCALES_IN_A_VECTOR
    counts = sorted({*range(1, min(_BLOCK, most_tokens) + 1), *range(max(1, most_tokens - period), most_tokens + 1)})
    return set({tuple(_class_of(count * per_token) for per_token in rows): count for count in counts}.values())


def _class_of(size: int) -> tuple[int, int, int]:
    """Sizes of one class are alike in shortness, in alignment, and in the alignment of their scales."""
    scales = -(-size // _BLOCK)
    return bisect.bisect_left(_SHORT, size), math.gcd(size, _BLOCK), math.gcd(scales, _SCALES_IN_A_VECTOR)


def _tuned_counts(one_token: list[Plan], most_tokens: int) -> set[int]:
    """Finds the counts at which a Gemm has a tuned schedule, which need be on no shortlist."""
    counts = {size // _token_size(plan.gemm) for plan in one_token for size in tuned_sizes(plan.gemm, plan.gpu)}
    return {count for count in counts if 1 <= count <= most_tokens}


def _form(plan: Plan) -> tuple[Any, ...]:
    """Returns all that tells shortlists apart: the back end, and the Gemm but for the size of its token axis."""
    gemm = plan.gemm
    sizes = [getattr(gemm, axis) for axis in "mnk" if axis != gemm.token_axis]
    tensors: list[Any] = [plan.schedule.backend]
    for tensor in gemm.tensors:
        layout, (length, _, pitch) = tensor.layout, tensor.layout.line
        alignment = layout.vector_bytes, math.gcd(length, _PIECE)
        varies = bool(layout.row_stride), bool(layout.column_stride), any(layout.batch_strides)
        loading = (bisect.bisect_left(_SHORT, length), math.gcd(pitch, _BLOCK)) if tensor.role == "operand" else ()
        tensors.append((tensor.role, layout.dtype, layout.row_major, layout.partial, *alignment, *varies, *loading))
    if axis := gemm.segment_axis:
        sizes += [getattr(segment, axis) * (axis != gemm.token_axis) for segment in gemm.segments]
    tensors += [gemm.rotary and gemm.rotary.form, gemm.ragged and gemm.ragged.gathered_side]
    return gemm.token_axis, gemm.epilogue, gemm.grouping, gemm.dequantized, gemm.batch, *sizes, *tensors
