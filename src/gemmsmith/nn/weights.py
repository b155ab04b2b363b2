"""The base of modules whose weights may be quantised.

Such a weight is a frozen parameter. The module's state holds its codes and scales as plain tensors, as checkpoints do.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.formats.table import format_named
from gemmsmith.frontend.quantized.stored import check_shape
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES

# What checkpoints append to a weight's name, for its codes and its scales: ours, DeepSeek's and Qwen's, and gpt-oss's.
_SUFFIXES = (("", "_scale"), ("", "_scale_inv"), ("_blocks", "_scales"))


def check_format(name: str, format: Any, width: int) -> None:
    """Raises unless `format` is None or can quantise rows of `width` values."""
    if format is not None:
        try:
            check_shape("tensor", (1, width), format_named(format))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}={format!r} cannot take rows of {width} values: {error}") from None


def initial_values(shape: torch.Size, device: torch.device) -> Tensor:
    """Returns random weights, drawn as `nn.Linear` draws them."""
    bound = max(1, shape[-1]) ** -0.5
    return torch.empty(shape, device=device, dtype=torch.bfloat16).uniform_(-bound, bound)


class QuantizableModule(nn.Module):
    """A module whose parameters named in `weight_names` may each be a `QuantizedTensor`."""

    weight_names: tuple[str, ...] = ()
    activation_format: str | None = None

    @property
    def format(self) -> str | None:
        """The format of the weights, or None if they are plain."""
        weight = internals.parameter_table(self).get(self.weight_names[0])
        return weight.format if isinstance(weight, gs.QuantizedTensor) else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.weight_names:
            if isinstance(value, gs.QuantizedTensor) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            elif hasattr(value, "to_local") and name in self._quantized_weights():
                warnings.warn(
                    "a quantised weight was sharded as its dequantised values, which take more memory; "
                    "to keep it quantised and whole on each rank, list it in fully_shard's ignored_params",
                    stacklevel=2,
                )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a pickle that holds the quantised weights and their format as plain attributes."""
        super().__setstate__(state)
        vars(self).pop("format", None)
        for name in self.weight_names:
            if isinstance(vars(self).get(name), gs.QuantizedTensor):
                internals.mark_as_parameter(weight := vars(self).pop(name))  # In place, so that ties hold.
                self.register_parameter(name, weight)

    def _quantized_weights(self) -> dict[str, gs.QuantizedTensor]:
        table = internals.parameter_table(self)
        return {name: table[name] for name in self.weight_names if isinstance(table.get(name), gs.QuantizedTensor)}

    @contextmanager
    def _hiding_quantized_weights(self) -> Iterator[dict[str, gs.QuantizedTensor]]:
        """Yields the quantised weights, while `nn.Module`'s own code sees only the other parameters."""
        table, weights = internals.parameter_table(self), self._quantized_weights()
        table.update(dict.fromkeys(weights))
        try:
            yield weights
        finally:
            table.update(weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Gives each quantised weight the new device and nominal dtype in place, without dequantising it."""
        with self._hiding_quantized_weights() as weights:
            for weight in weights.values():
                probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
                dtype = probe.dtype if probe.dtype in NOMINAL_DTYPES else weight.dtype
                if (probe.device, dtype) != (weight.device, weight.dtype):
                    weight.data = weight._converted(probe.device, dtype)
            super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weights = self._quantized_weights()
        for name in weights:  # They come first.
            destination[prefix + name] = destination[f"{prefix}{name}_scale"] = None
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in weights.items():
            destination[prefix + name], destination[f"{prefix}{name}_scale"] = weight.codes, weight.scales

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        unexpected: list[str] = []
        with self._hiding_quantized_weights() as weights:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        taken: set[str] = set()
        for name, weight in weights.items():
            key = prefix + name
            pairs = [(key + codes, key + scales) for codes, scales in _SUFFIXES]
            keys = next((pair for pair in pairs if all(part in state_dict for part in pair)), (key,))
            taken.update(keys)
            if keys[0] not in state_dict:
                missing_keys += [key, f"{key}_scale"] * strict
                continue
            try:
                loaded = _weight_from([state_dict[part] for part in keys], weight)
                if local_metadata.get("assign_to_params_buffers"):
                    setattr(self, name, loaded)
                else:
                    weight.copy_(loaded.to(weight.device))  # In place, for captured graphs.
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key} does not fit a weight in {weight.format!r}: {error}")
        unexpected_keys += [key for key in unexpected if key not in taken]

    def _formats_repr(self) -> str:
        names = ("activation", "gate", "format", "activation_format", "recipe")
        return "".join(f", {name}={value!r}" for name in names if (value := self.__dict__.get(name)))


def _weight_from(parts: list[Tensor], like: gs.QuantizedTensor) -> gs.QuantizedTensor:
    """Returns a weight for the place of `like`, from codes and scales, a quantised tensor or plain values."""
    if len(parts) == 2:
        loaded = gs.QuantizedTensor.from_parts(parts[0], parts[1], like.format)._with_dtype(like.dtype)
    elif isinstance(parts[0], gs.QuantizedTensor):
        loaded = parts[0]
        if loaded.format != like.format:
            raise ValueError(f"it is in {loaded.format!r}, and would be rounded twice")
    elif parts[0].element_size() == 1:
        raise ValueError("it holds codes, and the state has no scales for them")
    else:
        loaded = gs.quantize(parts[0] if like.device.type == "meta" else parts[0].to(like.device), like.format)
    if loaded.shape != like.shape:
        raise ValueError(f"it has shape {tuple(loaded.shape)} and must have {tuple(like.shape)}")
    return loaded
