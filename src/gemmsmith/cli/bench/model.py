"""The `model` suite: a few layers of Transformers' models with random weights, converted and stock."""

import copy
import gc
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import gemmsmith as gs
from gemmsmith.cli.bench.measure import WrongResultError, turn_seconds
from gemmsmith.runtime import timing

_ATTENTION = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 256, "num_hidden_layers": 4}
_SMALL = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "num_experts": 8}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}

# Each with its model type, its sizes, and the experts implementations that stock Transformers may take.
MODELS: dict[str, tuple[str, dict[str, int], tuple[str, ...]]] = {
    "Llama-3-8B": ("llama", {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}, ("eager",)),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        {
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "num_key_value_heads": 4,
        },
        ("grouped_mm", "batched_mm"),
    ),
}
_CONTEXT = 256  # Tokens in the cache of a decode step.
_MOST_BATCHED_TOKENS = 64  # "batched_mm" copies an expert for each choice.


class Step(NamedTuple):
    kind: str  # "decode", "prefill" or "training".
    batch: int
    tokens: int = 1
    graph: bool = False

    def __str__(self) -> str:
        size = f"batch {self.batch}" if self.kind == "decode" else f"{self.batch}x{self.tokens} tokens"
        return f"{self.kind}, {size}, {'graph' if self.graph else 'eager'}"


STEPS = (
    *(Step("decode", batch, graph=graph) for graph in (True, False) for batch in (1, 16)),
    Step("prefill", 1, 4096),
    Step("training", 2, 2048),
)


class Row(NamedTuple):
    """One line of the report: a step's time in µs, or the bytes of the weights."""

    case: str
    ours: float
    stock: float
    ratio: float  # The stock model's time over ours, or our bytes over its.
    setting: str = ""
    spaced_ratio: float | None = None  # Of a sustained step: the ratio of single steps, with the GPU idle between them.


def build(name: str, device: str) -> Any:
    from transformers import AutoConfig, AutoModel

    kind, sizes, _ = MODELS[name]
    config = AutoConfig.for_model(kind, **_ATTENTION | sizes | (_SMALL if device == "cpu" else {}))
    with torch.device(device):
        return AutoModel.from_config(config, dtype=torch.bfloat16)


def _runner(model: Any, step: Step, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    from transformers import DynamicCache

    config, decodes = model.config, step.kind == "decode"
    positions = model.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None] + _CONTEXT * decodes)
    past = x.new_full((step.batch, config.num_key_value_heads, _CONTEXT, config.head_dim), 0.125)
    cache = DynamicCache() if decodes else None
    for index in range(config.num_hidden_layers if cache is not None else 0):
        cache.update(past, past, index)  # type: ignore[union-attr]

    # Later versions of Transformers call it "cache".
    kept = {"cache" if "cache" in inspect.signature(model.layers[0].forward).parameters else "past_key_values": cache}

    def run() -> torch.Tensor:
        hidden = x
        for layer in cache.layers if cache is not None else ():  # Every step is the same one.
            layer.keys = layer.values = past
        with torch.set_grad_enabled(step.kind == "training"):
            for layer in model.layers:
                hidden = layer(hidden, attention_mask=None, position_embeddings=positions, **kept)
        if step.kind == "training":
            hidden.backward(x)
            model.zero_grad()
        return hidden.detach()

    return run


def _under(model: Any, setting: str, run: Callable[[], torch.Tensor]) -> torch.Tensor:
    model.config._experts_implementation_internal = setting
    return run()


def check(case: str, result: torch.Tensor, expected: torch.Tensor) -> None:
    """A rounding can send a token to another expert, so this judges by the median token."""
    errors = (result.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    if not (error := float(errors.median())) < 0.1:
        raise WrongResultError(f"{case}: the converted model is off by {error:.2g}")


def _time(name: str, stock: Any, ours: Any, step: Step, device: str, seconds: float) -> Row:
    tokens = step.tokens if device == "cuda" else min(step.tokens, 16)
    x = torch.randn(step.batch, tokens, stock.config.hidden_size, dtype=torch.bfloat16, device=device)
    settings = [
        setting
        for setting in MODELS[name][2]
        if setting != "batched_mm" or step.batch * step.tokens <= _MOST_BATCHED_TOKENS
    ]
    calls: dict[str, list[Callable[[], Any]]] = {
        setting: [partial(_under, stock, setting, _runner(stock, step, x))] for setting in settings
    }
    calls["gemmsmith"] = [_runner(ours, step, x)]
    check(f"{name}, {step}", calls["gemmsmith"][0](), calls[settings[0]][0]())
    if device == "cpu":
        times = timing.host_us(calls, count=1, rounds=1)
    elif step.graph:
        times = timing.race(calls, seconds)
    else:
        times = timing.host_us(
            calls, count=4 if step.kind == "decode" else 1, rounds=max(3, round(40 * seconds)), until_done=True
        )
    best, spaced_ratio = min(settings, key=times.__getitem__), None
    if device == "cuda" and step.kind != "decode":
        spaced_ratio = times[best] / times["gemmsmith"]
        times = timing.sustained(calls, turn_seconds(seconds), eager=True)
        best = min(settings, key=times.__getitem__)
    return Row(
        f"{name}: {step}",
        times["gemmsmith"],
        times[best],
        times[best] / times["gemmsmith"],
        best * (len(MODELS[name][2]) > 1),
        spaced_ratio,
    )


def _weight_bytes(model: Any) -> int:
    def parts(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (weight.codes, weight.scales) if isinstance(weight, gs.QuantizedTensor) else (weight,)

    return sum(part.nbytes for weight in model.parameters() for part in parts(weight))


def _memory(name: str, stock: Any, format: str, device: str) -> Row:
    from gemmsmith.compat.transformers import convert

    def held(model: Any) -> int:
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else 0 if model is None else _weight_bytes(model)

    before, layers = held(None), copy.deepcopy(stock.layers)
    plain = held(layers) - before
    converted = held(convert(layers, format)) - before
    return Row(f"{name}: weights in {format}", converted, plain, converted / plain)


def rows(name: str, device: str, seconds: float) -> Iterator[Row]:
    from gemmsmith.compat.transformers import convert

    stock = build(name, device)
    yield from (_memory(name, stock, format, device) for format in ("fp8_block", "mxfp4"))
    ours = convert(copy.deepcopy(stock))
    yield from (_time(name, stock, ours, step, device, seconds) for step in STEPS)
