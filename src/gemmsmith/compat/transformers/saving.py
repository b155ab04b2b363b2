"""Makes `save_pretrained` write a converted model in compressed-tensors' layout, whole or not at all.

Importing this wraps Transformers' method, which saves every other model as before. A quantiser's hooks would not do:
they cannot take back a failed write, and miss a model of which only some layers were passed to `convert`.
"""

import functools
import inspect
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from gemmsmith import QuantizedTensor
from gemmsmith.compat.transformers.checkpoints.export import Held, exported
from gemmsmith.compat.transformers.converters import was_turned
from gemmsmith.nn.state import PARTS
from gemmsmith.nn.weights import QuantizableModule

_ABSENT = object()
_STOCK = PreTrainedModel.save_pretrained


class _Prepared:
    """Marks a model that is ours to save even after a merge has made it plain. Unpickling it imports this module."""


def prepare_for_saving(model: nn.Module) -> None:
    """Marks each Transformers model in `model` whose weights are no longer as Transformers holds them."""
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and any(map(_is_changed, owner.modules())):
            vars(owner)["_gemmsmith_saving"] = _Prepared()


def _is_changed(module: nn.Module) -> bool:
    return isinstance(module, QuantizableModule) and bool(module._quantized_weights() or was_turned(module))


@functools.wraps(_STOCK)
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = "_gemmsmith_saving" in vars(model) or any(map(_is_changed, model.modules()))
    if not is_ours or getattr(model, "_hf_peft_config_loaded", False):  # With adapters, only they are saved.
        return _STOCK(model, *args, **kwargs)
    _, *given = inspect.signature(_STOCK).bind(model, *args, **kwargs).arguments.items()
    options = dict(given)
    return _save(model, options.pop("kwargs", {}) | options)


PreTrainedModel.save_pretrained = _save_pretrained


def _save(model: Any, options: dict[str, Any]) -> None:
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint=True cannot hold quantised weights; leave it out")
    folder, original = Path(options.pop("save_directory")), options.get("save_original_format", True)
    weights = _quantized_weights(model)
    plain = _plain_state(model, options.get("state_dict"), weights)
    with _patched(model, _weight_conversions=None):  # Those of a load may dequantise, and cannot be undone.
        state, config = exported(model, weights, plain, original)
    options |= {"state_dict": state, "save_original_format": False}
    with ExitStack() as stack:
        stack.enter_context(_patched(model, hf_quantizer=None))
        stack.enter_context(_patched(model.config.get_text_config(decoder=True), quantization_config=_ABSENT))
        stack.enter_context(_patched(model.config, quantization_config=config or _ABSENT))
        _STOCK(model, stack.enter_context(_staged(folder, options.get("variant"))), **options)


def _quantized_weights(model: Any) -> dict[str, Held]:
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "base_layer"):
            raise ValueError(f"{prefix} has an adapter; save the PEFT model for the adapters, or merge them first")
        if not isinstance(module, QuantizableModule):
            continue
        if getattr(module, "activation", None) is not None:
            raise ValueError(f"{prefix} has an activation of its own, which no checkpoint's layout can say")
        with _in_memory(module):
            scale = getattr(module, "input_scale", None)
            for name, weight in module._quantized_weights().items():
                if weight is not getattr(module, name):
                    raise ValueError(
                        f"{prefix}.{name} is sharded; save before sharding, or with a distributed checkpoint"
                    )
                if weight.is_meta:
                    raise ValueError(f"{prefix}.{name} is on the meta device, and has no values to save")
                if weight._form.transposed != module.holds_turned:
                    raise ValueError(f"{prefix}.{name} has its blocks across its inputs, as no checkpoint's layout has")
                upright = weight.mT if module.holds_turned else weight.detach()
                found[f"{prefix}.{name}"] = Held(module, upright, scale)
    return found


@contextmanager
def _in_memory(module: nn.Module) -> Iterator[None]:
    if not hasattr(module, "_hf_hook") or not any(weight.is_meta for weight in module.parameters(recurse=False)):
        yield
        return
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    with align_module_device(module, "cpu"):
        yield


def _plain_state(model: Any, given: dict[str, Tensor] | None, weights: dict[str, Held]) -> dict[str, Tensor]:
    """Returns all but the quantised weights, as Transformers' own classes would hold it."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, QuantizableModule)}
    left_out = {key + suffix for key in weights for suffix in PARTS} | {f"{name}.input_scale" for name in modules}
    left_out |= set(model._keys_to_ignore_on_save or ())

    def drop_codes(module: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        """Drops each module's codes as it gives them, so that they never add up to a second copy of the weights."""
        for key in left_out & {prefix + name + suffix for name in module.weight_names for suffix in PARTS}:
            state.pop(key, None)

    with ExitStack() as stack:
        for module in modules.values():
            stack.enter_context(module.register_state_dict_post_hook(drop_codes))
        state = model.state_dict() if given is None else given
    state = {key: tensor for key, tensor in state.items() if key not in left_out}
    for key, tensor in state.items():
        is_codes = key.endswith(("qweight", "weight_packed")) or (
            tensor.itemsize == 1 and key.endswith(("weight", "proj"))
        )
        if is_codes or type(tensor) not in (Tensor, nn.Parameter):
            whose = "outside gemmsmith's layers" if isinstance(tensor, QuantizedTensor) else "by another library"
            raise ValueError(f"{key} is quantised or sharded {whose}, and cannot be saved beside gemmsmith's weights")
    state = remove_tied_weights_from_state_dict(state, model)
    state = {key: load_offloaded_parameter(model, key) if tensor.is_meta else tensor for key, tensor in state.items()}
    turned = {
        f"{prefix}.{name}" for prefix, layer in modules.items() if was_turned(layer) for name in layer.weight_names
    }
    return {key: tensor.mT.contiguous() if key in turned else tensor for key, tensor in state.items()}


@contextmanager
def _patched(owner: Any, **values: Any) -> Iterator[None]:
    def assign(values: dict[str, Any]) -> None:
        vars(owner).update(values)
        for name in [name for name, value in values.items() if value is _ABSENT]:
            del vars(owner)[name]

    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


@contextmanager
def _staged(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yields a folder of the same name, whose files replace those of `folder` once all of them are written."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            yield (staging := Path(scratch) / folder.resolve().name)
            files = {file.name: file for file in staging.iterdir()}
            ours = re.escape(f".{variant}" if variant else "")
            weights = re.compile(rf"model{ours}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{ours}\.json")
            # An earlier save's single file would be read in place of new shards.
            stale = [file for file in folder.iterdir() if weights.fullmatch(file.name)] if files else []
            for file in stale:
                file.unlink()
            for name in sorted(files, key=lambda name: bool(weights.fullmatch(name))):
                files[name].replace(folder / name)
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise
