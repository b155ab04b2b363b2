"""The `moe` suite: `gs.moe` against a layer made of `F.grouped_mm`, eager or compiled.

And the `quantized-moe` suite, against itself in bf16.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gemmsmith as gs
from gemmsmith.api.moe import run_experts
from gemmsmith.cli.bench.grouped import uneven_choices
from gemmsmith.cli.bench.workload import Exact, Product, Workload, in_float64, normal


def sorted_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The rival: it sorts, gathers, multiplies, gates, multiplies and combines, and the host reads nothing."""
    sorted_ids, choices = ids.flatten().sort()
    experts = torch.arange(gate_up.shape[0], device=x.device)
    offsets = (sorted_ids <= experts[:, None]).sum(1, dtype=torch.int32)
    g, u = F.grouped_mm(x[choices // ids.shape[1]], gate_up.mT, offs=offsets).chunk(2, -1)
    y = F.grouped_mm(F.silu(g) * u, down.mT, offs=offsets)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(choices.shape[0], device=x.device))
    return (y[rows.view(ids.shape)] * weights[..., None]).sum(1)


def _with_gradients(layer: Product, *inputs: Tensor) -> tuple[Tensor, ...]:
    *operands, grad = (tensor.detach() for tensor in inputs)
    leaves = [tensor.requires_grad_() for tensor in operands if tensor.is_floating_point()]
    result = layer(*operands)
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


@dataclass(frozen=True, slots=True)
class MoeCase(Workload):
    """A layer of experts. With `backward`, a call is the forward pass and every gradient."""

    experts: int
    top_k: int
    width: int
    inner: int
    tokens: int
    backward: bool = False

    roundings = 3

    def __str__(self) -> str:
        layer = f"top {self.top_k} of {self.experts}, {self.width}x{self.inner}"
        return f"{layer}, {self.tokens} tokens" + ", with backward" * self.backward

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.width * self.inner * (3 if self.backward else 1)

    def operands(self, device: str) -> tuple[Tensor, ...]:
        x = normal((self.tokens, self.width), device)
        gate_up = normal((self.experts, 2 * self.inner, self.width), device).mul_(self.width**-0.5)
        down = normal((self.experts, self.width, self.inner), device).mul_(self.inner**-0.5)
        ids = uneven_choices(self.experts, self.tokens, self.top_k).to(device)
        weights = normal(ids.shape, device).softmax(-1)
        return x, gate_up, down, ids, weights, *([normal(x.shape, device)] if self.backward else [])

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        layers: dict[str, Product] = {"rival": sorted_layer, "gemmsmith": partial(gs.moe, schedule=schedule)}
        if device == "cuda":
            layers["compiled"] = torch.compile(sorted_layer, dynamic=False)
        return {name: partial(_with_gradients, layer) for name, layer in layers.items()} if self.backward else layers

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        x = inputs[0].detach().requires_grad_(self.backward)
        return gs.explain(gs.moe, x, *inputs[1:5], schedule=schedule, gpu=gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        x, gate_up, down, ids, weights, *grad = inputs
        x, weights = (tensor.double().requires_grad_(self.backward) for tensor in (x, weights))
        result = torch.zeros_like(x)
        for expert in range(self.experts):
            tokens, places = torch.where(ids == expert)
            first, second = (in_float64(tensor[expert]).requires_grad_(self.backward) for tensor in (gate_up, down))
            g, u = (x[tokens] @ first.T).chunk(2, -1)
            answers = F.silu(g) * u @ second.T * weights[tokens, places, None]
            result.index_add_(0, tokens, answers.detach())
            if self.backward:
                answers.backward(grad[0][tokens].double())
                assert first.grad is not None and second.grad is not None
                yield from ((2, expert, first.grad), (3, expert, second.grad))
        yield 0, ..., result
        if self.backward:
            yield from ((1, ..., x.grad), (4, ..., weights.grad))

    def shrunk(self, limit: int) -> "MoeCase":
        return replace(self, experts=4, top_k=2, width=limit, inner=limit, tokens=min(self.tokens, limit))


@dataclass(frozen=True, slots=True)
class QuantizedMoeCase(MoeCase):
    """A layer of quantised experts. Its operands are the rival's, and then our quantised weights."""

    format: str = "mxfp4"

    def __str__(self) -> str:
        return f"{MoeCase.__str__(self)}, {self.format}"

    @property
    def family(self) -> str:
        return self.format

    def operands(self, device: str) -> tuple[Any, ...]:
        x, gate_up, down, *choices = MoeCase.operands(self, device)
        codes = gs.quantize(gate_up, self.format), gs.quantize(down, self.format)
        for values, quantized in zip((gate_up, down), codes, strict=True):
            for expert in range(self.experts * (device != "meta")):  # One at a time, to save memory.
                values[expert] = quantized[expert]
        return x, gate_up, down, *choices, *codes

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {
            "rival": lambda *inputs: gs.moe(*inputs[:5]),
            "gemmsmith": lambda *inputs: gs.moe(*_with_codes(inputs), schedule=schedule),
        }

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return MoeCase.explained(self, _with_codes(inputs), schedule, gpu)

    def exact(self, inputs: Sequence[Any]) -> Iterator[Exact]:
        return MoeCase.exact(self, _with_codes(inputs))


def _with_codes(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return inputs[0], *inputs[5:], *inputs[3:5]


@dataclass(frozen=True, slots=True)
class RecipeMoeCase(MoeCase):
    """A layer of experts that trains in FP8."""

    backward: bool = True

    roundings, rounded_to = 1, torch.float8_e4m3fn

    def __str__(self) -> str:
        return f"{MoeCase.__str__(self)}, {self.family}"

    @property
    def family(self) -> str:
        return "recipe fp8_block"

    def contenders(self, device: str, schedule: gs.Schedule | None) -> dict[str, Product]:
        return {"rival": partial(_with_gradients, gs.moe), "gemmsmith": partial(_with_gradients, _with_the_recipe)}

    def explained(self, inputs: Sequence[Any], schedule: gs.Schedule | None, gpu: str | None = None) -> Any:
        return gs.explain(gs.fuse(_with_the_recipe), inputs[0].detach().requires_grad_(), *inputs[1:5], gpu=gpu)


def _with_the_recipe(*tensors: Tensor) -> Any:
    return run_experts((*tensors, None, None), None, False, None, "fp8_block")


_LAYERS = (128, 8, 2048, 768), (8, 2, 4096, 14336)

QUANTIZED_SUITE = (
    *(
        QuantizedMoeCase(*layer, tokens, format=format)
        for format in ("fp8_block", "mxfp4")
        for layer in _LAYERS
        for tokens in (1, 64)
    ),
    RecipeMoeCase(*_LAYERS[0], 16384),
)

SUITE = tuple(
    MoeCase(*layer, tokens, backward)
    for layer in _LAYERS
    for tokens, backward in ((1, False), (64, False), (4096, False), (4096, True))
)
