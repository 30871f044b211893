"""LFM2: most layers have a short convolution between two gates. The others have Qwen3's attention."""

from typing import Any

from .family import Family
from .recurrence import Recurrence


def _short_conv(layer: Any) -> Recurrence:
    mixer = layer.conv
    return Recurrence(mixer, (mixer.in_proj,), mixer.conv, mixer.out_proj)


FAMILY = Family(
    "LFM2",
    "lfm2",
    "Lfm2ForCausalLM",
    "Lfm2Attention",
    recurrence=_short_conv,
    refusal=lambda config: "its conv_L_cache is 1" if config.conv_L_cache < 2 else None,
    attention_norm="operator_norm",
    qk_norms=("q_layernorm", "k_layernorm"),
    output="out_proj",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    activation=None,
    down="w2",
    final_norm="embedding_norm",
)
