"""A plain checkpoint that is quantised as it loads gives the model that `convert` gives, in less memory."""

import subprocess
import sys

import pytest
import torch

import gemmsmith as gs
from gemmsmith.formats.table import FORMATS

transformers = pytest.importorskip("transformers")
from gemmsmith.compat.transformers import GemmsmithConfig, convert, from_pretrained  # noqa: E402
from tests.compat.checkpoints.support import (  # noqa: E402
    IDS,
    assert_same_bits,
    config_in,
    logits,
    quantized_weights,
    state_in,
    tiny,
    write,
)

Auto = transformers.AutoModelForCausalLM


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_bits_are_those_of_convert(native, format, family, tmp_path):
    (stock := tiny(family, intermediate_size=320)).save_pretrained(tmp_path, max_shard_size="100KB")
    model = from_pretrained(tmp_path, format=format, ignore=[], device_map=native.device)
    assert_same_bits(model, convert(stock.to(native.device), format))


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(("format", "activation_format"), [("nvfp4", None), ("int8", "int8"), (None, "fp8_row")])
def test_weights_that_are_stored_turned_in_another_dtype(format, activation_format, family, tmp_path):
    tiny(family, torch.float32).save_pretrained(tmp_path)
    model = Auto.from_pretrained(
        tmp_path, dtype="float16", quantization_config=GemmsmithConfig(format, activation_format, ())
    )
    assert_same_bits(model, convert(Auto.from_pretrained(tmp_path, dtype="float16"), format, activation_format))


def test_the_head_and_the_routers_stay_plain_unless_ignore_says_otherwise(tmp_path):
    tiny("qwen2_moe", num_experts=4, moe_intermediate_size=64, shared_expert_intermediate_size=64).save_pretrained(
        tmp_path
    )

    def plain(**options):
        model = from_pretrained(tmp_path, format="int8", **options)
        layers = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        return {name.rpartition(".")[2] for name in layers if f"{name}.weight" not in quantized_weights(model)}

    assert plain() == {"lm_head", "shared_expert_gate"}
    assert plain(ignore=iter(["*.self_attn"])) == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_a_tied_head_stays_tied(tmp_path):
    (stock := tiny(tie_word_embeddings=True)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="int4", ignore=[])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_bits(model, convert(stock, "int4"))
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in state_in(tmp_path)
    assert_same_bits(from_pretrained(tmp_path), model)


def test_with_no_format_a_plain_checkpoint_stays_plain(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "plain")
    (model := from_pretrained(tmp_path / "plain")).save_pretrained(tmp_path / "saved")
    assert type(model.lm_head) is gs.nn.Linear and not model.is_quantized
    assert config_in(tmp_path / "saved") == config_in(tmp_path / "plain")
    torch.testing.assert_close(state_in(tmp_path / "saved"), state_in(tmp_path / "plain"), rtol=0, atol=0)


def test_a_new_head_gets_initial_values(tmp_path):
    tiny().save_pretrained(tmp_path)
    settings = GemmsmithConfig("int4", ignore=[])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=settings)
    assert model.score.weight.requires_grad and len(quantized_weights(model)) == 7
    assert logits(model).isfinite().all() and logits(model).any()


def test_an_encoder_with_a_decoder_and_a_file_of_pytorch_s(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=128, num_layers=1, decoder_start_token_id=0)
    (stock := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    torch.save(state_in(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    from_pretrained(tmp_path, format="int8", ignore=[]).save_pretrained(tmp_path / "saved")
    results = [model(IDS, labels=IDS).logits for model in (from_pretrained(tmp_path / "saved"), convert(stock, "int8"))]
    assert torch.equal(*results)


def test_keywords_reach_the_config_and_the_loader(tmp_path):
    stock = tiny()
    stock.generation_config.max_new_tokens = 3
    stock.save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "rms_norm_eps": 0.5, "attn_implementation": "eager", "dtype": torch.float16}
    model = from_pretrained(tmp_path, format="int4", **options)
    assert (model.config.rms_norm_eps, model.config._attn_implementation, model.dtype) == (0.5, "eager", torch.float16)
    assert model.generate(IDS, min_new_tokens=3).shape == (2, 11) and model.hf_quantizer.is_compileable


def test_an_automatic_device_map_counts_stored_bytes(tmp_path):
    pytest.importorskip("accelerate")
    (stock := tiny(num_hidden_layers=4)).save_pretrained(tmp_path)
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    room = {"cpu": stock.get_memory_footprint() // 2}
    assert len(quantized_weights(from_pretrained(tmp_path, format="int4", max_memory=room, **options))) == 28
    with pytest.raises(ValueError, match="on the disk"):
        from_pretrained(tmp_path, format="int8", max_memory=room, **options)


def test_a_plain_layer_may_lie_on_the_disk(tmp_path):
    pytest.importorskip("accelerate")
    tiny("mixtral").save_pretrained(tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    model = from_pretrained(tmp_path, format="int4", device_map=places, offload_folder=tmp_path / "offload")
    wanted = from_pretrained(tmp_path, format="int4")
    assert torch.equal(logits(model), logits(wanted))
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(from_pretrained(tmp_path / "saved"), wanted)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"format": "int3"}, ValueError, "format='int3' is unknown"),
        ({"activation_format": 8}, TypeError, "activation_format=8"),
        ({"ignore": "lm_head"}, TypeError, "list of glob patterns"),
        ({"ignore": 3}, TypeError, "list of glob patterns"),
        ({"quantization_config": {}}, TypeError, "pass format"),
    ],
)
def test_bad_arguments_are_refused_before_any_file_is_read(options, kind, words, tmp_path):
    with pytest.raises(kind, match=words):
        from_pretrained(tmp_path, **options)


def test_a_width_or_a_shape_that_does_not_fit_is_refused(tmp_path):
    tiny(intermediate_size=80).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"down_proj.*80"):
        from_pretrained(tmp_path, format="mxfp4")
    folder = write(tmp_path / "other", state_in(tmp_path), config_in(tmp_path) | {"intermediate_size": 96})
    with pytest.raises(ValueError, match="the config asks for"):
        from_pretrained(folder, format="int8")


def test_codes_that_were_saved_with_no_config_are_refused(tmp_path):
    gs.nn.convert(model := tiny(), "fp8_row")
    folder = write(tmp_path, model.state_dict(), model.config.to_dict())
    with pytest.raises(ValueError, match="no quantization_config says"):
        Auto.from_pretrained(folder, quantization_config=GemmsmithConfig("int4"))


@pytest.mark.every_case
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("family", "format"), [("llama", "nvfp4"), ("llama", "fp8"), ("mixtral", "int4")])
def test_the_peak_is_under_the_final_size_and_two_layers(family, format, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096 if family == "llama" else 1536, "num_hidden_layers": 8}
    (stock := tiny(family, **sizes)).save_pretrained(tmp_path / "large")
    tiny(family).save_pretrained(tmp_path / "small")
    code = f"""
import re
from gemmsmith.compat.transformers import from_pretrained
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
from_pretrained({str(tmp_path / "small")!r}, format={format!r})
before, model = peak(), from_pretrained({str(tmp_path / "large")!r}, format={format!r})
print(peak() - before - model.get_memory_footprint())
"""
    excess = float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.split()[-1])
    assert excess < 2 * sum(weight.nbytes for weight in stock.model.layers[0].parameters())
