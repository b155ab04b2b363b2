"""A linear layer under a recipe. Layers that read one tensor in turn, as Q, K and V do, quantise it once.

The codes come from a call of their own. A compiler merges equal calls, and in eager mode the last one is remembered.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.sharded import is_dtensor
from gemmsmith.frontend.signature import expects_gradients, is_direct
from gemmsmith.nn.functional import as_input, codes_both_ways, linear_of_codes, quantized_linear

_HALVES = (torch.bfloat16, torch.float16)


class _Last(threading.local):
    def __init__(self) -> None:
        self.entry: list[Any] = []  # A weak reference to the input, what its codes depend on, and those.


_last = _Last()


def linear_in_fp8(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, recipe: str) -> Tensor:
    is_dense = type(x) is Tensor and x.layout == torch.strided and not is_dtensor(weight)
    trains = is_dense and x.ndim > 1 and expects_gradients() and weight.requires_grad
    if trains and (dtype := _operand_dtype(x)) in _HALVES:
        return call(linear_of_codes, (x, weight, bias, activation, recipe, dtype, _codes_of(x, dtype)))  # type: ignore[no-any-return]
    return call(quantized_linear, (as_input(x), weight, bias, activation, "fp8_group", recipe))  # type: ignore[no-any-return]


def _operand_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_cast = device != "meta" and x.dtype in (*_HALVES, torch.float32) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def _quantize(x: Tensor, dtype: torch.dtype) -> Any:
    return call(codes_both_ways, (x.detach().flatten(0, -2).to(dtype),))


def _codes_of(x: Tensor, dtype: torch.dtype) -> Any:
    # A leaf may be a buffer that is filled again where PyTorch does not see it, as by a CUDA graph.
    if torch.compiler.is_compiling() or not is_direct() or x.is_leaf:
        return _quantize(x, dtype)
    stream = x.is_cuda and (internals.current_raw_stream(x.device.index), internals.is_capturing())
    entry, state = _last.entry, (internals.version_of(x), dtype, stream)
    if (held := tuple(entry)) and held[0]() is x and held[1] == state:
        return held[2]
    parts = _quantize(x, dtype)
    entry[:] = weakref.ref(x, lambda _: entry.clear()), state, parts
    return parts
