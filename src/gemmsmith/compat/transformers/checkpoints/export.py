"""Turns a model's quantised weights into the tensors and the `quantization_config` of a checkpoint.

Transformers only warns of keys that it does not know, and misreads some layouts that are valid. So where a reader would
get wrong numbers, the config has a key that compressed-tensors refuses, with the way out as its value. In a group it
stops Transformers. In a group's `weights`, which vLLM also checks, it stands for a layout that only we read.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.checkpoints import routes
from gemmsmith.compat.transformers.checkpoints.gathering import gathered, with_one_scale
from gemmsmith.compat.transformers.converters import is_llama4_experts, is_stored_turned
from gemmsmith.compat.transformers.layers import PlainExperts
from gemmsmith.compat.transformers.layouts.compressed import INPUTS, OURS
from gemmsmith.compat.transformers.layouts.writing import Written, written
from gemmsmith.formats.table import BY_ROWS
from gemmsmith.nn.weights import QuantizableModule

_GUARD = {"open_with_gemmsmith": "gemmsmith.compat.transformers.from_pretrained"}


class Held(NamedTuple):
    """A quantised weight of a model."""

    module: Any
    weight: QuantizedTensor  # As `[..., N, K]`.
    input_scale: Tensor | None


class _Entry(NamedTuple):
    """A quantised weight of a checkpoint."""

    sources: list[str]  # The model's weights that it has rows of.
    written: Written


def exported(
    model: Any, weights: Mapping[str, Held], plain: dict[str, Tensor], original: bool
) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """Returns a checkpoint's tensors and settings. With `original`, keys are those of the family's checkpoints."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    undone = [transform for transform in transforms if not isinstance(transform, PrefixChange)]
    apart = routes.joined_across(weights, plain, undone) if original else {*weights, *plain}
    kept = {key: tensor for key, tensor in plain.items() if key in apart}
    plain = kept | revert_weight_conversion(model, {key: plain[key] for key in plain if key not in apart})
    if not weights:
        return plain, None
    if model.config.model_type == "gpt_oss" and (native := _as_gpt_oss(model, weights)):
        return plain | native[0], native[1]
    entries = _entries(model, weights, apart, undone)
    tensors = {key: part for name, entry in entries.items() for key, part in _keyed(name, entry.written).items()}
    config = _config(model, weights, entries, plain)
    is_ours_alone = not all(entry.written.is_standard for entry in entries.values())
    is_ours_alone |= any(held.weight.ndim == 2 and is_stored_turned(held.module) for held in weights.values())
    if is_ours_alone or not _transformers_reads(model, weights, entries, plain, transforms):
        for group in config["config_groups"].values():
            (group["weights"] if is_ours_alone else group).update(_GUARD)
    return plain | tensors, config


def _as_gpt_oss(model: Any, weights: Mapping[str, Held]) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Returns gpt-oss's own layout, if all the experts are in MXFP4 and nothing else is quantised."""
    fits = all(
        held.weight.ndim == 3 and held.weight.format == "mxfp4" and not held.module.activation_format
        for held in weights.values()
    )
    if not fits or len(weights) != 2 * model.config.num_hidden_layers:
        return None
    tensors = {}
    for key, held in weights.items():
        parts = written(held.weight, None, None).parts
        tensors[f"{key}_blocks"] = parts["weight_packed"].unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = parts["weight_scale"]
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": plain, OURS: {"ignore": _left_alone(model)}}


