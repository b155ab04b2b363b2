"""The classes that `convert` gives to those of Transformers' layers that `gs.nn` has no module for."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith.compat.transformers.experts import experts_forward
from gemmsmith.compat.transformers.gates import interleaving_of
from gemmsmith.frontend.calls import call
from gemmsmith.nn import Experts
from gemmsmith.nn.functional import as_input, quantized_linear
from gemmsmith.nn.recipe import linear_in_fp8
from gemmsmith.nn.weights import QuantizableModule, RecipeModule


class Conv1D(QuantizableModule):
    """GPT-2's linear layer. Its weight stays `[K, N]`, as adapters and checkpoints expect; codes are saved `[N, K]`."""

    weight_names, holds_turned = ("weight",), True
    weight: Any
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        if self.recipe:
            return linear_in_fp8(x, self.weight.mT, self.bias, None, self.recipe)
        if self.activation_format:
            options = None, self.activation_format, None
            return call(quantized_linear, (as_input(x), self.weight.mT, self.bias, *options))  # type: ignore[no-any-return]
        result: Tensor = gs.linear(x, self.weight.mT, self.bias)
        return result


class PlainExperts(RecipeModule):
    """Experts that keep their weights, their layout and their gate."""

    down_proj: Any

    def _recipe_obstacle(self) -> str | None:
        can_train = interleaving_of(self) is not None and self.down_proj.itemsize > 1
        return None if can_train else "a recipe needs experts that are a pointwise gate between two plain weights"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


class UngatedExperts(QuantizableModule, PlainExperts):
    """Experts that compute `down(activation(up(x)))`, as Nemotron-H's do."""

    weight_names = ("up_proj", "down_proj")


class _SortedRows(nn.Module):
    """Llama 4 calls its experts with no ids, and with an equal run of rows for each expert."""

    num_experts: int

    def forward(self, hidden_states: Tensor, ids: Tensor | None = None) -> Tensor:
        rows = hidden_states.flatten(0, -2)
        if ids is None:
            ids = torch.arange(len(rows), device=rows.device)[:, None] // (len(rows) // self.num_experts)
        result: Tensor = super().forward(rows, ids, rows.new_ones(ids.shape))
        return result


class PlainLlama4Experts(_SortedRows, PlainExperts):  # type: ignore[misc]
    has_gate, has_bias, holds_turned = True, False, True
    act_fn: Any

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        result: Tensor = self.act_fn(gate) * up
        return result


class Llama4Experts(_SortedRows, Experts):  # type: ignore[misc]
    """Its weights are `[E, N, K]`, as those of any `gs.nn.Experts`."""


class Llama4Moe(nn.Module):
    """Sends each token to its chosen experts alone. The model's own code sends zeros to all the others."""

    router: Any
    experts: Any
    shared_expert: Any
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        all_scores, logits = self.router(tokens)
        scores, ids = all_scores.topk(self.top_k)
        rows = self.experts(tokens[:, None] * scores[..., None], ids.reshape(-1, 1))
        return self.shared_expert(tokens) + rows.unflatten(0, ids.shape).sum(1), logits
