"""The list form of a grouped product: its checks, its cache of bound calls, its gradients and its operators."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith import backends
from gemmsmith.frontend.quantized import QuantizedTensor, is_plain
from gemmsmith.ir.gemm import VECTOR_BYTES, Problem
from gemmsmith.ops import calls, gradients, routes
from gemmsmith.ops.admission import admit
from gemmsmith.ops.checks import Options, Terms, checked_result, naming_group
from gemmsmith.ops.fusion.state import tracing
from gemmsmith.ops.overlap import check_lists_disjoint
from gemmsmith.runtime.settings import settings

Tensors = Sequence[Tensor]

_TERMS = "Tensor[] a, Tensor[] b, Tensor[] bias, Tensor[] c, Scalar alpha, Scalar beta"
_DESCRIPTION = attrgetter("shape", "dtype", "device")


class Lists(NamedTuple):
    """A list that was not given is empty."""

    a: Tensors
    b: Tensors
    bias: Tensors = ()
    c: Tensors = ()
    alpha: float = 1
    beta: float = 1

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.a, *self.b, *self.bias, *self.c]

    @property
    def read(self) -> dict[str, Tensors]:
        """In the order in which a back end takes them."""
        return {"a": self.a, "b": self.b, "c": self.c if self.beta != 0 else (), "bias": self.bias}

    def member(self, group: int) -> Terms:
        bias, c = self.bias[group] if self.bias else None, self.c[group] if self.c else None
        return Terms(self.a[group], self.b[group], bias, c, None, self.alpha, self.beta)


class _Call(NamedTuple):
    run: backends.Runner
    allocators: list[Callable[[], Tensor]]


_calls: dict[Any, _Call] = {}


def admit_lists(
    a: Any, b: Any, bias: Any, activation: Any, alpha: Any, beta: Any, c: Any, out: Any, out_dtype: Any, schedule: Any
) -> tuple[Lists, Tensors, Options]:
    given = {"a": a, "b": b, "bias": bias, "c": c, "out": out}
    for name, tensors in given.items():
        if tensors is not None or name == "b":
            check_list(name, tensors, len(a))

    if not a:
        return Lists((), ()), (), Options(False, None, None, "", False)

    def admitted(group: int) -> Any:
        a, b, bias, c, out = [None if tensors is None else tensors[group] for tensors in given.values()]
        return admit(False, a, b, bias, activation, alpha, beta, c, out, out_dtype, schedule)

    first, _, options = admitted(0)
    if torch._C._is_any_autocast_enabled():
        members = [admitted(group)[0] for group in range(len(a))]
        a, b, bias, c = [None if first[index] is None else [terms[index] for terms in members] for index in range(4)]
    return Lists(a, b, bias or (), c or (), first.alpha, first.beta), out or (), options


def check_list(name: str, tensors: Any, groups: int) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, as a is, not {type(tensors).__name__}")
    if len(tensors) != groups:
        lacking = "a" if groups < len(tensors) else name
        raise ValueError(
            f"a has {groups} groups and {name} has {len(tensors)}: group {min(groups, len(tensors))} has no {lacking}"
        )
    for group, tensor in enumerate(tensors):
        if not is_plain(tensor) and not (name in "ab" and isinstance(tensor, QuantizedTensor)):
            raise TypeError(f"group {group}: {name} must be a tensor, not {type(tensor).__name__}")


def checked_results(lists: Lists, out: Tensors, options: Options) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Each group's shape and dtype."""
    results = []
    for group in range(len(lists.a)):
        with naming_group(group):
            terms = lists.member(group)
            results.append(checked_result(terms, out[group] if out else None, options))
            if terms.a.ndim != 2 or terms.b.ndim != 2:
                raise ValueError(
                    f"a has shape {tuple(terms.a.shape)} and b {tuple(terms.b.shape)}; both must be matrices"
                )
            for name, tensors in zip(("a", "bias", "c", "out"), (lists.a, lists.bias, lists.c, out), strict=True):
                if tensors and tensors[group].dtype != tensors[0].dtype:
                    raise TypeError(f"{name} is {tensors[group].dtype} and group 0's is {tensors[0].dtype}")
            if terms.a.device != lists.a[0].device:
                raise ValueError(f"a is on {terms.a.device} and group 0's on {lists.a[0].device}")
    return results


def problem_of(lists: Lists, out: Tensors, options: Options) -> Problem:
    checked_results(lists, out, options)
    members = []
    for group in range(len(lists.a)):
        with naming_group(group):
            members.append(calls.problem_of(lists.member(group), out[group] if out else None, options))
    return Problem.listing(members)


def _bind(lists: Lists, out: Tensors, options: Options) -> _Call:
    problem, device = problem_of(lists, out, options), lists.a[0].device
    run = backends.bind(calls.plan_problem(problem, options, backends.gpu_of(device)), device)
    allocators = [] if out else [calls.result_allocator(lists.member(g), None, options) for g in range(len(lists.a))]
    return _Call(run, allocators * len(problem.outputs))


