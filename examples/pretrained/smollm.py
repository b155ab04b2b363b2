"""Runs a pretrained model in each format, and prints how well it agrees with the stock model. It downloads 270 MB."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmsmith.compat.transformers import from_pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [
    "Why is the sky blue, and why are sunsets red?",
    "Sunlight holds every colour. The molecules of the air scatter short waves far more than long ones, so blue light "
    "reaches your eyes from all parts of the sky. In the evening the light crosses much more air, most of the blue is "
    "scattered away before it arrives, and what is left looks orange or red.",
    "Write a Python function that counts the words in a text.",
    "def count_words(text):\n    counts = {}\n    for word in text.lower().split():\n"
    "        counts[word] = counts.get(word, 0) + 1\n    return counts\n\n"
    "It splits the text at white space, and returns a dictionary from each word to the number of times it occurs.",
    "A train covers 180 km in two and a half hours. How long does it need for 288 km?",
    "Its speed is 180 divided by 2.5, which is 72 km an hour. At that speed, 288 km take 288 divided by 72 hours. So "
    "the train needs four hours.",
    "How do I cook rice?",
    "Rinse one cup of rice until the water runs clear. Put it in a pot with one and a half cups of water and a little "
    "salt, and bring it to the boil. Cover the pot, turn the heat down, and leave it for twelve minutes. Then take it "
    "off the heat and let it rest for five more before you serve it.",
]
CHAT = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(TURNS)]
# The formats of the weights and of the inputs.
WEIGHTS_ONLY = None, "int8", "fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "nvfp4", "int4", "mxfp4"
CASES = [(format, None) for format in WEIGHTS_ONLY]
CASES += [("fp8_row", "fp8_row"), ("fp8_block", "fp8_group"), ("int8", "int8"), ("int4", "fp8_row")]

device = "cuda" if torch.cuda.is_available() else "cpu"
ids = AutoTokenizer.from_pretrained(NAME).apply_chat_template(CHAT, return_tensors="pt")["input_ids"].to(device)


@torch.no_grad()
def predictions(model):
    return model.to(device)(ids).logits[0].float().log_softmax(-1)


expected = predictions(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
print(f"over {len(expected)} tokens, against the stock model in fp32")
print(f"{'weights':<10} {'inputs':<10} {'MB':>4} {'same token':>10} {'mean KL':>8}")
for format, activation_format in CASES:
    model = from_pretrained(NAME, format=format, activation_format=activation_format, dtype=torch.bfloat16)
    result, size = predictions(model), model.get_memory_footprint() / 1e6
    same = (result.argmax(-1) == expected.argmax(-1)).float().mean()
    divergence = (expected.exp() * (expected - result)).sum(-1).mean()
    print(f"{format or 'bf16':<10} {activation_format or 'bf16':<10} {size:4.0f} {same:10.1%} {divergence:8.4f}")
