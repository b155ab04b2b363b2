"""The `model` suite: `gs.compile` of an unmodified model, against `torch.compile` of it or the eager model."""

import copy
import inspect
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith as gs
from gemmsmith import internals
from gemmsmith.cli.bench.architectures import GPT2, build, check, width_of
from gemmsmith.cli.bench.measure import peak_bytes, turn_seconds
from gemmsmith.runtime import timing

OURS = "gemmsmith"

_CONTEXT = 256  # Tokens in the cache of a decode step.
_LORA_RANK = 16

Step = Callable[[], Tensor]


class Case(NamedTuple):
    model: str
    kind: str  # "training", "LoRA", "prefill" or "decode".
    batch: int
    tokens: int = 1
    format: str | None = None  # Of our weights. The rival has the same values in bf16.
    our_experts: bool = False  # Whether our model has `experts_implementation="gemmsmith"`.
    recipe: str | None = None
    eager: bool = False  # Whether neither model is compiled.

    def __str__(self) -> str:
        size = f"batch {self.batch}" if self.kind == "decode" else f"{self.batch}x{self.tokens} tokens"
        variant = f" in {self.format}" if self.format else " with our experts" if self.our_experts else ""
        variant += f" with recipe {self.recipe}" * bool(self.recipe) + ", eager" * self.eager
        return f"{self.model}{variant}: {self.kind}, {size}"

    @property
    def trains(self) -> bool:
        return self.kind in ("training", "LoRA")


CASES = (
    *(Case(name, "training", 2, 4096) for name in ("Llama-3-8B", "Qwen3-30B-A3B")),
    Case("Qwen3-1.7B", "training", 4, 4096),
    Case(GPT2, "training", 16, 1024),
    *(Case("Llama-3-8B", "LoRA", 2, 4096, format) for format in (None, "int4")),
    *(Case(name, "prefill", 1, 4096) for name in ("Llama-3-8B", "Qwen3-1.7B")),
    *(Case(name, "decode", batch) for name in ("Llama-3-8B", "Llama-3.2-1B", "Qwen3-30B-A3B") for batch in (1, 16)),
    *(Case("Llama-3-8B", "decode", 1, 1, format) for format in ("int4", "mxfp4", "fp8_block")),
    Case("Qwen3-30B-A3B", "training", 2, 4096, our_experts=True),
    *(Case("Llama-3-8B", "training", 2, 4096, recipe="fp8_block", eager=eager) for eager in (False, True)),
)
CPU_CASES = Case(GPT2, "training", 2, 8), Case("Llama-3-8B", "decode", 2, 1, "int4")  # Compiling is slow there.


class Row(NamedTuple):
    """One line of the report. Times of a step are in µs."""

    case: str
    ours: float
    stock: float
    ratio: float  # The rival's time over ours.
    setting: str  # Which rival was fastest.
    spaced_ratio: float | None  # Of a sustained step: the ratio of single steps, with the GPU idle between them.
    memory_ratio: float | None  # Our peak in a step, weights aside, over that of `torch.compile`.
    first_call_ratio: float  # Our time over that of `torch.compile`, with whatever the caches hold.


class Race(NamedTuple):
    """A case whose contenders have each run once."""

    case: Case
    steps: dict[str, Step]
    first_seconds: dict[str, float]


def _models(case: Case, device: str) -> tuple[Any, Any]:
    """Returns the rival's model and ours, which are one unless ours is converted."""
    stock = ours = build(case.model, device)
    if case.format:
        ours = gs.nn.convert(copy.deepcopy(stock), case.format)
        with torch.no_grad():
            for name, weight in ours.named_parameters():
                stock.get_parameter(name).copy_(
                    weight.dequantize() if isinstance(weight, gs.QuantizedTensor) else weight
                )
    if case.recipe:
        from gemmsmith.compat.transformers import convert

        ours = convert(copy.deepcopy(stock), recipe=case.recipe)
    if case.kind != "LoRA":
        return stock, ours
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear")
    adapted = get_peft_model(stock, config)
    return adapted, adapted if ours is stock else get_peft_model(ours, config)


