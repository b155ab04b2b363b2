"""What we save comes back bit for bit, and plain Transformers either opens it with the same values or raises."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch

import gemmsmith as gs

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import convert, from_pretrained  # noqa: E402
from gemmsmith.compat.transformers.layouts.compressed import WEIGHTS  # noqa: E402
from tests.compat.checkpoints import makers  # noqa: E402
from tests.compat.checkpoints.support import (  # noqa: E402
    IDS,
    assert_same_bits,
    checkpoint,
    config_in,
    error,
    logits,
    opened_by_transformers,
    quantized_weights,
    state_in,
    tiny,
)

FORMATS = ["fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"]
# The formats in which Transformers reads each family's experts.
OPENED = {"llama": FORMATS, "llama4_text": FORMATS, "mixtral": ["fp8", "fp8_row", "mxfp4", "int8", "int4"]}


@pytest.mark.parametrize("family", ["llama", "mixtral", "llama4_text", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_saved_model_comes_back_bit_for_bit_and_never_as_wrong_numbers(format, family, tmp_path):
    model = convert(tiny(family), format)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists() and not hasattr(model.config, "quantization_config")
    assert_same_bits(from_pretrained(tmp_path), model)
    assert opened_by_transformers(tmp_path, model) == (format in OPENED.get(family, ()))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("format", "activation_format"),
    [("fp8", "fp8"), ("fp8_block", "fp8_group"), ("fp8_row", "fp8_block"), ("int8", "int8"), ("int4", "fp8_row")],
)
def test_the_format_of_inputs_is_saved(format, activation_format, family, tmp_path):
    model = convert(tiny(family), format, activation_format, ignore=["lm_head"])
    model.save_pretrained(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)
    assert opened_by_transformers(tmp_path, model) == (family == "llama" or format in ("fp8", "fp8_row", "int4"))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_model_of_several_formats(family, tmp_path):
    model = tiny(family, num_hidden_layers=2)
    convert(model, "int4", ignore=["*.self_attn", "lm_head"])
    convert(model.model.layers[0].self_attn, "fp8_block")
    attention = model.model.layers[1].self_attn
    convert(attention.v_proj, "nvfp4")
    convert(attention.q_proj).weight = gs.quantize(attention.q_proj.weight, "int4", group_size=32, symmetric=False)
    model.save_pretrained(tmp_path)
    assert config_in(tmp_path)["quantization_config"]["format"] == "mixed-precision"
    assert_same_bits(from_pretrained(tmp_path), model)
    assert opened_by_transformers(tmp_path, model)


@pytest.mark.parametrize("format", ["fp8_row", "int4"])
@pytest.mark.parametrize("ignore", ["*.experts", "*.0.mlp.experts", "*.self_attn"])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_model_that_is_quantised_in_part(family, ignore, format, tmp_path):
    ignore = ignore.replace("mlp", "feed_forward") if family == "llama4_text" else ignore
    model = convert(tiny(family, num_hidden_layers=2), format, ignore=[ignore])
    model.save_pretrained(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)
    is_read = "attn" in ignore or (family, format) == ("qwen3_moe", "fp8_row")
    assert opened_by_transformers(tmp_path, model) == is_read


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_group", "int4"])
def test_widths_that_end_inside_a_block(format, family, tmp_path):
    model = convert(tiny(family, intermediate_size=192, moe_intermediate_size=192), format)
    model.save_pretrained(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)
    assert opened_by_transformers(tmp_path, model) == (family == "llama" and format != "fp8_group")


@pytest.mark.parametrize("format", ["fp8_row", "nvfp4", "int4"])
def test_the_model_s_own_keys(format, tmp_path):
    (model := convert(tiny("mixtral"), format)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj_scale" in state_in(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)
    assert not opened_by_transformers(tmp_path, model)


@pytest.mark.parametrize(("format", "ignore"), [("int4", []), ("nvfp4", []), ("int8", ["*.k_proj"])])
def test_layers_that_the_family_s_checkpoints_join(format, ignore, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model("nomic_bert", vocab_size=64, **sizes)
    (stock := transformers.AutoModelForMaskedLM.from_config(config).eval()).save_pretrained(tmp_path / "plain")
    assert any("Wqkv" in key for key in state_in(tmp_path / "plain"))
    model = from_pretrained(tmp_path / "plain", format=format, ignore=ignore)
    assert_same_bits(model, convert(stock, format, ignore=ignore))
    model.save_pretrained(tmp_path / "saved")
    assert any("Wqkv" in key for key in state_in(tmp_path / "saved")) == (format == "int4")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("converter", [convert, gs.nn.convert])
def test_a_model_of_which_only_a_layer_was_passed_to_convert(converter, tmp_path):
    converter((model := tiny()).model.layers[0].self_attn, "fp8_row")
    model.save_pretrained(tmp_path)
    assert opened_by_transformers(tmp_path, model)


def test_a_model_is_freed_with_its_last_reference(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="int4")
    gc.collect()
    layer = weakref.ref(model.model.layers[0])
    del model
    assert layer() is None


def test_e5m2_codes_which_compressed_tensors_lacks(tmp_path):
    layer = (model := convert(tiny(), "fp8_row")).model.layers[0].mlp.up_proj
    layer.weight = gs.quantize(layer.weight.dequantize(torch.bfloat16), "fp8_row", dtype=torch.float8_e5m2)
    model.save_pretrained(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)
    assert not opened_by_transformers(tmp_path, model)


def test_a_global_scale_that_is_no_reciprocal(tmp_path):
    candidates = torch.linspace(0.0038, 0.0039, 100)
    outer = candidates[1 / (1 / candidates) != candidates][0]

    def make(weight):
        parts, values = makers.nvfp4_by_hand(weight)
        return parts | {"weight_scale_2": outer.clone()}, values

    model = from_pretrained(checkpoint(tmp_path, tiny(), make, {"quant_method": "modelopt", "quant_algo": "NVFP4"})[0])
    model.save_pretrained(tmp_path / "saved")
    assert config_in(tmp_path / "saved")["quantization_config"]["gemmsmith"]["global_scales"]
    assert from_pretrained(tmp_path / "saved").model.layers[0].mlp.up_proj.weight.global_scale.item() == outer.item()
    assert opened_by_transformers(tmp_path / "saved", model)


def test_a_qwen_fp8_checkpoint_that_transformers_loaded_survives_conversion_and_saving(tmp_path):
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    pytest.importorskip("compressed_tensors")
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder, _ = checkpoint(tmp_path, tiny("qwen3"), makers.fp8_blocks_by_hand, settings)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # It keeps the codes, as on a GPU.
        model = convert(transformers.AutoModelForCausalLM.from_pretrained(folder))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)
    assert opened_by_transformers(tmp_path / "saved", model)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "gpt2"])
def test_plain_weights_that_convert_turned_are_saved_as_they_were(family, tmp_path):
    convert(copy.deepcopy(stock := tiny(family)), None, "fp8_row").save_pretrained(tmp_path)
    assert_same_bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself_and_not_the_original(duplicate, tmp_path):
    tiny().save_pretrained(tmp_path / "plain")
    model = duplicate(from_pretrained(tmp_path / "plain", format="int4"))
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


def test_saving_over_the_folder_that_a_model_came_from(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    before = logits(model := from_pretrained(tmp_path, format="fp8_row"))
    for size in ("100KB", "1GB", "100KB"):
        model.save_pretrained(tmp_path, max_shard_size=size)
        model = from_pretrained(tmp_path)
        assert torch.equal(logits(model), before)
    assert (tmp_path / "tokenizer.json").exists() and not (tmp_path / "model.safetensors").exists()


def test_a_failed_save_leaves_nothing_half_written(tmp_path, monkeypatch):
    tiny().save_pretrained(old := tmp_path / "old")
    before, model = {file.name: file.read_bytes() for file in old.iterdir()}, convert(tiny(), "int4")
    write = transformers.modeling_utils.safe_save_file

    def fill_the_disk(tensors, file, **options):
        if "-00002-" in str(file):
            raise OSError("No space left on device")
        write(tensors, file, **options)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fill_the_disk)
    for folder in (old, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            model.save_pretrained(folder, max_shard_size="50KB")
    assert {file.name: file.read_bytes() for file in old.iterdir()} == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("fault", ["no row", "an earlier format's row"])
def test_a_format_that_would_not_load_as_itself_is_refused(fault, tmp_path, monkeypatch):
    if fault == "no row":
        monkeypatch.delitem(WEIGHTS, "fp8_block")
    else:
        monkeypatch.setitem(WEIGHTS, "fp8_block", WEIGHTS["fp8_group"])
    with pytest.raises(ValueError, match="cannot write 'fp8_block'"):
        convert(tiny(), "fp8_block").save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_another_library_s_weights_beside_ours_are_refused(tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_((model := tiny()).model.layers[0].self_attn, torchao.Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match=r"q_proj.weight is quantised or sharded by another library"):
        convert(model, "int4", ignore=["*.self_attn"]).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_adapters_are_saved_alone_or_merged(targets, tmp_path):
    peft = pytest.importorskip("peft")
    tiny().save_pretrained(tmp_path / "plain")
    from_pretrained(tmp_path / "plain", format="int4").save_pretrained(base := tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    (model := peft.get_peft_model(from_pretrained(base), config)).save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(from_pretrained(base), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    with pytest.raises(ValueError, match="has an adapter"):
        model.get_base_model().save_pretrained(tmp_path / "merged")
    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert ("quantization_config" in config_in(tmp_path / "merged")) == (targets != "all-linear")
    assert error(logits(from_pretrained(tmp_path / "merged")), logits(merged)) < 0.01
    assert opened_by_transformers(tmp_path / "merged", merged)


def test_the_trainer_fine_tunes_a_loaded_model_and_resumes(tmp_path):
    peft = pytest.importorskip("peft")
    tiny().save_pretrained(tmp_path / "plain")
    config = peft.LoraConfig(r=4, target_modules=["up_proj"], task_type="CAUSAL_LM")
    for steps in (1, 2):
        model = peft.get_peft_model(from_pretrained(tmp_path / "plain", format="nvfp4"), config)
        options = transformers.TrainingArguments(tmp_path / "run", max_steps=steps, use_cpu=True, disable_tqdm=True)
        trainer = transformers.Trainer(model, options, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
        assert trainer.train(resume_from_checkpoint=steps > 1).global_step == steps
    assert all(tensor.any() for name, tensor in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_offloaded_model(family, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = convert(tiny(family), "int4", ignore=["lm_head"])
    accelerate.disk_offload(copy.deepcopy(model), tmp_path / "offload", "cpu").save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), model)


@pytest.mark.every_case
def test_another_process_opens_it_without_us(tmp_path):
    pytest.importorskip("compressed_tensors")
    models = {"dense": convert(tiny(), "int4"), "sparse": convert(tiny("mixtral"), "fp8_row")}
    for name, model in (models | {"ours": convert(tiny("gpt2"), "fp8_row")}).items():
        model.save_pretrained(tmp_path / name, max_shard_size="100KB")
    code = f"""
