"""`Shard`, one rank's rows of a quantised weight, which FSDP2 gathers as codes and scales."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.formats import packing
from gemmsmith.formats.table import WHOLE
from gemmsmith.frontend.quantized.readonly import ReadOnly, like_in_inference
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES, QuantizedTensor

aten = torch.ops.aten


def divided_parts(tensor: QuantizedTensor) -> list[bool]:
    """Says of each part whether cutting the first dimension cuts it. Every rank holds the whole of any other."""
    return [tensor.ndim > 2 or part.block[0] != WHOLE for part in tensor._form.row.parts]


class Shard(ReadOnly):
    """The local tensor of a sharded weight. Unlike a `QuantizedTensor` it keeps its codes when FSDP flattens it."""

    held: QuantizedTensor

    @staticmethod
    def __new__(cls, held: QuantizedTensor, shape: Any = None) -> "Shard":
        shard: Shard = internals.make_wrapper(cls, shape or held.shape, dtype=held.dtype, device=held.device)
        shard.held = held
        return shard

    def _read(self) -> Tensor:
        return self.held._read().view(self.shape)

    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        shard, kwargs = args[0], kwargs or {}
        if not isinstance(shard, Shard):
            return super().__torch_dispatch__(func, types, args, kwargs)
        held, dtype = shard.held, kwargs.get("dtype") or shard.dtype
        if func in (aten.detach.default, aten.alias.default, aten.view.default):
            with like_in_inference(shard):
                return Shard(held, func(torch.empty(shard.shape, device="meta"), *args[1:]).shape)
        if func in (internals.TO_COPY, aten.clone.default, aten.empty_like.default) and dtype in NOMINAL_DTYPES:
            device = kwargs.get("device") or held.device
            moved = held._unfilled(device) if func is aten.empty_like.default else held.to(device, copy=True)
            return Shard(moved._with_dtype(dtype), shard.shape)
        if func is aten.copy_.default:
            other = args[1]
            if other.dtype == held._codes.dtype:  # Loading a full state dict copies its codes here, before its scales.
                held._codes.copy_(packing.pack(other, held._form.row))
            else:
                held.copy_(other.held if isinstance(other, Shard) else other)
            return shard
        return super().__torch_dispatch__(func, types, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], context: None, shape: Any, strides: Any) -> "Shard":
        return Shard(parts["held"], shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard({self.held})"

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], None]:
        parts = [
            part for part, is_divided in zip(self.held._parts, divided_parts(self.held), strict=True) if is_divided
        ]
        return [packing.bytes_of(part).view(-1) for part in parts], None

    def fsdp_post_all_gather(self, gathered: Any, metadata: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        """Returns the whole weight and the memory that FSDP is to free with it, or fills `out` again."""
        held, outputs = self.held, iter(gathered)
        parts = [
            next(outputs).view(part.dtype).view(-1, *part.shape[1:]) if is_divided else part
            for part, is_divided in zip(held._parts, divided_parts(held), strict=True)
        ]
        if out is None:
            whole = held._with(*parts)._with_dtype(dtype)
            return whole, [part.new_empty(0).set_(part.untyped_storage()) for part in whole._parts[1:]]
        for own, part in zip(out._parts[1:], parts[1:], strict=True):  # The codes are the gathered memory itself.
            own.data.copy_(part)  # A backward pass has saved these, and must not see a new version.
        return None
