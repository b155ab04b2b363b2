"""The dense products that are timed."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.workload import Exact, Product, Workload, normal, row_blocks

LAYOUTS = ("TN", "TT", "NN", "NT")


@dataclass(frozen=True, slots=True)
class Case(Workload):
    """A dense product. In `layout`, T means row-major, for `a` [M, K] and then `b` [K, N]. So TN is `x @ weight.T`."""

    m: int
    n: int
    k: int
    layout: str = "TN"
    dtype: torch.dtype = torch.bfloat16
    batches: int = 1
    kind: str = ""

    def __str__(self) -> str:
        batches = f"{self.batches} of " if self.batches > 1 else ""
        return f"{batches}{self.m}x{self.n}x{self.k} {self.layout}" + (" fp16" if self.dtype == torch.float16 else "")

    @property
    def family(self) -> str:
        return self.kind

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize * self.batches * (self.m * self.k + self.k * self.n + self.m * self.n)

    @property
    def alignment(self) -> int:
        """The largest power of two that divides the bytes of a line, in both operands and in the result."""
        lines = self.k if self.layout[0] == "T" else self.m, self.n if self.layout[1] == "T" else self.k, self.n
        return self.dtype.itemsize * min(length & -length for length in lines)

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


def random_cases(count: int, seed: int, most_bytes: int = 2**29) -> list[Case]:
    """Draws cases of log-uniform sizes in any layout. A quarter have no alignment, and some are batches."""
    draw = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        multiple = draw.choice([1, 8, 8, 64])
        m, n, k = (multiple * int(2 ** draw.uniform(0, limit) / multiple + 1) for limit in (15, 15, 18))
        kind = "unaligned" if multiple == 1 else "aligned"
        case = Case(m, n, k, draw.choice(LAYOUTS), batches=draw.choice([1, 1, 1, 1, 7, 300]), kind=kind)
        cases += [case] * (case.bytes <= most_bytes)
    return cases


_EDGES = {
    "odd alignment": (
        *(Case(m, 4096, 4095) for m in (16, 128, 4096)),
        *(Case(1001, 1001, 1001, layout) for layout in ("TN", "NT")),
        Case(2048, 768, 50257, "TT"),
        Case(2048, 2050, 2052, "NN"),
    ),
    "tiny K": (Case(4096, 4096, 8), Case(4096, 4096, 16, "NT"), Case(8192, 14336, 64), Case(65536, 256, 32, "TT")),
    "tiny N": (Case(65536, 8, 4096), Case(8192, 16, 4096, "TT"), Case(16384, 1, 1024), Case(4096, 8, 16384, "NT")),
    "a single row": (Case(1, 128256, 4096), Case(1, 4096, 4096, "TT"), Case(1, 512, 512), Case(1, 1, 1 << 20)),
    "huge batches": (
        *(Case(size, size, size, "TT", batches=(1 << 25) // size**2) for size in (16, 32, 64, 128)),
        Case(1, 256, 128, batches=4096),
    ),
}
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
    "edges": tuple(replace(case, kind=kind) for kind, cases in _EDGES.items() for case in cases),
    "random": tuple(random_cases(100, seed=0)),
}
