"""`Linear`."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.api.epilogues import Activation, check_activation
from gemmsmith.frontend.calls import call
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.nn.functional import as_input, quantized_linear
from gemmsmith.nn.weights import QuantizableModule, check_format, initial_values


class Linear(QuantizableModule, nn.Linear):
    """An `nn.Linear`, with its state dict, that runs on gemmsmith.

    `activation` is as in `gs.linear`. With `format`, the weight is a frozen `QuantizedTensor`, saved as `weight` and
    `weight_scale`. `activation_format` quantises the input. `recipe="fp8_block"` trains a plain weight with all three
    products in FP8.

    >>> Linear(64, 8, activation="gelu", format="mxfp4")(torch.ones(5, 64)).shape
    torch.Size([5, 8])
    """

    __module__ = "gemmsmith.nn"  # Which pickled models name.

    weight_names = ("weight",)
    recipe: str | None = None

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
        if recipe not in (None, "fp8_block"):
            raise ValueError(f"recipe={recipe!r} is unknown; use 'fp8_block'")
        if recipe and (format or activation_format):
            raise ValueError(f"recipe={recipe!r} chooses its own formats; leave out format and activation_format")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.activation_format, self.recipe = activation, activation_format, recipe
        if format:
            self.weight = nn.Parameter(gs.quantize(self.weight, format), requires_grad=False)

    def reset_parameters(self) -> None:
        if not self.format:
            return super().reset_parameters()
        weight = self._quantized_weights()["weight"]
        weight.copy_(gs.quantize(initial_values(weight.shape, weight.device), self.format))
        if self.bias is not None:
            bound = max(1, self.in_features) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        if (self.recipe or self.activation_format) and is_plain(input):
            options = self.activation, self.activation_format or "fp8_group", self.recipe
            return call(quantized_linear, (as_input(input), self.weight, self.bias, *options))  # type: ignore[no-any-return]
        result: Tensor = gs.linear(input, self.weight, self.bias, activation=self.activation)
        return result

    def extra_repr(self) -> str:
        return super().extra_repr() + self._formats_repr()
