"""Recognises PEFT's wrappers, and refuses two uses of them that would go wrong in silence. It does not import PEFT."""

import functools
from typing import Any

from torch import nn

import gemmsmith as gs


def is_wrapper(module: nn.Module) -> bool:
    """Returns whether it holds a layer together with that layer's adapters."""
    return hasattr(type(module), "adapter_layer_names")


def is_adapter(parent: nn.Module, name: str) -> bool:
    """Returns whether the child of this name is an adapter's own, and so is to be trained."""
    return is_wrapper(parent) and name not in ("base_layer", "original_module", "token_adapter")


@functools.cache
def watch_wrappers() -> None:
    """Checks from now on each module that PEFT wraps. Only a hook on all modules is told of that."""
    nn.modules.module.register_module_module_registration_hook(_check_wrapped)


def _check_wrapped(wrapper: nn.Module, name: str, layer: Any) -> None:
    if name not in ("base_layer", "original_module") or not is_wrapper(wrapper):
        return
    if name == "base_layer" and hasattr(layer, "weight_names") and getattr(layer, "activation", None) is not None:
        raise ValueError(
            f"an adapter would be added after this layer's activation={layer.activation!r}, and merged before it; "
            "make the activation a module of its own"
        )
    is_copied = "modules_to_save" in getattr(wrapper, "adapter_layer_names", ())
    if is_copied and any(isinstance(weight, gs.QuantizedTensor) for weight in layer.parameters()):
        raise ValueError(
            f"modules_to_save names a {type(layer).__name__} with a quantised weight, which cannot be trained; "
            "name it in ignore= when you convert or load the model"
        )
