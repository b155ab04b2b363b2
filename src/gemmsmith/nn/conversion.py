"""`convert`, which puts the linear layers of any model on gemmsmith, and may quantise them.

It decides what becomes of every layer, and checks that it can be done, before it changes any.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.frontend.quantized import is_plain
from gemmsmith.frontend.quantized.tensor import NOMINAL_DTYPES
from gemmsmith.frontend.sharded import is_dtensor
from gemmsmith.nn.adapters import is_adapter, is_wrapper
from gemmsmith.nn.classes import has_own_forward
from gemmsmith.nn.converters import Converter, LinearConverter
from gemmsmith.nn.loss import LinearCrossEntropy
from gemmsmith.nn.offloading import offloading_hooks
from gemmsmith.nn.quantizing import check_format, check_recipe, quantize_weight
from gemmsmith.nn.report import ADAPTER, IGNORED, SENSITIVE, note_reason, warn_of_misses
from gemmsmith.nn.weights import RecipeModule
from gemmsmith.runtime import hooks

Model = TypeVar("Model", bound=nn.Module)

CONVERTERS = (Converter(), LinearConverter())


def convert(
    model: Model,
    format: str | None = None,
    activation_format: str | None = None,
    *,
    recipe: str | None = None,
    ignore: Iterable[str] = (),
) -> Model:
    """Makes each `nn.Linear` of `model` a `gs.nn.Linear`, in place, and returns `model`.

    The modules stay the same objects, so hooks, ties and an optimiser's references hold. The formats apply to these
    layers and to `gs.nn`'s own. `ignore` holds glob patterns over the names of layers that are to stay as they are, and
    a match covers all beneath it. `summary` says which other layers were left, and why.

    A `format` freezes the weights, "fp8_block" too. To train in FP8, pass `recipe="fp8_block"` instead.

    >>> type(convert(nn.Sequential(nn.Linear(64, 8)), "fp8_row")[0].weight).__name__
    'QuantizedTensor'
    """
    ignore = checked_arguments(model, format, activation_format, recipe, ignore)
    convert_layers(model, format, activation_format, ignore)
    if recipe:
        apply_recipe(model, recipe, ignore)
    if format:
        for hook in hooks.after_quantizing:
            hook(model)
    return model


def checked_arguments(model: Any, format: Any, activation_format: Any, recipe: Any, ignore: Any) -> tuple[str, ...]:
    """Checks the arguments of a `convert`, and returns the patterns of `ignore`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_format("format", format, 128)
    check_format("activation_format", activation_format, 128)
    check_recipe(recipe, format, activation_format)
    patterns = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"ignore must be a list of glob patterns over the names of layers, not {ignore!r}")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    if unused := [pattern for pattern in patterns if not any(is_ignored(name, [pattern]) for name in names)]:
        warnings.warn(f"ignore has {unused}, and no layer has such a name; names are like {names[-1]!r}", stacklevel=3)
    return patterns


def is_ignored(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a glob pattern matches the name of a module, or that of one above it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


@dataclass
class Place:
    """A module, with what those above it mean for it."""

    name: str
    module: Any
    parent: nn.Module | None = None
    left: str | None = None  # Why it must stay as it is.
    is_offloaded: bool = False
    is_under_fsdp: bool = False


def places_in(model: nn.Module, ignore: Sequence[str]) -> list[Place]:
    """Returns each module once. One that has several names is left if it is left under any."""
    found: dict[int, Place] = {}
    for place in _walk(Place("", model), ignore):
        first = found.setdefault(id(place.module), place)
        first.left = first.left or place.left
    return list(found.values())


def _walk(place: Place, ignore: Sequence[str]) -> Iterator[Place]:
    module = place.module
    is_fsdp = any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in type(module).__mro__)
    above = IGNORED if is_ignored(place.name, ignore) else place.left
    place.is_offloaded |= bool(offloading_hooks(vars(module).get("_hf_hook")))
    place.is_under_fsdp |= is_fsdp
    place.left = above or ("FSDP made its class" if is_fsdp else None)
    place.left = place.left or ("its forward was replaced" if has_own_forward(module) else None)
    yield place
    for name, child in internals.child_table(module).items():
        if child is not None:
            left, path = above or (ADAPTER if is_adapter(module, name) else None), f"{place.name}.{name}".lstrip(".")
            yield from _walk(Place(path, child, module, left, place.is_offloaded, place.is_under_fsdp), ignore)


@dataclass
class _Layer:
    place: Place
    converter: Converter
    plain_because: str | None = None  # Why it becomes ours, and takes no format.

    @property
    def weights(self) -> list[Any]:
        table = internals.parameter_table(self.place.module)
        return [table.get(name) for name in self.converter.weight_names(self.place.module)]


def convert_layers(
    model: nn.Module, format: str | None, activation_format: str | None, ignore: Sequence[str],
    converters: Sequence[Converter] = CONVERTERS,
) -> None:  # fmt: skip
    """Converts each module by the first converter that matches it."""
    places, layers = places_in(model, ignore), []
    for place in places:
        if converter := next((converter for converter in converters if converter.matches(place.module)), None):
            layer = _Layer(place, converter)
            if place.is_offloaded and converter.has_codes(place.module):
                place.left = place.left or "its codes are offloaded"
            place.left = place.left or _foreign_weight(layer) or converter.obstacle(place.module)
            layers += [] if place.left else [layer]
    has_formats = bool(format or activation_format)
    if has_formats:
        _keep_plain(model, layers)
    for layer in layers:
        _check(layer, *((None, None) if layer.plain_because else (format, activation_format)))

    for place in places:
        if has_formats or place.left:
            note_reason(place.module, place.left)
    quantized: dict[int, nn.Parameter] = {}  # By the id of a plain weight, which lives until its last use.
    for layer in layers:
        takes_formats = has_formats and not layer.plain_because
        layer.converter.become(layer.place.module, takes_formats)
        note_reason(layer.place.module, layer.plain_because)
        if takes_formats:
            _apply_formats(layer.place.module, format, activation_format, quantized)
    if format:
        warn_of_misses(model, f"format={format!r}", lambda _, matrix: isinstance(matrix, gs.QuantizedTensor))


