"""Qwen3: Qwen2's layer, with an RMSNorm on each head of q and k."""

from .family import Family, window_by_layer_type

FAMILY = Family(
    "Qwen3", "qwen3", "Qwen3ForCausalLM", "Qwen3Attention", window=window_by_layer_type, qk_norms=("q_norm", "k_norm")
)
