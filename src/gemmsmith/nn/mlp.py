"""`GatedMLP`."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.nn.functional import Activation, activated, autocast, check_activation, needs_gradient
from gemmsmith.nn.linear import Linear


class GatedMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` as two kernels, with the state dict of Llama's MLP.

    The keywords after `activation` are those of each `Linear`.

    >>> GatedMLP(8, 32)(torch.ones(5, 8)).shape
    torch.Size([5, 8])
    """

    __module__ = "gemmsmith.nn"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        format: str | None = None,
        activation_format: str | None = None,
        recipe: str | None = None,
    ) -> None:
        super().__init__()
        check_activation(activation)
        self.activation = activation
        inward = hidden_size, intermediate_size
        self.gate_proj, self.up_proj, self.down_proj = (
            Linear(k, n, bias, device, dtype, format=format, activation_format=activation_format, recipe=recipe)
            for k, n in (inward, inward, inward[::-1])
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        if _is_plain(gate) and _is_plain(up) and _is_plain(down):
            tensors = gate.weight, gate.bias, up.weight, up.bias, down.weight, down.bias
            format = gate.activation_format
            alike = format == up.activation_format == down.activation_format
            if alike and not format:
                return _mlp(x, *tensors, self.activation)
            if alike and format and all(own.format for own in layers) and not needs_gradient(x, *tensors):
                rows = autocast(x).reshape(x.shape[:-1].numel(), x.shape[-1])
                result = _quantized_mlp(gs.quantize(rows, format), *tensors, self.activation, rows.dtype)
                return result.view(*x.shape[:-1], result.shape[1])
        return down(activated(gate(x), self.activation) * up(x))  # type: ignore[no-any-return]


def _is_plain(layer: nn.Module) -> bool:
    """Whether its weights say all that calling it would do. An adapter or a hook does more."""
    if type(layer) is not Linear or layer.recipe or layer.activation is not None or "forward" in layer.__dict__:
        return False
    return not internals.has_hooks(layer)


@gs.fuse
def _mlp(
    x: Any, gate: Any, gate_bias: Any, up: Any, up_bias: Any, down: Any, down_bias: Any, activation: Any
) -> Tensor:
    hidden = activated(gs.linear(x, gate, gate_bias), activation) * gs.linear(x, up, up_bias)
    result: Tensor = gs.linear(hidden, down, down_bias)
    return result


@gs.fuse
def _quantized_mlp(
    x: Any, gate: Any, gate_bias: Any, up: Any, up_bias: Any, down: Any, down_bias: Any, activation: Any, dtype: Any
) -> Tensor:
    hidden = activated(gs.linear(x, gate, gate_bias, out_dtype=dtype), activation)
    hidden = hidden * gs.linear(x, up, up_bias, out_dtype=dtype)
    result: Tensor = gs.linear(gs.quantize(hidden, x.format), down, down_bias, out_dtype=dtype)
    return result
