"""The `fp8` suite against `torch._scaled_mm`, and the `mxfp4` suite against the same weights in bf16."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.cli.bench.grouped import RaggedCase
from gemmsmith.cli.bench.workload import Exact, Product, Workload, in_float64, normal, row_blocks


@dataclass(frozen=True, slots=True)
class QuantizedCase(Workload):
    """A quantised `x @ weight.T`. Its operands are ours, and then the rival's."""

    m: int
    n: int
    k: int
    x_format: str | None
    weight_format: str

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.x_format or 'bf16'} by {self.weight_format}"

    @property
    def family(self) -> str:
        rows = "M ≤ 16" if self.m <= 16 else f"M = {self.m}"
        return f"{self.x_format} by {self.weight_format}" if self.x_format else f"{self.weight_format}, {rows}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def operands(self, device: str) -> tuple[Any, ...]:
        x, weight = (
            normal((self.m, self.k), device),
            gs.quantize(normal((self.n, self.k), device) / 32, self.weight_format),
        )
        if self.x_format is None:
            return x, weight, x, weight.dequantize(torch.bfloat16)
        codes = gs.quantize(x, self.x_format)
        scales = codes.scales.T.contiguous().T if self.x_format == "fp8_group" else codes.scales
        return codes, weight, codes.codes, weight.codes.T, scales, weight.scales.T

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        def rival(x: Any, weight: Any, *operands: Any) -> Any:
            if self.x_format is None:
                return F.linear(*operands)
            if device == "cpu":
                return F.linear(x.dequantize(), weight.dequantize()).bfloat16()
            a, b, a_scales, b_scales = operands
            return internals.scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16, use_fast_accum=False)

        return {"rival": rival, "gemmsmith": lambda x, weight, *_: gs.linear(x, weight, schedule=schedule)}

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.linear, *inputs[:2], schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        x, weight = map(in_float64, inputs[:2])
        return ((0, rows, x[rows] @ weight.T) for rows in row_blocks(self.m, max(self.n, self.k)))

    def shrunk(self, limit: int) -> "QuantizedCase":
        return replace(self, m=min(self.m, limit), n=limit, k=limit)


@dataclass(frozen=True, slots=True)
class QuantizedExperts(RaggedCase):
    """The experts' forward product. Its operands are the rival's, and then our MXFP4 weights."""

    def __str__(self) -> str:
        return f"{self.experts} experts, {self.rows}x{self.n}x{self.k} bf16 by mxfp4"

    def operands(self, device: str) -> tuple[Any, ...]:
        x, weights, offsets = RaggedCase.operands(self, device)
        codes = gs.quantize(weights.mT / 32, "mxfp4").mT
        return x, codes.dequantize(torch.bfloat16), offsets, codes

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        plain = RaggedCase.contenders(self, device, schedule)
        return {
            "rival": lambda x, weights, offsets, _: plain["rival"](x, weights, offsets),
            "gemmsmith": lambda x, _, offsets, codes: plain["gemmsmith"](x, codes, offsets),
        }

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return RaggedCase.explained(self, (inputs[0], inputs[3], inputs[2]), schedule, gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        return RaggedCase.exact(self, inputs[:3])


FP8_SUITE = tuple(
    QuantizedCase(m, n, k, *formats)
    for formats in (("fp8", "fp8"), ("fp8_row", "fp8_row"), ("fp8_group", "fp8_block"))
    for n, k in ((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048))
    for m in (64, 128, 4096)
)

_WEIGHTS = ((8192, 8192), (4096, 14336), (28672, 8192))

MXFP4_SUITE = (
    *(QuantizedCase(m, n, k, None, "mxfp4") for m in (1, 16, 64, 4096) for n, k in _WEIGHTS),
    QuantizedExperts(32, 64, 5760, 2880),
    *(QuantizedCase(m, n, k, None, "fp8_block") for m in (1, 16) for n, k in _WEIGHTS),
)
