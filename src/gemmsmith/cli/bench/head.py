"""The `head` suite: `gs.linear_cross_entropy` with both gradients, against `torch.compile` of the two functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.measure import WrongResultError, peak_bytes, turn_seconds
from gemmsmith.cli.bench.workload import normal, row_blocks
from gemmsmith.runtime import timing

_RESULTS = ("loss", "input's gradient", "weight's gradient")


class Case(NamedTuple):
    tokens: int
    classes: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


CASES = Case(8192, 128256, 4096), Case(65536, 128256, 4096), Case(8192, 50257, 1600)
CPU_CASES = (Case(128, 127, 64),)


class Row(NamedTuple):
    case: str
    ours: float  # In µs.
    stock: float
    ratio: float  # The rival's time over ours.
    our_bytes: int | None  # The peak, gradients included and operands not.
    stock_bytes: int | None
    error_ratios: list[float]  # Ours over the rival's, for each of _RESULTS.


def _unfused(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _exact(x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    """Returns each token's loss, and the gradients of their mean."""
    x, weight = x.detach().double(), weight.detach().double()
    losses, x_grad, weight_grad = x.new_empty(len(x)), torch.empty_like(x), torch.zeros_like(weight)
    for _, rows, _ in row_blocks(len(x), len(weight) // 8):
        logits = x[rows] @ weight.T
        losses[rows] = F.cross_entropy(logits, target[rows], reduction="none")
        grad = logits.softmax(1).scatter_add_(1, target[rows, None], -torch.ones_like(logits[:, :1])) / len(x)
        x_grad[rows] = grad @ weight
        weight_grad.addmm_(grad.T, x[rows])
    return [losses.mean(), x_grad, weight_grad]


def _errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    """An error below fp32's precision is chance."""
    pairs = zip(results, exact, strict=True)
    return [max(2**-23, float((wanted - result).norm() / wanted.norm())) for result, wanted in pairs]


def row_of(case: Case, device: str, seconds: float) -> Row:
    x, weight = normal((case.tokens, case.width), device), normal((case.classes, case.width), device) / case.width**0.5
    tensors = x.requires_grad_(), weight.requires_grad_(), torch.randint(case.classes, (case.tokens,), device=device)

    def step_of(function: Callable[..., Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: [(loss := function(*tensors)).detach(), *torch.autograd.grad(loss, tensors[:2])]

    rival = torch.compile(_unfused, dynamic=False) if device == "cuda" else _unfused
    steps, exact = {"ours": step_of(gs.linear_cross_entropy), "stock": step_of(rival)}, _exact(*tensors)
    ours, theirs = (_errors(step(), exact) for step in steps.values())
    for name, error in zip(_RESULTS, ours, strict=True):
        if not error < 2**-6:
            raise WrongResultError(f"{case}: gemmsmith's {name} is off by {error:.2g}")
    del exact
    calls = {name: [step] for name, step in steps.items()}
    if device == "cuda":
        times = timing.sustained(calls, turn_seconds(seconds), eager=True)
    else:
        times = timing.host_us(calls, count=1, rounds=1)
    our_bytes, stock_bytes = (peak_bytes(step) if device == "cuda" else None for step in steps.values())
    errors = [own / other for own, other in zip(ours, theirs, strict=True)]
    return Row(str(case), times["ours"], times["stock"], times["stock"] / times["ours"], our_bytes, stock_bytes, errors)
