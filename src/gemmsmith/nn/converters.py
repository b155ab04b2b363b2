"""How one kind of layer becomes ours. `convert` asks a list of converters, and other libraries' layers add to it."""

from typing import Any

import torch
from torch import Tensor, nn

from gemmsmith import internals
from gemmsmith.nn.classes import grafted, set_class
from gemmsmith.nn.linear import Linear
from gemmsmith.nn.weights import QuantizableModule

# All that the `forward` of a linear layer may name. Any other name may be state that changes what it computes.
_LINEAR_NAMES = {"weight", "bias", "T", "mT", "t", "transpose", "torch", "nn", "functional", "F", "linear", "matmul"}
_LINEAR_NAMES |= {"super", "forward"}


class Converter:
    """The converter of modules that are ours already, and the base of the others."""

    def matches(self, module: Any) -> bool:
        return isinstance(module, QuantizableModule)

    def weight_names(self, module: Any) -> tuple[str, ...]:
        names: tuple[str, ...] = module.weight_names
        return names

    def obstacle(self, module: Any) -> str | None:
        """Says why the module must stay as it is, if it must."""
        return None

    def has_codes(self, module: Any) -> bool:
        """Returns whether it holds another library's codes, which `become` keeps."""
        return False

    def is_turned(self, module: Any) -> bool:
        """Returns whether its weights are `[..., K, N]`."""
        return bool(getattr(module, "holds_turned", False))

    def check(self, name: str, module: Any, takes_formats: bool) -> None:
        """Raises if `become` would fail. It is called before anything changes."""
        if takes_formats and getattr(module, "recipe", None):
            raise ValueError(f"{name} has recipe={module.recipe!r}, which chooses its own formats")

    def become(self, module: Any, takes_formats: bool) -> None:
        """Makes it a `QuantizableModule`, with the weights that it has."""


class LinearConverter(Converter):
    def matches(self, module: Any) -> bool:
        return isinstance(module, nn.Linear)

    def weight_names(self, module: Any) -> tuple[str, ...]:
        return Linear.weight_names

    def obstacle(self, module: Any) -> str | None:
        if any(hasattr(module, name) for name in ("activation", "format", "activation_format", "recipe")):
            return "it has settings of its own"
        if any(name.startswith(("weight_", "input_scale")) for name, _ in _own_tensors(module)):
            return "another library has scales or masks on it"
        return None if computes_linear(module) else f"{type(module).__name__} may compute something else"

    def become(self, module: Any, takes_formats: bool) -> None:
        become_linear(module, Linear if type(module) is nn.Linear else grafted(Linear, type(module)))


def become_linear(module: Any, kind: type[nn.Module]) -> None:
    set_class(module, kind)
    module.activation = None
    module._follow_weights()


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def computes_linear(module: nn.Linear) -> bool:
    """Reads a subclass's `forward` for any state but the weight and the bias, and then tries it on a small layer."""
    kind = type(module)
    for base in kind.__mro__:
        if base in nn.Linear.__mro__:
            continue
        if {"__call__", "__getattr__", "__setattr__", "weight", "bias"} & vars(base).keys():
            return False
        if "forward" in vars(base):
            code = getattr(vars(base)["forward"], "__code__", None)
            if not code or code.co_argcount != 2 or {*code.co_names, *code.co_freevars} - _LINEAR_NAMES - {"__class__"}:
                return False
    if kind.forward is nn.Linear.forward:
        return True
    numbers = torch.arange(-20.0, 22, dtype=torch.float64, device="cpu").square().remainder(23) - 11
    x, weight = numbers[:18].view(2, 3, 3), numbers[18:33].view(5, 3)
    probe, bias = internals.without_tensors(module), None if module.bias is None else numbers[33:38]
    vars(probe).update(weight=weight, bias=bias)
    try:
        result = kind.forward(probe, x)
        return isinstance(result, Tensor) and torch.equal(result, nn.functional.linear(x, weight, bias))
    except (RuntimeError, TypeError):
        return False
