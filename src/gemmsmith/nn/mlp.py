"""`GatedMLP`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmsmith import internals
from gemmsmith.api.epilogues import Activation, check_activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.products import autocast
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.nn.functional import gated_mlp, joined_mlp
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
        layers = self.gate_proj, self.up_proj, self.down_proj
        if _can_fuse(x, layers):
            return _fused(gated_mlp, x, layers, self.activation)
        return self.down_proj(_function(self.activation)(self.gate_proj(x)) * self.up_proj(x))  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps a shared `input_scale` shared. PyTorch moves each layer's buffers by themselves."""
        gate, up = _gate_and_up(self)
        was_shared = _share_a_scale(gate, up)
        super()._apply(fn, recurse)
        if was_shared:
            _give_scale(up, gate.input_scale)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """Runs before the layers load. It shares new scales that are equal, and parts shared ones that will differ."""
        gate, up = _gate_and_up(self)
        first, second = (_scale_under(f"{prefix}{name}.", state_dict) for name in ("gate_proj", "up_proj"))
        if _are_equal(first, second):
            if _lacks_a_scale(gate) and _lacks_a_scale(up):
                gate.input_scale = up.input_scale = first.to(gate.weight.device, torch.float32, copy=True)
        elif (first is not None or second is not None) and _share_a_scale(gate, up):
            _give_scale(up, gate.input_scale.clone())
        super()._load_from_state_dict(state_dict, prefix, *others)


def share_input_scales(model: nn.Module) -> None:
    """Gives the gate and the up of each MLP one tensor for equal fixed scales, so that they run as one kernel."""
    for gate, up in (_gate_and_up(module) for module in model.modules() if isinstance(module, GatedMLP)):
        if gate and up and _are_equal(gate.input_scale, up.input_scale):
            _give_scale(up, gate.input_scale)


def _gate_and_up(mlp: GatedMLP) -> list[Any]:
    """Returns the two layers from inside any wrappers, such as an adapter's, with None for one that is not ours."""
    return [
        next((layer for layer in child.modules() if isinstance(layer, Linear)), None)
        for child in (mlp.gate_proj, mlp.up_proj)
    ]


def _scale_under(prefix: str, state: dict[str, Any]) -> Any:
    return next((state[key] for key in state if key.startswith(prefix) and key.endswith(".input_scale")), None)


def _give_scale(layer: Linear, scale: Tensor) -> None:
    internals.buffer_table(layer)["input_scale"] = scale  # Assigning would check values that `to_empty` left unfilled.


def _lacks_a_scale(layer: Linear | None) -> bool:
    return layer is not None and layer.activation_format == "fp8" and layer.input_scale is None


def _share_a_scale(gate: Linear | None, up: Linear | None) -> bool:
    return gate is not None and up is not None and gate.input_scale is not None and gate.input_scale is up.input_scale


def _are_equal(first: Any, second: Any) -> bool:
    if not all(type(scale) is Tensor and scale.numel() == 1 and not scale.is_meta for scale in (first, second)):
        return False
    return bool(first.device == second.device and 0 < first.item() == second.item() < torch.inf)


class JoinedMLP(nn.Module):
    """What `convert` makes of a gated MLP whose gate and up projections are the halves of one layer, as Phi-3's are."""

    gate_up_proj: Linear
    down_proj: Linear
    activation: Activation

    def forward(self, hidden_states: Tensor) -> Tensor:
        layers = self.gate_up_proj, self.down_proj
        if _can_fuse(hidden_states, layers):
            return _fused(joined_mlp, hidden_states, layers, self.activation)
        g, u = self.gate_up_proj(hidden_states).chunk(2, -1)
        return self.down_proj(_function(self.activation)(g) * u)  # type: ignore[no-any-return]


def _function(activation: Activation) -> Any:
    return _FUNCTIONS[activation] if isinstance(activation, str) else activation


def _can_fuse(x: Tensor, layers: tuple[Linear, ...]) -> bool:
    for layer in layers:
        if not _is_bare(layer) or layer.activation_format != layers[0].activation_format:
            return False
    return not layers[0].activation_format or is_plain(x)


def _fused(program: Any, x: Tensor, layers: tuple[Linear, ...], activation: Activation) -> Tensor:
    operands, biases = (x, *[layer.weight for layer in layers]), tuple([layer.bias for layer in layers])
    tensors = autocast(operands, biases) if internals.is_any_autocast_enabled() else operands + biases
    format = layers[0].activation_format
    scales: list[Any] = [layer.input_scale for layer in layers] if format else []
    if len(scales) == 3:  # Comparing the values would make the host wait, so only one tensor counts as one scale.
        scales = [scales[0], None, scales[2]] if scales[0] is scales[1] else [*scales, True]
    return call(program, (*tensors, activation, format, *scales))  # type: ignore[no-any-return]


def _is_bare(layer: nn.Module) -> bool:
    """Whether its weights say all that calling it would do. An adapter or a hook does more."""
    if type(layer) is not Linear or layer.recipe or layer.activation is not None or "forward" in layer.__dict__:
        return False
    return not internals.has_hooks(layer)
