"""How each of Transformers' own kinds of layer becomes ours."""

from typing import Any

import torch
from torch import nn
from transformers import pytorch_utils
from transformers.integrations.finegrained_fp8 import FP8Linear

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.compat.transformers import layers
from gemmsmith.compat.transformers.experts import activation_format_of, is_turned, projection_names, weight_of
from gemmsmith.compat.transformers.gates import Gate, interleaving_of, is_swiglu
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.nn import Experts, Linear
from gemmsmith.nn.classes import grafted, set_class, theirs_of
from gemmsmith.nn.converters import Converter, LinearConverter, become_linear
from gemmsmith.nn.weights import QuantizableModule


def converters_for(model: nn.Module) -> tuple[Converter, ...]:
    dtype = _dtype_of(model)
    return Converter(), _Fp8Linear(dtype), LinearConverter(), _Conv1D(), _Llama4Experts(dtype), _Experts(dtype)


def is_class(module: nn.Module, name: str) -> bool:
    """Recognises one of the classes of Transformers' models, without importing it."""
    kind = theirs_of(type(module))
    return kind.__name__ == name and kind.__module__.startswith("transformers.models.")


def is_stored_turned(module: nn.Module) -> bool:
    """Returns whether Transformers' own class has its weights as `[..., K, N]`: Conv1D, Llama 4's and some experts."""
    is_flagged = getattr(module, "is_transposed", False) or getattr(module, "was_turned", False)
    return isinstance(module, pytorch_utils.Conv1D) or is_llama4_experts(module) or bool(is_flagged)


def is_llama4_experts(module: nn.Module) -> bool:
    return isinstance(module, layers.Llama4Experts) or is_class(module, "Llama4TextExperts")


def was_turned(module: nn.Module) -> bool:
    """Returns whether `convert` has turned a module's weights from how Transformers' own class has them."""
    return isinstance(module, QuantizableModule) and is_stored_turned(module) and not module.holds_turned


def head_and_routers(model: Any) -> list[str]:
    """Returns the names of the layers whose rounding would cost most for the bytes that it saves."""
    modules, head = dict(model.named_modules()), model.get_output_embeddings()
    names = []
    for name, module in modules.items():
        parent, _, last = name.rpartition(".")
        is_head = module is head if head is not None else not parent and isinstance(module, nn.Linear)
        is_beside_experts = name and any("experts" in child for child, _ in modules[parent].named_children())
        if is_head or last == "router" or (is_beside_experts and last.endswith("gate")):
            names.append(name)
    return names


def _dtype_of(model: nn.Module) -> torch.dtype:
    """Returns the dtype in which a model computes. A checkpoint's codes and scales do not tell it."""
    plain = (tensor for name, tensor in model.named_parameters() if "scale" not in name)
    return next((tensor.dtype for tensor in plain if tensor.dtype in NOMINAL_DTYPES), torch.bfloat16)


def _take_parameters(module: nn.Module) -> dict[str, Any]:
    """Removes a module's parameters, and returns them."""
    table = internals.parameter_table(module)
    return {name: table.pop(name) for name in list(table)}


class _Conv1D(Converter):
    def matches(self, module: Any) -> bool:
        return type(module) is pytorch_utils.Conv1D

    def weight_names(self, module: Any) -> tuple[str, ...]:
        return layers.Conv1D.weight_names

    def is_turned(self, module: Any) -> bool:
        return True

    def become(self, module: Any, takes_formats: bool) -> None:
        set_class(module, grafted(layers.Conv1D, type(module)))
        module._follow_weights()


