"""Gemma 3: local and global layers with a RoPE table each, GELU, and norms after each block as well as before."""

from typing import Any

from .family import Family, window_by_layer_type


def _refusal(config: Any) -> str | None:
    options = "use_bidirectional_attention", "final_logit_softcapping", "attn_logit_softcapping"
    return next((f"its {option} is set" for option in options if getattr(config, option)), None)


FAMILY = Family(
    "Gemma 3",
    "gemma3",
    "Gemma3ForCausalLM",
    "Gemma3Attention",
    with_vision="Gemma3ForConditionalGeneration",
    embedding="Gemma3TextScaledWordEmbedding",
    window=window_by_layer_type,
    rope=lambda config, layer: (config.layer_types[layer],),
    refusal=_refusal,
    qk_norms=("q_norm", "k_norm"),
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    eps="eps",
    gain_offset=1.0,
)
