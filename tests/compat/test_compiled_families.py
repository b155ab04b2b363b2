"""Unmodified models under gemmsmith's back end of `torch.compile`, against float64."""

import pytest
import torch

import gemmsmith as gs
from tests.compiling import assert_as_accurate, compiled_for, launches_of

transformers = pytest.importorskip("transformers")
from tests.compat.families import IDS, tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

DENSE = [
    "llama",
    "qwen3",
    "gpt2",
    "phi3",
    "gemma2",
    "bloom",
    "codegen",
    "cohere",
    "ernie4_5",
    "exaone4",
    "falcon",
    "gemma3_text",
    "glm4",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "granite",
    "mistral",
    "nemotron",
    "olmo2",
    "opt",
    "persimmon",
    "phi",
    "qwen2",
    "stablelm",
    "starcoder2",
]
QUICK = 5


def slow_but_the_first(names):
    return [pytest.param(name, marks=[pytest.mark.every_case] * (at >= QUICK)) for at, name in enumerate(names)]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, use_cache=False).logits


@pytest.mark.parametrize("family", slow_but_the_first(DENSE))
def test_a_family_trains_as_accurately_as_without_it(quick_backend, family):
    model = Logits(tiny(family, torch.bfloat16)).to(quick_backend.device)
    assert_as_accurate(quick_backend, model, [IDS.to(quick_backend.device)], trains=True)


@pytest.mark.every_case
@pytest.mark.parametrize("family", DENSE[:3])
def test_a_family_infers_as_accurately_as_under_torch_compile(quick_backend, family):
    model = Logits(tiny(family, torch.bfloat16)).to(quick_backend.device)
    assert_as_accurate(quick_backend, model, [IDS.to(quick_backend.device)], trains=False, codegen=True)


@pytest.mark.every_case
@pytest.mark.parametrize("family", DENSE[:QUICK])
def test_and_on_the_simulator(simulated, family):
    assert_as_accurate(simulated, Logits(tiny(family, torch.bfloat16)), [IDS], trains=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_experts_are_taken_with_their_gate(quick_backend, family):
    model = tiny(family, torch.bfloat16).to(quick_backend.device)
    model.set_experts_implementation("grouped_mm")
    (experts,) = (module for name, module in model.named_modules() if name.endswith(".experts"))
    x, ids = quick_backend.normal(18, 64).requires_grad_(), torch.rand(18, 4, device=model.device).argsort()[:, :2]
    inputs = x, ids, quick_backend.normal(18, 2)
    report = gs.explain(gs.compile(experts), *inputs, gpu="h100")
    assert not report.left and [bool(plan.gemm.ragged) for plan in report.plans] == [True] * 6
    assert len(report.plans[0].gemm.products) == 2
    results = []
    for call in (compiled_for(quick_backend, experts), experts):
        result = call(*inputs)
        results.append([result, *torch.autograd.grad(result, [x, *experts.parameters()], x.detach())])
    assert all((ours - eager).norm() < 0.02 * eager.norm() for ours, eager in zip(*results, strict=True))


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_generate_with_a_static_cache(quick_backend, family, format):
    model = tiny(family, torch.bfloat16, num_hidden_layers=2).to(quick_backend.device)
    model = gs.nn.convert(model, format) if format else model
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    options |= {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [7]}
    expected = model.generate(IDS.to(model.device), disable_compile=True, **options).logits
    model.forward = compiled_for(quick_backend, model.forward, fullgraph=True)
    logits = model.generate(IDS.to(model.device), disable_compile=True, **options).logits
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0.03)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen2", "mistral"])
@torch.no_grad()
def test_a_decoder_layer_is_four_launches(family):
    model = tiny(family, torch.bfloat16, num_hidden_layers=3)
    model(IDS, past_key_values=(cache := transformers.StaticCache(config=model.config, max_cache_len=16)))
    report = gs.explain(gs.compile(model), IDS[:, :1], past_key_values=cache, gpu="h100")
    angles = sum(plan.gemm.plain_dtype == torch.float32 for plan in report.plans)  # Some versions' RoPE has a product.
    assert launches_of(report) == ["gemm"] * (3 * 4 + 1 + angles) and angles <= 1
    assert sum(bool(plan.gemm.rotary) for plan in report.plans) == 3


@pytest.mark.parametrize("format", [None, "int4"])
def test_lora_through_peft(quick_backend, format):
    peft = pytest.importorskip("peft")
    model = tiny("llama", torch.bfloat16).to(quick_backend.device)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    model = Logits(peft.get_peft_model(gs.nn.convert(model, format) if format else model, config))
    ids, adapters = IDS.to(quick_backend.device), [one for one in model.parameters() if one.requires_grad]
    results = []
    with torch.autocast(quick_backend.device, torch.bfloat16):
        report = gs.explain(gs.compile(model), ids, gpu="h100")
        for call in (compiled_for(quick_backend, model), model):
            logits = call(ids)
            results.append([logits, *torch.autograd.grad(logits.float().square().mean(), adapters)])
    assert format or sum(plan.gemm.segment_axis == "k" for plan in report.plans) >= 7, report.absorbed
    assert all((ours - eager).norm() < 0.05 * eager.norm() for ours, eager in zip(*results, strict=True))


@pytest.mark.every_case
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "mixer_s32_224", "eva02_tiny_patch14_224", "convnext_atto"])
def test_vision_models_of_timm(quick_backend, name):
    timm = pytest.importorskip("timm")
    sizes = {"vit": {"depth": 1, "img_size": 32}, "eva": {"depth": 1, "img_size": 28}, "con": {"depths": (1, 1, 1, 1)}}
    options = sizes.get(name[:3], {"img_size": 64})
    model = timm.create_model(name, num_classes=16, **options).to(quick_backend.device, torch.bfloat16).eval()
    if name.startswith("mixer"):
        model.blocks = model.blocks[:1]
    side = options.get("img_size", 32)
    torch.nn.init.normal_(model.get_classifier().weight, std=0.1)
    assert_as_accurate(quick_backend, model, [quick_backend.normal(2, 3, side, side)], trains=True)