def _entries(model: Any, weights: Mapping[str, Held], apart: set[str], transforms: Sequence[Any]) -> dict[str, _Entry]:
    """Gives each weight the family's keys, or the model's own where those would not give it back bit for bit."""
    shapes = {key: held.weight.shape for key, held in weights.items() if key not in apart}
    extra = [] if any(_is_inseparable(held.module) for held in weights.values()) else routes.per_expert_converters()
    found = routes.backward_routes(model, shapes, [*extra, *transforms])  # The last is tried first.
    spoilt = _not_given_back(model, shapes, found, [*transforms, *extra])
    spoilt |= {key for route in found.values() if _cuts(route, weights) for key in route.keys}
    entries = {}
    for name, route in found.items():
        if not spoilt.intersection(route.keys):
            held = weights[route.keys[0]]
            weight = gathered(route, lambda key: weights[key].weight)
            if weight.ndim == 2 and (weight.format == "nvfp4" or _has_fp8_beside(held)):
                weight = with_one_scale(weight)
            entries[name] = _Entry(route.keys, written(weight, held.module.activation_format, held.input_scale))
    for key in sorted(weights.keys() - {source for entry in entries.values() for source in entry.sources}):
        held = weights[key]
        entries[key] = _Entry([key], written(held.weight, held.module.activation_format, held.input_scale))
    return entries


def _not_given_back(
    model: Any, shapes: routes.Shapes, saved: Mapping[str, routes.Route], transforms: Sequence[Any]
) -> set[str]:
    """Returns the weights whose rows a load would not find, as where a family's renaming has no exact inverse."""
    saved_shapes = {name: route.shape(shapes[route.keys[0]][-1]) for name, route in saved.items()}
    loaded = routes.routes(model, saved_shapes, routes.forward_rename(model, transforms))
    return {key for key, shape in shapes.items() if key not in loaded or loaded[key].shape(shape[-1]) != shape}


def _is_inseparable(module: Any) -> bool:
    return bool(getattr(module, "interleaved", False)) or getattr(module, "down_proj_bias", None) is not None


def _has_fp8_beside(held: Held) -> bool:
    """Returns whether its module has a weight in "fp8", as the down one stays when a load joins gate and up."""
    return any(weight.format == "fp8" for weight in held.module._quantized_weights().values())


def _cuts(route: routes.Route, weights: Mapping[str, Held]) -> bool:
    """Returns whether a route cuts a block of scales, or joins layers that differ, if only in their one scale."""
    sources = [weights[key] for key in route.keys]
    if len(sources) > 1 and sources[0].weight.format in BY_ROWS:
        return True
    if len({(held.weight._form.format, held.module.activation_format, id(held.input_scale)) for held in sources}) > 1:
        return True
    is_cut = any(run.length % 128 and run.length < sources[0].weight.shape[-2] for run in route.matrices[0])
    is_joined = any(run.length % 128 for run in route.matrices[0][:-1])
    return sources[0].weight.format == "fp8_block" and (is_cut or is_joined)


def _layer_of(key: str) -> str:
    return key.removesuffix(".weight")


def _keyed(key: str, weight: Written) -> dict[str, Tensor]:
    def key_of(part: str) -> str:
        return key + part.removeprefix("weight") if part.startswith("weight") else f"{_layer_of(key)}.{part}"

    return {key_of(part): tensor for part, tensor in weight.parts.items()}


def _config(
    model: Any, weights: Mapping[str, Held], entries: Mapping[str, _Entry], plain: Mapping[str, Tensor]
) -> dict[str, Any]:
    members: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for key, entry in entries.items():
        members[json.dumps(entry.written.group), weights[entry.sources[0]].module.activation_format].append(key)
    groups, formats, patterns = {}, {}, _expert_patterns(weights, entries)
    for index, ((settings, activation_format), keys) in enumerate(members.items()):
        # Transformers matches the model's names, and vLLM the checkpoint's.
        names = {patterns.get(key, _layer_of(key)) for key in keys}
        names |= {_layer_of(source) for key in keys for source in entries[key].sources if source.endswith(".weight")}
        groups[f"group_{index}"] = json.loads(settings) | {"targets": sorted(names) if len(members) > 1 else ["Linear"]}
        if activation_format and activation_format not in INPUTS:
            formats[f"group_{index}"] = activation_format
    quantized = {_layer_of(key) for key in weights}
    ignore = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)} - quantized
    ignore |= {_layer_of(key) for key, tensor in plain.items() if tensor.ndim == 2 and key.endswith(".weight")}
    packings = {group["format"] for group in groups.values()}
    exact = {_layer_of(key): entry.written.exact_global_scale for key, entry in entries.items()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(ignore),
        "kv_cache_scheme": None,
        OURS: {
            "activation_formats": formats,
            "global_scales": {name: scale for name, scale in exact.items() if scale is not None},
            "ignore": _left_alone(model),
        },
    }


