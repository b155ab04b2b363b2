"""Runs a dense or ragged product on real tensors, below autograd. A repeated call is one look-up and a launch."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.backends.memory import allocator
from gemmsmith.ir.epilogue import affine_graph
from gemmsmith.ir.gemm import Gemm, Product
from gemmsmith.ir.layout import VECTOR_BYTES, Strided
from gemmsmith.ops.checks import Options, Terms, checked_result
from gemmsmith.ops.overlap import check_disjoint, check_no_self_overlap, extent_bytes
from gemmsmith.passes.describe import describe
from gemmsmith.planning.gpus import Gpu
from gemmsmith.planning.plan import Mode, Plan
from gemmsmith.planning.schedule import from_text
from gemmsmith.runtime.settings import settings
from gemmsmith.runtime.tuning import plan_for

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


def remember(cache: dict[Any, Kept], key: Any, value: Kept, weight: int = 1) -> Kept:
    """Keeps a cache of calls bounded. It holds fewer where each is as large as `weight` calls."""
    most = max(min(16, MOST_CALLS), MOST_CALLS // weight)
    if len(cache) >= most:
        for oldest in list(cache)[: len(cache) - most * 3 // 4]:
            with contextlib.suppress(KeyError):  # Another thread may be making room too.
                del cache[oldest]
    cache[key] = value
    return value


def run_product(terms: Terms, out: Tensor | None, options: Options) -> list[Tensor]:
    """The result, and then the pre-activation if it is kept."""
    a, b, bias, c, offsets, alpha, beta = terms
    try:
        rest = (
            c is None or (signature(c), beta == 0, beta == 1),
            offsets is None or signature(offsets),
            out is None or signature(out),
            alpha == 1,
        )
        key = _key(a, b, bias, options, rest)
    except RuntimeError:  # A sparse or nested tensor has no strides. The checks say so by name.
        checked_result(terms, out, options)
        raise
    call = _calls.get(key) or remember(_calls, key, _bind(terms, out, options))
    tensors = [a, b] if bias is None and c is None else [a, b, *epilogue_inputs(terms).values()]
    if out is None:
        results = [call.allocate(), call.allocate()] if options.keep_preactivation else [call.allocate()]
    else:
        results = [out]
        _check_out_is_apart(out, tensors if offsets is None else [*tensors, offsets], call)
    call.run(tensors + results if offsets is None else [*tensors, *results, offsets], epilogue_scalars(terms))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return results


def run_again(a: Tensor, b: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor | None:
    """`run_product` with no other terms and no out, if it has had such a call before. That passed every check."""
    try:
        call = _calls.get(_key(a, b, bias, options))
    except (RuntimeError, TypeError):  # Bad input, which the checks will name.
        return None
    if call is None:
        return None
    result = call.allocate()
    call.run((a, b, result) if bias is None else (a, b, bias, result), ())
    return result


def _key(a: Tensor, b: Tensor, bias: Tensor | None, options: Any, rest: Any = (True,) * 4) -> tuple[Any, ...]:
    return (
        signature(a),
        signature(b),
        bias is None or signature(bias),
        rest,
        options,
        settings.reserved_sms,
        settings.tunings,
    )


def epilogue_inputs(terms: Terms) -> dict[str, Tensor]:
    """The tensors that `affine_graph` reads, in its order."""
    given = {"c": terms.c if terms.beta != 0 else None, "bias": terms.bias}
    return {name: tensor for name, tensor in given.items() if tensor is not None}


def epilogue_scalars(terms: Terms) -> list[float]:
    scalars = [] if terms.alpha == 1 else [terms.alpha]
    return scalars if terms.c is None or terms.beta in (0, 1) else [*scalars, terms.beta]


def _check_out_is_apart(out: Tensor, tensors: list[Tensor], call: Call) -> None:
    begin = out.data_ptr()
    end = begin + call.extents[-1][1]
    for tensor, (name, nbytes) in zip(tensors, call.extents, strict=False):
        if begin - nbytes < tensor.data_ptr() < end and not out.is_meta:
            check_disjoint(out, name, tensor)


def problem_of(terms: Terms, out: Tensor | None, options: Options) -> Gemm:
    shape, dtype = checked_result(terms, out, options)
    if out is not None:
        check_no_self_overlap(out)
    inputs = {name: Strided.of(tensor) for name, tensor in epilogue_inputs(terms).items()}
    epilogue = affine_graph(
        alpha=terms.alpha != 1,
        c="c" in inputs,
        beta=terms.beta != 1,
        bias="bias" in inputs,
        activation=options.activation,
        preactivation=options.keep_preactivation,
    )
    result = Strided.fresh(shape, dtype) if out is None else Strided.of(out)
    outputs = dict.fromkeys(("out", "preactivation")[: len(epilogue.outputs)], result)
    a, b = Strided.of(terms.a), Strided.of(terms.b)
    offsets = None if terms.offsets is None else Strided.of(terms.offsets)
    if offsets and "bias" in inputs:
        inputs["bias"] = inputs["bias"]._replace(per_group=True)
    operands = {"a": a, "b": b.reversed if options.linear else b}
    return describe(operands, [Product("a", "b")], inputs, outputs, epilogue, offsets=offsets)


def plan_problem(problem: Gemm, options: Options, gpu: Gpu) -> Plan:
    return plan_for(problem, gpu, from_text(options.schedule), Mode(options.batch_invariant, settings.reserved_sms))


def result_allocator(terms: Terms, out: Tensor | None, options: Options) -> Callable[[], Tensor]:
    shape, dtype = checked_result(terms, out, options)
    return allocator(shape, Strided.fresh(shape, dtype).strides, dtype, terms.a.device)


def _bind(terms: Terms, out: Tensor | None, options: Options) -> Call:
    problem, device = problem_of(terms, out, options), terms.a.device
    run = backends.bind(plan_problem(problem, options, backends.gpu_of(device)), device)
    named = [*zip(options.names, terms[:2], strict=True), *epilogue_inputs(terms).items()]
    named += [] if terms.offsets is None else [("offsets", terms.offsets)]
    extents = () if out is None else tuple((name, extent_bytes(tensor)) for name, tensor in [*named, ("out", out)])
    return Call(run, result_allocator(terms, out, options), extents)
