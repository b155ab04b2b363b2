"""Runs a dense product on real tensors, below autograd. A repeated call is one look-up and a launch."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.backends.memory import allocator
from gemmsmith.epilogue.graph import affine_graph
from gemmsmith.ops.admission import Admitted
from gemmsmith.ops.checks import Options, checked_result
from gemmsmith.ops.describe import Strided, describe
from gemmsmith.ops.overlap import check_disjoint, check_no_self_overlap, extent_bytes
from gemmsmith.ops.settings import settings
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Plan
from gemmsmith.planning.planner import Mode, best_plan
from gemmsmith.planning.schedule import from_text
from gemmsmith.problem import VECTOR_BYTES

MOST_CALLS = 4096

Kept = TypeVar("Kept")


class Call(NamedTuple):
    run: backends.Runner
    allocate: Callable[[], Tensor]  # A result.
    extents: tuple[tuple[str, int], ...]  # With `out`: the name and bytes of each tensor that `run` takes.


_calls: dict[tuple[Any, ...], Call] = {}


def signature(tensor: Tensor) -> tuple[Any, ...]:
    """All that a plan may depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % VECTOR_BYTES


def remember(cache: dict[Any, Kept], key: Any, value: Kept) -> Kept:
    """Keeps a cache of calls bounded."""
    if len(cache) >= MOST_CALLS:
        for oldest in list(cache)[: MOST_CALLS // 4]:
            with contextlib.suppress(KeyError):  # Another thread may be making room too.
                del cache[oldest]
    cache[key] = value
    return value


def run_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    options: Options,
) -> list[Tensor]:
    """The result, and then the pre-activation if it is kept."""
    try:
        key = (
            signature(a),
            signature(b),
            bias is None or signature(bias),
            c is None or (signature(c), beta == 0, beta == 1),
            out is None or signature(out),
            alpha == 1,
            options,
            settings.reserved_sms,
        )
    except RuntimeError:  # A sparse or nested tensor has no strides. The checks say so by name.
        checked_result(a, b, bias, c, out, options)
        raise
    call = _calls.get(key) or remember(_calls, key, _bind(a, b, bias, c, alpha, beta, out, options))
    tensors, scalars = [a, b], [] if alpha == 1 else [alpha]
    if c is not None and beta != 0:
        tensors.append(c)
        if beta != 1:
            scalars.append(beta)
    if bias is not None:
        tensors.append(bias)
    if out is not None:
        _check_out_is_apart(out, tensors, call)
        call.run([*tensors, out], scalars)
        torch.autograd.graph.increment_version(out)
        return [out]
    results = [call.allocate(), call.allocate()] if options.keep_preactivation else [call.allocate()]
    call.run(tensors + results, scalars)
    return results


def run_again(a: Tensor, b: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor | None:
    """`run_product` with no alpha, c or out, if it has had such a call before. That call has passed every check."""
    try:
        call = _calls.get(
            (
                signature(a),
                signature(b),
                bias is None or signature(bias),
                True,
                True,
                True,
                options,
                settings.reserved_sms,
            )
        )
    except (RuntimeError, TypeError):  # Bad input, which the checks will name.
        return None
    if call is None:
        return None
    result = call.allocate()
    call.run((a, b, result) if bias is None else (a, b, bias, result), ())
    return result


def _check_out_is_apart(out: Tensor, tensors: list[Tensor], call: Call) -> None:
    begin = out.data_ptr()
    end = begin + call.extents[-1][1]
    for tensor, (name, nbytes) in zip(tensors, call.extents, strict=False):
        if begin - nbytes < tensor.data_ptr() < end and not out.is_meta:
            check_disjoint(out, name, tensor)


def check_out(out: Tensor, admitted: Admitted) -> None:
    """All the checks of `out`, for a call that does not come through `run_product`."""
    a, b, bias, c, *_, options = admitted
    checked_result(a, b, bias, c, out, options)
    check_no_self_overlap(out)
    for name, tensor in zip((*options.names, "bias", "c"), (a, b, bias, c), strict=True):
        if tensor is not None and not out.is_meta:
            check_disjoint(out, name, tensor)


def plan_product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    options: Options,
    gpu: Gpu | None = None,
) -> Plan:
    shape, dtype = checked_result(a, b, bias, c, out, options)
    if out is not None:
        check_no_self_overlap(out)
    reads_c = c is not None and beta != 0
    epilogue = affine_graph(
        alpha=alpha != 1,
        c=reads_c,
        beta=beta != 1,
        bias=bias is not None,
        activation=options.activation,
        preactivation=options.keep_preactivation,
    )
    inputs = [Strided.of(tensor) for tensor in (c if reads_c else None, bias) if tensor is not None]
    outputs = [Strided.fresh(shape, dtype) if out is None else Strided.of(out)] * len(epilogue.outputs)
    right = Strided.of(b).reversed if options.linear else Strided.of(b)
    problem = describe(Strided.of(a), right, inputs, outputs, epilogue)
    mode = Mode(options.batch_invariant, settings.reserved_sms)
    return best_plan(problem, gpu or backends.gpu_of(a.device), from_text(options.schedule), mode)


def _bind(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    alpha: float,
    beta: float,
    out: Tensor | None,
    options: Options,
) -> Call:
    shape, dtype = checked_result(a, b, bias, c, out, options)
    plan = plan_product(a, b, bias, c, alpha, beta, out, options)
    named = zip((*options.names, "c", "bias", "out"), (a, b, c if beta != 0 else None, bias, out), strict=True)
    extents = tuple((name, extent_bytes(tensor)) for name, tensor in named if tensor is not None and out is not None)
    allocate = allocator(shape, Strided.fresh(shape, dtype).strides, dtype, a.device)
    return Call(backends.bind(plan, a.device), allocate, extents)
