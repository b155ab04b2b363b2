"""What follows a product in every public function: its activation, and its rounding to a dtype or a format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmsmith.formats.table import INTEGER_GROUPS, ROWS, SCALE_DTYPES, format_named, int4_key
from gemmsmith.frontend.products import FLOATS
from gemmsmith.frontend.recording import Recording, Traced
from gemmsmith.frontend.tracer.arithmetic import convert
from gemmsmith.frontend.tracer.trace import trace
from gemmsmith.ir.pointwise import ACTIVATIONS
from gemmsmith.ir.program import Node
from gemmsmith.ir.sizes import element_count, equal

Activation = str | Callable[[Tensor], Tensor]


def check_activation(activation: Any) -> None:
    if not (activation is None or callable(activation) or (isinstance(activation, str) and activation in ACTIVATIONS)):
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(
            f"activation={activation!r} is unknown; use one of {', '.join(map(repr, ACTIVATIONS))}, or a function"
        )


def activated(recording: Recording, value: Node, activation: Any) -> Node:
    check_activation(activation)
    if activation is None:
        return value
    if value.dtype not in FLOATS:
        raise TypeError(f"activation={activation!r} needs floating-point operands, not {value.dtype}")
    if isinstance(activation, str):
        return recording.apply(activation, value)
    return pointwise(recording, "activation", activation, value)


def pointwise(recording: Recording, name: str, function: Callable[..., Any], *values: Node) -> Node:
    """Traces a user's function, whose result must be shaped as the first value, and takes that value's dtype."""
    result = trace(recording, function, [*map(recording.traced, values)], {})
    message = f"{name} must be pointwise: it must return one tensor of its argument's shape"
    if not isinstance(result, Traced):
        raise ValueError(message)
    recording.require_shape(result.node.shape, values[0].shape, message)
    return convert(recording, result.node, values[0].dtype)


def dtype_and_format(out_dtype: Any) -> tuple[torch.dtype | None, str | None]:
    """Checks `out_dtype`. A result that is to be quantised is first fp32."""
    if isinstance(out_dtype, str):
        return torch.float32, format_named(out_dtype, "out_dtype").name
    if not (out_dtype is None or isinstance(out_dtype, torch.dtype)):
        raise TypeError(f"out_dtype must be a torch.dtype or the name of a format, not {out_dtype!r}")
    return out_dtype, None


def quantized(recording: Recording, name: str, value: Node, format: str, codes: torch.dtype | None = None) -> Node:
    """Quantises a value. `name` says in an error what it is."""
    return recording.quantized(value, _checked_key(recording, name, value, format), codes)


def rounded(recording: Recording, name: str, value: Node, format: str | None, scale: Node | None = None) -> Node:
    """Quantises the input of a product, if there is a format. Its gradient passes unchanged.

    With `scale`, a tensor of one element, the format is "fp8" and values past that scale's range saturate.
    """
    if format is None or value.is_quantized:
        return value
    key = _checked_key(recording, f"with activation_format={format!r}, {name}", value, format)
    if scale is None:
        return recording.rounded(value, key, value.dtype)
    if format != "fp8" or scale.dtype != torch.float32:
        raise ValueError(f"a fixed scale must be fp32 and needs activation_format='fp8', not {format!r}")
    recording.require(
        equal(element_count(scale.shape), 1), "a fixed scale has shape {}, and not one element", scale.shape
    )
    return recording.rounded(value, key, value.dtype, scale)


def int4_for(dtype: torch.dtype, group: int = INTEGER_GROUPS[0], has_zeros: bool = False) -> str:
    """Returns the key of the int4 to which values of this dtype are quantised."""
    return int4_key(group, dtype if dtype in SCALE_DTYPES else torch.float32, has_zeros)


def _checked_key(recording: Recording, name: str, value: Node, format: str) -> str:
    """Takes the name of a format or the key of a row, and returns a key."""
    row = ROWS[int4_for(value.dtype) if format == "int4" else format]
    recording.require(value.ndim >= 2, f"{name} has shape {{}}, and must have two dimensions or more", value.shape)
    if (side := row.width_multiple) > 1:
        message = f"{name} has shape {{}}, and {row.name!r} needs the last to be a multiple of {side}"
        recording.require(equal(value.shape[-1] % side, 0), message, value.shape)
    return row.key
