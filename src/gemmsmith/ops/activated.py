"""Products that run as fused functions: with a function as activation, a quantised operand or a quantised result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import FORMATS
from gemmsmith.frontend.quantized import QuantizedTensor, check_shape
from gemmsmith.ops import lists, routes
from gemmsmith.ops.checks import Options, Terms, checked_result, naming_group
from gemmsmith.ops.fuse import Fused, as_adapted, run_adapted
from gemmsmith.ops.fusion import names
from gemmsmith.ops.fusion.fusion import Function, split
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.ops.overlap import check_disjoint, check_lists_disjoint, check_no_self_overlap, extents_meet
from gemmsmith.ops.quantize import is_quantized, quantize, traced

AnyTerms = Terms | lists.Lists


def function_for(activation: Any, a: Any, b: Any, format: str | None) -> Function | None:
    """The activation to fuse a product with, if it must be fused."""
    if callable(activation):
        return activation  # type: ignore[no-any-return]
    return _unchanged if format or is_quantized(a) or is_quantized(b) else None


def _unchanged(z: Tensor) -> Tensor:
    return z


def product(activation: Function, terms: AnyTerms, outs: Sequence[Tensor], options: Options, format: str | None) -> Any:
    """A result, or a list of them. `outs` has one tensor for each, or none."""
    if not outs:
        return run_adapted(_activated, activation, _args(terms, (), options, format))
    options = _with_dtype_of(outs[0], options)
    if fused := _in_place(activation, terms, outs, options):
        _check_apart(terms, outs, options)
        fused.fusion.run(fused.call)
        torch.autograd.graph.increment_version(outs)
    else:
        results = run_adapted(_activated, activation, _args(terms, (), options, None))
        _copy([results] if isinstance(terms, Terms) else results, outs)
    return outs[0] if isinstance(terms, Terms) else list(outs)


def as_activated(
    activation: Function, terms: AnyTerms, outs: Sequence[Tensor], options: Options, format: str | None
) -> Fused:
    options = _with_dtype_of(outs[0], options) if outs else options
    return as_adapted(_activated, activation, _args(terms, outs, options, format))


def _args(terms: AnyTerms, outs: Sequence[Tensor], options: Options, format: str | None) -> tuple[Any, ...]:
    return *terms, outs, options.linear, options.activation, options.out_dtype, options.schedule, format


def _with_dtype_of(out: Tensor, options: Options) -> Options:
    if options.out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype} and out_dtype is {options.out_dtype}; they must agree")
    return options._replace(out_dtype=out.dtype)


def _activated(activation: Function, args: Any, kwargs: Any) -> Any:
    a, b, *rest, outs, linear, named, out_dtype, schedule, format = args
    given, options = (traced(a, b), traced(b, a), *rest), Options(linear, named, out_dtype, schedule, False)

    def finished(z: Tensor, group: int) -> Any:
        result = activation(z)
        if not isinstance(result, Tensor) or result.shape != z.shape:
            raise ValueError("activation must be pointwise: it must return one tensor of its argument's shape")
        result = result.to(z.dtype)
        if outs:
            return torch.ops.gemmsmith.stored.default(result, outs[group])
        if not format:
            return result
        check_shape(f"with out_dtype={format!r}, the result", result.shape, FORMATS[format])
        return quantize(result, format)

    if isinstance(given[0], Tensor):
        for out in outs:
            checked_result(Terms(*given), out, options._replace(out_dtype=None))
            check_no_self_overlap(out)
        return finished(routes.product(Terms(*given), None, options), 0)
    members = lists.Lists(*given)
    if outs:
        lists.checked_results(members, outs, options._replace(out_dtype=None))
    for group, out in enumerate(outs):
        with naming_group(group):
            check_no_self_overlap(out)
    return [finished(z, group) for group, z in enumerate(lists.product(members, (), options))]


def _in_place(activation: Function, terms: AnyTerms, outs: Sequence[Tensor], options: Options) -> Fused | None:
    """The call that stores straight into `outs`, if it can be launched and the activation reads none of them."""
    if torch.compiler.is_dynamo_compiling() or tracing.active:
        return None
    fused = as_adapted(_activated, activation, _args(terms, outs, options, None))
    route, differentiable = routes.route_of([value for value in fused.call.values if isinstance(value, Tensor)])
    if route != "launch" or differentiable:
        return None
    named: list[Any] = []
    split(tuple(names.read(activation, fused.fusion.names)), named)
    return None if any(isinstance(own, Tensor) and extents_meet(out, own) for own in named for out in outs) else fused


def _check_apart(terms: AnyTerms, outs: Sequence[Tensor], options: Options) -> None:
    def memory(tensor: Any) -> Tensor:
        return tensor._codes if isinstance(tensor, QuantizedTensor) else tensor

    if not isinstance(terms, Terms):
        check_lists_disjoint(outs, {name: [*map(memory, tensors)] for name, tensors in terms.read.items()})
        return
    for name, tensor in zip((*options.names, "bias", "c", "offsets"), terms[:5], strict=True):
        if tensor is not None and extents_meet(outs[0], memory(tensor)):
            check_disjoint(outs[0], name, memory(tensor))


def _copy(results: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    for result, out in zip(results, outs, strict=True):
        if out.shape != result.shape or out.device != result.device:
            raise ValueError(
                f"out is {tuple(out.shape)} on {out.device}, and the result {tuple(result.shape)} on {result.device}"
            )
        if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
            raise ValueError(routes.OUT_WITH_GRADIENT)
    for result, out in zip(results, outs, strict=True):
        out.copy_(result)


# It is only ever traced.
torch.library.define("gemmsmith::stored", "(Tensor value, Tensor out) -> Tensor")
torch.library.register_fake("gemmsmith::stored", lambda value, out: value.new_empty(value.shape))