def run_list(lists: Lists, out: Tensors, options: Options) -> Tensors:
    """The results, and then the pre-activations if they are kept."""
    tensors = [*lists.tensors, *out]
    try:  # As `calls.signature`, in loops that Python need not interpret.
        layouts = tuple(map(_DESCRIPTION, tensors)), tuple(map(Tensor.stride, tensors))
        alignments = bytes(map(VECTOR_BYTES.__rmod__, map(Tensor.data_ptr, tensors)))
    except RuntimeError:  # A sparse or nested tensor has no strides. The checks say so by name.
        checked_results(lists, out, options)
        raise
    form = len(lists.bias), len(lists.c), len(out), lists.alpha == 1, lists.beta == 0, lists.beta == 1
    key = layouts, alignments, form, options, settings.reserved_sms, settings.tunings
    call = _calls.get(key) or calls.remember(_calls, key, _bind(lists, out, options), weight=len(lists.a))
    inputs = lists.read
    if out:
        check_lists_disjoint(out, inputs)
    results = out or [allocate() for allocate in call.allocators]
    call.run([*chain(*inputs.values()), *results], calls.epilogue_scalars(lists.member(0)))
    if out:
        torch.autograd.graph.increment_version(out)
    return results


def product(lists: Lists, out: Tensors, options: Options) -> list[Tensor]:
    route, differentiable = routes.route_of([*lists.tensors, *out])
    if route == "launch" and not differentiable:
        return list(run_list(lists, out, options))
    if out and tracing.active:
        raise ValueError(routes.OUT_WHILE_FUSING)
    if out and differentiable:
        raise ValueError(routes.OUT_WITH_GRADIENT)
    if route == "transform" or tracing.active:  # As in `routes.product`.
        checked_results(lists, out, options)
    if route == "transform":
        return [routes.product(lists.member(group), None, options) for group in range(len(lists.a))]
    flat = *map(list, lists[:4]), lists.alpha, lists.beta
    if out:
        c_is_out = len(lists.c) > 0 and all(c is own for c, own in zip(lists.c, out, strict=True))
        others = (*flat[:3], [], *flat[4:]) if c_is_out else flat
        torch.ops.gemmsmith.list_matmul_into.default(list(out), c_is_out, *others, *options)
        return list(out)
    results = torch.ops.gemmsmith.list_matmul.default(*flat, *routes.with_preactivation(options, differentiable))
    return list(results[: len(lists.a)])


def unpacked(flat: Sequence[Any]) -> tuple[Lists, Options]:
    """From an operator's arguments."""
    count = len(Lists._fields)
    return Lists(*flat[:count]), Options(*flat[count:])


def _list_matmul(*flat: Any) -> list[Tensor]:
    lists, options = unpacked(flat)
    return list(run_list(lists, (), options))


def _fake_list_matmul(*flat: Any) -> list[Tensor]:
    lists, options = unpacked(flat)
    results = checked_results(lists, (), options) * (1 + options.keep_preactivation)
    return [lists.a[0].new_empty(shape, dtype=dtype) for shape, dtype in results]


def _list_matmul_into(out: Tensors, c_is_out: bool, *flat: Any) -> None:
    lists, options = unpacked(flat)
    run_list(lists._replace(c=out) if c_is_out else lists, out, options)


def _fake_list_matmul_into(out: Tensors, c_is_out: bool, *flat: Any) -> None:
    lists, options = unpacked(flat)
    checked_results(lists, out, options)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    lists, ctx.options = unpacked(inputs)
    ctx.alpha, ctx.beta, ctx.groups = lists.alpha, lists.beta, len(lists.a)
    ctx.addends = [[(tensor.shape, tensor.dtype) for tensor in tensors] for tensors in (lists.bias, lists.c)]
    ctx.save_for_backward(*lists.a, *lists.b, *(output[-ctx.groups :] if ctx.options.activation else ()))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    groups, saved, needs = ctx.groups, ctx.saved_tensors, ctx.needs_input_grad
    a, b, z = saved[:groups], saved[groups : 2 * groups], saved[-groups:]
    totals: list[Any] = [
        gradients.activation_backward(grads[group], grads[group - groups], z[group], ctx.options)
        for group in range(groups)
    ]
    matrices = [total.to(a[0].dtype) for total in totals]

    def times(left: Tensors, right: Tensors) -> list[Tensor]:
        return product(Lists(left, right, alpha=ctx.alpha), (), gradients.backward_options(ctx.options))

    results: list[list[Any]] = [[None] * len(needed) for needed in needs[:4]]
    if any(needs[0]):
        results[0] = times(matrices, [tensor.mH for tensor in b])
    if any(needs[1]) and all(map(gradients.is_column_major, b)):
        results[1] = [grad.mT for grad in times([matrix.mT for matrix in matrices], [tensor.conj() for tensor in a])]
    elif any(needs[1]):
        results[1] = times([tensor.mH for tensor in a], matrices)
    for index, addends, scale in zip((2, 3), ctx.addends, (1, ctx.beta), strict=True):
        if any(needs[index]):
            sums = [gradients.sum_to(total, *addend) for total, addend in zip(totals, addends, strict=True)]
            results[index] = sums if scale == 1 else [own * scale for own in sums]
    return *results, *[None] * (2 + len(Options._fields))


_operator = torch.library.custom_op(
    "gemmsmith::list_matmul", _list_matmul, mutates_args=(), schema=f"({_TERMS}, {routes.OPTIONS_SCHEMA}) -> Tensor[]"
)
_operator.register_fake(_fake_list_matmul)
_operator.register_autograd(_backward, setup_context=_setup_context)

torch.library.custom_op(
    "gemmsmith::list_matmul_into",
    _list_matmul_into,
    mutates_args=("out",),
    schema=f"(Tensor(a!)[] out, bool c_is_out, {_TERMS}, {routes.OPTIONS_SCHEMA}) -> ()",
).register_fake(_fake_list_matmul_into)
