"""A module whose weights may be quantised. Such a weight is a plain attribute, and never a parameter."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import gemmsmith as gs

# What checkpoints append to a weight's name, for its codes and its scales: ours, DeepSeek's and Qwen's, and gpt-oss's.
_SUFFIXES = (("", "_scale"), ("", "_scale_inv"), ("_blocks", "_scales"))

# So that modules which share a weight still do after a move.
_moved: weakref.WeakKeyDictionary[gs.QuantizedTensor, weakref.ref[gs.QuantizedTensor]] = weakref.WeakKeyDictionary()


def check_format(name: str, format: Any, width: int) -> None:
    """For an operand with lines this long."""
    if format is not None:
        try:
            gs.quantize(torch.empty(1, width, device="meta"), format)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}={format!r} cannot take rows of {width} values: {error}") from None


def initial_values(shape: torch.Size, device: torch.device) -> Tensor:
    """As `nn.Linear` draws them."""
    bound = max(1, shape[-1]) ** -0.5
    return torch.empty(shape, device=device, dtype=torch.bfloat16).uniform_(-bound, bound)


class QuantizableModule(nn.Module):
    weight_names: tuple[str, ...] = ()
    format: str | None = None
    activation_format: str | None = None

    def _hold(self, name: str, weight: gs.QuantizedTensor) -> None:
        self._parameters.pop(name, None)
        self.__dict__[name], self.format = weight, weight.format

    def _quantized_weights(self) -> dict[str, gs.QuantizedTensor]:
        return {name: self.__dict__[name] for name in self.weight_names} if self.format else {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Quantised weights follow a change of device, and ignore one of dtype."""
        for name, weight in self._quantized_weights().items():
            device = fn(torch.empty(1, dtype=torch.uint8, device=weight.device)).device
            if device != weight.device:
                moved = _moved[weight]() if weight in _moved else None
                if moved is None or moved.device != device:
                    moved = _unfilled(weight, device) if weight.device.type == "meta" else weight.to(device)
                    _moved[weight] = weakref.ref(moved)
                self._hold(name, moved)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, weight in self._quantized_weights().items():
            destination[prefix + name], destination[f"{prefix}{name}_scale"] = weight.codes, weight.scales
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        unexpected: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs)
        taken: set[str] = set()
        for name, weight in self._quantized_weights().items():
            key = prefix + name
            pairs = [(key + codes, key + scales) for codes, scales in _SUFFIXES]
            keys = next((pair for pair in pairs if all(own in state_dict for own in pair)), (key,))
            taken.update(keys)
            if keys[0] not in state_dict:
                missing_keys += [key, f"{key}_scale"] * strict
                continue
            try:
                loaded = _weight_from([state_dict[own] for own in keys], weight)
                if local_metadata.get("assign_to_params_buffers"):
                    self._hold(name, loaded)
                else:
                    weight.copy_(loaded.to(weight.device))  # In place, for captured graphs.
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key} does not fit a weight in {weight.format!r}: {error}")
        unexpected_keys += [key for key in unexpected if key not in taken]

    def _formats_repr(self) -> str:
        names = ("activation", "gate", "format", "activation_format", "recipe")
        return "".join(f", {name}={value!r}" for name in names if (value := self.__dict__.get(name)))


def _unfilled(weight: gs.QuantizedTensor, device: torch.device) -> gs.QuantizedTensor:
    codes, scales = (torch.empty_like(part, device=device) for part in (weight.codes, weight.scales))
    return gs.QuantizedTensor.from_parts(codes, scales, weight.format)


def _weight_from(parts: list[Tensor], like: gs.QuantizedTensor) -> gs.QuantizedTensor:
    """From codes and scales, or from plain values."""
    if len(parts) == 2:
        loaded = gs.QuantizedTensor.from_parts(parts[0], parts[1], like.format)
    elif parts[0].element_size() == 1:
        raise ValueError("it holds codes, and the state has no scales for them")
    else:
        loaded = gs.quantize(parts[0] if like.device.type == "meta" else parts[0].to(like.device), like.format)
    if loaded.shape != like.shape:
        raise ValueError(f"it has shape {tuple(loaded.shape)} and must have {tuple(like.shape)}")
    return loaded
