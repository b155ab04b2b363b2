"""The base of modules whose weights may be quantised.

Such a weight is one frozen parameter, and the module's state holds its parts as plain tensors, as checkpoints do. Each
further key, such as `weight_scale`, is an attribute that reads the weight. It is also the name of an empty buffer,
since distributed checkpoints rename and broadcast only the keys of parameters and buffers.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.formats.table import BY_ROWS
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.frontend.sharded import is_dtensor
from gemmsmith.nn import adapters, offloading, sharding, state


class _Part:
    """The attribute for one part of a quantised weight."""

    def __init__(self, name: str, suffix: str) -> None:
        self._name, self._suffix = name, suffix

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self
        weight, key = module._quantized_weights().get(self._name), self._name + self._suffix
        if weight is None or self._suffix not in state.suffixes_of(weight):
            raise AttributeError(key)
        marker = internals.buffer_table(module).get(key)
        if weight.is_meta and marker is not None and not marker.is_meta:
            return marker  # The weight is offloaded, and Accelerate cannot move a buffer that is on `meta`.
        return sharding.stored_part(internals.parameter_table(module)[self._name], self._suffix)


class RecipeModule(nn.Module):
    """A module that can train in FP8."""

    recipe: str | None = None

    def _recipe_obstacle(self) -> str | None:
        """Says why this module cannot take a recipe, or returns None if it can."""
        return None


class QuantizableModule(RecipeModule):
    """A module whose parameters named in `weight_names` may each be a `QuantizedTensor`."""

    weight_names: tuple[str, ...] = ()
    holds_turned = False  # Whether the weights are `[..., K, N]`.
    activation_format: str | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for key, (name, suffix) in cls._part_keys().items():
            setattr(cls, key, _Part(name, suffix))

    @classmethod
    def _part_keys(cls) -> dict[str, tuple[str, str]]:
        return {name + suffix: (name, suffix) for name in cls.weight_names for suffix in state.PARTS if suffix}

    @property
    def format(self) -> str | None:
        """The format of the weights, or None if they are plain."""
        return next((weight.format for weight in self._quantized_weights().values()), None)

    def _recipe_obstacle(self) -> str | None:
        has_format = self.format or self.activation_format
        return "it has a format, and so takes no recipe" if has_format else super()._recipe_obstacle()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.weight_names:
            if isinstance(value, gs.QuantizedTensor) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            elif hasattr(value, "to_local") and sharding.held_by(value) is None and self._holds_whole(name):
                sharding.keep_codes(value, getattr(self, name))
                internals.parameter_table(self)[name] = None  # So that `register_parameter` takes it.
                return super().__setattr__(name, value)  # FSDP2 checks that the buffers' names have not changed.
        elif isinstance(getattr(type(self), name, None), _Part):
            raise AttributeError(f"{name} is a copy of part of a weight; assign a QuantizedTensor to the weight")
        super().__setattr__(name, value)
        if name == "_hf_hook":  # Accelerate has just moved the weights, without telling the module.
            offloading.join_offloaded_parts(value, self._quantized_weights())
        if name in self.weight_names or name in ("_hf_hook", "forward"):
            self._follow_weights()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Refuses to let a style of tensor parallelism, which calls this, shard a quantised weight."""
        if is_dtensor(param) and self._holds_whole(name) and sharding.held_by(param) is None:
            raise TypeError(
                f"{name} is in {self.format!r}, and tensor parallelism by DTensor takes only plain weights; leave out "
                "format, or shard the weight with narrow and use gs.distributed"
            )
        super().register_parameter(name, param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a pickle that holds the quantised weights and their format as plain attributes."""
        super().__setstate__(state)
        vars(self).pop("format", None)
        for name in self.weight_names:
            if isinstance(vars(self).get(name), gs.QuantizedTensor):
                internals.mark_as_parameter(weight := vars(self).pop(name))  # In place, so that ties hold.
                self.register_parameter(name, weight)
        self._follow_weights()

    def _follow_weights(self) -> None:
        """Keeps an empty buffer for each key that the weights add to the state, and tells other tools of them."""
        buffers, weights = internals.buffer_table(self), self._quantized_weights()
        for key, (name, suffix) in self._part_keys().items():
            if name not in weights or suffix not in state.suffixes_of(weights[name]):
                buffers.pop(key, None)
            elif key not in buffers or buffers[key].numel() or buffers[key].device != weights[name].device:
                buffers[key] = torch.empty(0, dtype=torch.uint8, device=weights[name].device)
        for weight in weights.values():
            weight._holders = weight._holders or weakref.WeakSet()
            weight._holders.add(self)
            adapters.watch_wrappers()
            offloading.teach_device_maps()

    def _on_merge(self, weight: Tensor) -> None:
        """Makes the whole module plain once one weight is, inputs included: the adapter was trained on plain ones."""
        if any(weight is internals.parameter_table(self).get(name) for name in self.weight_names):
            for name in self.weight_names:
                if self._holds_whole(name):
                    (other := getattr(self, name))._become_plain(other.dequantize(other.dtype))
            self.activation_format = None
            if internals.buffer_table(self).get("input_scale") is not None:
                self.input_scale: Tensor | None = None
            self._follow_weights()

    def _quantized_weights(self) -> dict[str, gs.QuantizedTensor]:
        """Returns the quantised weights by name. Of one that is sharded, it returns this rank's rows."""
        table = internals.parameter_table(self)
        return {name: held for name in self.weight_names if (held := sharding.held_by(table.get(name))) is not None}

    def _holds_whole(self, name: str) -> bool:
        return isinstance(internals.parameter_table(self).get(name), gs.QuantizedTensor)

    @contextmanager
    def _hiding_quantized_weights(self, names: Iterable[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yields the quantised weights, or those named, and hides them and the empty buffers from `nn.Module`."""
        table, buffers = internals.parameter_table(self), internals.buffer_table(self)
        weights = {name: table[name] for name in (self._quantized_weights() if names is None else names)}
        markers = {key: buffers.pop(key) for key in self._part_keys() if key in buffers}
        table.update(dict.fromkeys(weights))
        try:
            yield weights
        finally:
            table.update(weights)
            buffers.update(markers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Gives each quantised weight the new device and nominal dtype in place, without dequantising it."""
        whole = [name for name in self.weight_names if self._holds_whole(name)]
        with self._hiding_quantized_weights(whole) as weights:
            for weight in weights.values():
                probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
                dtype = probe.dtype if probe.dtype in NOMINAL_DTYPES else weight.dtype
                if (probe.device, dtype) != (weight.device, weight.dtype):
                    weight.data = weight._converted(probe.device, dtype)
            super()._apply(fn, recurse)
        self._follow_weights()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._hiding_quantized_weights(held := self._quantized_weights()) as weights:
            for name, weight in weights.items():
                for suffix in state.suffixes_of(held[name]):
                    destination[prefix + name + suffix] = sharding.stored_part(weight, suffix)
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        unexpected: list[str] = []
        with self._hiding_quantized_weights(weights := self._quantized_weights()):
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected, error_msgs
            )
        for name, weight in weights.items():
            key = prefix + name
            keys = state.entries_for(key, state_dict)
            unexpected = [other for other in unexpected if other not in keys.values()]
            # Distributed checkpoints fill a missing key with its empty buffer.
            parts = {part: state_dict[key] for part, key in keys.items() if state_dict[key].shape != (0,)}
            try:
                sharding.check_ranks_agree(parts, weight)
                parts = sharding.own_rows(parts, getattr(self, name))
                if "codes" in parts:
                    self._load(name, state.weight_from(parts, weight), local_metadata.get("assign_to_params_buffers"))
                else:
                    absent = [end for end in state.suffixes_of(weight) if state.PARTS[end] not in parts]
                    missing_keys += [key + suffix for suffix in absent] * strict
                    state.check_unchanged(parts, weight)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{key} does not fit a weight in {weight.format!r}: {error}")
        markers = [prefix + key for key in self._part_keys() if key in internals.buffer_table(self)]
        unexpected_keys += [key for key in unexpected if key not in markers or state_dict[key].numel()]

    def _load(self, name: str, loaded: gs.QuantizedTensor, assign: bool) -> None:
        weight = self._quantized_weights()[name]
        if not self._holds_whole(name) and BY_ROWS.get(loaded._form.format) == weight._form.format:
            loaded = loaded._by_rows()  # The global scale of a rank's only row looks like one for the matrix.
        if assign:
            setattr(self, name, sharding.in_place_of(getattr(self, name), loaded))
        elif loaded._form[:2] == weight._form[:2]:
            weight.copy_(loaded.to(weight.device))  # In place, for captured graphs.
        elif not self._holds_whole(name):
            raise ValueError("it is another variant of the format; load it before sharding")
        else:  # Another variant of the format, whose parts have other shapes.
            weight.data = loaded.to(weight.device, copy=True)._with_dtype(weight.dtype)
            self._follow_weights()

    def _formats_repr(self) -> str:
        names = ("activation", "gate", "format", "activation_format", "recipe")
        values = vars(self) | {"format": self.format}
        return "".join(f", {name}={value!r}" for name in names if (value := values.get(name)))
