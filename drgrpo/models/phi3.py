"""Phi-3 and Phi-4-mini: merged products, one sliding window for all layers, and RoPE on a part of each head."""

from .family import Family

FAMILY = Family(
    "Phi-3",
    "phi3",
    "Phi3ForCausalLM",
    "Phi3Attention",
    window=lambda config, layer: config.sliding_window,
    cache_limit=lambda config: config.original_max_position_embeddings,
    qkv=("qkv_proj",),
    gate_up=("gate_up_proj",),
    activation="activation_fn",
)
