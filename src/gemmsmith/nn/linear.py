"""`Linear`, and the two ways in which other modules use its tensors without calling it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.api.epilogues import Activation, check_activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.nn.adapters import watch_wrappers
from gemmsmith.nn.functional import as_input, quantized_linear
from gemmsmith.nn.quantizing import check_format, check_recipe, draw_weight, quantize_weight
from gemmsmith.nn.recipe import linear_in_fp8
from gemmsmith.nn.weights import QuantizableModule


class Linear(QuantizableModule, nn.Linear):
    """An `nn.Linear`, with its state dict, that runs on gemmsmith.

    `activation` is as in `gs.linear`. With `format`, the weight is a frozen `QuantizedTensor`, saved as `weight` and
    `weight_scale`. `activation_format` quantises the input; if it is "fp8", assigning an fp32 tensor of one element to
    `input_scale` fixes its scale. `recipe="fp8_block"` trains a plain weight with all three products in FP8.

    >>> Linear(64, 8, activation="gelu", format="mxfp4")(torch.ones(5, 64)).shape
    torch.Size([5, 8])
    """

    __module__ = "gemmsmith.nn"  # Which pickled models name.

    weight_names = ("weight",)
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        format: str | None = None,
        activation_format: str | None = None,
        recipe: str | None = None,
    ) -> None:
        check_activation(activation)
        check_format("format", format, in_features)
        check_format("activation_format", activation_format, in_features)
        check_recipe(recipe, format, activation_format)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.activation_format, self.recipe = activation, activation_format, recipe
        self._follow_weights()
        if format:
            self.weight = nn.Parameter(quantize_weight(self.weight, format), requires_grad=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "input_scale":
            internals.buffer_table(self)[name] = _checked_scale(value)
        else:
            super().__setattr__(name, value)

    def _follow_weights(self) -> None:
        super()._follow_weights()
        internals.buffer_table(self).setdefault("input_scale", None)  # A converted or unpickled layer may lack it.
        if vars(self).get("activation") is not None:
            watch_wrappers()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves `input_scale` without rounding it."""
        scale = self.input_scale
        super()._apply(fn, recurse)
        if scale is not None and self.input_scale is not None and self.input_scale.dtype != scale.dtype:
            self.input_scale = scale.to(self.input_scale.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Copies `input_scale`, which another layer may share, since `safetensors` refuses shared memory."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.input_scale is not None and not keep_vars:
            destination[f"{prefix}input_scale"] = self.input_scale.clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """Also takes an `input_scale` that the layer did not have, if its input is in "fp8"."""
        key, errors = f"{prefix}input_scale", others[-1]
        if key in state_dict and (self.input_scale is not None or self.activation_format == "fp8"):
            try:
                _checked_scale(scale := state_dict[key].float())
            except ValueError as error:
                errors.append(f"{prefix}{error}")
                return
            if self.input_scale is None:
                self.input_scale = torch.ones(scale.shape, dtype=torch.float32, device=self.weight.device)
            state_dict = state_dict | {key: scale.reshape(self.input_scale.shape)}
        super()._load_from_state_dict(state_dict, prefix, *others)

    def reset_parameters(self) -> None:
        if not self.format:
            return super().reset_parameters()
        draw_weight(self._quantized_weights()["weight"])
        if self.bias is not None:
            bound = max(1, self.in_features) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, scale = tensors_of(self)
        format, recipe = self.activation_format, self.recipe
        if recipe and is_plain(input):
            return linear_in_fp8(input, weight, bias, self.activation, recipe)
        if format and is_plain(input):
            arguments = as_input(input), weight, bias, self.activation, format, None, scale
            return call(quantized_linear, arguments)  # type: ignore[no-any-return]
        result: Tensor = gs.linear(input, weight, bias, activation=self.activation)
        return result

    def extra_repr(self) -> str:
        return super().extra_repr() + self._formats_repr()


def tensors_of(layer: Linear) -> tuple[Any, Any, Any]:
    """Returns a layer's `weight`, `bias` and `input_scale`. Every call pays for this.

    It reads the module's tables, since each attribute would go through `nn.Module.__getattr__`, which is slow. That is
    wrong if a subclass or the instance has an attribute of the name, as under a parametrisation, pruning or FSDP.
    """
    if type(layer) is Linear and "weight" not in layer.__dict__ and "bias" not in layer.__dict__:
        parameters = internals.parameter_table(layer)
        if "weight" in parameters and "bias" in parameters:
            return parameters["weight"], parameters["bias"], internals.buffer_table(layer).get("input_scale")
    return layer.weight, layer.bias, layer.input_scale


def is_only_its_tensors(layer: Any) -> bool:
    """Returns whether calling a layer would do nothing but `F.linear` with its `weight` and `bias`."""
    if type(layer).forward not in (Linear.forward, nn.Linear.forward) or "forward" in layer.__dict__:
        return False
    settings = [getattr(layer, name, None) for name in ("activation", "activation_format", "recipe")]
    return not internals.has_hooks(layer) and all(setting is None for setting in settings)


def _checked_scale(scale: Any) -> Tensor | None:
    if scale is None:
        return None
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32:
        raise TypeError(f"input_scale must be an fp32 tensor, not {getattr(scale, 'dtype', type(scale).__name__)}")
    if scale.numel() != 1:
        raise ValueError(f"input_scale has shape {tuple(scale.shape)}, and must have one element")
    if type(scale) in (Tensor, nn.Parameter) and not scale.is_meta and not 0 < scale.item() < torch.inf:
        raise ValueError(f"input_scale is {scale.item()}, and must be positive and finite")
    is_bare = type(scale) is Tensor and not scale.requires_grad
    return scale if is_bare else scale.detach()  # Layers that are given one tensor share it.
