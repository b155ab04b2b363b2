"""Which of PyTorch's operations keep a `QuantizedTensor` quantised, and which writes it takes.

Rules for ATen operators serve every caller, traced graphs and C++ included. Rules for Python functions cover what
reaches no operator, and make the commonest views without the dispatcher, which is ten times slower. A graph
that is being traced must see the operator.
"""

from typing import Any

import torch
from torch import Tensor

from gemmsmith import internals
from gemmsmith.frontend.quantized import views, writes
from gemmsmith.frontend.quantized.readonly import OPERATORS, SET_DATA, Rule, like_in_inference
from gemmsmith.frontend.quantized.tensor import QuantizedTensor

aten = torch.ops.aten
implements = QuantizedTensor.implements


def _on_quantized(rule: Rule, is_view: bool) -> Rule:
    def apply(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tensor, QuantizedTensor):
            return NotImplemented
        if is_view and tensor.is_inference() != torch.is_inference_mode_enabled():
            with like_in_inference(tensor):
                return rule(tensor, *args, **kwargs)
        return rule(tensor, *args, **kwargs)

    return apply


def _record_stream(tensor: QuantizedTensor, stream: Any) -> None:
    for part in tensor._parts:
        part.record_stream(stream)


for _operator, _rule in {
    aten.alias.default: views.alias,
    aten.as_strided.default: views.as_strided,
    aten.detach.default: views.alias,
    aten.detach_.default: lambda tensor: tensor,
    aten.t.default: lambda tensor: views.transposed(tensor) if tensor.ndim == 2 else NotImplemented,
    aten.transpose.int: views.transpose,
    aten.permute.default: views.permute,
    aten.select.int: views.select,
    aten.slice.Tensor: views.sliced,
    aten.unbind.int: views.unbind,
    aten.split.Tensor: views.split,
    aten.split_with_sizes.default: views.split_with_sizes,
    aten.index.Tensor: views.index,
    aten.clone.default: views.to_copy,
    internals.TO_COPY: views.to_copy,
    aten.copy_.default: writes.copy,
    aten.record_stream.default: _record_stream,
}.items():
    OPERATORS[_operator] = _on_quantized(_rule, _operator.is_view)  # type: ignore[arg-type]

implements(SET_DATA)(writes.replace)


@implements(Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(tensor: QuantizedTensor) -> Any:
    """The `.data` of a module's weight remembers the weight, for `+=`."""
    if not tensor._holders:
        return NotImplemented
    with like_in_inference(tensor):
        data = views.alias(tensor)
    data._data_of = tensor
    return data


@implements(Tensor.mT.__get__)  # type: ignore[attr-defined]
def _matrix_transpose(tensor: QuantizedTensor) -> Any:
    return NotImplemented if tensor._is_traced() else views.transposed(tensor)


@implements(Tensor.T.__get__)  # type: ignore[attr-defined]
def _transpose(tensor: QuantizedTensor) -> Any:
    if tensor._codes.ndim != 2:
        raise ValueError(f".T is for a matrix, and this has shape {tuple(tensor.shape)}; use .mT")
    return _matrix_transpose(tensor)


@implements(Tensor.__getitem__)
def _getitem(tensor: Any, index: Any) -> Any:
    return NotImplemented if tensor._is_traced() or type(index) is not int else views.select(tensor, 0, index)


@implements(Tensor.narrow, torch.narrow)
def _narrow(input: QuantizedTensor, dim: int, start: int, length: int) -> Any:
    """Unlike a slice, it refuses to cut a block, so that a shard is certain to be quantised."""
    _, side = input._axis(dim)
    size = input.shape[dim]
    start += size if start < 0 else 0
    if not 0 <= start <= start + length <= size:
        raise ValueError(f"start={start} and length={length} must lie within the size {size} of dim={dim}")
    if views.cuts_a_block(input, dim, start, length):
        raise ValueError(f"start={start} and length={length} cut a block of {input.format!r}, which is {side} long")
    return NotImplemented if input._is_traced() else views.narrow(input, dim, start, length)


@implements(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(tensor: QuantizedTensor, requires_grad: bool = True) -> QuantizedTensor:
    """Ignores a request for gradients: codes cannot be trained, and unfreezing a whole model must still work."""
    return tensor


@implements(torch.empty_like)
def _empty_like(input: QuantizedTensor, **options: Any) -> Any:
    """`Module.to_empty` passes a device alone, and needs a quantised weight back. Other callers want to write."""
    return input._unfilled(options["device"]) if list(options) == ["device"] else NotImplemented


@implements(Tensor.share_memory_)
def _share_memory(tensor: QuantizedTensor) -> QuantizedTensor:
    for part in tensor._parts:
        part.share_memory_()
    return tensor
