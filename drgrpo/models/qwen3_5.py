"""Qwen3.5: three layers in four are gated delta nets. The fourth has gated attention, with RoPE on a part of a head."""

import math
from typing import Any

from .family import Family
from .recurrence import DeltaRule, Recurrence


def _delta_net(layer: Any) -> Recurrence:
    mixer = layer.linear_attn
    eps = getattr(mixer.norm, "variance_epsilon", math.nan)
    inputs = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a
    delta = DeltaRule(mixer.A_log, mixer.dt_bias, mixer.head_k_dim, mixer.norm, eps)
    return Recurrence(mixer, inputs, mixer.conv1d, mixer.out_proj, delta)


def _refusal(config: Any) -> str | None:
    if config.hidden_act not in ("silu", "swish"):
        return f"its convolutions end in {config.hidden_act}"
    return "its linear_conv_kernel_dim is 1" if config.linear_conv_kernel_dim < 2 else None


FAMILY = Family(
    "Qwen3.5",
    "qwen3_5",
    "Qwen3_5ForCausalLM",
    "Qwen3_5Attention",
    with_vision="Qwen3_5ForConditionalGeneration",
    recurrence=_delta_net,
    has_output_gate=True,
    rope_axes=3,
    refusal=_refusal,
    qk_norms=("q_norm", "k_norm"),
    eps="eps",
    gain_offset=1.0,
)
