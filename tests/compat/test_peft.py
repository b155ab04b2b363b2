"""PEFT's LoRA over quantised weights."""

import copy

import pytest
import torch
from torch import nn

import gemmsmith as gs
from gemmsmith.formats.table import FORMATS
from tests.support import relative_error

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert, from_pretrained  # noqa: E402
from tests.compat.families import IDS, in_float64, logits, tiny  # noqa: E402

TARGETS = {"llama": ["q_proj", "up_proj"], "gpt2": ["c_attn", "c_proj"], "phi3": ["gate_up_proj"]}


def lora(model, **options):
    family = model.config.model_type
    options = {"target_modules": TARGETS.get(family), "fan_in_fan_out": family == "gpt2"} | options
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


def exact(family, format, **options):
    return lora(in_float64(tiny(family), convert(tiny(family), format)).float(), **options).double().eval()


def assert_same_gradients(ours, stock):
    for model in (ours, stock):
        logits(model).square().mean().backward()
    trained = {name: tensor for name, tensor in ours.named_parameters() if tensor.requires_grad}
    assert trained and all("lora_" in name for name in trained)
    for name, tensor in trained.items():
        assert relative_error(tensor.grad, stock.get_parameter(name).grad) < 1e-4


@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize(
    ("family", "format"), [*(("llama", format) for format in FORMATS), ("gpt2", "int4"), ("phi3", "nvfp4")]
)
def test_lora_has_the_right_gradients_and_merges_to_plain_layers(family, format, adapters_first):
    ours = (convert(lora(tiny(family)), format) if adapters_first else lora(convert(tiny(family), format))).eval()
    stock = exact(family, format)
    assert_same_gradients(ours, stock)
    merged, expected = ours.merge_and_unload(), logits(stock).detach()
    assert relative_error(logits(merged), expected) < 1e-5
    for name, layer in merged.named_modules():
        if name.endswith(tuple(TARGETS[family])):
            assert type(layer.weight) is nn.Parameter and not any("scale" in key for key in layer.state_dict())
            assert not list(layer.buffers())


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_on_experts_trains_and_merges(adapters_first):
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = tiny("qwen3_moe")
    ours = convert(lora(model, **options), "int4") if adapters_first else lora(convert(model, "int4"), **options)
    stock = exact("qwen3_moe", "int4", **options)
    assert_same_gradients(ours.eval(), stock)
    assert relative_error(logits(ours.merge_and_unload()), logits(stock).detach()) < 1e-5


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
@torch.no_grad()
def test_an_adapter_of_transposed_experts_means_what_it_does_in_the_stock_model(family, format, tmp_path):
    """The weights are square, so a transposed adapter would load."""
    model = convert(tiny(family, intermediate_size=64), format)
    stock = in_float64(tiny(family, intermediate_size=64), model).float()
    lora(stock, target_modules=[], target_parameters=["experts.down_proj"]).save_pretrained(tmp_path / "adapter")
    ours, expected = peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), logits(stock.double())
    assert relative_error(logits(ours), expected) < 1e-5
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert relative_error(logits(from_pretrained(tmp_path / "merged")), expected) < 1e-5


@torch.no_grad()
def test_a_merged_layer_is_in_16_bits_and_can_be_unmerged():
    model = lora(convert(tiny(dtype=torch.bfloat16), "fp8_row", "fp8_row"))
    wrapper = model.base_model.model.model.layers[0].mlp.up_proj
    layer, weight = wrapper.base_layer, wrapper.base_layer.weight
    before, delta = weight.dequantize(), wrapper.get_delta_weight("default")
    model.merge_adapter()
    assert layer.weight is weight and torch.equal(weight, (before + delta).bfloat16())
    assert layer.format is layer.activation_format is None and not weight.requires_grad
    model.unmerge_adapter()
    assert relative_error(weight, before.double()) < 0.01


@pytest.mark.parametrize(("options", "safe_merge"), [({}, True), ({"use_dora": True}, False)])
@torch.no_grad()
def test_a_merge_that_would_requantise_raises_and_changes_nothing(options, safe_merge):
    model = lora(convert(tiny(), "mxfp4"), **options).eval()
    before = logits(model)
    with pytest.raises((RuntimeError, TypeError), match="safe_merge=False" if safe_merge else "rounded"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)


@torch.no_grad()
def test_a_copy_merges_alone():
    model = lora(convert(tiny(), "int8"))
    before = logits(model)
    assert relative_error(logits(copy.deepcopy(model).merge_and_unload()), before.double()) < 1e-5
    assert torch.equal(logits(model), before)


def test_what_would_not_train_or_merge_is_refused():
    config = peft.LoraConfig(target_modules=["0"])
    with pytest.raises(ValueError, match="activation='gelu'"):
        peft.get_peft_model(nn.Sequential(gs.nn.Linear(16, 16, activation="gelu")), config)
    with pytest.raises(ValueError, match=r"modules_to_save.*ignore="):
        lora(convert(tiny(), "int8"), modules_to_save=["lm_head"])
    model = convert(lora(tiny(), modules_to_save=["lm_head"]), "int8")
    logits(model).sum().backward()
    assert model.base_model.model.lm_head.modules_to_save["default"].weight.grad.any()


@pytest.mark.parametrize("adapters_first", [False, True])
def test_the_trainer_lowers_the_loss_and_saves_the_adapter(adapters_first, tmp_path):
    model = tiny(dtype=torch.bfloat16)
    model = convert(lora(model), "int4") if adapters_first else lora(convert(model, "int4"))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=0.02, save_steps=8, use_cpu=True, report_to=[], disable_tqdm=True,
        gradient_checkpointing=True, remove_unused_columns=False,
    )  # fmt: skip
    before = model(input_ids=IDS, labels=IDS).loss
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert model.eval()(input_ids=IDS, labels=IDS).loss < 0.8 * before
    again = peft.PeftModel.from_pretrained(convert(tiny(dtype=torch.bfloat16), "int4"), tmp_path / "checkpoint-8")
    assert torch.equal(logits(again), logits(model))
