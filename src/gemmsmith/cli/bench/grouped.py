"""The `grouped` suite: ragged products against `F.grouped_mm`, and a list against a loop of `torch.matmul`."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.workload import Exact, Product, Workload, normal


def uneven_choices(experts: int, tokens: int, top_k: int) -> Tensor:
    """Draws each token's experts. Popularity is log-normal: the busiest of 128 gets about three times the mean."""
    generator = torch.Generator().manual_seed(experts + tokens)
    popularity = torch.empty(experts).log_normal_(0, 0.5, generator=generator)
    return torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)


@dataclass(frozen=True, slots=True)
class RaggedCase(Workload):
    """One `part` of `rows` tokens by `experts` weights of [N, K]: "forward", "input" or "weight" for the gradients."""

    experts: int
    rows: int
    n: int
    k: int
    part: str = "forward"

    def __str__(self) -> str:
        part = self.part if self.part == "forward" else f"{self.part} gradient"
        return f"{self.experts} experts, {self.rows}x{self.n}x{self.k}, {part}"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.k

    def operands(self, device: str) -> tuple[Tensor, ...]:
        counts = uneven_choices(self.experts, self.rows, 1).flatten().bincount(minlength=self.experts)
        offsets = counts.cumsum(0).to(device, torch.int32)
        if self.part == "weight":
            return normal((self.rows, self.n), device).T, normal((self.rows, self.k), device), offsets
        weights = normal((self.experts, self.n, self.k), device)
        weights = weights.mT if self.part == "forward" else weights
        return normal((self.rows, weights.shape[1]), device), weights, offsets

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {
            "rival": lambda a, b, offsets: F.grouped_mm(a, b, offs=offsets),
            "gemmsmith": lambda a, b, offsets: gs.grouped_matmul(a, b, offsets=offsets, schedule=schedule),
        }

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.grouped_matmul, *inputs[:2], offsets=inputs[2], schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        a, b, offsets = inputs
        for group, ends in enumerate(itertools.pairwise([0, *offsets.tolist()])):
            span = slice(*ends)
            if self.part == "weight":
                yield 0, group, a[:, span].double() @ b[span].double()
            else:
                yield 0, span, a[span].double() @ b[group].double()

    def shrunk(self, limit: int) -> "RaggedCase":
        return replace(self, experts=4, rows=limit, n=limit, k=limit)


@dataclass(frozen=True, slots=True)
class ListCase(Workload):
    """A list of products, where each M, N and K is a multiple of `multiple`, drawn from 64 to `largest`."""

    groups: int
    largest: int
    multiple: int

    eager = True

    def __str__(self) -> str:
        return f"list of {self.groups}, up to {self.largest} in steps of {self.multiple}"

    @property
    def sizes(self) -> list[list[int]]:
        draw = partial(random.Random(0).randrange, 64, self.largest + 1, self.multiple)
        return [[draw(), draw(), draw()] for _ in range(self.groups)]

    @property
    def flops(self) -> int:
        return sum(2 * m * n * k for m, n, k in self.sizes)

    def operands(self, device: str) -> tuple[list[Tensor], ...]:
        return [normal((m, k), device) for m, _, k in self.sizes], [normal((n, k), device).T for _, n, k in self.sizes]

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {
            "rival": lambda a, b: list(map(torch.matmul, a, b)),
            "gemmsmith": partial(gs.grouped_matmul, schedule=schedule),
        }

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.grouped_matmul, *inputs, schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        return ((group, ..., a.double() @ b.double()) for group, (a, b) in enumerate(zip(*inputs, strict=True)))

    def shrunk(self, limit: int) -> "ListCase":
        return replace(self, groups=4, largest=limit)


_SIZES = ((8, 8192, 14336, 4096), (128, 32768, 1536, 2048), (128, 32768, 2048, 768), (32, 16384, 5760, 2880))

SUITE = (
    *(RaggedCase(*sizes, part) for sizes in _SIZES for part in ("forward", "input", "weight")),
    RaggedCase(128, 256, 1536, 2048),
    ListCase(32, 2048, 8),
    ListCase(32, 2048, 1),
)
