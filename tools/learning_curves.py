"""Trains a small dense model and a small MoE from one seed, in bf16 and with `recipe="fp8_block"`.

    python tools/learning_curves.py [--steps 600]

The text is Python's language reference, which comes with Python, and a token is a byte. It prints the loss on a
held-out tenth of the text as a Markdown table. A model is evaluated as it trains, in bf16 or FP8.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, get_cosine_schedule_with_warmup

from gemmsmith.compat.transformers import convert

SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 64}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 768},
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
}
LENGTH, POINTS = 128, 10


def texts() -> tuple[Tensor, Tensor]:
    """Returns the text to train on, and the held-out one. Some topics quote others, so each paragraph counts once."""
    paragraphs = list(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    parts = ([text for at, text in enumerate(paragraphs) if (at % 10 == 0) == is_held] for is_held in (False, True))
    train, held_out = (torch.tensor(list("\n\n".join(part).encode())) for part in parts)
    return train, held_out


def curve(family: str, recipe: str | None, steps: int, batch: int, device: str) -> list[float]:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **MODELS[family], num_key_value_heads=4, use_cache=False)
    model = convert(AutoModelForCausalLM.from_config(config).to(device), recipe=recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    train, held_out = (text.to(device) for text in texts())
    samples, held_out = train.unfold(0, LENGTH, 1), held_out.unfold(0, LENGTH, LENGTH)

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss  # type: ignore[no-any-return]

    losses = []
    for step, picked in enumerate(torch.randint(len(samples), (steps, batch)), 1):
        loss_of(samples[picked]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % (steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(loss_of(held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help=f"a multiple of {POINTS}")
    parser.add_argument("--batch", type=int, default=16)
    asked = parser.parse_args()
    runs = [(family, recipe) for family in MODELS for recipe in (None, "fp8_block")]
    train = partial(curve, steps=asked.steps, batch=asked.batch, device="cuda" if torch.cuda.is_available() else "cpu")
    with ProcessPoolExecutor(len(runs), get_context("spawn")) as pool:
        curves = list(pool.map(train, *zip(*runs, strict=True)))
    print("| step |", *(f"{asked.steps // POINTS * point} |" for point in range(1, POINTS + 1)))
    print("|---" * (POINTS + 1) + "|")
    for (family, recipe), losses in zip(runs, curves, strict=True):
        print(f"| {family}, {recipe or 'bf16'} |", *(f"{loss:.3f} |" for loss in losses))


if __name__ == "__main__":
    main()
