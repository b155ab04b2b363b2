"""The pickled form of a `QuantizedTensor`.

It holds the parts as a checkpoint stores them, so that a file outlives any change of the kernels' layout. It names the
class and nothing else of ours, so `torch.load` opens it with `weights_only=True`.
"""

import copyreg
from typing import Any

import torch
from torch import nn

from gemmsmith import internals
from gemmsmith.frontend.quantized.tensor import Form, QuantizedTensor

STATE_VERSION = 1

_OPTIONAL_PARTS = ("zeros", "global_scale")


@QuantizedTensor.implements(QuantizedTensor.__reduce_ex__)
def _reduce(tensor: QuantizedTensor, protocol: int) -> Any:
    state = tensor.__getstate__()
    if protocol > torch.serialization.DEFAULT_PROTOCOL:  # Plain `pickle` cannot load PyTorch's 8-bit floats.
        dtypes = {name: state[name].dtype for name in ("codes", "scales") if state[name].itemsize == 1}
        state |= {name: state[name].view(torch.uint8) for name in dtypes} | {"part_dtypes": dtypes}
    return copyreg.__newobj__, (QuantizedTensor,), state  # type: ignore[attr-defined]


@QuantizedTensor.implements(QuantizedTensor.__getstate__)
def _state_of(tensor: QuantizedTensor) -> dict[str, Any]:
    _, transposed, dtype = tensor._form
    plain = tensor._view(tensor._parts, tensor._form._replace(transposed=False))
    state = {"codes": plain.codes, "scales": plain.scales, "format": tensor.format, "transposed": transposed}
    state |= {name: part for name in _OPTIONAL_PARTS if (part := getattr(plain, name)) is not None}
    return state | {"version": STATE_VERSION, "dtype": dtype, "is_parameter": isinstance(tensor, nn.Parameter)}


@QuantizedTensor.implements(QuantizedTensor.__setstate__)
def _restore(tensor: QuantizedTensor, state: dict[str, Any]) -> None:
    if state.get("version") != STATE_VERSION:
        raise ValueError(f"this QuantizedTensor was saved in version {state.get('version')}; upgrade gemmsmith")
    state = state | {name: state[name].view(dtype) for name, dtype in state.get("part_dtypes", {}).items()}
    optional = {name: state.get(name) for name in _OPTIONAL_PARTS}
    plain = QuantizedTensor.from_parts(state["codes"], state["scales"], state["format"], **optional)
    form = Form(plain._form.format, state["transposed"], state.get("dtype", torch.bfloat16))
    tensor._become(plain._view(plain._parts, form))
    if state.get("is_parameter"):
        internals.mark_as_parameter(tensor)


torch.serialization.add_safe_globals([QuantizedTensor])
