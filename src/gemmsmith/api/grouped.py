"""`grouped_matmul`, which runs a list of products, or the groups of a ragged one, in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.dense import OUT, other_terms, product
from gemmsmith.api.epilogues import Activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import Terms, autocast, check_dtype, check_tensors, operand_dtype
from gemmsmith.frontend.recording import Recording
from gemmsmith.internals import is_any_autocast_enabled
from gemmsmith.ir.program import Node, ProductOptions
from gemmsmith.planning.schedule import Schedule


def grouped_matmul(
    a: Tensor | Sequence[Tensor],
    b: Tensor | Sequence[Tensor],
    *,
    offsets: Tensor | None = None,
    bias: Any = None,
    activation: Activation | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Any = None,
    out: Any = None,
    out_dtype: torch.dtype | str | None = None,
    schedule: Schedule | None = None,
) -> Any:
    """Many products in one launch, each as by `matmul`.

    | `a`                | `b`                | result             |
    |--------------------|--------------------|--------------------|
    | list of `[Mi, Ki]` | list of `[Ki, Ni]` | list of `[Mi, Ni]` |
    | `[T, K]`           | `[G, K, N]`        | `[T, N]`           |
    | `[M, T]`           | `[T, N]`           | `[G, M, N]`        |

    With lists, `bias`, `c` and `out` are lists too. Otherwise `offsets`, `[G]` in int32 or int64, holds the
    cumulative end of each group along T, and `bias` is `[G, N]`. The product is zero for an empty group, and
    past the last offset, where there is no bias either. The rest of the epilogue still applies.

    >>> x, experts = torch.ones(4, 2), torch.stack([torch.full((2, 1), 1.0), torch.full((2, 1), 5.0)])
    >>> grouped_matmul(x, experts, offsets=torch.tensor([1, 3])).flatten()
    tensor([ 2., 10., 10.,  0.])
    """
    casts = out is None and is_any_autocast_enabled()
    if not isinstance(a, list | tuple):
        if offsets is None:
            raise TypeError(f"a is a {type(a).__name__}; give a list of groups, or a tensor and offsets")
        a, b, bias, c = autocast((a, b), (bias, c)) if casts else (a, b, bias, c)
        terms = other_terms(a, alpha, beta, c, out)
        return call(_grouped_matmul, (a, b, bias, activation, out_dtype, schedule, *terms, offsets))
    if offsets is not None:
        raise ValueError("offsets cuts tensors into groups, and a is a list of groups already; leave offsets out")
    for name, tensors in (("b", b), ("bias", bias), ("c", c), ("out", out)):
        if tensors is not None or name == "b":
            _check_list(name, tensors, len(a))
    if not a:
        return []
    if casts:
        groups = [autocast((a[at], b[at]), (bias and bias[at], c and c[at])) for at in range(len(a))]
        a, b, bias, c = [given and [group[at] for group in groups] for at, given in enumerate((a, b, bias, c))]
    if c is not None and out is not None:
        c = [OUT if addend is result else addend for addend, result in zip(c, out, strict=True)]
    return call(_listed_matmul, (a, b, bias, activation, out_dtype, schedule, *other_terms(a[0], alpha, beta, c, out)))


def _check_list(name: str, tensors: Any, groups: int) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, as a is, not {type(tensors).__name__}")
    if len(tensors) != groups:
        lacking = "a" if groups < len(tensors) else name
        raise ValueError(
            f"a has {groups} groups and {name} has {len(tensors)}: group {min(groups, len(tensors))} has no {lacking}"
        )


def _grouped_matmul(
    recording: Recording, a: Any, b: Any, bias: Any, activation: Any, out_dtype: Any, schedule: Any,
    alpha: Any, beta: Any, c: Any, out: Any, offsets: Any,
) -> Node:  # fmt: skip
    recording.use_schedule(schedule)
    return product(recording, Terms(a, b, bias, c, offsets, alpha, beta), activation, out_dtype, out)


def _listed_matmul(
    recording: Recording, a: Any, b: Any, bias: Any, activation: Any, out_dtype: Any, schedule: Any,
    alpha: Any, beta: Any, c: Any, out: Any,
) -> list[Node]:  # fmt: skip
    recording.use_schedule(schedule)
    recording.name = recording.name or "grouped_matmul"
    recording.list_count += 1
    lists = {name: tensors for name, tensors in {"a": a, "b": b, "bias": bias, "c": c, "out": out}.items() if tensors}
    options, results = ProductOptions((recording.list_count,)), []
    for group in range(len(a)):
        member = {name: tensors[group] for name, tensors in lists.items()}
        with recording.about(f"group {group}: "):
            _check_member(recording, member, {name: tensors[0] for name, tensors in lists.items()})
            terms = Terms(member["a"], member["b"], member.get("bias"), member.get("c"), None, alpha, beta)
            results.append(product(recording, terms, activation, out_dtype, member.get("out"), options))
    return results


def _check_member(recording: Recording, member: dict[str, Any], first: dict[str, Any]) -> None:
    """All the members of a list must be able to share one kernel."""
    member, first = (
        {name: group["out"] if node == OUT else node for name, node in group.items()} for group in (member, first)
    )
    check_tensors(recording, member, {})
    a, b = member["a"], member["b"]
    recording.require(a.ndim == b.ndim == 2, "a has shape {} and b {}; both must be matrices", a.shape, b.shape)
    why = "and, as in group 0,"
    check_dtype("a", operand_dtype(a, b), (operand_dtype(first["a"], first["b"]),), why)
    for name in member.keys() - {"a", "b"}:
        check_dtype(name, member[name].dtype, (first[name].dtype,), why)
    if recording.device_of(a) != recording.device_of(first["a"]):
        raise ValueError(f"a is on {recording.device_of(a)} and group 0's on {recording.device_of(first['a'])}")
