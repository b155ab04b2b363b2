"""`Experts`, the module that holds the weights of `gs.moe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith.api.moe import check_gate, run_experts
from gemmsmith.nn.quantizing import check_format, check_recipe, draw_weight, quantize_weight
from gemmsmith.nn.weights import QuantizableModule


class Experts(QuantizableModule):
    """The weights of `gs.moe`: `gate_up_proj` is `[E, 2I, H]` and `down_proj` `[E, H, I]`, each with any `_bias`.

    `gate`, `interleaved` and `activation_format` are as there, and `format` and `recipe` as in `Linear`. The router is
    the caller's.

    >>> weights, ids = torch.rand(2, 5, 4).softmax(-1).topk(2)
    >>> Experts(4, 8, 16)(torch.ones(2, 5, 8), ids, weights).shape
    torch.Size([2, 5, 8])
    """

    __module__ = "gemmsmith.nn"

    weight_names = ("gate_up_proj", "down_proj")
    gate_up_proj: Any
    down_proj: Any
    gate_up_proj_bias: Any
    down_proj_bias: Any

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        gate: Callable[[Tensor, Tensor], Tensor] | None = None,
        interleaved: bool = False,
        format: str | None = None,
        activation_format: str | None = None,
        recipe: str | None = None,
    ) -> None:
        super().__init__()
        check_gate(gate)
        for width in (hidden_size, intermediate_size):
            check_format("format", format, width)
            check_format("activation_format", activation_format, width)
        check_recipe(recipe, format, activation_format)
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.gate, self.interleaved, self.activation_format, self.recipe = gate, interleaved, activation_format, recipe
        shapes = (num_experts, 2 * intermediate_size, hidden_size), (num_experts, hidden_size, intermediate_size)
        for name, shape in zip(self.weight_names, shapes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
            biases = nn.Parameter(torch.empty(shape[:2], device=device, dtype=dtype)) if bias else None
            self.register_parameter(f"{name}_bias", biases)
        self.reset_parameters()
        for name in self.weight_names if format else ():
            setattr(self, name, quantize_weight(getattr(self, name), str(format)))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises each expert as an `nn.Linear` would be."""
        for name in self.weight_names:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
            bound = max(1, weight.shape[-1]) ** -0.5
            if (held := self._quantized_weights().get(name)) is not None:
                draw_weight(held)
            else:
                weight.uniform_(-bound, bound)
            if bias is not None:
                bias.uniform_(-bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """`x` is `[..., H]`, and the ids and weights are `[..., top_k]`."""
        for name, choices in (("expert_ids", expert_ids), ("expert_weights", expert_weights)) if x.ndim > 2 else ():
            # Flattening would pair each token with another's choices.
            if choices.ndim == x.ndim and choices.shape[:-1] != x.shape[:-1]:
                raise ValueError(
                    f"{name} has shape {tuple(choices.shape)} and x {tuple(x.shape)}; all but the last sizes must agree"
                )
        rows, ids, weights = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (x, expert_ids, expert_weights))
        tensors = rows, self.gate_up_proj, self.down_proj, ids, weights, self.gate_up_proj_bias, self.down_proj_bias
        result: Tensor = run_experts(tensors, self.gate, self.interleaved, self.activation_format, self.recipe)
        return result.view(x.shape)

    def extra_repr(self) -> str:
        sizes = ", ".join(
            f"{name}={getattr(self, name)}" for name in ("num_experts", "hidden_size", "intermediate_size")
        )
        return f"{sizes}, bias={self.down_proj_bias is not None}{self._formats_repr()}"
