"""Small models, and checkpoints of them as other tools write them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import gemmsmith as gs

IDS = torch.arange(3, 19).view(2, 8)
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64},
    "llama4_text": {"num_local_experts": 3, "head_dim": 64, "intermediate_size_mlp": 256},
}


def tiny(family="llama", dtype=torch.bfloat16, **more):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | more)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") and not parameter.any():
            parameter.data.normal_(0, 0.02)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device), use_cache=False).logits.cpu()


def error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


def quantized_weights(model):
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, gs.QuantizedTensor)}


def values_of(weight, like):
    """Returns a weight's values in float64, as Transformers' own class would hold them."""
    values = weight.dequantize(torch.float64).cpu()
    is_turned = getattr(like, "is_transposed", False) or type(like).__name__ == "Llama4TextExperts"
    return values.mT if is_turned else values


def assert_same_bits(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        assert tensor.dtype == theirs[key].dtype, key
        assert torch.equal(*(own.cpu().flatten().view(torch.uint8) for own in (tensor, theirs[key]))), key
    assert torch.equal(logits(model), logits(other))


def state_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: tensor.clone() for file in files for key, tensor in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, state, config):
    """Deals the tensors out to three shards, so that the parts of a weight lie in different files."""
    folder.mkdir(exist_ok=True)
    files = {key: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, key in enumerate(sorted(state))}
    for file in set(files.values()):
        shard = {key: state[key].contiguous() for key in state if files[key] == file}
        save_file(shard, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def checkpoint(folder, model, make, settings):
    """Writes `model` with each projection as `make` stores it, and returns the folder and the model in float64.

    `make` takes a weight, and returns its parts with the values that their maker reads from them.
    """
    model.save_pretrained(folder / "plain")
    state, config, values = state_in(folder / "plain"), config_in(folder / "plain"), {}
    for key in [key for key in state if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        parts, values[key] = make(state.pop(key))
        state |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    exact = {key: tensor.double() for key, tensor in (state_in(folder / "plain") | values).items()}
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    wanted = AutoModelForCausalLM.from_pretrained(write(folder / "exact", exact, config), **options)
    return write(folder / "coded", state, config | ({"quantization_config": settings} if settings else {})), wanted


def opened_by_transformers(folder, model):
    """Returns whether plain Transformers opens what `model` saved, once sure that it then has the same values."""
    pytest.importorskip("compressed_tensors")
    try:
        theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    except ValueError as refusal:
        assert "open_with_gemmsmith" in str(refusal)
        return False
    assert not any(report.values())
    if theirs.config.dtype == torch.bfloat16:  # The only one in which it runs every format. A call dequantises.
        assert logits(theirs).isfinite().all()
    else:
        theirs.hf_quantizer.compressor.decompress_model(theirs)
    found = dict(theirs.named_parameters())
    for name, weight in model.named_parameters():
        layer, _, last = name.rpartition(".")
        if f"{layer}.0.up_proj.weight" in found:  # It makes Llama 4's experts linear layers.
            halves = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            rows = [found[f"{layer}.{expert}.{half}.weight"] for expert in range(len(weight)) for half in halves]
            found[name] = torch.cat(rows).view(weight.shape)
        exact = weight.dequantize(torch.float64) if isinstance(weight, gs.QuantizedTensor) else weight.double()
        # It rounds each scale to bf16, and then each value.
        assert ((found[name].double() - exact).abs() <= 2**-7 * exact.abs()).all(), name
    return True