def apply_recipe(model: nn.Module, recipe: str, ignore: Sequence[str], sensitive: Sequence[str] = ()) -> None:
    """Gives the recipe to each layer that `convert_layers` has made ours, and that can train with it."""
    for place in places_in(model, ignore):
        module: Any = place.module
        if place.left or not isinstance(module, RecipeModule):
            continue
        if is_ignored(place.name, sensitive) or isinstance(place.parent, LinearCrossEntropy):
            note_reason(module, SENSITIVE)
        elif reason := module._recipe_obstacle():
            note_reason(module, reason)
        else:
            module.recipe = recipe
    warn_of_misses(model, f"recipe={recipe!r}", lambda layer, _: bool(getattr(layer, "recipe", None)))


def _foreign_weight(layer: _Layer) -> str | None:
    for weight in () if layer.converter.has_codes(layer.place.module) else layer.weights:
        if weight is None:
            return "its weight is computed"
        if type(weight) is nn.Parameter and weight.dtype not in NOMINAL_DTYPES:
            return f"its weight is {weight.dtype}"
        # Only a linear layer multiplies DTensors. Any other needs FSDP to gather its weights whole.
        is_linear = isinstance(layer.place.module, nn.Linear)
        is_sharded = is_dtensor(weight) and (is_linear or (layer.place.is_under_fsdp and weight.device_mesh.ndim == 1))
        if type(weight) not in (nn.Parameter, gs.QuantizedTensor) and not is_sharded:
            return f"its weight is a {type(weight).__name__}"
    return None


def _keep_plain(model: nn.Module, layers: list[_Layer]) -> None:
    """Finds the layers that cannot take a format. A layer that shares a weight with one of them cannot either."""
    everywhere = Counter(
        id(tensor) for module in model.modules() for tensor in internals.parameter_table(module).values()
    )
    for layer in layers:
        place = layer.place
        is_turned_stack = layer.converter.is_turned(place.module) and layer.weights[0].ndim > 2
        is_wrapped = place.parent is not None and is_wrapper(place.parent)
        if place.is_offloaded and any(is_plain(weight) and weight.is_meta for weight in layer.weights):
            layer.plain_because = "it is offloaded; quantise a model before dispatching it"
        elif is_turned_stack and (is_wrapped or any(everywhere[id(weight)] > 1 for weight in layer.weights)):
            layer.plain_because = "quantising would turn weights that an adapter or another layer relies on"
    # A weight that one layer holds turned would need blocks along both dimensions.
    uses = Counter(
        (id(weight), layer.converter.is_turned(layer.place.module))
        for layer in layers
        for weight in layer.weights
        if not layer.plain_because
    )
    for layer in layers:
        turned = layer.converter.is_turned(layer.place.module)
        if any(is_plain(weight) and uses[id(weight), turned] != everywhere[id(weight)] for weight in layer.weights):
            layer.plain_because = layer.plain_because or "its weight is tied to a module that is not quantised"


def _check(layer: _Layer, format: str | None, activation_format: str | None) -> None:
    name, module = f"model.{layer.place.name}".rstrip("."), layer.place.module
    has_formats = bool(format or activation_format)
    layer.converter.check(name, module, has_formats)
    if activation_format and isinstance(layer.place.parent, LinearCrossEntropy):
        raise ValueError(
            f"{name} is a fused loss's head, whose input cannot be quantised; use ignore=[{layer.place.name!r}]"
        )
    for weight in layer.weights if has_formats and not layer.converter.has_codes(module) else ():
        if is_dtensor(weight) and (format or not isinstance(module, nn.Linear)):
            raise TypeError(
                f"{name} has a {type(weight).__name__} as its weight; quantise a model before sharding it with FSDP2, "
                f"and under tensor parallelism use ignore=[{layer.place.name!r}]"
            )
        if format and not is_plain(weight) and weight.format != format:
            raise ValueError(f"{name} is in {weight.format!r} already, and format={format!r} would round it twice")
        width = weight.shape[-2 if layer.converter.is_turned(module) else -1]
        try:
            check_format(f"for {name}, format", format, width)
            check_format(f"for {name}, activation_format", activation_format, width)
        except ValueError as error:
            raise ValueError(f"{error}; use another format, or ignore=[{layer.place.name!r}]") from None


def _apply_formats(module: Any, format: str | None, activation_format: str | None, quantized: dict[int, Any]) -> None:
    if activation_format:
        module.activation_format = activation_format
        if activation_format != "fp8" and getattr(module, "input_scale", None) is not None:
            module.input_scale = None
    for name in module.weight_names:
        if format and is_plain(weight := getattr(module, name)):
            if id(weight) not in quantized:
                codes = (
                    quantize_weight(weight.mT, format).mT if module.holds_turned else quantize_weight(weight, format)
                )
                quantized[id(weight)] = nn.Parameter(codes, requires_grad=False)
            setattr(module, name, quantized[id(weight)])
