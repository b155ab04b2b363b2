"""The layouts in which other tools store quantised weights, read in plain PyTorch with none of their packages.

`schemes.py` says what a layout is. `compressed.py` reads compressed-tensors' layouts and `writing.py` writes them,
`integers.py` reads AWQ's and GPTQ's, and `floats.py` reads ModelOpt's, DeepSeek's and gpt-oss's.
"""

from collections.abc import Callable

from gemmsmith.compat.transformers.layouts import compressed, floats, integers
from gemmsmith.compat.transformers.layouts.schemes import Layout, Settings

_METHODS: dict[str, Callable[[Settings], Layout]] = {
    "compressed-tensors": compressed.layout,
    "awq": integers.awq_layout,
    "gptq": integers.gptq_layout,
    "modelopt": floats.modelopt_layout,
    "fp8": floats.fp8_layout,
    "mxfp4": floats.gpt_oss_layout,
}


def layout_of(config: Settings) -> Layout:
    """Returns the layout that a checkpoint's `quantization_config` describes, or raises if we cannot honour it."""
    method = config.get("quant_method")
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise ValueError(f"quant_method={method!r} cannot be loaded; gemmsmith reads {', '.join(map(repr, _METHODS))}")
    return _METHODS[method.lower()](config)
