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
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.models.llama.modeling_llama import LlamaMLP

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.compat.transformers.experts import NAME, activation_format_of, register, weight_of
from gemmsmith.compat.transformers.gates import gate_of, is_swiglu
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.nn import Experts, GatedMLP, Linear
from gemmsmith.nn.conversion import Model, is_ignored
from gemmsmith.nn.state import check_format, quantize_weight

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}


def convert(
    model: Model, format: str | None = None, activation_format: str | None = None, *, ignore: Iterable[str] = ()
) -> Model:
    """Does what `gs.nn.convert` does and converts Transformers' own modules too, in place. Returns `model`.

    An MLP like Llama's becomes a `gs.nn.GatedMLP`, and experts run on `gs.moe`. Experts that are to be quantised become
    `gs.nn.Experts`. An FP8 checkpoint's layers become `gs.nn`'s, with their codes as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules: dict[str, Any] = {name: module for name, module in model.named_modules() if not is_ignored(name, ignore)}
    experts = {
        name: module
        for name, module in modules.items()
        if hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate")
    }
    replaced = {
        name: module
        for name, module in experts.items()
        if format or activation_format or module.down_proj.dtype == torch.int8
    }
    for name, module in replaced.items():  # Before anything changes.
        _check_experts(f"model.{name}", module, format, activation_format)
    dtype = _dtype_of(model)
    fp8 = [(module, weight_of(module, "weight")) for module in modules.values() if type(module) is FP8Linear]
    gs.nn.convert(model, format, activation_format, ignore=ignore)
    register()
    for module, weight in fp8:
        _become_linear(module, _in_dtype(weight, dtype), activation_format)
    for module in experts.values():
        module.config._experts_implementation = NAME
    for module in replaced.values():
        _become_experts(module, format, activation_format, dtype)
    for module in filter(_is_gated_mlp, modules.values()):
        module.__class__, module.activation = GatedMLP, _ACTIVATIONS[type(module.act_fn).__name__]
    return model


def _check_experts(name: str, module: Any, format: str | None, activation_format: str | None) -> None:
    if gate_of(module) is None:
        raise ValueError(
            f"{name} is not a gate between two products, and so cannot be quantised; leave the formats out"
        )
    for width in module.down_proj.shape[1:] if module.down_proj.element_size() > 1 else ():
        check_format(f"for {name}, format", format, width)
        check_format(f"for {name}, activation_format", activation_format, width)


def _dtype_of(model: nn.Module) -> torch.dtype:
    """Returns the dtype in which a model computes. A checkpoint's codes and scales do not tell it."""
    plain = (tensor for name, tensor in model.named_parameters() if "scale" not in name)
    return next((tensor.dtype for tensor in plain if tensor.dtype in NOMINAL_DTYPES), torch.bfloat16)


def _in_dtype(weight: Any, dtype: torch.dtype) -> Any:
    return weight._with_dtype(dtype) if isinstance(weight, gs.QuantizedTensor) else weight


def _take_parameters(module: nn.Module) -> dict[str, Any]:
    """Removes a module's parameters, and returns them."""
    table = internals.parameter_table(module)
    return {name: table.pop(name) for name in list(table)}


def _become_linear(module: Any, weight: Any, activation_format: str | None) -> None:
    module.activation, module.activation_format = None, activation_format or activation_format_of(module)
    old = _take_parameters(module)
    module.__class__ = Linear
    module.weight = weight if isinstance(weight, gs.QuantizedTensor) else old["weight"]
    module.register_parameter("bias", old.get("bias"))


def _become_experts(module: Any, format: str | None, activation_format: str | None, dtype: torch.dtype) -> None:
    gate, weights = gate_of(module), {name: _in_dtype(weight_of(module, name), dtype) for name in Experts.weight_names}
    assert gate
    module.gate, module.interleaved = None if is_swiglu(module) else gate, gate.interleaved
    module.activation_format = activation_format or activation_format_of(module)
    module.num_experts, module.hidden_size, module.intermediate_size = weights["down_proj"].shape
    old, module.__class__ = _take_parameters(module), Experts
    for name, weight in weights.items():
        module.register_parameter(f"{name}_bias", old.get(f"{name}_bias"))
        if isinstance(weight, gs.QuantizedTensor) or format:
            setattr(
                module, name, weight if isinstance(weight, gs.QuantizedTensor) else quantize_weight(weight, str(format))
            )
        else:
            module.register_parameter(name, old[name])
            old[name].data = weight.detach()  # The same parameter, turned if it was stored turned.


def _is_gated_mlp(module: Any) -> bool:
    """Recognises Llama's MLP by its code, since dozens of models have a copy of that class."""
    code, llama = getattr(type(module).forward, "__code__", None), LlamaMLP.forward.__code__
    same = code is not None and (code.co_code, code.co_names) == (llama.co_code, llama.co_names)
    if not same or "forward" in vars(module) or not isinstance(module.act_fn, nn.Module):
        return False
    exact = getattr(module.act_fn, "approximate", "none") == "none" and not internals.has_hooks(module.act_fn)
    return exact and type(module.act_fn).__name__ in _ACTIVATIONS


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
        _become_experts(layer.mlp.experts, "mxfp4", None, dtype)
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