def _expert_patterns(weights: Mapping[str, Held], entries: Mapping[str, _Entry]) -> dict[str, str]:
    """Returns one pattern for a projection of all a layer's experts, where they are stored alike."""
    keys_of: dict[str, list[str]] = defaultdict(list)
    for key, entry in entries.items():
        if weights[entry.sources[0]].weight.ndim == 3 and (match := re.fullmatch(r"(.*)\.\d+\.(\w+)\.weight", key)):
            keys_of[rf"re:{re.escape(match[1])}\.\d+\.{match[2]}$"].append(key)
    return {
        key: pattern
        for pattern, keys in keys_of.items()
        if all(entries[key].written.group == entries[keys[0]].written.group for key in keys)
        for key in keys
    }


def _left_alone(model: Any) -> list[str]:
    """Returns the layers that do not run on gemmsmith, which our loader then leaves alone too."""
    return [
        name
        for name, module in model.named_modules()
        if not isinstance(module, QuantizableModule | PlainExperts)
        and (isinstance(module, nn.Linear | Conv1D) or hasattr(module, "has_gate") or is_llama4_experts(module))
    ]


def _transformers_reads(
    model: Any, weights: Mapping[str, Held], entries: Mapping[str, _Entry], plain: Mapping[str, Tensor],
    transforms: Sequence[Any],
) -> bool:  # fmt: skip
    """Returns whether Transformers, from 5.17 on, gives every weight its values. It dequantises stacked experts."""
    rename, experts = routes.forward_rename(model, transforms), []
    for key, entry in entries.items():
        module, (name, converter, _) = weights[entry.sources[0]].module, rename(key)
        if entry.sources[0].endswith(".weight"):
            parts = {rename(part)[0].rpartition(".")[0] for part in _keyed(key, entry.written)}
            if converter or {name} != set(entry.sources) or len(parts - {_layer_of(name), _prefixless(model, name)}):
                return False
        elif not is_llama4_experts(module):  # Llama 4's become linear layers.
            if not converter:
                return False
            experts.append(entry.written.group)
        if _overhangs(entry.written, weights[entry.sources[0]].weight):
            return False
    if experts and not (all(group == experts[0] for group in experts) and _dequantizes_right(experts[0])):
        return False
    stock_llama4 = (
        layer for layer in model.modules() if is_llama4_experts(layer) and not getattr(layer, "format", None)
    )
    # Any other tensor that it would join or split is dropped, unless the weights are in FP8.
    is_fp8 = all(entry.written.group["format"] == "float-quantized" for entry in entries.values())
    return not any(stock_llama4) and (is_fp8 or not any(rename(key)[1] for key in plain if key.endswith(".weight")))


def _prefixless(model: Any, key: str) -> str:
    return _layer_of(key).removeprefix(f"{model.base_model_prefix}.")


def _overhangs(stored: Written, weight: QuantizedTensor) -> bool:
    return bool(weight.shape[-1] % stored.group["weights"].get("group_size", 1))


def _dequantizes_right(group: Mapping[str, Any]) -> bool:
    """Returns whether Transformers gives experts that are stored so their values.

    For experts it knows no zero points, global scales or unpacked integers, and one FP8 scale at most to a row.
    """
    if group["format"] == "float-quantized":
        return group["weights"]["strategy"] in ("tensor", "channel")
    return group["format"] in ("pack-quantized", "mxfp4-pack-quantized") and group["weights"]["symmetric"]
