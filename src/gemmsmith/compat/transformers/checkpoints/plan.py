"""Decides what each layer of a model on `meta` will hold, and later loads the weights that Transformers cannot.

Whatever is wrong with a checkpoint is found while the plan is made, from its headers and its smallest tensors.
"""

import glob
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.checkpoints import routes
from gemmsmith.compat.transformers.checkpoints.files import (
    UNUSED,
    Checkpoint,
    Stored,
    checked_skeleton,
    decoded,
    fixed_input_scale,
    refusing,
)
from gemmsmith.compat.transformers.checkpoints.gathering import filled, gathered
from gemmsmith.compat.transformers.conversion import convert
from gemmsmith.compat.transformers.converters import is_stored_turned, was_turned
from gemmsmith.compat.transformers.layouts.schemes import Layout
from gemmsmith.nn import Linear
from gemmsmith.nn.weights import QuantizableModule


class _Source(NamedTuple):
    route: routes.Route
    is_turned: bool  # Whether the checkpoint has it as `[..., K, N]`.


class Plan:
    """Making one converts `model`. `targets` gives, for each key that `load` reads, a weight that it is for."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, layout: Layout | None, transforms: Sequence[Any],
        format: str | None, activation_format: str | None, ignore: Sequence[str],
    ) -> None:  # fmt: skip
        self._model, self._checkpoint = model, checkpoint
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._shapes = {name: tensor.shape for name, tensor in self._parameters.items()}  # Converting may turn some.
        self._stored: dict[str, Stored] = {}
        rename = routes.forward_rename(model, transforms)
        quantized = checkpoint.quantized_weights()
        self._sources = self._coded_sources(quantized, layout, [*transforms, *routes.per_expert_converters()])
        taken = {key for parts in quantized.values() for key in parts.values()}
        headers = {key: header for key, header in checkpoint.headers.items() if key not in taken}
        plain = self._plain_sources(headers, rename)
        if layout:
            self._check_complete(headers, rename, plain)
            self._check_applied(headers, rename)
        for name, source in self._sources.items():
            with refusing(name):
                self._hold_codes(name, source, name in plain)
        for name, other in model.all_tied_weights_keys.items():  # Transformers ties them only once they are loaded.
            if not {name, other} & self._sources.keys():
                setattr(*self._place(name), self._parameters[other])
        if format or activation_format:
            ignore = [*ignore, *self._unread_layers(plain)]
        convert(model, format, activation_format, ignore=ignore)
        self._claim(plain)
        self.targets = {key: name for name, source in self._sources.items() for key in self._keys_of(source.route)}
        self._owners = {name: self.targets[self._keys_of(source.route)[0]] for name, source in self._sources.items()}

    def names_loaded_with(self, target: str) -> list[str]:
        """Returns the weights that share a checkpoint's tensor with this one, and itself."""
        return [name for name, owner in self._owners.items() if owner == target]

    def load(self, name: str, device: Any) -> Tensor:
        """Gives a weight its values, and returns it."""
        source, (module, attribute) = self._sources[name], self._place(name)
        skeleton, first = getattr(module, attribute), self._stored.get(source.route.keys[0])
        is_turned = is_stored_turned(module) and not was_turned(module)
        with self._checkpoint.reading() as read:
            if first:
                reader = lru_cache(2)(partial(self._read_codes, read, device, source.is_turned))
                weight: Tensor = gathered(source.route, reader)._with_dtype(skeleton.dtype).clone()  # Off the file.
                scale = fixed_input_scale(first.scheme, {part: read(key) for part, key in first.keys.items()})
                if scale is not None and isinstance(module, Linear) and module.activation_format == "fp8":
                    module.input_scale = scale.to(device)
            else:
                upright = skeleton.detach().mT if is_turned else skeleton.detach()
                weight = filled(
                    upright, source.route, lambda key: read(key).mT if source.is_turned else read(key), device
                )
        setattr(module, attribute, nn.Parameter(weight.mT if is_turned else weight, skeleton.requires_grad))
        return getattr(module, attribute)  # type: ignore[no-any-return]

    def _claim(self, plain: dict[str, _Source]) -> None:
        """Takes the plain weights that are to be quantised or turned, and any that share a tensor with one of them."""
        keys = set()
        for name, source in plain.items():
            module, attribute = self._place(name)
            if isinstance(getattr(module, attribute), QuantizedTensor) or was_turned(module):
                keys.update(source.route.keys)
        for name, source in plain.items():
            if keys.intersection(source.route.keys):
                self._check_plain(name, source)
                self._sources[name] = source

    def _check_plain(self, name: str, source: _Source) -> None:
        with refusing(name):
            for key in source.route.keys:
                self._check_shape(name, source.route.shape(self._checkpoint.headers[key].shape[-1 - source.is_turned]))

    def _unread_layers(self, plain: dict[str, _Source]) -> list[str]:
        """Returns the layers that are left to Transformers, such as a new head, which needs initial values."""
        ties = self._model.all_tied_weights_keys
        read = {*self._sources, *plain, *ties, *ties.values()}
        names = [name for name, weight in self._parameters.items() if _is_weight(name, weight) and name not in read]
        return [glob.escape(name.rpartition(".")[0]) for name in names]

    def _place(self, name: str) -> tuple[Any, str]:
        prefix, _, attribute = name.rpartition(".")
        return self._model.get_submodule(prefix), attribute

    def _keys_of(self, route: routes.Route) -> list[str]:
        return [
            key for name in route.keys for key in (self._stored[name].keys.values() if name in self._stored else [name])
        ]

    def _read_codes(self, read: Callable[[str], Tensor], device: Any, is_turned: bool, key: str) -> QuantizedTensor:
        stored = self._stored[key]
        weight = decoded(stored.scheme, {part: read(key) for part, key in stored.keys.items()}, device)
        return _upright(weight, is_turned)

    def _coded_sources(
        self, quantized: dict[str, dict[str, str]], layout: Layout | None, transforms: Sequence[Any]
    ) -> dict[str, _Source]:
        rename = routes.forward_rename(self._model, transforms)
        skeletons: dict[Any, QuantizedTensor] = {}
        with self._checkpoint.reading() as read:
            for key, keys in quantized.items():
                # Others are of a part that the model does not build, such as layers that predict further tokens.
                if (name := rename(key)[0]) not in self._parameters:
                    continue
                with refusing(key):
                    if not layout:
                        raise ValueError(
                            "it has codes or scales, and no quantization_config says how to read them; if the "
                            "checkpoint has one, open it with gemmsmith.compat.transformers.from_pretrained"
                        )
                    parts = {part: read(part_key) for part, part_key in keys.items()}
                    scheme = layout([key.removesuffix(".weight"), name.rpartition(".")[0]], parts)
                    self._stored[key] = Stored(keys, scheme, checked_skeleton(scheme, parts, skeletons))
        shapes = {key: stored.skeleton.shape for key, stored in self._stored.items()}
        found = routes.routes(self._model, shapes, rename)
        for key in sorted(shapes.keys() - {key for route in found.values() for key in route.keys}):
            raise ValueError(
                f"{key} cannot be loaded: it does not fit into {rename(key)[0]}, whose other tensors may be missing, "
                "plain or of other shapes"
            )
        return {name: _Source(route, self._transposes(name, route, shapes)) for name, route in found.items()}

    def _plain_sources(self, headers: dict[str, Tensor], rename: routes.Rename) -> dict[str, _Source]:
        shapes = {key: header.shape for key, header in headers.items() if header.ndim in (2, 3)}
        sources = {}
        for name, route in routes.routes(self._model, shapes, rename).items():
            if name in self._parameters and _is_weight(name, self._parameters[name]):
                is_turned = self._transposes(name, route, shapes) != is_stored_turned(self._place(name)[0])
                if is_turned and len(route.keys) == 1 and len(route.matrices[0]) == 1:
                    *batch, rows, columns = shapes[route.keys[0]]
                    route = routes.whole(route.keys[0], (*batch, columns, rows))
                elif is_turned:
                    continue
                sources[name] = _Source(route, is_turned)
        return sources

    def _transposes(self, name: str, route: routes.Route, shapes: routes.Shapes) -> bool:
        if route.transpose is None:
            return False
        return not route.transpose.check_dims or shapes[route.keys[0]] != self._shapes[name]

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        *batch, rows, columns = self._shapes[name]
        wanted = (*batch, columns, rows) if is_stored_turned(self._place(name)[0]) else (*batch, rows, columns)
        if tuple(shape) != wanted:
            raise ValueError(f"the checkpoint has it as {tuple(shape)}, and the config asks for {wanted}")

    def _check_complete(self, headers: dict[str, Tensor], rename: routes.Rename, plain: dict[str, _Source]) -> None:
        """Refuses a checkpoint that lacks a weight, to which Transformers would give random values."""
        for name, source in plain.items():
            self._check_plain(name, source)
        found = {*self._sources, *plain, *self._model.all_tied_weights_keys}
        for name, converter, _ in map(rename, headers):
            targets = converter.target_patterns if converter else [""]
            found |= {name.replace(targets[0], target) if target else name for target in targets}
        found |= {source for name, source in self._model.all_tied_weights_keys.items() if name in self._sources}
        optional = self._model._keys_to_ignore_on_load_missing or ()
        for name in sorted(self._parameters.keys() - found):
            if not any(re.search(pattern, name) for pattern in optional):
                raise ValueError(
                    f"{name} is missing from the checkpoint, or is in a layout that gemmsmith does not read"
                )

    def _check_applied(self, headers: dict[str, Tensor], rename: routes.Rename) -> None:
        """Refuses a scale that the model has no place for, as AWQ's on an activation. Transformers would skip it."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        known = self._parameters | dict(self._model.named_buffers(remove_duplicate=False))
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        for key in headers:
            path = (name := rename(key)[0]).split(".")
            is_stray = name not in known and not any(re.search(pattern, name) for pattern in expected)
            if is_stray and "scale" in path[-1] and path[-1] not in UNUSED and ".".join(path[:-2]) in modules:
                raise ValueError(f"{key} cannot be loaded: it scales something that gemmsmith leaves as it is")

    def _hold_codes(self, name: str, source: _Source, is_partly_plain: bool) -> None:
        """Makes a layer ours, with a weight on `meta` that has the format and the size of the one to come."""
        if name not in self._parameters or is_partly_plain:
            raise ValueError("the model has no such weight, or the checkpoint has it both quantised and plain")
        (module, attribute), stored = self._place(name), [self._stored[key] for key in source.route.keys]
        route = source.route
        if source.is_turned:
            route = routes.whole(route.keys[0], stored[0].skeleton.mT.shape)
            self._sources[name] = source._replace(route=route)
        if len({piece.scheme.activation_format for piece in stored}) > 1:
            raise ValueError("its parts ask for inputs in different formats")
        weight = gathered(route, lambda key: _upright(self._stored[key].skeleton, source.is_turned))
        self._check_shape(name, weight.shape)
        if not isinstance(module, QuantizableModule):
            convert(module, "fp8_row")  # Any format would do, and this one takes every shape.
        if not isinstance(getattr(module, attribute), QuantizedTensor):
            raise ValueError(f"gemmsmith cannot hold the weight of a {type(module).__name__} quantised")
        if getattr(module, "interleaved", False) and len(route.matrices[0]) == 2:
            raise ValueError("the checkpoint has its gate and up apart, and the model has their rows in turn")
        for other in module.weight_names:
            if f"{name.removesuffix(attribute)}{other}" not in self._sources:
                raise ValueError(f"it is quantised, and {other} of the same experts is not")
        weight = weight._with_dtype(self._parameters[name].dtype)
        setattr(module, attribute, weight.mT if module.holds_turned else weight)
        scheme = stored[0].scheme
        # Experts have no fixed scale, and nor do layers that were stored as several, so their inputs stay in 16 bits.
        has_no_place = scheme.input_scale and (len(stored) > 1 or not isinstance(module, Linear))
        module.activation_format = None if has_no_place else scheme.activation_format


def _is_weight(name: str, tensor: Tensor) -> bool:
    return (tensor.ndim == 2 and name.endswith(".weight")) or (tensor.ndim == 3 and name.endswith("_proj"))


def _upright(weight: QuantizedTensor, is_turned: bool) -> QuantizedTensor:
    """Returns a checkpoint's weight as `[..., N, K]`."""
    if not is_turned:
        return weight
    if weight.format not in ("fp8", "fp8_block"):
        raise ValueError(f"it is stored transposed, and the blocks of {weight.format!r} then run across its inputs")
    return QuantizedTensor.from_parts(weight.codes.mT.contiguous(), weight.scales.mT, weight.format)
