"""Runs Transformers' experts on gemmsmith, as the experts implementation "gemmsmith"."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.api.moe import run_experts
from gemmsmith.compat.transformers.gates import Gate, interleaving_of, is_swiglu
from gemmsmith.frontend.calls import call
from gemmsmith.nn.functional import as_input, quantized_groups

NAME = "gemmsmith"


def register() -> None:
    """Makes `experts_implementation="gemmsmith"` known to Transformers, for plain experts and FP8 ones."""
    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, experts_forward)


def projection_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_turned(experts: Any) -> bool:
    """Returns whether experts that are not yet `gs.nn`'s have weights of `[E, K, N]`."""
    return bool(getattr(experts, "is_transposed", False) or getattr(experts, "holds_turned", False))


def weight_of(module: Any, name: str, device: str | None = None) -> Any:
    """Returns a weight of experts or of an FP8 linear layer as `[..., N, K]`. FP8 codes are not copied."""
    weight, scales = getattr(module, name), internals.parameter_table(module).get(f"{name}_scale_inv")
    if scales is None or weight.itemsize > 1:
        return weight.mT if is_turned(module) else weight
    if device:
        weight, scales = weight.to(device), scales.to(device)
    if weight.dtype == torch.int8:
        exponents = scales if scales.element_size() == 1 else scales.to(torch.float8_e8m0fnu)
        return gs.QuantizedTensor.from_parts(weight.view(torch.uint8), exponents, "mxfp4")
    if module.block_size is None:  # A scale for the matrix, or for each half of its rows.
        rows = scales.float().reshape(*weight.shape[:-2], -1, 1)
        return gs.QuantizedTensor.from_parts(
            weight, rows.repeat_interleave(weight.shape[-2] // rows.shape[-2], -2), "fp8_row"
        )
    if tuple(module.block_size) != (128, 128):
        raise ValueError(f"weight_block_size is {tuple(module.block_size)}, and gemmsmith takes (128, 128) or None")
    half = weight.shape[-2] // 2
    if name == "gate_up_proj" and half % 128 and scales.shape[-2] == 2 * -(-half // 128):
        if half % 128 > 64:
            raise ValueError(
                f"its gate has {half} rows, so its blocks may start again after them or run on; "
                "load the checkpoint with gemmsmith.compat.transformers.from_pretrained"
            )
        # Each half has blocks of its own, and the gate's last is partial, so only scales for each row can say this.
        rows = scales.float().unflatten(-2, (2, -1)).repeat_interleave(128, -2)[..., :half, :]
        return gs.QuantizedTensor.from_parts(weight, rows.flatten(-3, -2), "fp8_group")
    return gs.QuantizedTensor.from_parts(weight, scales.float(), "fp8_block")


def activation_format_of(module: Any) -> str | None:
    """Returns the format that the checkpoint asks for. Activations with fixed scales stay in 16 bits."""
    if hasattr(module, "activation_format"):
        return module.activation_format  # type: ignore[no-any-return]
    dynamic = getattr(module, "activation_scheme", None) == "dynamic" and module.block_size is not None
    return "fp8_group" if dynamic and next(module.parameters()).dtype == torch.float8_e4m3fn else None


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if self.down_proj.dtype == torch.int8:
        raise ValueError("FP4 experts must be packed once: call gemmsmith.compat.transformers.convert(model)")
    if is_swiglu(self):
        return _as_moe(self, hidden_states, top_k_index, top_k_weights, None)
    # PEFT gives adapted experts a new class at every call, for which the gate would be traced again.
    settings = internals.without_tensors(self) if hasattr(self, "parametrizations") else self
    if (interleaved := interleaving_of(settings)) is None:
        return _in_steps(self, hidden_states, top_k_index, top_k_weights)
    return _as_moe(self, hidden_states, top_k_index, top_k_weights, Gate(settings, interleaved))


def _projections(experts: Any) -> list[tuple[Any, Tensor | None]]:
    """Returns each weight with its bias."""
    names = projection_names(experts)
    return [
        (weight_of(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None) for name in names
    ]


def _as_moe(experts: Any, x: Tensor, ids: Tensor, weights: Tensor, gate: Gate | None) -> Tensor:
    (up, up_bias), (down, down_bias) = _projections(experts)
    options = gate is not None and gate.interleaved, activation_format_of(experts), getattr(experts, "recipe", None)
    result: Tensor = run_experts((x, up, down, ids, weights, up_bias, down_bias), gate, *options)
    return result.to(x.dtype)


def _grouped(rows: Tensor, weight: Any, bias: Tensor | None, offsets: Tensor, format: str | None) -> Any:
    if format:
        return call(quantized_groups, (as_input(rows), weight, bias, offsets, format))
    return gs.grouped_matmul(rows, weight.mT, offsets=offsets, bias=bias)


def _in_steps(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Runs the experts as two grouped products, with whatever the model puts around them in PyTorch."""
    up, down = _projections(experts)
    count = down[0].shape[0]
    sorted_ids, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(count, device=ids.device), right=True)
    format = getattr(experts, "activation_format", None)
    hidden = _grouped(x[order // ids.shape[1]], *up, offsets, format)
    hidden = experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)
    rows = _grouped(hidden, *down, offsets, format)
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, sorted_ids.clamp(max=count - 1))
    choices = rows[order.argsort()].unflatten(0, ids.shape) * weights.where(ids < count, 0)[..., None]
    result: Tensor = choices.sum(1, dtype=torch.float32).to(x.dtype)
    return result
