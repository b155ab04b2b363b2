"""`convert`, which puts the linear layers of any model on gemmsmith, and may quantise them."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.nn.experts import Experts
from gemmsmith.nn.linear import Linear
from gemmsmith.nn.state import check_format, quantize_weight

Model = TypeVar("Model", bound=nn.Module)

_WEIGHTS = {nn.Linear: Linear.weight_names, Linear: Linear.weight_names, Experts: Experts.weight_names}


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a glob pattern matches the name of a module, or that of one above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def convert(
    model: Model, format: str | None = None, activation_format: str | None = None, *, ignore: Iterable[str] = ()
) -> Model:
    """Makes each `nn.Linear` of `model` a `gs.nn.Linear`, in place, and returns `model`. Subclasses are left alone.

    The modules stay the same objects, so hooks, ties and an optimiser's references hold. The formats apply to these
    layers and to `gs.nn`'s own, except where a weight is tied to another kind of module, such as an embedding.

    >>> type(convert(nn.Sequential(nn.Linear(64, 8)), "fp8_row")[0].weight).__name__
    'QuantizedTensor'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_format("format", format, 128)
    check_format("activation_format", activation_format, 128)
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if type(module) in _WEIGHTS and not is_ignored(name, ignore)
    }
    chosen = _to_quantize(model, layers) if format or activation_format else {}
    for name, layer in chosen.items():  # Before anything changes.
        _check_layer(f"model.{name}".rstrip("."), layer, format, activation_format)
    for layer in layers.values():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
            vars(layer)["activation"] = None
            layer._follow_weights()
    quantized: dict[int, nn.Parameter] = {}  # By the id of a plain weight, which lives until its last use.
    for layer in chosen.values():
        layer.activation_format = activation_format or layer.activation_format
        for name in layer.weight_names if format and not layer.format else ():
            weight = getattr(layer, name)
            if id(weight) not in quantized:
                quantized[id(weight)] = nn.Parameter(quantize_weight(weight, str(format)), requires_grad=False)
            setattr(layer, name, quantized[id(weight)])
    return model


def _to_quantize(model: nn.Module, layers: dict[str, Any]) -> dict[str, Any]:
    """Returns the layers whose weights no other kind of module shares, and no hook computes."""
    table = internals.parameter_table
    everywhere = Counter(id(parameter) for module in model.modules() for parameter in table(module).values())
    here = Counter(id(table(layer).get(name)) for layer in layers.values() for name in _WEIGHTS[type(layer)])

    def is_free(weight: Any) -> bool:
        return not is_plain(weight) or everywhere[id(weight)] == here[id(weight)] > 0

    return {
        name: layer
        for name, layer in layers.items()
        if all(is_free(getattr(layer, weight_name)) for weight_name in _WEIGHTS[type(layer)])
    }


def _check_layer(name: str, layer: Any, format: str | None, activation_format: str | None) -> None:
    if getattr(layer, "recipe", None):
        raise ValueError(f"{name} has recipe={layer.recipe!r}, which chooses its own formats")
    for weight in (getattr(layer, weight_name) for weight_name in _WEIGHTS[type(layer)]):
        if format and isinstance(weight, gs.QuantizedTensor) and weight.format != format:
            raise ValueError(f"{name} is in {weight.format!r} already, and format={format!r} would round it twice")
        if type(weight) not in (nn.Parameter, gs.QuantizedTensor):
            raise TypeError(f"{name} has a {type(weight).__name__} as its weight; quantise a model before sharding it")
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise TypeError(f"{name} has a {weight.dtype} weight, and only floats of 16 bits or more are quantised")
        check_format(f"for {name}, format", format, weight.shape[-1])
        check_format(f"for {name}, activation_format", activation_format, weight.shape[-1])
