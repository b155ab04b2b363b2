"""One small check of each feature against float64. Inputs are small integers, so results must be exact."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith.formats.table import FORMATS
from gemmsmith.planning.schedule import ON_CHIP_REDUCTIONS, PRECISIONS, SPLIT_REDUCTIONS, STREAM_REDUCTIONS

Pairs = Iterator[tuple[Tensor, Tensor]]  # A result, and what it must be.

_FP32 = torch.float32


class Checks:
    def __init__(self, device: str, backend: str) -> None:
        self._device, self._backend = device, backend
        self._schedule = partial(gs.Schedule, backend=backend)
        self._random = torch.Generator().manual_seed(0)

    def features(self) -> dict[str, Callable[[], Pairs]]:
        reductions = [
            name
            for name in (*SPLIT_REDUCTIONS, *STREAM_REDUCTIONS)
            if self._backend == "hopper" or (self._backend == "triton" and name not in ON_CHIP_REDUCTIONS)
        ]
        return {
            "dense": self._dense,
            "large tiles": self._large,
            "fp32": self._fp32,
            "tiny": self._tiny,
            **{f"reduction {name}": partial(self._reduction, name) for name in reductions},
            "fused": self._fused,
            "gradients": self._gradients,
            "grouped": self._grouped,
            "moe": self._moe,
            **{name: partial(self._format, name) for name in FORMATS},
            **({"graphs": self._graph} if self._device == "cuda" else {}),
        }

    def _integers(self, *shapes: Sequence[int], dtype: torch.dtype = torch.bfloat16, most: int = 2) -> list[Tensor]:
        return [
            torch.randint(-most, most + 1, shape, generator=self._random).to(self._device, dtype) for shape in shapes
        ]

    def _product(self, a: Any, b: Any, **fields: Any) -> tuple[Tensor, Tensor]:
        return gs.matmul(a, b, out_dtype=_FP32, schedule=self._schedule(**fields)), _exact(a) @ _exact(b)

    def _dense(self) -> Pairs:
        yield self._product(*self._integers((3, 70, 200), (200, 136)))
        a, b = self._integers((201, 71), (137, 201), dtype=torch.float16)
        yield self._product(a.T, b.T)

    def _large(self) -> Pairs:
        """Checks products large enough to take the chip's own loads and pipeline."""
        rows = 2048 if self._device == "cuda" else 128
        a, b = self._integers((rows, 256), (2 * rows, 256))
        yield self._product(a, b.T)

    def _fp32(self) -> Pairs:
        a, b = self._integers((70, 200), (200, 136), dtype=_FP32)
        for precision in PRECISIONS if self._backend == "hopper" else ("ieee",):
            yield self._product(a * (1 if precision == "tf32" else 2**9 + 1), b, precision=precision)

    def _tiny(self) -> Pairs:
        yield self._product(*self._integers((5, 9, 4), (5, 4, 1)))

    def _reduction(self, name: str) -> Pairs:
        a, b = self._integers((200, 2000), (2000, 136))
        count = {"blocks": 29, "cluster": (1, 1)} if name in STREAM_REDUCTIONS else {"split_k": 7}
        for order in ("relaxed", "release", "acquire", "acq_rel") if name == "atomic" else (None,) * 20:
            yield self._product(a, b, tile=(64, 64, 64), reduction=name, memory_order=order, **count)

    def _fused(self) -> Pairs:
        def gated(x: Tensor, gate: Tensor, up: Tensor, c: Tensor) -> tuple[Tensor, ...]:
            hidden = (x @ gate.T).relu() * (x @ up.T).clamp(-2, 2) + c
            return hidden, hidden.abs().amax(0)

        tensors = self._integers((70, 32), (136, 32), (136, 32), (70, 136), most=1)
        yield from zip(gs.fuse(gated, schedule=self._schedule())(*tensors), gated(*map(_exact, tensors)), strict=True)

    def _gradients(self) -> Pairs:
        tensors = self._integers((70, 40), (72, 40), (72,), most=1)
        ours, exact = (
            [tensor.requires_grad_() for tensor in tensors],
            [_exact(tensor).requires_grad_() for tensor in tensors],
        )
        results = (
            gs.linear(*ours, activation="relu", schedule=self._schedule()),
            torch.nn.functional.linear(*exact).relu(),
        )
        yield from zip(
            torch.autograd.grad(results[0].sum(), ours), torch.autograd.grad(results[1].sum(), exact), strict=True
        )

    def _grouped(self) -> Pairs:
        x, weights = self._integers((300, 72), (3, 72, 136))
        cuts, offsets = (slice(0, 37), slice(37, 37), slice(37, 300)), torch.tensor([37, 37, 300], device=self._device)
        product = partial(gs.grouped_matmul, out_dtype=_FP32, schedule=self._schedule())
        exact = [_exact(x[cut]) @ _exact(weight) for cut, weight in zip(cuts, weights, strict=True)]
        yield product(x, weights, offsets=offsets), torch.cat(exact)
        yield product(x.T, x, offsets=offsets), torch.stack([_exact(x[cut]).T @ _exact(x[cut]) for cut in cuts])
        yield from zip(product([x[cut] for cut in cuts], list(weights)), exact, strict=True)

    def _moe(self) -> Pairs:
        x, gate_up, down, weights = self._integers((50, 72), (4, 80, 72), (4, 72, 40), (50, 2), most=1)
        ids = torch.randint(4, (50, 2), generator=self._random)
        hidden = torch.minimum(*torch.einsum("tkih,th->tki", _exact(gate_up)[ids], _exact(x)).chunk(2, -1))
        yield (
            gs.moe(
                x,
                gate_up,
                down,
                ids.to(x.device),
                weights,
                gate=torch.minimum,
                out_dtype=_FP32,
                schedule=self._schedule(),
            ),
            torch.einsum("tkhi,tki,tk->th", _exact(down)[ids], hidden, _exact(weights)),
        )

    def _format(self, name: str) -> Pairs:
        """Checks one format. All values are of one size, so that every scale is a power of two."""
        size, width = {"int8": 127, "int4": 7.5, "nvfp4": 2688}.get(name, 448), 384 if name == "int4" else 288
        x, weight = (
            torch.where(tensor < 0, -size, size).to(tensor.dtype)
            for tensor in self._integers((150, width), (128, width))
        )
        quantized = gs.quantize(weight, name)
        yield quantized.dequantize(), _exact(gs.quantize(weight.cpu(), name))
        yield self._product(x.sign(), quantized.T)
        yield self._product(gs.quantize(x, name), quantized.T)
        result = gs.linear(x.sign(), weight.sign(), out_dtype=name, schedule=self._schedule())
        yield result.dequantize(torch.float64), _exact(gs.quantize(_exact(x.sign()) @ _exact(weight.sign()).T, name))

    def _graph(self) -> Pairs:
        a, b, later = self._integers((16, 4096), (4096, 256), (16, 4096))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = gs.matmul(a, b, out_dtype=_FP32, schedule=self._schedule())
        a.copy_(later)
        graph.replay()
        yield result, _exact(a) @ _exact(b)


def _exact(operand: Tensor) -> Tensor:
    """Returns a plain or quantised tensor's values in float64, on the CPU."""
    return operand.detach().double().cpu()


def verify(feature: Callable[[], Pairs]) -> None:
    for result, expected in feature():
        if not torch.equal(_exact(result), expected.detach()):
            raise RuntimeError("a wrong result")
