"""The suites of quantised products.

`fp8` is against `torch._scaled_mm`, `grouped-fp8` against our dense product, and the others against bf16.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.cli.bench.grouped import RaggedCase
from gemmsmith.cli.bench.workload import Exact, Product, Workload, in_float64, normal, row_blocks
from gemmsmith.formats.table import FORMATS

_SCALES_PER_LOAD = 4  # cuBLAS wants each line of block scales to start at a multiple of 16 bytes.


def _for_cublas(x: Tensor, x_format: str, weight: gs.QuantizedTensor) -> tuple[Tensor, ...]:
    """Returns the codes and scales that `torch._scaled_mm` takes. `x` gains up to three rows, but never a tile."""
    codes = gs.quantize(F.pad(x, (0, 0, 0, -len(x) % _SCALES_PER_LOAD)), x_format)
    if x_format != "fp8_group":
        return codes.codes, weight.codes.T, codes.scales, weight.scales.T
    # PyTorch demands packed strides of the weight's scales, while cuBLAS reads them as if their lines were padded.
    blocks, steps = weight.scales.shape
    padded = F.pad(weight.scales, (0, -steps % _SCALES_PER_LOAD)).contiguous()
    return codes.codes, weight.codes.T, codes.scales.T.contiguous().T, padded.as_strided((steps, blocks), (1, steps))


@dataclass(frozen=True, slots=True)
class QuantizedCase(Workload):
    """A quantised `x @ weight.T`. Its operands are ours, and then the rival's."""

    m: int
    n: int
    k: int
    x_format: str | None
    weight_format: str
    kind: str = ""  # Its family, if not that of its formats and rows.

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.x_format or 'bf16'} by {self.weight_format}"

    @property
    def family(self) -> str:
        rows = "M ≤ 16" if self.m <= 16 else f"M = {self.m}"
        usual = f"{self.x_format} by {self.weight_format}" if self.x_format else f"{self.weight_format}, {rows}"
        return self.kind or usual

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def _is_fp8(self) -> bool:
        return self.x_format is not None and FORMATS[self.weight_format].is_fp8

    def operands(self, device: str) -> tuple[Any, ...]:
        x, plain = normal((self.m, self.k), device), normal((self.n, self.k), device) / 32
        weight = gs.quantize(plain, self.weight_format, symmetric=self.weight_format != "int4")
        if self.x_format is None:
            return x, weight, x, weight.dequantize(torch.bfloat16)
        if not self._is_fp8:
            codes = gs.quantize(x, self.x_format)
            return codes, weight, codes.dequantize(torch.bfloat16), weight.dequantize(torch.bfloat16)
        return gs.quantize(x, self.x_format), weight, *_for_cublas(x, self.x_format, weight)

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        def rival(x: Any, weight: Any, *operands: Any) -> Any:
            if not self._is_fp8:
                return F.linear(*operands)
            if device == "cpu":
                return F.linear(x.dequantize(), weight.dequantize()).bfloat16()
            a, b, a_scales, b_scales = operands
            result = internals.scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16, use_fast_accum=False)
            return result[: self.m] if self.m % _SCALES_PER_LOAD else result

        return {"rival": rival, "gemmsmith": lambda x, weight, *_: gs.linear(x, weight, schedule=schedule)}

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.linear, *inputs[:2], schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        x, weight = map(in_float64, inputs[:2])
        return ((0, rows, x[rows] @ weight.T) for rows in row_blocks(self.m, max(self.n, self.k)))

    def shrunk(self, limit: int) -> "QuantizedCase":
        return replace(self, m=min(self.m, limit), n=limit, k=limit)


@dataclass(frozen=True, slots=True)
class BackwardCase(QuantizedCase):
    """The product of a frozen weight and its input's gradient, as under LoRA. The last operand is the result's."""

    def __str__(self) -> str:
        return f"{QuantizedCase.__str__(self)}, with backward"

    @property
    def flops(self) -> int:
        return 4 * self.m * self.n * self.k

    def operands(self, device: str) -> tuple[Any, ...]:
        return *QuantizedCase.operands(self, device), normal((self.m, self.n), device)

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        def with_gradient(linear: Product, x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
            result = linear(x := x.detach().requires_grad_(), weight)
            return result.detach(), *torch.autograd.grad(result, x, grad)

        ours = partial(gs.linear, schedule=schedule)
        return {
            "rival": lambda x, _, __, weight, grad: with_gradient(F.linear, x, weight, grad),
            "gemmsmith": lambda x, weight, _, __, grad: with_gradient(ours, x, weight, grad),
        }

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        yield from QuantizedCase.exact(self, inputs)
        weight = in_float64(inputs[1])
        yield from ((1, rows, inputs[-1][rows].double() @ weight) for rows in row_blocks(self.m, max(self.n, self.k)))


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


@dataclass(frozen=True, slots=True)
class GroupedFp8Case(RaggedCase):
    """Experts with block scales and equal shares of the rows. The rival multiplies all the rows by the first expert."""

    checked = ("gemmsmith",)

    def __str__(self) -> str:
        return f"{self.experts} of {self.rows // self.experts}x{self.n}x{self.k} fp8_group by fp8_block"

    def operands(self, device: str) -> tuple[Any, ...]:
        x = gs.quantize(normal((self.rows, self.k), device), "fp8_group")
        weights = gs.quantize(normal((self.experts, self.n, self.k), device) / 32, "fp8_block")
        offsets = torch.arange(1, self.experts + 1, dtype=torch.int32, device=device) * (self.rows // self.experts)
        return x, weights.mT, offsets, weights[0]

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {
            "rival": lambda x, _, __, first: gs.linear(x, first),
            "gemmsmith": lambda x, weights, offsets, _: gs.grouped_matmul(
                x, weights, offsets=offsets, schedule=schedule
            ),
        }

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        return RaggedCase.exact(self, (in_float64(inputs[0]), *inputs[1:3]))


GROUPED_FP8_SUITE = GroupedFp8Case(8, 8 * 4096, 4096, 7168), GroupedFp8Case(32, 32 * 256, 7168, 2048)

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


def weights_suite(format: str, x_format: str | None = None) -> tuple[QuantizedCase, ...]:
    """Returns the suite of a format of weights, beside 16-bit activations and beside any in `x_format`."""
    return (
        *(QuantizedCase(m, n, k, None, format) for m in (1, 16, 64, 4096) for n, k in _WEIGHTS),
        BackwardCase(4096, *_WEIGHTS[1], None, format, f"{format}, with backward"),
        *(QuantizedCase(4096, n, k, x_format, format) for n, k in _WEIGHTS if x_format),
    )
