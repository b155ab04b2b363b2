"""`from_pretrained`, which finds a checkpoint's quantisation settings and opens it through our quantiser."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import cached_file

from gemmsmith.compat.transformers.conversion import convert
from gemmsmith.compat.transformers.quantizer import GemmsmithConfig

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Files that hold the settings where config.json does not, and the method of each.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    activation_format: str | None = None,
    ignore: Iterable[str] | None = None,
    **keywords: Any,
) -> Any:
    """Returns a converted Transformers model from a folder or the hub, with any codes in its checkpoint as they are.

    It reads compressed-tensors, AWQ, GPTQ, ModelOpt, DeepSeek's and Qwen's FP8, and gpt-oss, and raises before it loads
    anything that it cannot honour. The formats quantise plain layers as they load, but for those in `ignore`, where
    None means the output head and the routers. Other keywords, such as `device_map` and `dtype`, go to Transformers.
    """
    if "quantization_config" in keywords:
        raise TypeError("quantization_config is not taken here; pass format, activation_format and ignore")
    ignore = GemmsmithConfig(format, activation_format, ignore).ignore  # Checked before any file is read.
    hub = {name: keywords[name] for name in _HUB_KEYWORDS if name in keywords}
    config, keywords = _config_and_keywords(name_or_folder, keywords)
    stored = _take_settings(config) or _side_settings(name_or_folder, hub)
    settings = GemmsmithConfig(format, activation_format, ignore, stored=stored)
    model_class = _class_of(config, keywords.get("trust_remote_code"))
    return model_class.from_pretrained(name_or_folder, config=config, quantization_config=settings, **keywords | hub)


def load_gpt_oss(name: str | os.PathLike[str], device: Any = "cpu", dtype: torch.dtype = torch.bfloat16) -> Any:
    """Loads a gpt-oss checkpoint from a folder or the hub. Its experts are in MXFP4, and all else is in `dtype`."""
    if (family := AutoConfig.from_pretrained(name).model_type) != "gpt_oss":
        raise ValueError(f"name={str(name)!r} is a {family} model, and must be gpt-oss")
    model = from_pretrained(name, dtype=dtype)
    for layer in model.model.layers:
        convert(layer.mlp.experts, "mxfp4")  # For a checkpoint in 16 bits.
    return convert(model.to(device))


def _config_and_keywords(name: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Gives the config the keywords that are its own, as Transformers does, and returns it with the others."""
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), keywords
    kept = {name: keywords.pop(name) for name in ("dtype", "torch_dtype") if name in keywords}
    config, others = AutoConfig.from_pretrained(given or name, return_unused_kwargs=True, **keywords)
    others.pop("name_or_path", None)
    return config, others | kept | {
        name: keywords[name] for name in ("trust_remote_code", "code_revision") if name in keywords
    }


def _take_settings(config: Any) -> dict[str, Any] | None:
    """Removes the settings from a config, so that Transformers picks no quantiser of its own, and returns them."""
    owners = config, config.get_text_config(decoder=True)
    found = [vars(owner).pop(key, None) for key in ("quantization_config", "compression_config") for owner in owners]
    settings = next(filter(None, found), None)
    if isinstance(settings, GemmsmithConfig):  # It is the config of a model that we loaded.
        return settings.stored
    if settings is not None and not isinstance(settings, dict):
        raise TypeError(f"quantization_config must be a dictionary of settings, not {settings!r}")
    if settings and "quant_method" not in settings and "quant_algo" in settings.get("quantization", settings):
        return settings | {"quant_method": "modelopt"}
    return settings


def _side_settings(name: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the settings from one of `SIDE_FILES`, if any. Offline, one that is not in the cache counts as absent."""
    optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    for file, method in SIDE_FILES.items():
        if path := cached_file(name, file, **optional, **hub):
            return {"quant_method": method, **json.loads(Path(path).read_bytes())}
    return None


def _class_of(config: Any, trust_remote_code: bool | None) -> Any:
    """Returns the class that saved the checkpoint, or else the family's causal language model."""
    name = next(iter(config.architectures or ()), "")
    saved = None if trust_remote_code else getattr(transformers, name, None)
    return saved if getattr(saved, "config_class", None) is type(config) else AutoModelForCausalLM
