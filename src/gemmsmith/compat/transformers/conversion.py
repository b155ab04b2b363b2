"""Puts a whole Transformers model on gemmsmith."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.llama4.modeling_llama4 import Llama4TextMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from gemmsmith import internals
from gemmsmith.compat.transformers import layers
from gemmsmith.compat.transformers.adopting import adopt_loaded_codes
from gemmsmith.compat.transformers.converters import converters_for, head_and_routers, is_class
from gemmsmith.compat.transformers.experts import register
from gemmsmith.compat.transformers.loss import fused_forward_of
from gemmsmith.compat.transformers.saving import prepare_for_saving
from gemmsmith.nn.classes import grafted, set_class
from gemmsmith.nn.conversion import Model, apply_recipe, checked_arguments, convert_layers, places_in
from gemmsmith.nn.mlp import GatedMLP, JoinedMLP, share_input_scales

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}
# A class whose code others copy, the attribute that holds its activation, and what such a module becomes.
_MLPS = (
    (LlamaMLP, "act_fn", GatedMLP),
    (Llama4TextMLP, "activation_fn", GatedMLP),
    (Phi3MLP, "activation_fn", JoinedMLP),
)


def convert(
    model: Model,
    format: str | None = None,
    activation_format: str | None = None,
    *,
    recipe: str | None = None,
    ignore: Iterable[str] = (),
    fused_loss: bool = False,
) -> Model:
    """Does what `gs.nn.convert` does and converts Transformers' own modules too, in place. Returns `model`.

    Gated MLPs run as two kernels, and experts on `gs.moe`; gated ones that are quantised become `gs.nn.Experts`. The
    layers of an FP8 or a compressed-tensors checkpoint keep their codes. `save_pretrained` saves the result.

    A `recipe` leaves the output head and the routers in 16 bits. With `fused_loss`, a causal model that is training and
    is given `labels=` gets its loss from `gs.linear_cross_entropy`, and returns `logits=None`.
    """
    ignore = checked_arguments(model, format, activation_format, recipe, ignore)
    if not isinstance(fused_loss, bool):
        raise TypeError(f"fused_loss must be True or False, not {fused_loss!r}")
    causal, forward = fused_forward_of(model, activation_format, ignore) if fused_loss else (None, None)
    adopt_loaded_codes(model)
    convert_layers(model, format, activation_format, ignore, converters_for(model))
    register()
    for place in places_in(model, ignore):
        if not place.left:
            _convert_block(place.module)
    if recipe:
        sensitive = head_and_routers(model) if hasattr(model, "get_output_embeddings") else ()
        apply_recipe(model, recipe, ignore, sensitive)
    share_input_scales(model)
    prepare_for_saving(model)
    if causal is not None:
        causal.forward = forward
    return model


def _convert_block(module: Any) -> None:
    """Gives a module that holds several layers a `forward` that runs them together."""
    is_llama4 = is_class(module, "Llama4TextMoe") and not isinstance(module, layers.Llama4Moe)
    if is_llama4 and isinstance(module.experts, layers.Llama4Experts | layers.PlainLlama4Experts):
        set_class(module, grafted(layers.Llama4Moe, type(module)))
    for prototype, attribute, ours in _MLPS:
        if _has_the_code_of(module, prototype) and (activation := _name_of(getattr(module, attribute))):
            set_class(module, ours)
            module.activation = activation


def _has_the_code_of(module: nn.Module, prototype: type[nn.Module]) -> bool:
    """Recognises an MLP by its code, since dozens of models have a copy of Llama's class."""
    code, known = getattr(type(module).forward, "__code__", None), prototype.forward.__code__
    fields = "co_code", "co_names", "co_consts"
    return code is not None and all(getattr(code, field) == getattr(known, field) for field in fields)


def _name_of(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module) or internals.has_hooks(activation):
        return None
    return _ACTIVATIONS.get(type(activation).__name__) if getattr(activation, "approximate", "none") == "none" else None