import gc
import json, sys, torch
sys.modules["gemmsmith"] = None
from transformers import AutoModelForCausalLM as Auto
ids = torch.tensor({IDS.tolist()})
try:
    Auto.from_pretrained("ours")
except ValueError as refusal:
    results = {{name: Auto.from_pretrained(name)(ids).logits.tolist() for name in ("dense", "sparse")}}
    print(json.dumps([str(refusal), results]))
"""
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True).stdout
    refusal, results = json.loads(printed.splitlines()[-1])
    assert "open_with_gemmsmith" in refusal and quantized_weights(models["sparse"])
    assert all(error(torch.tensor(results[name]), logits(model)) < 0.02 for name, model in models.items())


def test_a_model_that_gs_nn_converted_saves_with_its_config(tmp_path):
    """That process never imports the adapter itself."""
    tiny().save_pretrained(tmp_path / "plain")
    code = """import sys, transformers, gemmsmith as gs
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
gs.nn.convert(model.model.layers, "fp8_row")
model.save_pretrained(sys.argv[2])
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "plain", tmp_path / "coded"], check=True)
    assert opened_by_transformers(tmp_path / "coded", from_pretrained(tmp_path / "plain", format="fp8_row"))


def test_zero_points_of_a_layer_with_one_word_of_rows_come_back(tmp_path):
    model = convert(tiny(vocab_size=8))
    model.lm_head.weight = weight = gs.quantize(model.lm_head.weight, "int4", group_size=32, symmetric=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path).lm_head.weight.dequantize(), weight.dequantize())
