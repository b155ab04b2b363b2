"""The `fused` suite: `gs.fuse` against the faster of eager PyTorch and `torch.compile`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.workload import Exact, Product, Workload, normal, row_blocks


def bias_gelu(x: Tensor, w: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    z = F.linear(x, w, bias)
    return F.gelu(z), z


def silu_times_c(x: Tensor, w: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    h = x @ w.T
    return h, F.silu(h) * c


def swiglu(x: Tensor, w: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (F.silu(x @ w.T) * (x @ up.T),)


def swiglu_and_products(x: Tensor, w: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    g, u = x @ w.T, x @ up.T
    return g, u, F.silu(g) * u


def residual(x: Tensor, w: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    return (x @ w.T + c,)


@dataclass(frozen=True, slots=True)
class FusedCase(Workload):
    """A call `function(x, w, third)`, where `third` is a "bias", a "matrix" like the result, or a second "weight"."""

    function: Callable[..., Any]
    third: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.function.__name__} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (2 if self.third == "weight" else 1)

    def operands(self, device: str) -> tuple[Tensor, ...]:
        third = {"bias": (self.n,), "matrix": (self.m, self.n), "weight": (self.n, self.k)}[self.third]
        return tuple(normal(shape, device) for shape in ((self.m, self.k), (self.n, self.k), third))

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        products: dict[str, Product] = {"rival": self.function, "gemmsmith": gs.fuse(self.function, schedule=schedule)}
        if device == "cuda":
            products["compiled"] = torch.compile(self.function, dynamic=False)
        return products | ({} if self.third == "weight" else {"plain": lambda x, w, _: gs.linear(x, w)})

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.fuse(self.function, schedule=schedule), *inputs, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        x, w, third = (tensor.double() for tensor in inputs)
        for rows in row_blocks(self.m, max(self.n, self.k)):
            results = self.function(x[rows], w, third[rows] if self.third == "matrix" else third)
            yield from ((index, rows, result) for index, result in enumerate(results))

    def shrunk(self, limit: int) -> "FusedCase":
        return replace(self, m=min(self.m, limit), n=min(self.n, limit), k=min(self.k, limit))


SUITE = tuple(
    case
    for m in (4096, 16)
    for case in (
        FusedCase(bias_gelu, "bias", m, 14336, 5120),
        FusedCase(silu_times_c, "matrix", m, 14336, 5120),
        FusedCase(swiglu, "weight", m, 14336, 5120),
        FusedCase(swiglu_and_products, "weight", m, 14336, 5120),
        FusedCase(residual, "matrix", m, 5120, 14336),
    )
)
