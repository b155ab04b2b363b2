"""Runs a pretrained model converted, and prints how well it agrees with the stock model. It downloads 270 MB."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmsmith.compat.transformers import convert

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "user", "content": "Why is the sky blue, and why are sunsets red?"},
    {
        "role": "assistant",
        "content": "Sunlight holds every colour. The molecules of the air scatter short waves far more than long ones, "
        "so blue light reaches your eyes from all parts of the sky. In the evening the light crosses much more air, "
        "most of the blue is scattered away before it arrives, and what is left looks orange or red.",
    },
]

device = "cuda" if torch.cuda.is_available() else "cpu"
stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)
ids = AutoTokenizer.from_pretrained(NAME).apply_chat_template(CHAT, return_tensors="pt")["input_ids"].to(device)


@torch.no_grad()
def predictions(model):
    return model(ids).logits[0].float().log_softmax(-1)


expected = predictions(stock)
print(f"over {len(expected)} tokens: how often the likeliest next one is the same, and the mean KL divergence")
for format in (None, "fp8_row", "mxfp4"):
    result = predictions(convert(copy.deepcopy(stock), format))
    same = (result.argmax(-1) == expected.argmax(-1)).float().mean()
    divergence = (expected.exp() * (expected - result)).sum(-1).mean()
    print(f"{format or 'bf16':<8} {same:6.1%} {divergence:8.4f}")
