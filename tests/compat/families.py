"""Tiny models of many of Transformers' families, with random weights."""

import torch
import transformers

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
_GROUPED = _MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 8}
_DENSE = (
    "apertus arcee bloom codegen cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode "
    "gpt_neox granite helium llama mistral nemotron olmo olmo2 persimmon phi phi3 qwen2 qwen3 seed_oss smollm3 "
    "stablelm starcoder2"
)
# What each family needs besides SIZES. None leaves a size out.
FAMILIES = {name: {} for name in _DENSE.split()} | {
    "codegen": {"rotary_dim": 8, "num_attention_heads": 4},
    "falcon": {"head_dim": None},
    "gptj": {"rotary_dim": 16},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8, "state_size": 16},
    "mixtral": {"num_local_experts": 4},
    "phimoe": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 96},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "qwen3_moe": _MOE | {"num_experts": 4},
    "glm4_moe": _GROUPED,
    "deepseek_v3": _GROUPED | _LATENT | {"head_dim": None},
    "nemotron_h": _GROUPED | _MAMBA | {
        "layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": None,
        "moe_shared_expert_intermediate_size": 32,
    },
}  # fmt: skip
IDS = torch.arange(3, 21).view(2, 9) * 7 % 96


def tiny(family="llama", dtype=torch.float32, **more):
    options = {name: value for name, value in (SIZES | FAMILIES[family] | more).items() if value is not None}
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("bias", "gate.weight")):
                parameter.normal_(0, 0.3)
    return model.eval()


def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def in_float64(stock, ours):
    """Gives a stock model the values of a converted one's weights, in float64."""
    stock = stock.double()
    for name, weight in ours.named_parameters():
        owner = ours.get_submodule(name.rpartition(".")[0])
        is_turned = getattr(owner, "was_turned", False) and weight.ndim == 3
        values = weight.detach().to(torch.float64)
        stock.get_parameter(name).data = values.mT.contiguous() if is_turned else values
    return stock
