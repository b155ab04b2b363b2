"""The `fused` suite: `gs.fuse` against the faster of eager PyTorch and `torch.compile`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
class FusedCase:
    """`function(x, w, third)`, where `third` is a "bias", a "matrix" like the result, or a second "weight"."""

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

    @property
    def operand_bytes(self) -> int:
        return 2 * self.k * (self.m + self.n)

    def operands(self, device: str) -> tuple[Tensor, ...]:
        third = {"bias": (self.n,), "matrix": (self.m, self.n), "weight": (self.n, self.k)}[self.third]
        make = torch.empty if device == "meta" else torch.randn
        return tuple(
            make(shape, dtype=torch.bfloat16, device=device) for shape in ((self.m, self.k), (self.n, self.k), third)
        )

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
