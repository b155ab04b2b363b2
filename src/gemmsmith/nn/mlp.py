"""`GatedMLP`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmsmith import internals
from gemmsmith.api.epilogues import Activation, check_activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import autocast
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.nn.functional import gated_mlp
from gemmsmith.nn.linear import Linear

_FUNCTIONS: dict[str, Any] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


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
        if activation is None:
            raise TypeError("activation=None must be the name of an activation, or a pointwise function")
        check_activation(activation)
        self.activation = activation
        inward = hidden_size, intermediate_size
        self.gate_proj, self.up_proj, self.down_proj = (
            Linear(k, n, bias, device, dtype, format=format, activation_format=activation_format, recipe=recipe)
            for k, n in (inward, inward, inward[::-1])
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if not (_is_bare(gate) and _is_bare(up) and _is_bare(down)):
            return self._layer_by_layer(x)
        format = gate.activation_format
        if not format == up.activation_format == down.activation_format or (format and not is_plain(x)):
            return self._layer_by_layer(x)
        tensors: Any = x, gate.weight, up.weight, down.weight, gate.bias, up.bias, down.bias
        if internals.is_any_autocast_enabled():
            tensors = autocast(tensors[:4], tensors[4:])
        scales = (gate.input_scale, up.input_scale, down.input_scale) if format else ()
        return call(gated_mlp, (*tensors, self.activation, format, *scales))  # type: ignore[no-any-return]

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        activation = _FUNCTIONS[self.activation] if isinstance(self.activation, str) else self.activation
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))  # type: ignore[no-any-return]


def _is_bare(layer: nn.Module) -> bool:
    """Whether its weights say all that calling it would do. An adapter or a hook does more."""
    if type(layer) is not Linear or layer.recipe or layer.activation is not None or "forward" in layer.__dict__:
        return False
    return not internals.has_hooks(layer)
