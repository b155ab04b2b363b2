"""Puts a whole Transformers model on gemmsmith."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.llama4.modeling_llama4 import Llama4TextMLP
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from gemmsmith import internals
from gemmsmith.compat.transformers import layers
from gemmsmith.compat.transformers.converters import converters_for, is_class
from gemmsmith.compat.transformers.experts import register
from gemmsmith.nn.classes import grafted, set_class
from gemmsmith.nn.conversion import Model, checked_arguments, convert_layers, places_in
from gemmsmith.nn.mlp import GatedMLP, JoinedMLP

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}
# A class whose code others copy, the attribute that holds its activation, and what such a module becomes.
_MLPS = (
    (LlamaMLP, "act_fn", GatedMLP),
    (Llama4TextMLP, "activation_fn", GatedMLP),
    (Phi3MLP, "activation_fn", JoinedMLP),
)


def convert(
    model: Model, format: str | None = None, activation_format: str | None = None, *, ignore: Iterable[str] = ()
) -> Model:
    """Does what `gs.nn.convert` does and converts Transformers' own modules too, in place. Returns `model`.

    An MLP like Llama's becomes a `gs.nn.GatedMLP`, and experts run on `gs.moe`. Experts that are to be quantised become
    `gs.nn.Experts`. An FP8 checkpoint's layers become `gs.nn`'s, with their codes as they are.
    """
    ignore = checked_arguments(model, format, activation_format, ignore)
    convert_layers(model, format, activation_format, ignore, converters_for(model))
    register()
    for place in places_in(model, ignore):
        if not place.left:
            _convert_block(place.module)
    return model


def _convert_block(module: Any) -> None:
    """Gives a module that holds several layers a `forward` that runs them together."""
    if is_class(module, "Llama4TextMoe") and not isinstance(module, layers.Llama4Moe):
        if isinstance(module.experts, layers.Llama4Experts | layers.PlainLlama4Experts):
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


def load_gpt_oss(name: str | os.PathLike[str], device: Any = "cpu", dtype: torch.dtype = torch.bfloat16) -> Any:
    """Loads a gpt-oss checkpoint from a folder or the hub. Its experts stay in MXFP4, and all else is in `dtype`."""
    files = ["*config.json", "model*.safetensors*"]
    folder = Path(name if os.path.isdir(name) else snapshot_download(str(name), allow_patterns=files))
    config = AutoConfig.from_pretrained(folder)
    if config.model_type != "gpt_oss":
        raise ValueError(f"name={str(name)!r} is a {config.model_type} model, and must be gpt-oss")
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for layer in model.model.layers:
        convert(layer.mlp.experts, "mxfp4")
    index = folder / "model.safetensors.index.json"
    state: dict[str, torch.Tensor] = {}
    for file in (
        sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.exists() else ["model.safetensors"]
    ):
        state |= {
            key: tensor.to(dtype) if tensor.is_floating_point() else tensor
            for key, tensor in load_file(folder / file).items()
        }
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # Its buffers are in no checkpoint.
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return convert(model.to(device).eval())
