"""`gemmsmith warm`, from a config alone, compiles what a model with weights then launches."""

import json

import pytest
import torch

import gemmsmith as gs
from gemmsmith.backends.hopper.compiler import PROBE
from gemmsmith.cli import main
from tests.support import needs_nvrtc

needs_nvrtc()
transformers = pytest.importorskip("transformers")
compat = pytest.importorskip("gemmsmith.compat.transformers")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 200, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "dtype": "bfloat16"}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))


def config_in(folder, model_type="llama", **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | SIZES | fields))
    return folder


def warm(model, *options):
    return main(["warm", str(model), "--max-tokens", "40", "--gpu", "h100", *options])


def with_weights(folder):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize(
    ("model_type", "fields", "format"), [("llama", {}, None), ("llama", {}, "mxfp4"), ("mixtral", EXPERTS, "fp8_block")]
)
def test_generating_needs_no_other_kernel(model_type, fields, format, idle_gpu, tmp_path, capsys):
    config_in(tmp_path, model_type, **fields)
    assert warm(tmp_path / "config.json", *(["--format", format] if format else [])) == 0
    assert str(tmp_path / "cache") in capsys.readouterr().out and PROBE in idle_gpu.compiled
    idle_gpu.needed.clear()
    model = compat.convert(with_weights(tmp_path), format)
    for shape in (1, 40), (3, 11):
        model.generate(torch.ones(shape, dtype=torch.int64), max_new_tokens=2, do_sample=False)
    assert not idle_gpu.missed()


def test_a_checkpoint_in_a_variant_that_no_format_names_needs_no_other_kernel(idle_gpu, tmp_path):
    model = compat.convert(with_weights(config_in(tmp_path)))
    layer = model.model.layers[0].self_attn.q_proj
    layer.weight = gs.quantize(layer.weight.half(), "int4", group_size=32, symmetric=False)
    model.save_pretrained(tmp_path)
    assert warm(tmp_path / "config.json") == 0
    idle_gpu.needed.clear()
    compat.from_pretrained(tmp_path).generate(torch.ones(3, 11, dtype=torch.int64), max_new_tokens=2, do_sample=False)
    assert not idle_gpu.missed()


@pytest.mark.every_case
def test_training_needs_no_other_kernel_with_backward(idle_gpu, tmp_path):
    assert warm(config_in(tmp_path), "--backward") == 0
    idle_gpu.needed.clear()
    tokens = torch.ones(2, 13, dtype=torch.int64)
    compat.convert(with_weights(tmp_path))(tokens, labels=tokens).loss.backward()
    assert not idle_gpu.missed() and any(source.name.endswith("_nt") for source in idle_gpu.needed)


@pytest.mark.parametrize(
    ("model_type", "fields", "options", "types"),
    [
        ("llama", {"dtype": "float16"}, [], {"fp16"}),
        ("llama", {"dtype": "float16"}, ["--dtype", "bf16"], {"bf16"}),
        ("llama", {"quantization_config": FP8}, [], {"e4m3", "bf16"}),  # The head is not quantised.
        ("gpt_oss", EXPERTS | {"quantization_config": {"quant_method": "mxfp4"}}, [], {"bf16_e2m1", "bf16"}),
    ],
)
def test_the_types_are_those_that_the_checkpoint_loads_in(model_type, fields, options, types, idle_gpu, tmp_path):
    assert warm(config_in(tmp_path, model_type, **fields), *options) == 0
    names = [source.name.split("x")[0].split("_") for source in idle_gpu.compiled if source.main == "gemm.cu"]
    assert {"_".join(name[1:-1]) for name in names} == types


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, ["--max-tokens", "0"], "--max-tokens 0 must be from 1"),
        ({"model_type": "no such type"}, [], "builds no causal language model"),
        ({"hidden_size": "wide"}, [], "builds no causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quant_method='awq'"),
        ({"intermediate_size": 100}, ["--format", "mxfp4"], "cannot take rows of 100 values"),
    ],
)
def test_a_bad_request_gets_one_line(fields, options, message, tmp_path, capsys):
    assert warm(config_in(tmp_path, **fields), *options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_file_and_a_cache_that_cannot_be_written_are_named(tmp_path, capsys):
    assert warm(tmp_path / "config.json") == 2
    assert "No such file" in capsys.readouterr().err
    (tmp_path / "cache").write_text("a file")
    assert warm(config_in(tmp_path)) == 2
    assert "cannot be written; set GEMMSMITH_CACHE_DIR" in capsys.readouterr().err
