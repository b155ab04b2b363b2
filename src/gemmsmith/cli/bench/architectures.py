"""The models of the `model` and `requests` suites. Four layers with random weights stand for each."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gemmsmith.cli.bench.measure import WrongResultError

_COMMON = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 256}
_SMALL = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_experts": 8}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}

LAYERS = 4
GPT2 = "GPT-2 block"
CONFIGS: dict[str, tuple[str, dict[str, int]]] = {
    "Llama-3-8B": ("llama", {"hidden_size": 4096, "intermediate_size": 14336}),
    "Llama-3.2-1B": ("llama", {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64}),
    "Qwen3-1.7B": ("qwen3", {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"hidden_size": 2048, "num_key_value_heads": 4} | _EXPERTS),
}


class Gpt2Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(self.first_norm(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(F.gelu(self.up(self.second_norm(x)), approximate="tanh"))
        return result


def width_of(name: str, device: str) -> int:
    return _SMALL["hidden_size"] if device == "cpu" else 1024 if name == GPT2 else CONFIGS[name][1]["hidden_size"]


def build(name: str, device: str) -> Any:
    """On a CPU the model is tiny, and only shows that the suite runs."""
    from transformers import AutoConfig, AutoModel

    with torch.device(device):
        if name == GPT2:
            blocks = (Gpt2Block(width_of(name, device)) for _ in range(1 if device == "cpu" else LAYERS))
            return nn.Sequential(*blocks).bfloat16()
        kind, sizes = CONFIGS[name]
        fields = _COMMON | {"num_hidden_layers": LAYERS} | sizes | (_SMALL if device == "cpu" else {})
        return AutoModel.from_config(AutoConfig.for_model(kind, **fields), dtype=torch.bfloat16)


def check(case: str, result: Tensor, expected: Tensor, is_fp8: bool = False) -> None:
    """A rounding can send a token to another expert, so this judges by the median token.

    FP8 operands that are emulated in PyTorch move Llama's four random layers by 0.17.
    """
    errors = (result.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    if not (error := float(errors.median())) < (0.25 if is_fp8 else 0.1):
        raise WrongResultError(f"{case}: gemmsmith's model is off by {error:.2g}")