class _KeepsCodes(Converter):
    """The base of converters whose layers may hold the codes of one of Transformers' FP8 checkpoints."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def has_codes(self, module: Any) -> bool:
        name, table = self.weight_names(module)[-1], internals.parameter_table(module)
        return (
            table.get(f"{name}_scale_inv") is not None
            and type(table[name]) is nn.Parameter
            and table[name].itemsize == 1
        )

    def check(self, name: str, module: Any, takes_formats: bool) -> None:
        super().check(name, module, takes_formats)
        for weight_name in self.weight_names(module) if self.has_codes(module) else ():
            try:
                weight_of(module, weight_name, "meta")
            except ValueError as error:
                raise ValueError(f"{name}.{weight_name} cannot be read: {error}") from None

    def _weights(self, module: Any) -> dict[str, Any]:
        weights = {name: weight_of(module, name) for name in self.weight_names(module)}
        return {
            name: weight if is_plain(weight) else weight._with_dtype(self._dtype) for name, weight in weights.items()
        }


class _Fp8Linear(_KeepsCodes):
    def matches(self, module: Any) -> bool:
        return type(module) is FP8Linear

    def weight_names(self, module: Any) -> tuple[str, ...]:
        return Linear.weight_names

    def become(self, module: Any, takes_formats: bool) -> None:
        weight, module.activation_format = self._weights(module)["weight"], activation_format_of(module)
        old = _take_parameters(module)
        become_linear(module, Linear)
        module.weight = weight
        module.register_parameter("bias", old.get("bias"))


class _Experts(_KeepsCodes):
    """Takes the experts that any model declares with `use_experts_implementation`."""

    _plain: type[nn.Module] = layers.PlainExperts
    _quantizable: type[nn.Module] = Experts

    def matches(self, module: Any) -> bool:
        return hasattr(type(module), "_apply_gate") and hasattr(module, "has_gate")

    def weight_names(self, module: Any) -> tuple[str, ...]:
        return projection_names(self._as_plain(module))

    def obstacle(self, module: Any) -> str | None:
        return "its experts are spread over ranks" if getattr(module, "_is_expert_parallel", False) else None

    def is_turned(self, module: Any) -> bool:
        return is_turned(self._as_plain(module))

    def check(self, name: str, module: Any, takes_formats: bool) -> None:
        super().check(name, module, takes_formats)
        plain = self._as_plain(module)
        is_known = interleaving_of(plain) is not None if plain.has_gate else not self.is_turned(module)
        if self._is_replaced(module, takes_formats) and not is_known:
            raise ValueError(
                f"{name} is not a gate between two products, and so cannot be quantised; "
                f"leave the formats out, or pass ignore=[{name.removeprefix('model.')!r}]"
            )

    def become(self, module: Any, takes_formats: bool) -> None:
        theirs = theirs_of(type(module))
        set_class(module, grafted(self._plain, theirs))
        interleaving = interleaving_of(module)  # Now, so that a compiled model need not ask.
        if not self._is_replaced(module, takes_formats):
            return
        weights, module.activation_format = self._weights(module), activation_format_of(module)
        if module.has_gate:
            module.interleaved = bool(interleaving)
            module.gate = None if is_swiglu(module) else Gate(internals.without_tensors(module), module.interleaved)
            module.num_experts, module.hidden_size, module.intermediate_size = weights["down_proj"].shape
        if is_turned(module):
            # PEFT shapes its adapters by this flag. Flipping it with the weights keeps them the stock model's.
            module.was_turned, module.is_transposed = True, not getattr(module, "is_transposed", False)
        old = _take_parameters(module)
        set_class(module, self._quantizable if module.has_gate else grafted(layers.UngatedExperts, theirs))
        for name, weight in weights.items():
            if not isinstance(weight, gs.QuantizedTensor):
                old[name].data = weight.detach()  # The same parameter, turned if it was stored turned.
            setattr(module, name, weight if isinstance(weight, gs.QuantizedTensor) else old.pop(name))
            module.register_parameter(f"{name}_bias", old.get(f"{name}_bias"))
        for name, parameter in old.items():
            if not name.startswith(tuple(weights)):
                module.register_parameter(name, parameter)

    def _is_replaced(self, module: Any, takes_formats: bool) -> bool:
        """Returns whether it becomes a quantisable module: for a format, FP4 codes, or FP8 ones whose gate fuses."""
        if not self.has_codes(module) or takes_formats:
            return takes_formats
        return module.down_proj.dtype == torch.int8 or not module.has_gate or interleaving_of(module) is not None

    def _as_plain(self, module: Any) -> Any:
        return module


class _Llama4Experts(_Experts):
    _plain, _quantizable = layers.PlainLlama4Experts, layers.Llama4Experts

    def matches(self, module: Any) -> bool:
        return is_class(module, "Llama4TextExperts")

    def _as_plain(self, module: Any) -> Any:
        """Returns a copy with the gate and the flags that other models' experts have."""
        bare = internals.without_tensors(module)
        bare.__class__ = grafted(self._plain, theirs_of(type(module)))
        return bare
