"""Dense products of every kind that `torch.matmul` takes: in fp32, broadcast, sliced, or with a vector.

A case's label names its kind in full, so that a report's rows can be grouped by kind.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.cli.bench.cases import Case
from gemmsmith.cli.bench.workload import Exact, normal, row_blocks

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

_SPARE_ROUNDINGS = 16  # With a short K, the order of the sum and the rounding of each product count as much as K does.


class _View(NamedTuple):
    """An operand's place in its storage, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    stored: int


@dataclass(frozen=True, slots=True)
class GeneralCase(Case):
    """A dense product whose operands need not be whole, aligned matrices. Slicing applies to both operands."""

    broadcast: str = ""  # "a" or "b", which then has no batch dimension.
    vectors: str = ""  # The operands that are 1-D: "a" needs M = 1 and "b" N = 1, and neither can have a batch.
    odd_offset: bool = False  # An operand starts one element into its storage.
    odd_pitch: bool = False  # Its lines lie an odd number of elements apart, with a gap between them.
    tf32: bool = False

    def __str__(self) -> str:
        batches = f"{self.batches} of " if self.batches > 1 else ""
        dtype = "tf32" if self.tf32 else DTYPE_NAMES[self.dtype]
        parts = [f"{batches}{self.m}x{self.n}x{self.k} {self.layout} {dtype}"]
        parts += [f"broadcast {side}" for side in self.broadcast] + [f"vector {side}" for side in self.vectors]
        return ", ".join(parts + ["odd offset"] * self.odd_offset + ["odd pitch"] * self.odd_pitch)

    @property
    def bytes(self) -> int:
        stored = self._view("a").stored + self._view("b").stored
        return self.dtype.itemsize * (stored + self.batches * self.m * self.n)

    @property
    def alignment(self) -> int:
        whole = Case(self.m, self.n, self.k, self.layout, self.dtype)
        return self.dtype.itemsize if self.odd_offset or self.odd_pitch else whole.alignment

    def tolerance(self, dtype: torch.dtype) -> float:
        if self.tf32:  # Both operands are cut to a mantissa as long as fp16's.
            return float(2**0.5 * torch.finfo(torch.float16).eps)
        roundings = self.k + _SPARE_ROUNDINGS if dtype == torch.float32 else 1
        return float(roundings**0.5 * torch.finfo(dtype).eps)

    @property
    def expected_squares(self) -> int:
        return self.flops // 2

    @contextmanager
    def precision(self) -> Iterator[None]:
        settings = torch.backends.cuda.matmul
        before, settings.fp32_precision = settings.fp32_precision, "tf32" if self.tf32 else "ieee"
        try:
            yield
        finally:
            settings.fp32_precision = before

    def operands(self, device: str) -> tuple[Tensor, Tensor]:
        a, b = (
            normal((stored,), device, self.dtype).as_strided(shape, strides, offset)
            for shape, strides, offset, stored in map(self._view, "ab")
        )
        return a, b

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        with self.precision():
            return gs.explain(gs.matmul, *inputs, schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        a, b = inputs[0], inputs[1].double()
        row_elements = max(self.batches * self.n, a.numel() // self.m)
        blocks = [...] if self.vectors else row_blocks(self.m, row_elements)
        return ((0, rows, a[rows].double() @ b) for rows in blocks)

    def _view(self, side: str) -> _View:
        rows, columns, letter = (self.m, self.k, self.layout[0]) if side == "a" else (self.k, self.n, self.layout[1])
        lines, length = (rows, columns) if letter == "T" else (columns, rows)
        pitch, offset = (length + 1) | 1 if self.odd_pitch else length, int(self.odd_offset)
        strides = (pitch, 1) if letter == "T" else (1, pitch)
        if side in self.vectors:
            return _View((self.k,), (strides[1 if side == "a" else 0],), offset, offset + lines * pitch)
        if self.batches == 1 or side == self.broadcast:
            return _View((rows, columns), strides, offset, offset + lines * pitch)
        stored = offset + self.batches * lines * pitch
        return _View((self.batches, rows, columns), (lines * pitch, *strides), offset, stored)
