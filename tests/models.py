"""Small random models of every fused family."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

FAMILIES = ["qwen2", "qwen3", "llama", "mistral", "smollm3", "phi3", "gemma3_text"]
HYBRIDS = ["lfm2", "qwen3_5_text"]
# What the published models have, and their configurations' defaults do not. Windows are short enough to be outrun.
OPTIONS = {
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 6},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAD, EOS = 0, 1

# The oracle is transformers' plain PyTorch. With fla-core installed it would call that: in TF32, and even on a CPU.
for _name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
    setattr(modeling_qwen3_5, _name, inspect.unwrap(getattr(modeling_qwen3_5, _name)))
STOCK_DELTA_RULE = modeling_qwen3_5.torch_recurrent_gated_delta_rule


def tiny_model(family="qwen2", attn_implementation="sdpa", dtype=torch.float32, device="cpu", seed=0, **overrides):
    """The same arguments give the same weights, whichever attention is asked for."""
    settings = {
        "vocab_size": 97,
        "hidden_size": 96,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        # Wide enough that attention matters to the logits.
        "initializer_range": 0.1,
        "pad_token_id": PAD,
        "eos_token_id": EOS,
        "bos_token_id": None,
    }
    config = AutoConfig.for_model(family, **settings | OPTIONS.get(family, {}) | overrides)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation, dtype=dtype)
        # Biases start at 0 and norms at 1, which would hide one that is dropped.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.data += 0.1 * torch.randn(parameter.shape)
        # A delta net starts by forgetting nearly all at each token, which would hide a state that is lost.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data.copy_(torch.linspace(-5, -1, len(parameter)))
    return model.to(device).eval()
