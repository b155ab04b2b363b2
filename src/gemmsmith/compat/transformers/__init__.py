"""Hugging Face Transformers 5 on gemmsmith. It needs Transformers 5.17 or later."""

from importlib.util import find_spec

if not find_spec("transformers"):
    raise ModuleNotFoundError(
        'this module needs Transformers; run: pip install "transformers>=5.17,<6"', name="transformers"
    )

from gemmsmith.compat.transformers.conversion import convert
from gemmsmith.compat.transformers.experts import register
from gemmsmith.compat.transformers.pretrained import from_pretrained, load_gpt_oss
from gemmsmith.compat.transformers.quantizer import GemmsmithConfig

__all__ = ["GemmsmithConfig", "convert", "from_pretrained", "load_gpt_oss", "register"]
