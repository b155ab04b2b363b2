"""The program of products with GELU or its derivative.

`matmul` stores one result and `fuse` stores into no argument. This stores both the result and the pre-activation.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gemmsmith.api.dense import OUT
from gemmsmith.api.epilogues import activated, pointwise, quantized
from gemmsmith.frontend.products import Terms, affine
from gemmsmith.frontend.recording import Recording
from gemmsmith.frontend.tracer.arithmetic import convert
from gemmsmith.ir.program import ORDINARY, Node, ProductOptions

_SLOPE, _CUBIC = math.sqrt(8 / math.pi), 0.044715  # GELU's tanh form is x * sigmoid(slope * (x + cubic * x^3)).
_FLAT = 12.0  # Further out the derivative is 0 or 1, and a huge square would make it NaN.


def gelu_products(
    recording: Recording, B: Any, A: Any, bias: Any, c: Any, out: Any, gelu_input: Any, activation_input: Any,
    alpha: Any, beta: Any, out_dtype: Any, preactivation_dtype: Any, listed: Any,
) -> list[Node]:  # fmt: skip
    """Returns each group's result, and then each one's pre-activation. Tensors come in lists, under these names.

    `gelu_input` is written. `activation_input` is read for the derivative, and by that name may overlap `out`.
    """
    recording.list_count += 1
    options = ProductOptions((recording.list_count,)) if listed else ORDINARY
    results, preactivations = [], []

    def stored(value: Node, dtype: torch.dtype, targets: Any, group: int) -> Node:
        value = convert(recording, value, dtype)
        return value if targets is None else recording.store(value, targets[group])

    for group, (left, right) in enumerate(zip(B, A, strict=True)):
        z = affine(recording, Terms(left, right, alpha=alpha), torch.float32, options=options)
        if c is not None:
            term = convert(recording, out[group] if c[group] == OUT else c[group], torch.float32)
            z = recording.apply("add", z, term if beta is None else recording.apply("mul", term, beta))
        if bias is not None:
            z = recording.apply("add", z, convert(recording, bias[group], torch.float32))
        if activation_input is None:
            preactivations.append(stored(z, preactivation_dtype, gelu_input, group))
            z = activated(recording, z, "gelu_tanh")
        else:
            z = pointwise(recording, "gelu", _times_derivative, z, activation_input[group])
        if isinstance(out_dtype, str):
            results.append(quantized(recording, "the result", z, out_dtype))
        else:
            results.append(stored(z, out_dtype, out, group))
    return results + preactivations


def _times_derivative(gradient: Tensor, preactivation: Tensor) -> Tensor:
    x = preactivation.float().clamp(-_FLAT, _FLAT)
    square = x * x
    gate = torch.sigmoid(x * (_SLOPE + _SLOPE * _CUBIC * square))
    return gradient * (gate + gate * (1 - gate) * x * (_SLOPE + 3 * _SLOPE * _CUBIC * square))
