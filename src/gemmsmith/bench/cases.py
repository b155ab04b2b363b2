"""The dense products that are timed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.bench.workload import Exact, Product, Workload, normal, row_blocks

LAYOUTS = ("TN", "TT", "NN", "NT")


@dataclass(frozen=True, slots=True)
class Case(Workload):
    """In `layout`, T means row-major, for `a` [M, K] and then `b` [K, N]. So TN is `x @ weight.T`."""

    m: int
    n: int
    k: int
    layout: str = "TN"
    dtype: torch.dtype = torch.bfloat16
    batches: int = 1

    def __str__(self) -> str:
        batches = f"{self.batches} of " if self.batches > 1 else ""
        return f"{batches}{self.m}x{self.n}x{self.k} {self.layout}" + (" fp16" if self.dtype == torch.float16 else "")

    @property
    def flops(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    def operands(self, device: str) -> tuple[Tensor, Tensor]:
        def matrix(rows: int, columns: int, letter: str) -> Tensor:
            batch = (self.batches,) if self.batches > 1 else ()
            shape = (*batch, rows, columns) if letter == "T" else (*batch, columns, rows)
            values = normal(shape, device, self.dtype)
            return values if letter == "T" else values.mT

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1])

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {"rival": torch.matmul, "gemmsmith": partial(gs.matmul, schedule=schedule)}

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.matmul, *inputs, schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        a, b = inputs[0], inputs[1].double()
        return ((0, rows, a[rows].double() @ b) for rows in row_blocks(self.m, self.batches * max(self.n, self.k)))

    def shrunk(self, limit: int) -> "Case":
        m, n, k = (min(size, limit) for size in (self.m, self.n, self.k))
        return replace(self, m=m, n=n, k=k, batches=min(self.batches, 2))


_DECODE_WEIGHTS = [(4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096), (2112, 7168), (7168, 2048), (256, 7168)]

DEEP_SWEEP = tuple(Case(256, 256, 128 * depth, "TT", torch.float16) for depth in range(2, 193, 10))

SUITES = {
    "large": (
        *(Case(2048, 2048, 8192, layout, torch.float16) for layout in LAYOUTS),
        Case(4096, 14336, 5120),
        Case(4096, 5120, 14336, "TT"),  # Its input gradient,
        Case(14336, 5120, 4096, "NT"),  # and its weight gradient.
        Case(4096, 4096, 4096),
        Case(8192, 8192, 8192),
        Case(8192, 4096, 1024),
        Case(16384, 1024, 4096),
        Case(8192, 50257, 768),
    ),
    "medium": (
        Case(192, 4096, 4096),
        Case(256, 4096, 14336),
        Case(384, 7168, 2048),
        Case(512, 6144, 4096),
        Case(768, 5120, 5120),
        Case(1024, 4096, 4096),
        Case(1152, 4096, 8192),
        Case(1500, 2880, 2880),
        Case(512, 512, 128, batches=64),
    ),
    "decode": tuple(Case(m, n, k) for n, k in _DECODE_WEIGHTS for m in (1, 16, 64, 128)),
    "deep": (*DEEP_SWEEP, Case(64, 64, 65536), Case(512, 512, 32768, "NT"), Case(1024, 128, 131072, "NT")),
}
