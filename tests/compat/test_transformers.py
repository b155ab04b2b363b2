"""Against stock Transformers, on small random models."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import gemmsmith as gs
from gemmsmith.api.moe import run_experts
from tests.support import relative_error

transformers = pytest.importorskip("transformers")
from gemmsmith.compat import transformers as compat  # noqa: E402

SIZES = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "llama": {},
}


def build(family, device="cpu", implementation="eager"):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.3)
    return model.to(device)


def logits(model):
    return model(torch.arange(22, device=model.device).view(2, 11) * 7 % 50).logits


def assert_same_logits_and_gradients(ours, stock):
    results = [logits(model) for model in (ours, stock)]
    assert relative_error(results[0], results[1].detach().double()) < 1e-5
    for result in results:
        result.square().mean().backward()
    for (name, own), other in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (own.grad - other.grad).norm() <= 1e-4 * other.grad.norm() + 1e-7, name


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@pytest.fixture
def moe_calls(monkeypatch):
    calls = []
    for caller in ("gemmsmith.nn.experts", "gemmsmith.compat.transformers.experts"):
        monkeypatch.setattr(f"{caller}.run_experts", lambda *args: calls.append(args[0]) or run_experts(*args))
    return calls


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_registered_experts_give_the_same_logits_and_gradients(native, family, moe_calls):
    compat.register()
    ours = build(family, native.device, "gemmsmith")
    assert_same_logits_and_gradients(ours, build(family, native.device))
    assert len(moe_calls) == len(experts_of(ours))


def test_a_gate_that_cannot_fuse_runs_between_two_grouped_products(moe_calls):
    stock = build("mixtral")
    for experts in experts_of(stock):
        experts.act_fn = torch.nn.Softmax(-1)
    assert_same_logits_and_gradients(compat.convert(copy.deepcopy(stock)), stock)
    assert not moe_calls
    with pytest.raises(ValueError, match="cannot be quantised"):
        compat.convert(stock, "fp8")
    assert type(stock.lm_head) is torch.nn.Linear


def test_a_gate_follows_its_module_s_settings():
    stock = build("gpt_oss")
    ours = compat.convert(copy.deepcopy(stock))
    logits(ours)
    for experts in experts_of(stock) + experts_of(ours):
        experts.limit = 0.25
    assert_same_logits_and_gradients(ours, stock)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_converted_model_keeps_its_state_logits_and_gradients(family):
    stock, ours = build(family), compat.convert(build(family))
    assert type(ours.model.layers[0].mlp) is gs.nn.GatedMLP and list(ours.state_dict()) == list(stock.state_dict())
    assert_same_logits_and_gradients(ours, stock)


@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", None), ("gpt_oss", None), ("gpt_oss", "mxfp4")])
def test_a_converted_model_compiles_with_no_graph_break(family, format):
    ours, x = compat.convert(build(family), format), torch.randn(1, 5, 128)
    torch.compiler.reset()
    with torch.no_grad():
        for layer in ours.model.layers:
            compiled = torch.compile(layer.mlp, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(compiled(x), layer.mlp(x))


def round_experts(model, format):
    """To what the format holds. Returns the codes and scales by name."""
    coded = {}
    for name, parameter in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weight = parameter.data.mT if model.config.model_type == "gpt_oss" else parameter.data
            coded[name] = gs.quantize(weight, format)
            weight.copy_(coded[name].dequantize())
    return coded


@pytest.mark.parametrize(("family", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8_block")])
def test_convert_quantises_experts_and_layers(family, format):
    stock, ours = build(family), compat.convert(build(family), format)
    round_experts(stock, format)
    for layer in (module for module in stock.modules() if type(module) is torch.nn.Linear):
        layer.weight.data = gs.quantize(layer.weight, format).dequantize()
    assert all(experts.down_proj.format == format for experts in experts_of(ours))
    assert relative_error(logits(ours), logits(stock).detach().double()) < 1e-5


def test_a_gpt_oss_checkpoint_loads_with_its_mxfp4_experts(native, tmp_path):
    stock = build("gpt_oss")
    coded, state = round_experts(stock, "mxfp4"), stock.state_dict()
    for name, weight in coded.items():
        del state[name]
        state[f"{name}_blocks"], state[f"{name}_scales"] = weight.codes.unflatten(-1, (-1, 16)), weight.scales
    save_file(state, tmp_path / "model.safetensors")
    stock.config.quantization_config = {"quant_method": "mxfp4"}
    stock.config.save_pretrained(tmp_path)
    ours = compat.load_gpt_oss(tmp_path, native.device, torch.float32)
    assert torch.equal(ours.model.layers[1].mlp.experts.down_proj.codes.cpu(), weight.codes)
    assert relative_error(logits(ours).cpu(), logits(stock).detach().double()) < 1e-5


@pytest.mark.parametrize(("scheme", "limit"), [("static", 1e-5), ("dynamic", 0.1)])
def test_an_fp8_checkpoint_s_modules_run_on_their_codes(scheme, limit, moe_calls):
    from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

    stock, ours = build("qwen3_moe"), build("qwen3_moe")
    config = transformers.FineGrainedFP8Config()
    config.activation_scheme = scheme
    replace_with_fp8_linear(ours, ["lm_head"], config, pre_quantized=True)
    coded = round_experts(stock, "fp8_block")
    for name in (name for name, module in ours.named_modules() if type(module) is FP8Linear):
        weight = stock.get_parameter(f"{name}.weight").data
        coded[f"{name}.weight"] = gs.quantize(weight, "fp8_block")
        weight.copy_(coded[f"{name}.weight"].dequantize())
    state = {name: own.codes for name, own in coded.items()} | {
        f"{name}_scale_inv": own.scales for name, own in coded.items()
    }
    ours.requires_grad_(False).load_state_dict(state, strict=False, assign=True)
    assert relative_error(logits(compat.convert(ours)), logits(stock).detach().double()) < limit
    assert moe_calls[-1][1].codes.data_ptr() == state["model.layers.1.mlp.experts.gate_up_proj"].data_ptr()


@pytest.mark.parametrize("inner", [64, 192, 224])
def test_fp8_experts_whose_gate_ends_inside_a_block_are_right_or_refused(inner):
    from transformers.integrations.finegrained_fp8 import FP8Experts

    config = transformers.AutoConfig.for_model("mixtral", hidden_size=128, intermediate_size=inner, num_local_experts=2)
    experts = FP8Experts(config, block_size=(128, 128)).requires_grad_(False)
    gate, up = (gs.quantize(torch.randn(2, inner, 128) * size, "fp8_block") for size in (1, 9))
    experts.gate_up_proj.data = torch.cat([gate.codes, up.codes], 1)
    experts.gate_up_proj_scale_inv.data = torch.cat([gate.scales, up.scales], 1)
    if inner == 224:  # Four rows of scales fit both ways to cut 448 rows.
        with pytest.raises(ValueError, match="gate has 224 rows"):
            compat.convert(experts)
        assert type(experts) is FP8Experts
    else:
        expected = torch.cat([gate.dequantize(), up.dequantize()], 1)
        assert torch.equal(compat.convert(experts).gate_up_proj.dequantize(), expected)


def test_ignored_experts_keep_their_own_code(moe_calls):
    model = compat.convert(build("mixtral"), "int8", ignore=["*.0.mlp"])
    logits(model)
    assert [getattr(experts, "format", None) for experts in experts_of(model)] == [None, "int8"] and len(moe_calls) == 1


@torch.no_grad()
def test_another_library_s_quantised_weights_are_left_alone():
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model := build("llama"), torchao.Int8WeightOnlyConfig())
    expected = logits(model)
    with pytest.warns(UserWarning, match="missed 100%.*its weight is a"):
        assert torch.equal(logits(compat.convert(model, "mxfp4")), expected)


@pytest.mark.every_case
def test_a_pickled_model_runs_in_another_process(tmp_path):
    model = compat.convert(build("mixtral"))
    torch.save((model, logits(model), torch.arange(22).view(2, 11) * 7 % 50), file := tmp_path / "model.pt")
    code = f"import torch; m, y, x = torch.load({str(file)!r}, weights_only=False); "
    code += "torch.testing.assert_close(m(x).logits, y)"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
