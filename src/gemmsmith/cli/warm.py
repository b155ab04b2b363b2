"""`gemmsmith warm`: builds a Transformers model with no weights, converts it, and runs it under `gs.warm`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.api.explain import target_gpu
from gemmsmith.backends import disk_cache

_TRITON_CACHE = "Triton's cache, TRITON_CACHE_DIR"
_EXAMPLE_TOKENS = 2  # With one, an input for each token looks like one for them all.


class Request(NamedTuple):
    model: str
    max_tokens: int
    gpu: str
    dtype: torch.dtype | None
    format: str | None
    activation_format: str | None
    backward: bool


def run(request: Request) -> None:
    if not 1 <= request.max_tokens < 2**31:
        raise ValueError(f"--max-tokens {request.max_tokens} must be from 1 to 2^31 - 1")
    if request.model.startswith((".", os.sep)) or request.model.endswith(".json"):
        os.stat(request.model)  # Transformers would take a path that is missing for a name on the hub.
    if not find_spec("transformers"):
        raise ValueError('warm needs Transformers; run: pip install "transformers>=5.17,<6"')
    gpu = target_gpu(request.gpu)
    on_hopper = "hopper" in gpu.backends
    if on_hopper and (advice := backends.backend_named("hopper").missing()):
        raise ValueError(advice)
    if on_hopper and not disk_cache.is_writable():
        raise ValueError(f"the kernel cache {disk_cache.folder()} cannot be written; set GEMMSMITH_CACHE_DIR")

    with gs.warm(request.max_tokens, gpu=request.gpu):
        model = _converted(request)  # Quantising the weights takes a kernel too.
        _run_example(model, request)
    place = str(disk_cache.folder()) if on_hopper else _TRITON_CACHE
    is_quantized = any(isinstance(weight, gs.QuantizedTensor) for weight in model.parameters())
    if on_hopper and is_quantized and model.dtype == torch.float32:
        place += f" and in {_TRITON_CACHE}"  # Triton takes fp32 beside a quantised operand.
    print(f"The kernels for 1 to {request.max_tokens:,} tokens on the {gpu.name} are in {place}.")


def _run_example(model: Any, request: Request) -> None:
    tokens = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.int64, device="meta")
    try:
        with torch.no_grad():
            model.eval()(tokens)
        if request.backward:
            model.train()(tokens, labels=tokens).loss.backward()
    except Exception as error:  # It is the model's code, and may want the values of tensors.
        advice = "call it inside gs.warm on a GPU"
        raise ValueError(f"{request.model} cannot run without weights ({_gist(error)}); {advice}") from error


def _converted(request: Request) -> Any:
    """Returns the model as loading and converting it would, but on the meta device."""
    from transformers.quantizers import AutoHfQuantizer

    from gemmsmith.compat.transformers import convert
    from gemmsmith.compat.transformers.pretrained import SIDE_FILES

    model, quantization = _built(request)
    if (method := quantization.get("quant_method")) == "fp8":
        AutoHfQuantizer.from_config(quantization, pre_quantized=True).preprocess_model(model)
    elif (method, model.config.model_type) == ("mxfp4", "gpt_oss"):  # As `load_gpt_oss` leaves it.
        for layer in model.model.layers:
            convert(layer.mlp.experts, "mxfp4")
    elif quantization or any((_folder(request) / file).is_file() for file in SIDE_FILES):
        return _loaded(request, f"quant_method={method!r}" if quantization else "quantisation settings")
    return convert(model, request.format, request.activation_format)


def _folder(request: Request) -> Path:
    path = Path(request.model)
    return path.parent if path.is_file() else path


def _loaded(request: Request, settings: str) -> Any:
    """Loads a checkpoint on the CPU, since only its tensors say which variant of a format each layer has."""
    from gemmsmith.compat.transformers import from_pretrained

    folder = _folder(request)
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise ValueError(
            f"{request.model} has {settings}, so its kernels depend on its tensors; give a folder with its weights"
        )
    formats: dict[str, Any] = {"format": request.format, "activation_format": request.activation_format}
    return from_pretrained(folder, **formats, dtype=request.dtype or "auto", trust_remote_code=False).to("meta")


def _built(request: Request) -> tuple[Any, dict[str, Any]]:
    """Returns the plain model, and the settings with which its checkpoint was quantised."""
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(request.model, trust_remote_code=False)
        quantization = dict(vars(config).pop("quantization_config", None) or {})
        with torch.device("meta"):
            dtype = request.dtype or config.dtype or torch.bfloat16
            return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False), quantization
    except Exception as error:  # A bad field raises whatever the code that first reads it does.
        raise ValueError(
            f"Transformers builds no causal language model from {request.model}: {_gist(error)}"
        ) from error


def _gist(error: Exception) -> str:
    """Returns the start of an error, since some of Transformers' go on to list every model that it knows."""
    return " ".join(line.strip() for line in str(error).splitlines()[:2] if len(line) < 500) or type(error).__name__