def _step(case: Case, model: Any, compiler: Callable[..., Any], x: Tensor, experts: str | None) -> Step:
    from transformers import StaticCache

    options: dict[str, Any] = {}
    lengths: list[Tensor] = []
    layers = model if case.model == GPT2 else model.layers
    if case.model != GPT2:
        positions = torch.arange(case.tokens, device=x.device)[None] + (_CONTEXT - 1) * (case.kind == "decode")
        options = {"attention_mask": None, "position_embeddings": model.rotary_emb(x, positions)}
    if case.kind == "decode":
        cache, config = StaticCache(config=model.config, max_cache_len=_CONTEXT), model.config
        past = x.new_full((case.batch, config.num_key_value_heads, _CONTEXT - 1, config.head_dim), 0.125)
        for layer in range(config.num_hidden_layers):
            cache.update(past, past, layer)
        # Later versions of Transformers call it "cache".
        options["cache" if "cache" in inspect.signature(layers[0].forward).parameters else "past_key_values"] = cache
        lengths = [layer.cumulative_length for layer in cache.layers]
    starts = [length.clone() for length in lengths]

    def forward(x: Tensor) -> Any:
        for layer in layers:
            x = layer(x, **options)
        return x

    forward.__code__ = forward.__code__.replace()  # Dynamo counts compiles by code object.
    compiled = compiler(forward, dynamic=False)

    def run() -> Tensor:
        if experts:
            model.config._experts_implementation_internal = experts
        if lengths:  # Every step is the same one.
            internals.copy_each(lengths, starts)
        with torch.set_grad_enabled(case.trains), torch.autocast(x.device.type, torch.bfloat16, case.kind == "LoRA"):
            hidden: Tensor = compiled(x)
        if case.trains:
            hidden.backward(x.detach().to(hidden.dtype))
            model.zero_grad()
            x.grad = None
        return hidden.detach()

    return run


def _uncompiled(function: Any, dynamic: bool) -> Any:
    return function


def prepared(case: Case, device: str) -> Race:
    """Compiles the contenders, and checks ours. Experts have each implementation that suits the step."""
    (stock, ours), shape = _models(case, device), (case.batch, case.tokens, width_of(case.model, device))
    x = torch.randn(shape, dtype=torch.bfloat16, device=device).requires_grad_(case.trains)
    has_experts = case.model != GPT2 and stock.config.model_type.endswith("moe")
    settings = ["grouped_mm", *["batched_mm"] * (case.kind == "decode")] if has_experts else [None]
    steps = {
        " with ".join(filter(None, (name, experts))): _step(case, stock, compiler, x, experts)
        for experts in settings
        for name, compiler in (("torch.compile", torch.compile), ("eager", _uncompiled))[case.eager :]
    }
    if case.our_experts:
        from gemmsmith.compat.transformers import register

        register()
    steps[OURS] = _step(
        case, ours, _uncompiled if case.eager else gs.compile, x, OURS if case.our_experts else settings[0]
    )
    results, seconds = {}, {}
    for name, step in steps.items():
        started, results[name] = time.perf_counter(), step().cpu()
        seconds[name] = time.perf_counter() - started
    check(str(case), results[OURS], next(iter(results.values())), bool(case.recipe))
    return Race(case, steps, seconds)


def timed(race: Race, device: str, seconds: float) -> Row:
    case, calls, compiled = race.case, {name: [step] for name, step in race.steps.items()}, next(iter(race.steps))
    if device == "cpu":
        times = timing.host_us(calls, count=1, rounds=1)
    elif case.kind == "decode":
        times = timing.race(calls, seconds)
    else:
        times = timing.host_us(calls, count=1, rounds=max(3, round(10 * seconds)), until_done=True)
    rival, spaced, memory = min(times.keys() - {OURS}, key=times.__getitem__), None, None
    if device == "cuda" and case.kind != "decode":
        spaced, memory = times[rival] / times[OURS], peak_bytes(race.steps[OURS]) / peak_bytes(race.steps[compiled])
        times = timing.sustained({name: calls[name] for name in (rival, OURS)}, turn_seconds(seconds), eager=True)
    first_call = race.first_seconds[OURS] / race.first_seconds[compiled]
    return Row(str(case), times[OURS], times[rival], times[rival] / times[OURS], rival, spaced, memory, first_call)


def row_of(case: Case, device: str, seconds: float) -> Row:
    row = timed(prepared(case, device), device, seconds)
    torch.compiler.reset()  # Its graphs would keep the model's memory.
    return row
