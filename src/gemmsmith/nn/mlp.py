"""`GatedMLP`, and `JoinedMLP` for models whose gate and up projections are one layer.

The gate and the up run as one kernel only if they read one quantised input, and so have one `input_scale`. Comparing
two scales at each call would make the host wait for the GPU, so only the same tensor counts as the same scale. PyTorch
moves and loads each layer's buffers by themselves, so `GatedMLP` steps in to keep that tensor shared, or to part it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmsmith import internals
from gemmsmith.api.epilogues import Activation, check_activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.modules import has_global_hooks
from gemmsmith.frontend.products import autocast
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.sharded import is_dtensor
from gemmsmith.nn.functional import SHARED, as_input, gated_mlp, joined_mlp
from gemmsmith.nn.linear import Linear, tensors_of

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
        children: Any = internals.child_table(self)  # It is quicker than `nn.Module.__getattr__`.
        gate, up, down = children.get("gate_proj"), children.get("up_proj"), children.get("down_proj")
        if not _can_fuse(x, (gate, up, down)):
            return self.down_proj(_function(self.activation)(self.gate_proj(x)) * self.up_proj(x))  # type: ignore[no-any-return]
        gate_weight, gate_bias, gate_scale = tensors_of(gate)
        up_weight, up_bias, up_scale = tensors_of(up)
        down_weight, down_bias, down_scale = tensors_of(down)
        tensors: Any = x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias
        if internals.is_any_autocast_enabled():
            tensors = (as_input(x), *tensors[1:]) if gate.recipe else autocast(tensors[:4], tensors[4:])
        format = "fp8_group" if gate.recipe else gate.activation_format
        scales = (gate_scale, SHARED if up_scale is gate_scale else up_scale, down_scale) if format else ()
        return call(gated_mlp, (*tensors, self.activation, format, gate.recipe, *scales))  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps a shared `input_scale` shared."""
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
        children: Any = internals.child_table(self)
        gate_up, down = children.get("gate_up_proj"), children.get("down_proj")
        if not _can_fuse(hidden_states, (gate_up, down)):
            g, u = self.gate_up_proj(hidden_states).chunk(2, -1)
            return self.down_proj(_function(self.activation)(g) * u)  # type: ignore[no-any-return]
        gate_up_weight, gate_up_bias, gate_up_scale = tensors_of(gate_up)
        down_weight, down_bias, down_scale = tensors_of(down)
        tensors: Any = hidden_states, gate_up_weight, down_weight, gate_up_bias, down_bias
        if internals.is_any_autocast_enabled():
            tensors = (as_input(tensors[0]), *tensors[1:]) if gate_up.recipe else autocast(tensors[:3], tensors[3:])
        format = "fp8_group" if gate_up.recipe else gate_up.activation_format
        scales = (gate_up_scale, down_scale) if format else ()
        return call(joined_mlp, (*tensors, self.activation, format, gate_up.recipe, *scales))  # type: ignore[no-any-return]


def _function(activation: Activation) -> Any:
    return _FUNCTIONS[activation] if isinstance(activation, str) else activation


def _can_fuse(x: Tensor, layers: tuple[Any, ...]) -> bool:
    """Returns whether the layers have one input format and recipe, and their tensors say all that they would do.

    An adapter or a hook does more, and DTensors may have to move between the products.
    """
    if has_global_hooks():
        return False
    format, recipe = getattr(layers[0], "activation_format", None), getattr(layers[0], "recipe", None)
    for layer in layers:
        if type(layer) is not Linear or "forward" in layer.__dict__ or internals.has_hooks(layer):
            return False
        if layer.recipe != recipe or layer.activation is not None or layer.activation_format != format:
            return False
    return type(x) is Tensor or (not is_dtensor(x) and (not (format or recipe) or is_plain(x)))
