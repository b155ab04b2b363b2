"""Takes over the codes of a compressed-tensors model that Transformers itself loaded."""

import warnings
from typing import Any

import torch
from torch import nn

from gemmsmith import QuantizedTensor, internals
from gemmsmith.compat.transformers.checkpoints.files import checked_skeleton, decoded, fixed_input_scale, refusing
from gemmsmith.compat.transformers.layouts import compressed
from gemmsmith.compat.transformers.layouts.schemes import Parts, Scheme
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.nn import Linear
from gemmsmith.nn.classes import grafted
from gemmsmith.nn.converters import become_linear, computes_linear

_INSTEAD = "open the checkpoint with gemmsmith.compat.transformers.from_pretrained"


def adopt_loaded_codes(model: nn.Module) -> None:
    """Makes each layer that compressed-tensors has quantised a `gs.nn.Linear` with its codes, or changes nothing."""
    layers = {name: module for name, module in model.named_modules() if _is_quantized(module)}
    owners = [module for module in model.modules() if _is_compressed(module)]
    if not layers and not owners:  # A checkpoint may have quantised only its experts.
        return
    for owner in owners:
        _check_experts(owner)
    dtype = next((owner.config.dtype for owner in owners), None)
    found = []
    skeletons: dict[Any, QuantizedTensor] = {}
    for name, layer in layers.items():
        with refusing(name):
            scheme, parts = _scheme_and_parts(layer)
            checked_skeleton(scheme, parts, skeletons)
            weight = decoded(scheme, parts, parts["weight_scale"].device)
            found.append((layer, weight, scheme.activation_format, fixed_input_scale(scheme, parts)))
    _remove_dispatch(model)
    for layer, weight, activation_format, input_scale in found:
        _become_linear(layer, weight._with_dtype(dtype) if isinstance(dtype, torch.dtype) else weight)
        layer.activation_format, layer.input_scale = activation_format, input_scale
    for module in model.modules():
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
    for owner in owners:
        _cast_experts(owner)


def _is_compressed(model: nn.Module) -> bool:
    settings = getattr(vars(model).get("hf_quantizer"), "quantization_config", None)
    return getattr(settings, "quant_method", None) == "compressed-tensors"


def _experts_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), "_apply_gate")]


def _cast_experts(model: Any) -> None:
    """Casts experts to the model's dtype. Transformers leaves those that it dequantises in that of their scales."""
    for experts in _experts_in(model):
        for weight in experts.parameters(recurse=False):
            if type(weight) is nn.Parameter and weight.dtype in NOMINAL_DTYPES:
                weight.data = weight.data.to(model.dtype)


def _remove_dispatch(model: nn.Module) -> None:
    """Removes the wrappers that compressed-tensors puts on each `forward` and parameter table at the first call."""
    if all(isinstance(internals.parameter_table(module), dict) for module in model.modules()):
        return
    if len({tensor.device for tensor in model.parameters()}) > 1:
        raise ValueError(f"compressed-tensors has spread the model over devices; convert before a call, or {_INSTEAD}")
    from compressed_tensors.offload.dispatch import remove_dispatch  # type: ignore[import-untyped]

    remove_dispatch(model, onload_tensors=True)


def _is_quantized(module: nn.Module) -> bool:
    scheme = getattr(module, "quantization_scheme", None)
    has_weights = getattr(scheme, "weights", None) is not None
    return has_weights or type(module).__name__ == "CompressedTensorsFP8Linear"


def _check_experts(model: Any) -> None:
    """Warns that Transformers has dequantised stacked experts, or raises if it has dropped NVFP4's global scales."""
    if not _experts_in(model):
        return
    groups = model.hf_quantizer.quantization_config.to_dict().get("config_groups", {}).values()
    if any((group["weights"] or {}).get("strategy") == "tensor_group" for group in groups):
        raise ValueError(f"Transformers does not read NVFP4 experts as they are stored; {_INSTEAD}")
    warnings.warn(
        f"Transformers has turned any quantised experts into 16 bits; to keep their codes, {_INSTEAD}", stacklevel=4
    )


def _scheme_and_parts(layer: Any) -> tuple[Scheme, Parts]:
    if not isinstance(layer, nn.Linear):
        raise ValueError(f"it is a quantised {type(layer).__name__}, and gemmsmith holds only linear layers' codes")
    parts = {name: tensor.detach() for name, tensor in layer.named_parameters(recurse=False) if name != "bias"}
    parts |= dict(layer.named_buffers(recurse=False))
    if any(part.is_meta for part in parts.values()):
        raise ValueError(f"it is offloaded; {_INSTEAD}")
    if not hasattr(layer, "quantization_scheme"):  # Transformers' own FP8 layer, whose scales lie in a row.
        group = {"weights": compressed.WEIGHTS["fp8_row"]}
        scheme = compressed.scheme_of(group)._replace(activation_format="fp8_row")
        return scheme, parts | {"weight_scale": parts["weight_scale"].reshape(-1, 1)}
    if not computes_linear(layer):
        raise ValueError(f"it is a {type(layer).__name__}, with a forward of its own; {_INSTEAD}")
    settings: Any = layer.quantization_scheme
    if layer.quantization_status != "compressed":
        parts = dict(_compressed_again(parts, settings))
    return compressed.scheme_of(settings.model_dump(mode="json")), parts


def _compressed_again(parts: Parts, settings: Any) -> Parts:
    """Has compressed-tensors give back the codes, which it turned into values at the model's first call."""
    from compressed_tensors.compressors import BaseCompressor  # type: ignore[import-untyped]

    if (packing := getattr(settings.format, "value", settings.format)) in (None, "dense"):
        raise ValueError("its weight has a scale and no codes; compress the model first")
    compressor, values = BaseCompressor.get_value_from_registry(packing), parts["weight"]
    again: Parts = compressor.compress({**parts, "weight": values.float()}, settings)
    if not torch.equal(compressor.decompress(again, settings)["weight"].to(values.dtype), values):
        raise ValueError(f"its values are no longer those of its codes; {_INSTEAD}")
    return again


def _become_linear(layer: Any, weight: QuantizedTensor) -> None:
    bias, state = layer.bias, vars(layer)
    is_subclass = type(layer) is not nn.Linear and "quantization_scheme" in state
    internals.parameter_table(layer).clear()
    internals.buffer_table(layer).clear()
    for name in ("quantization_scheme", "quantization_status", "quantization_enabled"):
        state.pop(name, None)
    become_linear(layer, grafted(Linear, type(layer)) if is_subclass else Linear)
    layer.weight = weight
    layer.register_parameter("bias", bias)
