"""The calls between kernels, for values that no kernel computes."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith.backends import reference
from gemmsmith.formats import codec
from gemmsmith.formats.table import WHOLE
from gemmsmith.ops import routing
from gemmsmith.ops.fusion.values import Coding, Quantizing, Value
from gemmsmith.ops.gradients import ones_for_sums
from gemmsmith.ops.quantize import held_parts


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Value, ...]
    launch: str | None


def call_for(value: Value, device: torch.device, backend: str | None) -> Call:
    arguments = value.arguments
    match value.kind:
        case "spread":
            return Call(partial(_spread, rows=value.shape[0]), arguments, "a bias for each row")
        case "gather":
            return Call(_gathered, arguments[:2], "gather")
        case "combine":
            return Call(partial(routing.combine, backend=backend), arguments[::2], "combine")
        case "ones":
            return Call(partial(ones_for_sums, value.shape[1], value.dtype, device), (), "ones")
        case "quantized" if _codes_its_sums(value):
            coded = partial(
                routing.coded_combine, format=value.detail.format, dtype=value.detail.dtype, backend=backend
            )
            return Call(coded, arguments[0].arguments[::2], "coded_combine")
        case "quantized":
            return Call(partial(_quantized, how=value.detail, backend=backend), arguments, "quantize")
        case "dequantized":
            return Call(partial(_dequantized, coding=value.detail, dtype=value.dtype), arguments[:2], "dequantisation")
    return Call(itemgetter(("codes", "scales").index(value.kind)), arguments, None)


def finisher(reduced: Value, wide_sums: bool) -> Callable[[Tensor], Tensor]:
    """Of a reduction, from its argument or from a kernel's folds of that."""
    (operation, dimensions), dtype = reduced.detail, reduced.dtype
    count = math.prod(reduced.arguments[0].shape[index] for index in dimensions)
    wide = torch.float64 if wide_sums else torch.promote_types(dtype, torch.float32)

    def finish(values: Tensor) -> Tensor:
        result = (
            values.amax(dimensions, keepdim=True)
            if operation == "amax"
            else values.sum(dimensions, keepdim=True, dtype=wide)
        )
        return (result / count if operation == "mean" else result).to(dtype).contiguous()

    return finish


def _codes_its_sums(quantized: Value) -> bool:
    (sums,) = quantized.arguments
    return sums.kind == "combine" and sums.dtype == torch.float32 and WHOLE not in quantized.detail.format.block


def _spread(values: Tensor, offsets: Tensor, rows: int) -> Tensor:
    return reference.spread(values.expand(len(offsets), -1), reference.clamped(offsets, rows), rows)


def _gathered(values: Tensor, tokens: Tensor) -> Tensor:
    raw = values.view(torch.uint8) if values.element_size() == 1 else values
    return raw.index_select(0, tokens).view(values.dtype)


def _quantized(values: Tensor, how: Quantizing, backend: str | None) -> tuple[Tensor, Tensor]:
    return held_parts(values.mT if how.transposed else values, how.format.name, how.dtype, backend)


def _dequantized(codes: Tensor, scales: Tensor, coding: Coding, dtype: torch.dtype) -> Tensor:
    values = codec.dequantized(codes, scales, coding.format, coding.block, dtype)
    return (values.mT if coding.transposed else values).contiguous()
