"""Checkpoints that other tools wrote load with their values exactly, or are refused."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch

import gemmsmith as gs

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert, from_pretrained  # noqa: E402
from gemmsmith.compat.transformers.checkpoints import plan  # noqa: E402
from tests.compat.checkpoints import makers  # noqa: E402
from tests.compat.checkpoints.support import (  # noqa: E402
    SIZES,
    assert_same_bits,
    checkpoint,
    config_in,
    error,
    logits,
    quantized_weights,
    state_in,
    tiny,
    values_of,
    write,
)

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4, FP8 = ({"quant_method": "modelopt", "quant_algo": name} for name in ("NVFP4", "FP8"))
# A maker, its settings, and the formats of a dense layer's weight and input.
LAYOUTS = {
    "awq": (makers.awq_by_hand, AWQ, "int4", None),
    "awq-rows": (partial(makers.awq_by_hand, group=-1), AWQ | {"group_size": -1}, "int4", None),
    "gptq": (makers.gptq_by_hand, GPTQ, "int4", None),
    "gptq-v2": (partial(makers.gptq_by_hand, offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}, "int4", None),
    "gptq-sym": (partial(makers.gptq_by_hand, symmetric=True), GPTQ | {"sym": True, "desc_act": True}, "int4", None),
    "gptq-overhang": (partial(makers.gptq_by_hand, group=96), GPTQ | {"group_size": 96}, "int4", None),
    "nvfp4": (makers.nvfp4_by_hand, NVFP4, "nvfp4", None),
    "fp8": (makers.fp8_by_hand, FP8, "fp8", "fp8"),
    "fp8-static": (makers.fp8_by_hand, {"quant_method": "fp8", "activation_scheme": "static"}, "fp8", "fp8"),
    "deepseek": (makers.fp8_blocks_by_hand, BLOCKS, "fp8_block", "fp8_group"),
    "e8m0": (partial(makers.fp8_blocks_by_hand, dtype=torch.float8_e8m0fnu), BLOCKS, "fp8_block", "fp8_group"),
    "AutoAWQ": (makers.awq, AWQ, "int4", None),
    "AutoGPTQ": (makers.gptq, GPTQ, "int4", None),
    "ModelOpt-NVFP4": (makers.modelopt_nvfp4, NVFP4, "nvfp4", None),
    "ModelOpt-FP8": (makers.modelopt_fp8, FP8, "fp8", "fp8"),
}
BY_ROWS = {"strategy": "channel", "group_size": None}
# compressed-tensors' presets, with any change to their weights' settings.
PRESETS = {
    "FP8": ({}, "fp8", "fp8"),
    "FP8_DYNAMIC": ({}, "fp8_row", "fp8_row"),
    "FP8_BLOCK": ({}, "fp8_block", "fp8_group"),
    "W4A16": ({}, "int4", None),
    "W4A16_ASYM": ({"group_size": 32}, "int4", None),
    "W4AFP8": (BY_ROWS, "int4", "fp8_row"),
    "W8A16": ({}, "int8", None),
    "W8A16 by rows": (BY_ROWS, "int8", None),
    "W8A16 in short groups": ({"group_size": 32}, "int8", None),
    "W8A8": ({}, "int8", "int8"),
    "NVFP4": ({}, "nvfp4", None),
    "MXFP4A16": ({}, "mxfp4", None),
    "MXFP8": ({}, "mxfp8", "mxfp8"),
}


def made(name, folder, model):
    if name in LAYOUTS:
        return checkpoint(folder, model, *LAYOUTS[name][:2])
    scheme = makers.compressed_scheme(name.split()[0], **PRESETS[name][0])
    makers.compressed(scheme, torch.randn(128, 128))  # It names the scheme's format.
    return checkpoint(folder, model, partial(makers.compressed, scheme), makers.compressed_settings(scheme))


def assert_holds_the_values(model, wanted):
    weights = quantized_weights(model)
    for name, exact in wanted.named_parameters():
        assert (name in weights) == name.endswith(("proj.weight", "proj")), name
        like, own = wanted.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
        assert torch.equal(values_of(own, like) if name in weights else own.cpu().double(), exact), name


def without_input_formats(model):
    for module in model.modules():
        if getattr(module, "activation_format", None):
            module.activation_format = None
    return model


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("name", [*LAYOUTS, *PRESETS])
def test_a_layout_loads_with_its_maker_s_values_and_survives_saving(native, name, family, tmp_path):
    folder, wanted = made(name, tmp_path, tiny(family))
    model, report = from_pretrained(folder, device_map=native.device, output_loading_info=True)
    assert not any(report.values())
    assert_holds_the_values(model, wanted)
    layer = model.model.layers[0].self_attn.q_proj
    assert (layer.format, layer.activation_format) == (LAYOUTS | PRESETS)[name][-2:]
    if layer.activation_format == "fp8":
        assert layer.input_scale.item() == state_in(folder)["model.layers.0.self_attn.q_proj.input_scale"].item()
        if family == "llama":
            gate, up = (mlp := model.model.layers[0].mlp).gate_proj.input_scale, mlp.up_proj.input_scale
            assert (gate is up) == torch.equal(gate, up)
    assert error(logits(model), logits(wanted)) < (0.1 if layer.activation_format else 0.02)
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device_map=native.device)
    assert_holds_the_values(again, wanted)
    assert torch.equal(logits(again), logits(model))


@pytest.mark.parametrize("name", ["awq", "nvfp4", "deepseek"])
def test_in_fp32_a_loaded_model_computes_what_float64_does(name, tmp_path):
    folder, wanted = made(name, tmp_path, tiny("qwen3_moe"))
    model = without_input_formats(from_pretrained(folder, dtype=torch.float32))
    assert error(logits(model), logits(wanted)) < 1e-5


@pytest.mark.parametrize("width", [64, 192, 224])
def test_fp8_experts_whose_gate_ends_inside_a_block_keep_their_scales(width, tmp_path):
    folder, wanted = made("deepseek", tmp_path, tiny("qwen3_moe", moe_intermediate_size=width))
    assert_holds_the_values(model := from_pretrained(folder), wanted)
    assert error(logits(model), logits(wanted)) < 0.1
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


def test_gpt_oss_loads_and_is_saved_in_its_own_layout(tmp_path):
    (stock := tiny("gpt_oss")).save_pretrained(tmp_path / "plain")
    state, config = state_in(tmp_path / "plain"), config_in(tmp_path / "plain")
    for key in [key for key in state if key.endswith("_proj")]:
        weight = gs.quantize(state.pop(key).mT, "mxfp4")
        state[f"{key}_blocks"], state[f"{key}_scales"] = weight.codes.unflatten(-1, (-1, 16)), weight.scales
    folder = write(tmp_path / "coded", state, config | {"quantization_config": {"quant_method": "mxfp4"}})
    settings = transformers.Mxfp4Config(dequantize=True)
    model, theirs = from_pretrained(folder), type(stock).from_pretrained(folder, quantization_config=settings)
    assert len(weights := quantized_weights(model)) == 2
    assert all(torch.equal(own.dequantize().mT, theirs.get_parameter(name).float()) for name, own in weights.items())
    assert error(logits(model), logits(theirs)) < 0.02
    model.save_pretrained(tmp_path / "saved")
    saved = state_in(tmp_path / "saved")
    assert saved.keys() == state.keys() and all(torch.equal(saved[key], state[key]) for key in state)
    assert config_in(tmp_path / "saved")["quantization_config"]["quant_method"] == "mxfp4"


def test_a_gptq_zero_point_of_16_is_read_and_saved(tmp_path):
    folder, _ = made("gptq", tmp_path, tiny())
    (state := state_in(folder))["model.layers.0.mlp.up_proj.qzeros"][0, 0] = 0x0000003F
    model = from_pretrained(write(folder, state, config_in(folder)))
    assert model.model.layers[0].mlp.up_proj.weight.zeros[:3, 0].tolist() == [16, 4, 1]
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("nvfp4", "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_settings_may_lie_beside_the_config(name, file, settings, tmp_path):
    folder, wanted = checkpoint(tmp_path, tiny(), LAYOUTS[name][0], None)
    with pytest.raises(ValueError, match="no quantization_config says"):
        from_pretrained(folder)
    (folder / file).write_text(json.dumps(settings))
    assert_holds_the_values(from_pretrained(folder), wanted)


def test_a_name_on_the_hub_is_read_from_the_cache_at_its_revision(tmp_path):
    folder, wanted = checkpoint(tmp_path, tiny(), makers.gptq_by_hand, None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    repository, commit = tmp_path / "cache/models--someone--tiny", "ab" * 20
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/four-bits").write_text(commit)
    folder.rename(repository / "snapshots" / commit)
    options = {"cache_dir": tmp_path / "cache", "revision": "four-bits", "local_files_only": True}
    assert_holds_the_values(from_pretrained("someone/tiny", **options), wanted)


def test_modelopt_s_layers_may_differ_in_their_algorithm(tmp_path):
    def make(weight):
        return (makers.fp8_by_hand if weight.shape == (128, 128) else makers.nvfp4_by_hand)(weight)

    layers = {f"model.layers.0.self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkvo"}
    layers["model.layers.0.block_sparse_moe.experts"] = {"quant_algo": "NVFP4"}
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    folder, wanted = checkpoint(tmp_path, tiny("mixtral"), make, settings)
    assert_holds_the_values(from_pretrained(folder), wanted)


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float32])
def test_four_bit_experts_beside_fp8_layers(dtype, tmp_path):
    def make(weight):
        if weight.shape == (128, 128):
            return makers.fp8_blocks_by_hand(weight)
        coded = gs.quantize(weight, "mxfp4")
        scales = coded.scales.view(torch.float8_e8m0fnu).to(dtype)
        return {"weight": coded.codes.view(torch.int8), "weight_scale_inv": scales}, coded.dequantize(torch.float64)

    folder, wanted = checkpoint(tmp_path, tiny("mixtral"), make, BLOCKS)
    assert_holds_the_values(from_pretrained(folder), wanted)


def test_stacked_fp8_experts_that_the_checkpoint_holds_transposed(tmp_path):
    text = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "head_dim": 64}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    stock = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    state, values = stock.state_dict(), {}
    for key in [key for key in state if key.endswith("_proj")]:
        weight = gs.quantize(state[key], "fp8_block")
        state[key], state[f"{key}_scale_inv"], values[key] = weight.codes.mT, weight.scales.mT, weight.dequantize()
    settings = {"quantization_config": BLOCKS, "architectures": [type(stock).__name__]}
    model = from_pretrained(write(tmp_path, state, json.loads(config.to_json_string()) | settings))
    assert values and all(torch.equal(model.get_parameter(key).dequantize(), own) for key, own in values.items())


def test_layers_may_differ_in_their_settings(tmp_path):
    def make(weight):
        return makers.gptq_by_hand(weight, group=32 if weight.shape[1] == 256 else 64)

    folder, wanted = checkpoint(tmp_path, tiny(), make, GPTQ | {"dynamic": {r"+:.*\.down_proj": {"group_size": 32}}})
    assert_holds_the_values(from_pretrained(folder), wanted)


def test_layers_that_the_model_does_not_build_are_passed_over(tmp_path):
    folder, wanted = made("deepseek", tmp_path, tiny())
    extra = {key.replace("layers.0", "layers.1"): part.clone() for key, part in state_in(folder).items()}
    assert_holds_the_values(from_pretrained(write(folder, extra | state_in(folder), config_in(folder))), wanted)


UP = "model.layers.0.mlp.up_proj."


def setting(**changes):
    return lambda state, settings: settings.update(changes)


def weight_setting(**changes):
    return lambda state, settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def tensor(name, change):
    return lambda state, settings: state.update({UP + name: change(state.get(UP + name))})


def without(*keys):
    return lambda state, settings: [state.pop(key) for key in keys]


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("gptq", tensor("g_idx", lambda groups: groups.flip(0)), "up_proj.*act-order"),
        ("gptq", setting(bits=8), "bits=8"),
        ("gptq", setting(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
        ("gptq", setting(group_size=128), "scales has shape"),
        ("gptq", setting(group_size=16), "group_size=16"),
        ("gptq", setting(dynamic={"+:.*up_proj": {"bits": 3}}), "bits=3"),
        ("gptq-sym", setting(checkpoint_format="gptq_v2"), "sym or checkpoint_format"),
        ("gptq-sym", without(UP + "g_idx"), "up_proj.*g_idx is missing"),
        ("awq", setting(version="gemv"), "version='gemv'"),
        ("awq", setting(quant_method="bitsandbytes"), "quant_method='bitsandbytes'"),
        ("awq", without(UP + "qweight"), "up_proj.*qweight is missing"),
        ("awq", without(UP + "qweight", UP + "qzeros", UP + "scales"), "up_proj.weight is missing"),
        ("awq", without("lm_head.weight"), "lm_head.weight is missing"),
        ("nvfp4", tensor("pre_quant_scale", lambda _: torch.ones(128)), "up_proj.*pre_quant_scale"),
        ("nvfp4", without(UP + "weight_scale_2"), "up_proj.*weight_scale_2 is missing"),
        ("nvfp4", setting(quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        ("fp8", without(UP + "input_scale"), "up_proj.*input_scale is missing"),
        ("fp8", tensor("input_scale", torch.zeros_like), "up_proj.*input_scale"),
        ("deepseek", without(UP + "weight_scale_inv"), "up_proj.*weight_scale_inv is missing"),
        ("deepseek", tensor("weight_scale_inv", torch.t), r"up_proj.*weight_scale_inv has shape \(1, 2\)"),
        ("deepseek", tensor("weight", torch.Tensor.bfloat16), "up_proj.*bfloat16"),
        ("deepseek", tensor("weight", lambda codes: codes[:200]), r"up_proj.*\(200, 128\)"),
        ("deepseek", setting(weight_block_size=[64, 64]), "weight_block_size"),
        ("W4A16", setting(transform_config={"config_groups": {"v": {"type": "hadamard"}}}), "rotations"),
        ("W4A16", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("W4A16", weight_setting(actorder="group"), "actorder='group'"),
        ("W4A16", weight_setting(num_bits=3), "num_bits=3"),
        ("W8A16", weight_setting(group_size=48), "group_size=48"),
        ("W8A16", weight_setting(symmetric=False), "symmetric"),
        ("awq", lambda state, _: state.update({"model.layers.0.mlp.act.scales": torch.ones(256)}), "act.scales"),
        ("W4A16", weight_setting(symmetric=False), "weight_zero_point is missing"),
        ("W4A16_ASYM", weight_setting(symmetric=True), "weight_zero_point"),
        ("NVFP4", without(UP + "weight_global_scale"), "up_proj.*weight_global_scale is missing"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name_before_anything_loads(name, spoil, words, tmp_path, monkeypatch):
    folder, _ = made(name, tmp_path, tiny())
    state, config = state_in(folder), config_in(folder)
    spoil(state, config["quantization_config"])
    monkeypatch.setattr(plan.Plan, "load", lambda *_: pytest.fail("a weight was loaded"))
    with pytest.raises(ValueError, match=words):
        from_pretrained(write(tmp_path / "spoilt", state, config))


@pytest.mark.parametrize("lost", ["1.w3.", "1.w2.", "2.", "0.w1.qzeros"])
def test_a_missing_expert_is_refused(lost, tmp_path):
    folder, _ = made("awq", tmp_path, tiny("mixtral"))
    state = {key: part for key, part in state_in(folder).items() if f"experts.{lost}" not in key}
    with pytest.raises(ValueError, match="experts"):
        from_pretrained(write(tmp_path / "spoilt", state, config_in(folder)))


def test_a_format_never_rounds_a_checkpoint_s_codes_again(tmp_path):
    folder, wanted = made("awq", tmp_path, tiny())
    with pytest.raises(ValueError, match="round it twice"):
        from_pretrained(folder, format="mxfp4")
    model = from_pretrained(folder, activation_format="fp8_row")
    assert_holds_the_values(model, wanted)
    assert model.model.layers[0].mlp.up_proj.activation_format == "fp8_row"


@pytest.mark.parametrize("after_a_call", [False, True])
@pytest.mark.parametrize("name", PRESETS)
def test_convert_keeps_the_codes_of_a_model_that_transformers_loaded(name, after_a_call, tmp_path):
    folder, wanted = made(name, tmp_path, tiny())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if after_a_call:
        logits(model)
    assert_holds_the_values(convert(model), wanted)
    assert torch.equal(logits(model), logits(from_pretrained(folder)))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


def test_convert_says_when_transformers_has_lost_the_codes_of_experts(tmp_path):
    folder, _ = made("W4A16", tmp_path, tiny("mixtral"))
    with pytest.warns(UserWarning, match="experts into 16 bits"):
        convert(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.filterwarnings("ignore:Transformers has turned")
@pytest.mark.parametrize("ignore", [["lm_head"], ["lm_head", "*.self_attn"]])
def test_convert_runs_experts_that_transformers_left_in_the_dtype_of_their_scales(ignore, tmp_path):
    pytest.importorskip("compressed_tensors")
    (model := convert(tiny("mixtral"), "int8", ignore=ignore)).save_pretrained(tmp_path)
    theirs = convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(theirs.get_parameter(name), model.get_parameter(name).dequantize().bfloat16())
    assert error(logits(theirs), logits(model)) < 0.02


def test_convert_refuses_nvfp4_experts_that_transformers_read_when_nothing_else_is_quantised(tmp_path):
    pytest.importorskip("compressed_tensors")
    convert(tiny("mixtral"), "nvfp4", ignore=["lm_head", "*.self_attn"]).save_pretrained(tmp_path)
    config = config_in(tmp_path)
    del config["quantization_config"]["config_groups"]["group_0"]["open_with_gemmsmith"]  # As another tool writes it.
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="does not read NVFP4 experts"):
        convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.every_case
def test_loading_and_saving_need_none_of_the_makers_packages(tmp_path):
    folder, wanted = made("W4A16_ASYM", tmp_path, tiny("mixtral"))
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["compressed_tensors", "awq", "auto_gptq", "gptqmodel", "modelopt"]))
from gemmsmith.compat.transformers import from_pretrained
from_pretrained({str(folder)!r}).save_pretrained({str(tmp_path / "saved")!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_holds_the_values(from_pretrained(tmp_path / "saved"), wanted)
